"""Asks the cluster's PVs whether a folder would show, or its deletion take, another's data."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from agent.controller.handle import Handle, parse_handle
from agent.kube.client import Api, Json
from agent.s3.model import VolumeError, VolumeRequest
from agent.s3.volume.options import typed_values
from agent.s3.volume.storageclass import Claim, StorageClass
from agent.s3.volume.values import folded, same_endpoint

_BUCKET_ATTRIBUTES = ("bucketname", "bucket")
_FOLDER_ATTRIBUTES = ("prefix", "subdir", "subpath", "path")
_MOST_PROMISES = 4096


@dataclass(frozen=True)
class NewVolume:
    """A volume that a claim is about to get."""

    claim: Claim
    storage_class: StorageClass
    handle: Handle
    request: VolumeRequest
    """What nodes will be asked for it."""

    @property
    def address(self) -> str:
        return self.request.context["bucketName"]

    def as_pv(self) -> Json:
        spec = {
            "csi": {"volumeHandle": str(self.handle), "volumeAttributes": self.request.context},
            "claimRef": {"namespace": self.claim.namespace, "name": self.claim.name},
            "mountOptions": self.request.mount_flags,
        }
        return {"metadata": {"name": self.handle.name}, "spec": spec}


class Promises:
    """The folders that were given out and have no PV yet.

    csi-provisioner makes a PV only after its call has returned, so the PVs alone would let two
    claims have one folder. Memory is enough: after a restart it repeats each call that has no PV.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._volumes: dict[str, Json] = {}

    @contextmanager
    def making(self, new: NewVolume) -> Iterator[list[Json]]:
        """Promise the folder, unless the block fails. Yields the earlier promises, as PVs."""
        handle, volume = new.handle, new.as_pv()
        with self._lock:
            earlier = list(self._volumes.values())
            is_new = self._volumes.setdefault(handle.name, volume) is volume
            if len(self._volumes) > _MOST_PROMISES:
                del self._volumes[next(iter(self._volumes))]
        try:
            yield earlier
        except BaseException:
            if is_new:
                self.forget(handle.name)
            raise

    def kept_by(self, volumes: Iterable[Json]) -> Iterator[Json]:
        """The same PVs. The promise of each is forgotten, as the PV now speaks for itself."""
        for volume in volumes:
            self.forget(volume["metadata"]["name"])
            yield volume

    def forget(self, name: str) -> None:
        with self._lock:
            self._volumes.pop(name, None)


@dataclass(frozen=True)
class Clearance:
    """What the cluster's PVs say about deleting a folder."""

    listed: bool
    """Whether the cluster has the PV that the handle was made for."""
    objection: str
    """Why the folder must stay, or nothing."""


def persistent_volumes(api: Api) -> Iterator[Json]:
    for page in api.pages("/api/v1/persistentvolumes"):
        yield from page["items"]


def judge(handle: Handle, volumes: Iterable[Json]) -> Clearance:
    """Whether the handle's folder may go.

    Anyone who can make a PV can copy a handle into it, and DeleteVolume does not say which PV it
    is for. A PV of a parent folder, such as a backup's, only looks on and does not object.
    """
    listed, text, folder = False, str(handle), _path(handle.bucket, handle.prefix)
    for volume in volumes:
        name, spec = volume["metadata"]["name"], volume["spec"]
        same_handle = _handle_of(spec) == text
        released = volume.get("status", {}).get("phase") in ("Released", "Failed")
        if same_handle and name == handle.name:
            listed = True
            if not released:
                return Clearance(True, f"its PV {name} has not been released")
            if spec.get("persistentVolumeReclaimPolicy") != "Delete":
                return Clearance(True, f"its PV {name} has the reclaim policy Retain")
        elif same_handle and released:  # As after a restore. The call may be for this very PV.
            return Clearance(
                listed,
                f"PV {name} has the handle of PV {handle.name}, and only that one can delete the "
                f"data. Set the reclaim policy of PV {name} to Retain and delete it; if the data "
                "is then still there and not wanted, empty the folder yourself",
            )
        elif same_handle or _is_within(spec, folder):
            return Clearance(listed, f"PV {name} uses it too; remove that PV first")
    return Clearance(listed, "")


def overlap(new: NewVolume, volumes: Iterable[Json]) -> str:
    """Why a new volume may not have its folder, or nothing.

    It looks ahead to deletions, for which `judge` comes too late: a PV can go and leave its data.
    """
    folder = _path(new.address.removeprefix("s3://"))
    for volume in volumes:
        name, spec = volume["metadata"]["name"], volume["spec"]
        if name == new.handle.name:
            continue
        other = None
        with suppress(VolumeError):  # A later release's handle. Its folder has a mark.
            other = parse_handle(_handle_of(spec))
        if other and other.prefix and folder.startswith(_path(other.bucket, other.prefix)):
            return f"in the folder that is deleted with PV {name}"
        if new.handle.prefix and _is_within(spec, folder):
            return f"around the folder of PV {name}, which onDelete: delete would remove"
        if other and (where := _exposure(new, folder, other.name, spec)):
            return f"{where} the folder of PV {name}, and one claim would see the other's files"
    return ""


def _exposure(new: NewVolume, folder: str, name: str, spec: Json) -> str:
    """Where `folder` lies in relation to another claim's, unless they are apart or meant to meet.

    Claims meet on purpose if the pattern gives both the same folder, or if they are of one
    namespace and the outer folder is not just one claim's.
    """
    address = (spec["csi"].get("volumeAttributes") or {}).get("bucketName", "")
    theirs = _path(address.removeprefix("s3://"))
    if not theirs or not (folder.startswith(theirs) or theirs.startswith(folder)):
        return ""
    if _in_other_store(new.request.mount_flags, spec.get("mountOptions") or ()):
        return ""
    bound_to = spec.get("claimRef") or {}
    claim = Claim(
        bound_to.get("namespace") or new.claim.namespace,
        bound_to.get("name") or new.claim.name,
        name,
    )
    if folder == theirs:
        return "" if new.storage_class.shares(new.claim, claim) else "on"
    if theirs.startswith(folder):
        where, is_shared = "around", new.storage_class.shares(new.claim, claim)
    else:
        where, is_shared = "inside", not _is_named_after(theirs, claim)
    return "" if is_shared and claim.namespace == new.claim.namespace else where


def _is_named_after(folder: str, claim: Claim) -> bool:
    """Whether a folder is one claim's own. A PV does not say which pattern it came from."""
    rest = folder.partition("/")[2].replace(claim.namespace, "", 1)
    names = "|".join(map(re.escape, (claim.name, claim.volume)))
    return bool(re.search(rf"(?<![a-z0-9])(?:{names})(?![a-z0-9])", rest))


def _in_other_store(options: Sequence[str], other_options: Sequence[str]) -> bool:
    """Whether two volumes name different endpoints. A Secret or a default could name any."""
    one, other = (typed_values("endpoint-url", each) for each in (options, other_options))
    return bool(one and other) and not same_endpoint(one[0], other[0])


def _handle_of(spec: Json) -> str:
    return str((spec.get("csi") or {}).get("volumeHandle", ""))


def _is_within(spec: Json, folder: str) -> bool:
    """Whether any reading of the PV puts it in `folder`. It may be another driver's."""
    attributes = (spec.get("csi") or {}).get("volumeAttributes") or {}
    addresses = [value for name, value in attributes.items() if folded(name) in _BUCKET_ATTRIBUTES]
    prefixes = [value for name, value in attributes.items() if folded(name) in _FOLDER_ATTRIBUTES]
    for typed in typed_values("prefix", spec.get("mountOptions") or ()):
        prefixes += (typed, typed.partition(",")[0])
    return any(
        _path(address.split("://", 1)[-1], prefix).startswith(folder)
        for address in addresses or [_handle_of(spec)]
        for prefix in ("", *prefixes)
    )


def _path(*parts: str) -> str:
    """The parts joined, with one slash after each name and no quotes or spaces around it."""
    names = (name.strip().strip("'\"") for part in parts for name in part.split("/"))
    return "".join(f"{name}/" for name in names if name)

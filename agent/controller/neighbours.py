"""Asks the cluster's PVs whether deleting a folder, now or later, would take another's data."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from agent.controller.handle import Handle, parse_handle
from agent.kube.client import Api, Json
from agent.s3.model import VolumeError
from agent.s3.volume.options import typed_prefixes
from agent.s3.volume.values import folded

_BUCKET_ATTRIBUTES = ("bucketname", "bucket")
_FOLDER_ATTRIBUTES = ("prefix", "subdir", "subpath", "path")


@dataclass(frozen=True)
class Clearance:
    """What the cluster's PVs say about deleting a folder."""

    listed: bool
    """Whether the cluster has the PV that the handle was made for."""
    objection: str
    """Why the folder must stay, or nothing."""


Verdict = Clearance  # Its released name.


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


def overlap(handle: Handle, address: str, volumes: Iterable[Json]) -> str:
    """Why a new volume may not have the folder at `address`, or nothing.

    `judge` comes too late for this: a PV can go and leave its data behind.
    """
    folder = _path(address.removeprefix("s3://"))
    for volume in volumes:
        name, spec = volume["metadata"]["name"], volume["spec"]
        if name == handle.name:
            continue
        with suppress(VolumeError):  # A later release's handle. Its folder has a mark.
            other = parse_handle(_handle_of(spec))
            if other and other.prefix and folder.startswith(_path(other.bucket, other.prefix)):
                return f"in the folder that is deleted with PV {name}"
        if handle.prefix and _is_within(spec, folder):
            return f"around the folder of PV {name}, which onDelete: delete would remove"
    return ""


def _handle_of(spec: Json) -> str:
    return str((spec.get("csi") or {}).get("volumeHandle", ""))


def _is_within(spec: Json, folder: str) -> bool:
    """By any reading of the PV: one that this agent would refuse may suit another driver."""
    attributes = (spec.get("csi") or {}).get("volumeAttributes") or {}
    addresses = [value for name, value in attributes.items() if folded(name) in _BUCKET_ATTRIBUTES]
    prefixes = [value for name, value in attributes.items() if folded(name) in _FOLDER_ATTRIBUTES]
    for typed in typed_prefixes(spec.get("mountOptions") or ()):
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

"""The volumes that the controller knows of: the cluster's PVs, and those that it has promised."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from agent.controller.handle import VolumeHandle, parse_handle
from agent.kube.client import ApiError, Json
from agent.s3.model import VolumeError, VolumeRequest
from agent.s3.volume.options import typed_values
from agent.s3.volume.storageclass import Claim, StorageClass
from agent.s3.volume.values import folded

_BUCKET_ATTRIBUTES = ("bucketname", "bucket")
_FOLDER_ATTRIBUTES = ("prefix", "subdir", "subpath", "path")
_MOST_PROMISES = 4096


@dataclass(frozen=True, slots=True)
class Neighbour:
    """What matters of a PV to other volumes' folders. Each path starts with its bucket."""

    name: str
    handle_text: str
    handle: VolumeHandle | None
    """None unless this controller can have made the PV."""
    folder: str
    """What bucketName names."""
    deletes: str
    """The folder that is deleted with it, or nothing."""
    readings: frozenset[str]
    """Every folder that the PV could mean, since it may be another driver's."""
    endpoint: str
    """Empty if that is left to a Secret or a default."""
    namespace: str
    claim_name: str
    is_released: bool
    is_retained: bool


def neighbour_of(volume: Json) -> Neighbour:
    spec, handle = volume["spec"], None
    csi, bound_to = spec.get("csi") or {}, spec.get("claimRef") or {}
    text, attributes = str(csi.get("volumeHandle", "")), csi.get("volumeAttributes") or {}
    with suppress(VolumeError):  # A later release's handle. Its folder has a mark.
        handle = parse_handle(text)
    options = spec.get("mountOptions") or ()
    addresses = [value for name, value in attributes.items() if folded(name) in _BUCKET_ATTRIBUTES]
    prefixes = [value for name, value in attributes.items() if folded(name) in _FOLDER_ATTRIBUTES]
    for typed in typed_values("prefix", options):
        prefixes += (typed, typed.partition(",")[0])
    return Neighbour(
        name=volume["metadata"]["name"],
        handle_text=text,
        handle=handle,
        folder=path_of(attributes.get("bucketName", "").removeprefix("s3://")),
        deletes=path_of(handle.bucket, handle.prefix) if handle else "",
        readings=frozenset(
            path_of(address.split("://", 1)[-1], prefix)
            for address in addresses or [text]
            for prefix in ("", *prefixes)
        ),
        endpoint=next(iter(typed_values("endpoint-url", options)), ""),
        namespace=bound_to.get("namespace", ""),
        claim_name=bound_to.get("name", ""),
        is_released=volume.get("status", {}).get("phase") in ("Released", "Failed"),
        is_retained=spec.get("persistentVolumeReclaimPolicy") != "Delete",
    )


def path_of(*parts: str) -> str:
    """The parts joined, with one slash after each name and no quotes or spaces around it."""
    names = (name.strip().strip("'\"") for part in parts for name in part.split("/"))
    return "".join(f"{name}/" for name in names if name)


class VolumeLister:
    """Lists the cluster's PVs. No caller gets a list that began before it asked.

    Callers who wait together share one list, and a PV that has not changed is not read again.
    """

    def __init__(self, read: Callable[[], Iterable[Json]]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._begun = self._ended = 0
        """The numbers of the last list that began, and of the last that has a result."""
        self._failure: ApiError | None = None
        self._by_version: dict[tuple[str, str], Neighbour] = {}

    def __call__(self) -> list[Neighbour]:
        begun_before = self._begun
        with self._lock:
            if self._ended <= begun_before:
                self._begun += 1
                try:
                    self._by_version, self._failure = dict(self._entries()), None
                except ApiError as error:
                    self._failure = error
                self._ended = self._begun
            if self._failure:
                raise self._failure
            return list(self._by_version.values())

    def _entries(self) -> Iterator[tuple[tuple[str, str], Neighbour]]:
        for volume in self._read():
            name, version = (
                volume["metadata"]["name"],
                volume["metadata"].get("resourceVersion", ""),
            )
            known = self._by_version.get((name, version)) if version else None
            yield (name, version), known or neighbour_of(volume)


@dataclass(frozen=True)
class NewVolume:
    """A volume that a claim is about to get."""

    claim: Claim
    storage_class: StorageClass
    handle: VolumeHandle
    request: VolumeRequest
    """What nodes will be asked for it."""

    @property
    def address(self) -> str:
        return self.request.context["bucketName"]

    def as_neighbour(self) -> Neighbour:
        spec = {
            "csi": {"volumeHandle": str(self.handle), "volumeAttributes": self.request.context},
            "claimRef": {"namespace": self.claim.namespace, "name": self.claim.name},
            "mountOptions": self.request.mount_flags,
        }
        return neighbour_of({"metadata": {"name": self.handle.name}, "spec": spec})


class Promises:
    """The folders that were given out and have no PV yet.

    csi-provisioner makes a PV only after its call has returned, so the PVs alone would let two
    claims have one folder. Memory is enough: after a restart it repeats each call that has no PV.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._volumes: dict[str, Neighbour] = {}

    @contextmanager
    def making(self, new: NewVolume) -> Iterator[list[Neighbour]]:
        """Promise the folder, unless the block fails. Yields the earlier promises."""
        handle, volume = new.handle, new.as_neighbour()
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

    def kept_by(self, volumes: Iterable[Neighbour]) -> Iterator[Neighbour]:
        """The same PVs. The promise of each is forgotten, as the PV now speaks for itself."""
        for volume in volumes:
            self.forget(volume.name)
            yield volume

    def forget(self, name: str) -> None:
        with self._lock:
            self._volumes.pop(name, None)

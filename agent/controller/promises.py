"""The folders that were given out and have no PV yet.

csi-provisioner makes a PV only after its call has returned, so the PVs alone would let two claims
have one folder. Memory is enough: after a restart it repeats each call that it has no PV for.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from agent.controller.handle import Handle
from agent.kube.client import Json

_REMEMBERED = 4096


class Promises:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._volumes: dict[str, Json] = {}

    @contextmanager
    def making(self, handle: Handle, address: str) -> Iterator[list[Json]]:
        """Promise the folder, unless the block fails. Yields the earlier promises, as PVs."""
        csi = {"volumeHandle": str(handle), "volumeAttributes": {"bucketName": address}}
        volume = {"metadata": {"name": handle.name}, "spec": {"csi": csi}}
        with self._lock:
            earlier = list(self._volumes.values())
            is_new = self._volumes.setdefault(handle.name, volume) is volume
            if len(self._volumes) > _REMEMBERED:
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

"""Unmounts the subPath binds of S3 volumes that kubelet cannot.

A folder in a bucket goes with its last object, and `stat` of a bind of it then gives ENOENT.
kubelet takes that for "already unmounted", so the pod never ends. Nor can it mount over such a
bind, so a container that restarts never runs again.
"""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.diagnosis.inventory.local import read_local
from agent.diagnosis.inventory.model import Pod
from agent.helpers.probes import MountProber
from agent.kube.client import Json
from agent.kube.watch import Watched
from agent.linux import mounts
from agent.linux.mountinfo import Mount, read_mountinfo
from agent.linux.proc import processes_of

log = Log(__name__)

_KUBELETS_TURN = 3.0
_LOOK_EVERY = 30.0
_PROBE_SECONDS = 2.0


class _Bind(NamedTuple):
    mount: Mount
    pod_uid: str
    container: str

    def shows_same_as(self, other: Mount) -> bool:
        return (self.mount.device, self.mount.root) == (other.device, other.root)


class SubPaths:
    """Wake its loop when `pods` change. `served` gives the UIDs of the pods of `driver`.

    The API server's word may be old, so a bind goes only if the node's processes agree with it.
    """

    def __init__(
        self,
        pods: Watched,
        kubelet_dir: Path,
        driver: str,
        served: Callable[[], Collection[str]],
        prober: MountProber,
    ) -> None:
        self._pods = pods
        self._kubelet_dir = kubelet_dir
        self._driver = driver
        self._served = served
        self._prober = prober
        self._since: dict[_Bind, float] = {}
        self.loop = Loop("subpaths", self._step)

    def _step(self) -> float:
        if not self._pods.synced.is_set():
            return _LOOK_EVERY
        items = {item["metadata"]["uid"]: item for item in self._pods.items()}
        binds, now = self._binds_of_troubled_pods(items), time.monotonic()
        ended = [bind for bind in binds if _has_ended(items.get(bind.pod_uid))]
        refused = [b for b in binds if b not in ended and b.container in _refused(items[b.pod_uid])]
        self._since = {bind: self._since.get(bind, now) for bind in (*ended, *refused)}
        due = [bind for bind, since in self._since.items() if now - since >= _KUBELETS_TURN]
        for bind in due:
            if bind in ended:
                is_free = not any(processes_of({bind.pod_uid}))
            else:
                running = Pod.parse(items[bind.pod_uid], None).running
                is_free = self._fails(bind) and not _is_shown(bind, binds, running)
            # A heal or kubelet may have put a mount that works there meanwhile.
            if is_free and bind.mount in read_mountinfo():
                mounts.detach(bind.mount.path)
                log.info("unmounted a subPath for kubelet", path=bind.mount.path)
        return _KUBELETS_TURN if self._since else _LOOK_EVERY

    def _binds_of_troubled_pods(self, items: dict[str, Json]) -> list[_Bind]:
        """Usually no pod has ended or is refused, and nothing is read."""
        uids = {uid for uid in self._served() if _has_ended(items.get(uid)) or _refused(items[uid])}
        if not uids:
            return []
        table = {mount.path: mount for mount in read_mountinfo()}
        return [
            _Bind(table[local.path], local.pod_uid, local.path.split("/")[-2])
            for local in read_local(self._kubelet_dir)[0]
            if (local.kind, local.id.driver) == ("subpath", self._driver)
            and local.pod_uid in uids
            and local.path in table
        ]

    def _fails(self, bind: _Bind) -> bool:
        """A bind that works must stay, or a container that starts now would get the bare folder."""
        probe = self._prober.probe([bind.mount.path])[bind.mount.path]
        return probe.done.wait(_PROBE_SECONDS) and bool(probe.errno)


def _has_ended(item: Json | None) -> bool:
    """kubelet gives a deleted pod a final phase before it unmounts. A forced one is just gone."""
    return item is None or Pod.parse(item, None).finished


def _refused(item: Json) -> set[str]:
    """The containers that kubelet cannot prepare."""
    return {
        container["name"]
        for container in item["status"]["containerStatuses"]
        if container["state"].get("waiting", {}).get("reason") == "CreateContainerConfigError"
    }


def _is_shown(bind: _Bind, binds: list[_Bind], running: Collection[str]) -> bool:
    """Whether more containers show the bind's subPath than have a bind of their own for it."""
    others = {
        other.container
        for other in binds
        if other.pod_uid == bind.pod_uid
        and other.container in running
        and bind.shows_same_as(other.mount)
    }
    views = {}
    for pid, _ in processes_of({bind.pod_uid}):
        with suppress(OSError):  # It has exited.
            if (name := os.readlink(f"/proc/{pid}/ns/mnt")) not in views:
                views[name] = any(map(bind.shows_same_as, read_mountinfo(pid)))
    return sum(views.values()) > len(others)

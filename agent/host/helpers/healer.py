"""Swaps pods' dead mounts for live ones, on the node and in their containers.

It surveys while the new daemon starts, and acts when a second message arrives. Whole volumes come
first, because finding a subPath asks the store, which may be slow. After each of those two rounds
it reports what is still dead. Running it again finishes whatever an interrupted run left.

An open namespace keeps all of that container's volumes mounted, disks included. So none is held
while waiting for the daemon or the store.
"""

import marshal
import os
import re
import sys
from contextlib import suppress
from typing import NamedTuple

from agent.host import mounts
from agent.host.helpers import join_cgroups, read_job
from agent.host.mountinfo import Mount, read_mountinfo
from agent.host.namespace import Namespace
from agent.host.swap import Swapper

_POD_CGROUP = re.compile(r"pod([0-9a-f][0-9a-f_-]{30,34}[0-9a-f])")


class _Container(NamedTuple):
    pid: str
    namespace: str
    target: str
    dead: list[Mount]


def main() -> None:
    job = read_job()
    with suppress(OSError):  # Stuck in the pod's cgroup, this would hold up the pod's deletion.
        join_cgroups(job["cgroups"])
    heal = _Heal(job["targets"], set(job["dead"]))
    heal.run(read_job()["source"])


class _Heal:
    def __init__(self, targets: dict[str, str], dead: set[int]) -> None:
        self._dead = dead
        self._home = Namespace("self")
        self._failures: dict[str, str] = {}
        self._still_dead: set[int] = set()
        self._replaced = 0
        self._on_node = _survey_node(self._home, targets, dead)
        # Read now: once the node's dead mount goes, its slaves forget that they had a master.
        self._containers = self._survey_containers({uid: path for path, uid in targets.items()})

    def run(self, source: str) -> None:
        ours = self._dead | {mounts.mounted_device(source)}
        node = Swapper(self._home, self._dead, ours)
        for whole in (True, False):
            for target, dead in self._on_node.items():
                for mount in dead:
                    if (mount.root == "/") == whole:
                        self._swap(node, target, mount, source, mount.root, mounts.PRIVATE)
            for container in self._containers:
                if dead := [mount for mount in container.dead if (mount.root == "/") == whole]:
                    self._heal_container(container, dead, ours)
            self._report(subpaths_done=not whole)

    def _survey_containers(self, target_of: dict[str, str]) -> list[_Container]:
        seen = {os.readlink(f"/proc/{pid}/ns/mnt") for pid in ("self", 1)}
        host_root, containers = os.stat("/proc/1/root"), []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                name = os.readlink(f"/proc/{pid}/ns/mnt")
                if name in seen or not (uids := _pods_of(pid) & target_of.keys()):
                    continue
                with Namespace(pid, self._home) as namespace:
                    dead = [mount for mount in namespace.mounts() if mount.device in self._dead]
                    starting = os.path.samestat(os.fstat(namespace.root), host_root)
                seen.add(name)
                if starting:  # Before pivot_root its flags are not final; a `ro` could be lost.
                    self._still_dead.update(mount.device for mount in dead)
                else:
                    containers.append(_Container(pid, name, target_of[uids.pop()], dead))
            except (FileNotFoundError, ProcessLookupError):
                continue
            except PermissionError as error:  # The kernel also says this of one that has exited.
                with suppress(OSError):
                    for uid in _pods_of(pid) & target_of.keys():
                        self._fail(target_of[uid], read_mountinfo(pid), error)
        return containers

    def _heal_container(
        self, container: _Container, dead: list[Mount], ours: set[int | None]
    ) -> None:
        """From the pod's own healed mounts on the node, as its runtime did."""
        binds = {mount.root: mount.path for mount in self._on_node[container.target]}
        try:
            with Namespace(container.pid, self._home) as namespace:
                if namespace.name != container.namespace:
                    raise ProcessLookupError
                swapper = Swapper(namespace, self._dead, ours)
                for mount in dead:
                    bind = binds.get(mount.root)
                    origin, subtree = (bind, "/") if bind else (container.target, mount.root)
                    self._swap(swapper, container.target, mount, origin, subtree, _kind(mount))
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            # Others may live on in that namespace. The next run will see.
            self._still_dead.update(mount.device for mount in dead)

    def _swap(
        self, swapper: Swapper, target: str, old: Mount, origin: str, subtree: str, propagation: int
    ) -> None:
        try:
            self._replaced += swapper.replace(old, origin, subtree, propagation)
        except OSError as error:
            self._fail(target, [old], error)

    def _fail(self, target: str, table: list[Mount], error: OSError) -> None:
        for mount in table:
            if mount.device in self._dead:
                self._failures.setdefault(target, f"{mount.path}: {error.strerror}")
                self._still_dead.add(mount.device)

    def _report(self, *, subpaths_done: bool) -> None:
        failures, still_dead = dict(self._failures), set(self._still_dead)
        places = [*self._on_node.items(), *((c.target, c.dead) for c in self._containers)]
        for target, dead in () if subpaths_done else places:
            for mount in dead:
                if mount.root != "/":
                    failures.setdefault(target, "the store has not answered for its subPath")
                    still_dead.add(mount.device)
        report = {"replaced": self._replaced, "failures": failures, "still_dead": still_dead}
        sys.stdout.buffer.write(marshal.dumps(report))
        sys.stdout.flush()


def _survey_node(
    home: Namespace, targets: dict[str, str], dead: set[int]
) -> dict[str, list[Mount]]:
    """By target: the target itself and its pod's subPath binds, where they are dead."""
    found: dict[str, list[Mount]] = {}
    for mount in home.mounts():
        if mount.device in dead:
            pod_folder = mount.path.rpartition("/volume-subpaths/")[0]
            found.setdefault(pod_folder or mount.path, []).append(mount)
    return {
        target: found.get(target, []) + found.get(target.rpartition("/volumes/")[0], [])
        for target in targets
    }


def _pods_of(pid: str) -> set[str]:
    """More than one where a cluster runs inside another's pod."""
    with open(f"/proc/{pid}/cgroup", errors="replace") as file:
        return {uid.replace("_", "-") for uid in _POD_CGROUP.findall(file.read())}


def _kind(mount: Mount) -> int:
    return mounts.SHARED if mount.shared else mounts.SLAVE if mount.slave else mounts.PRIVATE

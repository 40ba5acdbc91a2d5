"""Swaps pods' earlier mounts of a volume for the new one, on the node and in their containers.

An earlier mount is called dead here, though after a replacement its daemon still serves. The
healer surveys while the new daemon starts, and acts when a second message arrives. Plain mounts of
the whole volume come first, because a subPath or an inner mount asks the store, which may be slow.
After each of those two rounds it reports what is still dead. Running it again finishes whatever an
interrupted run left.

An open namespace keeps all of that container's volumes mounted, disks included. So none is held
while waiting for the daemon or the store.
"""

import functools
import marshal
import os
import sys
from contextlib import suppress
from typing import NamedTuple

from agent.helpers import join_cgroups, read_job
from agent.helpers.healer.carry import Cargo
from agent.helpers.healer.inner import Inner, Nesting, in_pods_folder, requested_mounts
from agent.helpers.healer.namespace import Namespace, is_set_aside
from agent.helpers.healer.swap import Swapper
from agent.helpers.jobs import HealJob, HealReport, HealStart
from agent.linux import mounts
from agent.linux.mountinfo import Mount, read_mountinfo
from agent.linux.openfiles import Search
from agent.linux.proc import pods_of, processes_of

_MOST_PATHS = 1000


class _Outer(NamedTuple):
    mount: Mount
    inners: list[Inner]

    @property
    def is_plain(self) -> bool:
        return self.mount.root == "/" and not self.inners


class _Container(NamedTuple):
    pid: str
    namespace: str
    target: str
    dead: list[_Outer]
    unused: list[Mount]
    """Those that an earlier run set aside, and in which no process has a folder any more."""


def main() -> None:
    job: HealJob = read_job()
    with suppress(OSError):  # Stuck in the pod's cgroup, this would hold up the pod's deletion.
        join_cgroups(job["cgroups"])
    heal = _Heal(job["targets"], set(job["dead"]), job["inner"])
    start: HealStart = read_job()
    heal.run(start["source"])


class _Heal:
    def __init__(
        self, targets: dict[str, str], dead: set[int], remembered: dict[str, list[str]]
    ) -> None:
        self._dead = dead
        self._remembered = remembered
        self._home = Namespace("self")
        self._host_table = functools.cache(lambda: read_mountinfo(1))
        self._failures: dict[str, str] = {}
        self._still_dead: set[int] = set()
        self._replaced = 0
        self._left_to_tenants: dict[str, set[int]] = {}
        self._inner: dict[str, set[str]] = {}
        self._covered: dict[str, set[str]] = {}
        self._on_node = _survey_node(self._home, targets)
        # Read now: once the node's dead mount goes, its slaves forget that they had a master.
        self._containers = self._survey_containers({uid: path for path, uid in targets.items()})

    def run(self, source: str) -> None:
        ours = self._dead | {mounts.mounted_device(source)}
        node = Swapper(self._home, self._dead, ours)
        for plain in (True, False):
            for target, mount in self._dead_on_node():
                if (mount.root == "/") == plain:
                    try:
                        self._replaced += node.replace(mount, source, mount.root, mounts.PRIVATE)
                    except OSError as error:
                        self._fail(target, [mount], error)
            for container in self._containers:
                dead = [outer for outer in container.dead if outer.is_plain == plain]
                if dead or (plain and container.unused):
                    self._heal_container(container, dead, ours)
            self._report(all_done=not plain)

    def _dead_on_node(self) -> list[tuple[str, Mount]]:
        pairs = ((target, mount) for target, found in self._on_node.items() for mount in found)
        return [(target, mount) for target, mount in pairs if mount.device in self._dead]

    def _survey_containers(self, target_of: dict[str, str]) -> list[_Container]:
        seen = {os.readlink(f"/proc/{pid}/ns/mnt") for pid in ("self", 1)}
        host_root, containers = os.stat("/proc/1/root"), []
        for pid, uid in processes_of(target_of):
            target = target_of[uid]
            try:
                name = os.readlink(f"/proc/{pid}/ns/mnt")
                if name in seen:
                    continue
                with Namespace(pid, self._home) as namespace:
                    table, is_tenants = namespace.mounts(), namespace.is_tenants()
                    root = mounts.device_of(namespace.root)
                    starting = root == host_root.st_dev and os.path.samestat(
                        os.fstat(namespace.root), host_root
                    )
                devices = {mount.device for mount in table} & self._dead
                if starting:  # Before pivot_root its flags are not final; a `ro` could be lost.
                    self._still_dead |= devices
                elif devices and is_tenants:
                    # The kernel locks the flags of mounts that a user namespace inherits. A new
                    # mount would have no such lock, and its owner could make it writable.
                    self._nesting(pid, target, table)
                    self._left_to_tenants.setdefault(target, set()).update(devices)
                elif devices:
                    containers.append(
                        _Container(pid, name, target, *self._plan(pid, target, table))
                    )
                seen.add(name)
            except (FileNotFoundError, ProcessLookupError):
                continue
            except PermissionError as error:  # The kernel also says this of one that has exited.
                with suppress(OSError):
                    table = read_mountinfo(pid)
                    self._nesting(pid, target, table)
                    self._fail(target, table, error)
        return containers

    def _nesting(self, pid: str, target: str, table: list[Mount]) -> Nesting:
        """The mounts inside a container's dead mounts. They are also noted for the report."""
        outers = [m for m in table if m.device in self._dead]
        subtrees = {in_pods_folder(mount.path): mount.root for mount in self._on_node[target]}
        requested = requested_mounts(pid, self._host_table)
        nesting = Nesting(table, outers, requested, subtrees, self._remembered.get(target, ()))
        if paths := nesting.paths(leave_out=is_set_aside):
            self._inner.setdefault(target, set()).update(paths)
        if covered := nesting.covered():
            self._covered.setdefault(target, set()).update(covered)
        return nesting

    def _plan(self, pid: str, target: str, table: list[Mount]) -> tuple[list[_Outer], list[Mount]]:
        nesting, outers, unused = self._nesting(pid, target, table), [], []
        for mount in nesting.outermost():
            if not is_set_aside(mount):
                try:
                    outers.append(_Outer(mount, nesting.inside(mount, self._host_table)))
                except OSError as error:
                    self._fail(target, [mount], error)
            elif any(held.folder for held in Search(mount.device, pods_of(pid)).look()):
                self._still_dead.add(mount.device)
            else:
                unused.append(mount)
        return outers, unused

    def _heal_container(
        self, container: _Container, dead: list[_Outer], ours: set[int | None]
    ) -> None:
        """Replace a container's dead mounts from the pod's healed ones on the node.

        Its runtime bound them from there too.
        """
        target, ready = container.target, []
        binds = {m.root: m.path for m in self._on_node[target] if m.device in ours}
        for mount, inners in dead:
            bind = binds.get(mount.root)
            origin, subtree = (bind, "/") if bind else (target, mount.root)
            cargo = Cargo(self._home, inners, self._dead) if inners else None
            try:
                if cargo and mounts.mounted_device(origin) not in self._dead:
                    cargo.make_mount_points(origin, subtree)
                ready.append((mount, origin, subtree, cargo))
            except OSError as error:
                self._fail(target, [mount], error)
        try:
            with Namespace(container.pid, self._home) as namespace:
                if namespace.name != container.namespace:
                    raise ProcessLookupError
                while container.unused:
                    aside = container.unused.pop()
                    try:
                        namespace.discard(aside)
                    except OSError:
                        self._still_dead.add(aside.device)
                swapper = Swapper(namespace, self._dead, ours)
                for mount, origin, subtree, cargo in ready:
                    try:
                        kind = _kind(mount)
                        self._replaced += swapper.replace(mount, origin, subtree, kind, cargo)
                        if cargo:  # A mount with others inside it has only been set aside.
                            self._still_dead.add(mount.device)
                    except OSError as error:
                        self._fail(target, [mount], error)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            # Others may live on in that namespace. The next run will see.
            self._still_dead.update(outer.mount.device for outer in dead)

    def _fail(self, target: str, table: list[Mount], error: OSError) -> None:
        for mount in table:
            if mount.device in self._dead:
                self._failures.setdefault(target, f"{mount.path}: {error.strerror}")
                self._still_dead.add(mount.device)

    def _report(self, *, all_done: bool) -> None:
        failures, still_dead = dict(self._failures), set(self._still_dead)
        waiting = [(target, m) for target, m in self._dead_on_node() if m.root != "/"]
        waiting += [(c.target, o.mount) for c in self._containers for o in c.dead if not o.is_plain]
        for target, mount in () if all_done else waiting:
            failures.setdefault(target, "the store has not answered for a subPath or inner mount")
            still_dead.add(mount.device)
        report: HealReport = {
            "replaced": self._replaced,
            "failures": failures,
            "still_dead": still_dead,
            "left_to_tenants": self._left_to_tenants,
            "inner": {target: sorted(paths)[:_MOST_PATHS] for target, paths in self._inner.items()},
            "covered": {
                target: list(paths) if len(paths) <= _MOST_PATHS else ["/"]
                for target, paths in self._covered.items()
            },
        }
        sys.stdout.buffer.write(marshal.dumps(dict(report)))
        sys.stdout.flush()


def _survey_node(home: Namespace, targets: dict[str, str]) -> dict[str, list[Mount]]:
    """The node's FUSE mounts for each target: its own, and its pod's subPath binds."""
    found: dict[str, list[Mount]] = {}
    for mount in home.mounts():
        if mount.fstype.startswith("fuse"):
            pod_folder = mount.path.rpartition("/volume-subpaths/")[0]
            found.setdefault(pod_folder or mount.path, []).append(mount)
    return {
        target: found.get(target, []) + found.get(target.rpartition("/volumes/")[0], [])
        for target in targets
    }


def _kind(mount: Mount) -> int:
    return mounts.SHARED if mount.shared else mounts.SLAVE if mount.slave else mounts.PRIVATE

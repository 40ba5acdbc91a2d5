"""Swaps pods' dead mounts for live ones: targets first, then subPath binds, then containers.

It surveys while the new daemon starts, acts when a second message arrives, and answers with what
is still dead. Running it again finishes whatever an interrupted run left.
"""

import errno
import marshal
import os
import re
import resource
import sys
from contextlib import suppress
from typing import NamedTuple

from agent.host import mounts
from agent.host.helpers import join_cgroups, read_job
from agent.host.mountinfo import Mount, is_within
from agent.host.mounts import closing
from agent.host.namespace import Namespace, open_beneath

_POD_CGROUP = re.compile(r"pod([0-9a-f][0-9a-f_-]{30,34}[0-9a-f])")


class _Place(NamedTuple):
    """A namespace, and the dead mounts of one pod in it."""

    namespace: Namespace
    target: str
    dead: list[Mount]
    in_container: bool


def main() -> None:
    job = read_job()
    with suppress(OSError):  # Stuck in the pod's cgroup, this would hold up the pod's deletion.
        join_cgroups(job["cgroups"])
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    dead = set(job["dead"])
    home = Namespace("self")
    # Containers are read now: once the host's dead mount goes, its slaves forget their master.
    containers, still_dead = _survey_containers(home, job["targets"], dead)
    places = [*_survey_host(home, job["targets"], dead), *containers]
    source = read_job()["source"]

    ours = dead | {mounts.mounted_device(source)}
    tables: dict[Namespace, dict[int, Mount]] = {}
    failures, replaced = {}, 0
    for place in places:
        for mount in place.dead:
            try:
                replaced += _replace(place, mount, source, dead, ours, tables)
            except OSError as error:
                failures[place.target] = f"{mount.path}: {error.strerror}"
                still_dead.add(mount.device)
    answer = {"replaced": replaced, "failures": failures, "still_dead": still_dead}
    sys.stdout.buffer.write(marshal.dumps(answer))


def _survey_host(home: Namespace, targets: dict[str, str], dead: set[int]) -> list[_Place]:
    found = [mount for mount in home.mounts() if mount.device in dead]
    places = []
    for target, pod_uid in targets.items():
        subpaths = f"{target.rpartition('/volumes/')[0]}/volume-subpaths"
        own = [m for m in found if m.path == target]
        own += [m for m in found if pod_uid and is_within(m.path, subpaths)]
        places.append(_Place(home, target, own, in_container=False))
    return places


def _survey_containers(
    home: Namespace, targets: dict[str, str], dead: set[int]
) -> tuple[list[_Place], set[int]]:
    """The pods' namespaces, and the dead devices in those that a runtime is still setting up."""
    target_of = {uid: target for target, uid in targets.items()}
    seen = {os.readlink(f"/proc/{pid}/ns/mnt") for pid in ("self", 1)}
    host_root = os.stat("/proc/1/root")
    places: list[_Place] = []
    later: set[int] = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            name = os.readlink(f"/proc/{pid}/ns/mnt")
            if name in seen or not (uids := _pods_of(pid) & target_of.keys()):
                continue
            namespace = Namespace(pid, home)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
        seen.add(name)
        found = [mount for mount in namespace.mounts() if mount.device in dead]
        if os.path.samestat(os.fstat(namespace.root), host_root):
            # Before pivot_root its flags are not final, and copying them could lose a `ro`.
            later.update(mount.device for mount in found)
        else:
            places.append(_Place(namespace, target_of[uids.pop()], found, in_container=True))
    return places, later


def _pods_of(pid: str) -> set[str]:
    """More than one where a cluster runs inside another's pod."""
    with open(f"/proc/{pid}/cgroup", errors="replace") as file:
        return {uid.replace("_", "-") for uid in _POD_CGROUP.findall(file.read())}


def _replace(
    place: _Place,
    old: Mount,
    source: str,
    dead: set[int],
    ours: set[int | None],
    tables: dict[Namespace, dict[int, Mount]],
) -> bool:
    """Returns whether there was still a dead mount on top at `old.path`."""
    namespace = place.namespace
    table = tables.get(namespace) or {m.id: m for m in namespace.mounts()}
    tables[namespace] = table
    if any(m.parent == old.id and m.path != old.path for m in table.values()):
        raise OSError(errno.EBUSY, "another mount is inside it, and would be lost")
    parent = table.get(old.parent)
    if parent and parent.device in dead and parent.path != old.path:
        raise OSError(errno.EBUSY, "it is inside another mount of this volume")

    replaced = False
    while True:
        with closing(open_beneath(namespace.root, old.path)) as top:
            if mounts.device_of(top) not in dead:
                return replaced
            top_id = mounts.mount_id(top)
            if replaced or top_id not in table:
                table = tables[namespace] = {m.id: m for m in namespace.mounts()}
            mount = table.get(top_id)
            below = table.get(mount.parent) if mount else None
            if mount is None or below is None or mount.path != old.path:
                raise OSError(errno.EAGAIN, "it moved during the heal")
            # After an interrupted swap its replacement is already beneath it.
            if not (below.path == mount.path and below.device in ours):
                propagation = _propagation(old) if place.in_container else mounts.PRIVATE
                origin = source if propagation == mounts.PRIVATE else place.target
                with closing(_clone(origin, mount, top, propagation, dead)) as tree:
                    namespace.put_beneath(tree, top, mount, below)
                namespace.detach(top)
                if place.in_container:
                    with closing(open_beneath(namespace.root, old.path)) as new:
                        if mounts.device_of(new) in ours:
                            namespace.set_propagation(new, propagation)
            else:
                namespace.detach(top)
        replaced = True


def _propagation(mount: Mount) -> int:
    return mounts.SHARED if mount.shared else mounts.SLAVE if mount.slave else mounts.PRIVATE


def _clone(origin: str, old: Mount, top: int, propagation: int, dead: set[int]) -> int:
    """The same subtree of the live mount. A folder with no objects left is made again."""
    with closing(os.open(origin, os.O_PATH | os.O_NOFOLLOW)) as root:
        if mounts.mounted_device(origin) in (None, *dead):
            raise OSError(errno.ENOTCONN, "the pod's mount on the node is not healed")
        was_folder = mounts.is_folder(top)
        try:
            subtree = open_beneath(root, old.root, create=was_folder)
        except OSError as error:
            raise OSError(error.errno, f"cannot open its subPath ({error.strerror})") from error
    with closing(subtree):
        if mounts.is_folder(subtree) != was_folder:
            raise OSError(errno.ENOTDIR, "its subPath has changed between file and folder")
        return mounts.clone(subtree, read_only=old.read_only, propagation=propagation)

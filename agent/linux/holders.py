"""Which mounts and processes keep a file system or a block device busy, from one walk of /proc.

Files on FUSE and network mounts are recognised by their mount's ID and are never touched.
Command lines are not read, because they can hold secrets and what is found goes into Events.
"""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent.linux import proc, syscalls
from agent.linux.mountinfo import Mount, is_within, read_mountinfo

_LOCAL_TYPES = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "overlay", "tmpfs", "devtmpfs", "ramfs", "rootfs"}
)
_ROUNDS = 20


class Subtree(NamedTuple):
    """A folder of a file system. With root `/` it also stands for that block device."""

    device: int
    root: str = "/"


class VolumeUser(NamedTuple):
    how: str
    """`open`, `cwd`, `root`, `mapped`, `host mount`, `private mount` or `propagated mount`."""
    path: str
    pid: int
    command: str
    pod_uid: str | None


@dataclass
class Scan:
    holders: dict[Subtree, list[VolumeUser]] = field(default_factory=lambda: defaultdict(list))
    gaps: list[str] = field(default_factory=list)
    """What could not be read. With any, an empty `holders` proves nothing."""


def find_holders(wanted: Collection[Subtree]) -> Scan:
    """Find the mounts and processes that hold any of `wanted`.

    It can block on a process that is stuck in the kernel, so give it a deadline.
    """
    return _Walk(wanted).run()


class _Walk:
    def __init__(self, wanted: Collection[Subtree]) -> None:
        self._wanted: dict[int, list[Subtree]] = defaultdict(list)
        for subtree in set(wanted):
            self._wanted[subtree.device].append(subtree)
        self._scan = Scan()
        # Only the mounts that are wanted or must not be touched: by ID, and by view and path.
        self._by_id: dict[int, Mount] = {}
        self._views: dict[tuple[str, str], dict[str, Mount]] = {}

    def run(self) -> Scan:
        """Visit processes until none is new, since one can pass a file to a child and exit."""
        seen: set[int] = set()
        for _ in range(_ROUNDS):
            new = set(map(int, proc.process_ids())) - seen
            if not new:
                return self._scan
            self._visit(sorted(new))
            seen |= new
        self._scan.gaps.append("processes start faster than they can be read")
        return self._scan

    def _visit(self, pids: list[int]) -> None:
        processes = []
        for pid in pids:
            with self._reading(pid):
                processes += [(pid, task, self._view(pid, task)) for task in self._tasks(pid)]
        for pid, task, view in processes:
            for search in (self._descriptors, self._folders, self._mappings):
                with self._reading(pid):
                    search(pid, task, view)

    @contextmanager
    def _reading(self, pid: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not _is_gone(error):
                self._scan.gaps.append(f"process {pid}: {error.strerror}")

    def _tasks(self, pid: int) -> list[str]:
        """A thread for each descriptor table. The first thread may have exited, or unshared."""
        chosen: list[int] = []
        for tid in sorted(map(int, os.listdir(f"/proc/{pid}/task"))):
            if not any(syscalls.share_descriptors(tid, other) for other in chosen[:2]):
                chosen.append(tid)
        return [str(tid) for tid in chosen]

    def _view(self, pid: int, task: str) -> dict[str, Mount]:
        """The mounts that a task sees.

        Each namespace is read once, or once for each chroot in it.
        """
        with self._reading(pid):
            key = os.readlink(f"/proc/{task}/ns/mnt"), os.readlink(f"/proc/{task}/root")
            if key not in self._views:
                self._views[key] = self._read_view(pid, task)
            return self._views[key]
        return {}

    def _read_view(self, pid: int, task: str) -> dict[str, Mount]:
        view = {}
        for mount in read_mountinfo(task):
            matches = self._matches(mount)
            if mount.id not in self._by_id:
                linked = "propagated mount" if mount.slave or mount.shared else "private mount"
                self._found(matches, "host mount" if pid == 1 else linked, mount.path, pid)
            if matches or mount.fstype not in _LOCAL_TYPES:
                view[mount.path] = self._by_id[mount.id] = mount
        return view

    def _descriptors(self, pid: int, task: str, view: dict[str, Mount]) -> None:
        for link in proc.descriptors(task):
            with self._reading(pid):
                path = os.readlink(link)
                if path.startswith("/"):  # Not a socket, a pipe or the like.
                    mount = self._by_id.get(proc.descriptor_field(link, b"mnt_id") or -1)
                    self._found(self._behind(link, mount), "open", path, pid)

    def _folders(self, pid: int, task: str, view: dict[str, Mount]) -> None:
        for how in ("cwd", "root"):
            path = folder = os.readlink(f"/proc/{task}/{how}")
            while folder not in view and folder != os.path.dirname(folder):
                folder = os.path.dirname(folder)
            self._found(self._behind(f"/proc/{task}/{how}", view.get(folder)), how, path, pid)

    def _mappings(self, pid: int, task: str, view: dict[str, Mount]) -> None:
        """Note the wanted files that a task has mapped, since a mapping outlives its descriptor.

        A device's mapping names only its node, so that is looked up.
        """
        for file in {(each.device, each.path): each for each in proc.mapped_files(task)}.values():
            devices = [file.device]
            if file.path.startswith("/dev/") and not file.path.startswith("/dev/shm/"):
                with self._reading(pid):
                    devices = _devices_of(file.link)
            self._found(self._whole(devices), "mapped", file.path, pid)

    def _behind(self, link: str, mount: Mount | None) -> list[Subtree]:
        """The wanted subtrees that an open file holds.

        A file on no known mount may be on one that was lazily unmounted.
        """
        if mount is None:
            return self._whole(_devices_of(link))
        if mount.fstype in _LOCAL_TYPES:
            return list({*self._matches(mount), *self._whole(_devices_of(link))})
        return self._matches(mount)

    def _matches(self, mount: Mount) -> list[Subtree]:
        return [s for s in self._wanted.get(mount.device, ()) if is_within(mount.root, s.root)]

    def _whole(self, devices: list[int]) -> list[Subtree]:
        return [s for device in devices for s in self._wanted.get(device, ()) if s.root == "/"]

    def _found(self, subtrees: list[Subtree], how: str, path: str, pid: int) -> None:
        if not subtrees:
            return
        command, pod = "?", None
        with suppress(OSError):
            command = Path(f"/proc/{pid}/comm").read_text(errors="replace").rstrip("\n")
            pod = min(proc.pods_of(str(pid)) - proc.pods_of("1"), default=None)
        holder = VolumeUser(how, path, pid, command, pod)
        for subtree in subtrees:
            self._scan.holders[subtree].append(holder)


def _is_gone(error: OSError) -> bool:
    """Whether the error means that the process or descriptor ended during the walk.

    A zombie's mountinfo gives EINVAL.
    """
    zombie = error.errno == errno.EINVAL and str(error.filename).endswith("/mountinfo")
    return zombie or error.errno in (errno.ENOENT, errno.ESRCH)


def _devices_of(link: str) -> list[int]:
    """The file's file system and, for a block device, that device, from cached attributes only."""
    found = syscalls.statx(syscalls.AT_FDCWD, link, syscalls.AT_STATX_DONT_SYNC, 0)
    home = os.makedev(found.major, found.minor)
    if not stat.S_ISBLK(found.mode):
        return [home]
    return [home, os.makedev(found.rdev_major, found.rdev_minor)]

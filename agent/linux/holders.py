"""Which mounts and processes keep a file system or a block device busy, from one walk of /proc.

Files on FUSE and network mounts are recognised by their mount's ID and are never touched.
Command lines are not read, because they can hold secrets and what is found goes into Events.
"""

import errno
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent.linux import syscalls
from agent.linux.mountinfo import Mount, is_within, read_mountinfo

_LOCAL_TYPES = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "overlay", "tmpfs", "devtmpfs", "ramfs", "rootfs"}
)
_MOUNT_ID = re.compile(rb"^mnt_id:\s*(\d+)", re.MULTILINE)
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
_ROUNDS = 20


class Subtree(NamedTuple):
    """A folder of a file system. With root `/` it also stands for that block device."""

    device: int
    root: str = "/"


class Holder(NamedTuple):
    how: str
    """`open`, `cwd`, `root`, `mapped`, `host mount`, `private mount` or `propagated mount`."""
    path: str
    pid: int
    command: str
    pod_uid: str | None


@dataclass
class Scan:
    holders: dict[Subtree, list[Holder]] = field(default_factory=lambda: defaultdict(list))
    gaps: list[str] = field(default_factory=list)
    """What could not be read. With any, an empty `holders` proves nothing."""


def find_holders(wanted: Collection[Subtree], proc: str = "/proc") -> Scan:
    """Find the mounts and processes that hold any of `wanted`.

    It can block on a process that is stuck in the kernel, so give it a deadline.
    """
    return _Walk(wanted, proc).run()


class _Walk:
    def __init__(self, wanted: Collection[Subtree], proc: str) -> None:
        self._proc = proc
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
            new = {int(name) for name in os.listdir(self._proc) if name.isdecimal()} - seen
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
        for tid in sorted(map(int, os.listdir(f"{self._proc}/{pid}/task"))):
            if not any(syscalls.share_descriptors(tid, other) for other in chosen[:2]):
                chosen.append(tid)
        return [f"{self._proc}/{pid}/task/{tid}" for tid in chosen]

    def _view(self, pid: int, task: str) -> dict[str, Mount]:
        """The mounts that a task sees.

        Each namespace is read once, or once for each chroot in it.
        """
        with self._reading(pid):
            key = os.readlink(f"{task}/ns/mnt"), os.readlink(f"{task}/root")
            if key not in self._views:
                self._views[key] = self._read_view(pid, task)
            return self._views[key]
        return {}

    def _read_view(self, pid: int, task: str) -> dict[str, Mount]:
        view = {}
        folder, tid = os.path.split(task)
        for mount in read_mountinfo(tid, folder):
            matches = self._matches(mount)
            if mount.id not in self._by_id:
                linked = "propagated mount" if mount.slave or mount.shared else "private mount"
                self._found(matches, "host mount" if pid == 1 else linked, mount.path, pid)
            if matches or mount.fstype not in _LOCAL_TYPES:
                view[mount.path] = self._by_id[mount.id] = mount
        return view

    def _descriptors(self, pid: int, task: str, view: dict[str, Mount]) -> None:
        for number in os.listdir(f"{task}/fd"):
            with self._reading(pid):
                link = f"{task}/fd/{number}"
                path = os.readlink(link)
                if path.startswith("/"):  # Not a socket, a pipe or the like.
                    with open(f"{task}/fdinfo/{number}", "rb", buffering=0) as file:
                        match = _MOUNT_ID.search(file.read(256))
                    mount = self._by_id.get(int(match[1])) if match else None
                    self._found(self._behind(link, mount), "open", path, pid)

    def _folders(self, pid: int, task: str, view: dict[str, Mount]) -> None:
        for how in ("cwd", "root"):
            path = folder = os.readlink(f"{task}/{how}")
            while folder not in view and folder != os.path.dirname(folder):
                folder = os.path.dirname(folder)
            self._found(self._behind(f"{task}/{how}", view.get(folder)), how, path, pid)

    def _mappings(self, pid: int, task: str, view: dict[str, Mount]) -> None:
        """Note the wanted files that a task has mapped, since a mapping outlives its descriptor.

        A device's mapping names only its node, so that is looked up.
        """
        with open(f"{task}/maps", "rb") as file:
            lines = (line.rstrip(b"\n").split(maxsplit=5) for line in file)
            files = {(fields[3], fields[5]): fields[0] for fields in lines if len(fields) == 6}
        for (numbers, name), addresses in files.items():
            major, minor = numbers.split(b":")
            devices = [os.makedev(int(major, 16), int(minor, 16))]
            if name.startswith(b"/dev/") and not name.startswith(b"/dev/shm/"):
                span = "-".join(f"{int(end, 16):x}" for end in addresses.split(b"-"))
                with self._reading(pid):
                    devices = _devices_of(f"{self._proc}/{pid}/map_files/{span}")
            self._found(self._whole(devices), "mapped", os.fsdecode(name), pid)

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
            command = Path(f"{self._proc}/{pid}/comm").read_text(errors="replace").rstrip("\n")
            pod = _POD_UID.search(Path(f"{self._proc}/{pid}/cgroup").read_text(errors="replace"))
        holder = Holder(how, path, pid, command, pod[1].replace("_", "-") if pod else None)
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

"""What processes hold on one FUSE file system. Looking sends it no request, so it may be dead.

Helper processes import this, so it imports little.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from agent.host import syscalls as linux

_POD_CGROUP = re.compile(rb"pod([0-9a-f][0-9a-f_-]{30,34}[0-9a-f])")


class Held(NamedTuple):
    """An open file or folder, a mapping or a working directory."""

    pid: str
    pod_uid: str
    """Empty for a process of the node itself."""
    handle: bytes
    """For `syscalls.open_handle`."""
    writing: bool
    folder: bool


def pods_of(pid: str) -> set[str]:
    """The UIDs in a process's cgroup path. More than one where a cluster runs inside a pod."""
    groups = _read(f"/proc/{pid}/cgroup")
    return {uid.decode().replace("_", "-") for uid in set(_POD_CGROUP.findall(groups))}


class Search:
    """Finds what the processes of `pods` hold and, with `node`, those that are in no pod."""

    def __init__(self, device: int, pods: Collection[str], *, node: bool = True) -> None:
        self._device = device
        self._pods = pods
        self._node = node
        self._the_nodes = pods_of("1")
        self._ruled_out: set[str] = set()

    def look(self) -> list[Held]:
        """Look now. A later look is quick: it skips the strangers that held nothing before."""
        found: list[Held] = []
        for pid in os.listdir("/proc"):
            if pid.isdigit() and pid not in self._ruled_out:
                with suppress(OSError):  # It has exited.
                    self._visit(pid, found)
        return found

    def writers(self) -> set[str]:
        """The UIDs of the pods that have a file open for writing now. Empty text is the node."""
        return {held.pod_uid for held in self.look() if held.writing}

    def _visit(self, pid: str, found: list[Held]) -> None:
        uids, before = pods_of(pid) - self._the_nodes, len(found)
        uid = next((uid for uid in uids if uid in self._pods), "")
        if uid or (self._node and not uids):
            for link in _links(pid, self._device):
                if held := _look(link, self._device, pid, uid):
                    found.append(held)
        if not uid and len(found) == before:
            self._ruled_out.add(pid)


def _read(path: str) -> bytes:
    """A file's bytes. This runs for every process, so it makes no file object."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
    finally:
        os.close(fd)


def _links(pid: str, device: int) -> Iterator[str]:
    folder = f"/proc/{pid}"
    yield from (f"{folder}/cwd", f"{folder}/root")
    yield from (f"{folder}/fd/{number}" for number in os.listdir(f"{folder}/fd"))
    maps = _read(f"{folder}/maps")
    wanted = b"%02x:%02x" % (os.major(device), os.minor(device))
    for line in maps.splitlines() if b" %s " % wanted in maps else ():
        span, _, _, numbers, _ = line.split(maxsplit=4)
        if numbers == wanted:
            start, end = (int(address, 16) for address in span.split(b"-"))
            yield f"{folder}/map_files/{start:x}-{end:x}"


def _look(link: str, device: int, pid: str, uid: str) -> Held | None:
    if linux.cached_device(link) != device:
        return None
    try:
        fd = os.open(link, os.O_PATH)
    except OSError:
        return None
    try:
        info = linux.statx(fd, "", linux.AT_EMPTY_PATH | linux.AT_STATX_DONT_SYNC, 0)
        if os.makedev(info.major, info.minor) != device:  # The number has been reused.
            return None
        folder = stat.S_ISDIR(info.mode)
        # The link's own mode tells how the file was opened.
        writing = not folder and bool(os.lstat(link).st_mode & stat.S_IWUSR)
        return Held(pid, uid, linux.file_handle(fd), writing, folder)
    except OSError:
        return None
    finally:
        os.close(fd)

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

_POD_CGROUP = re.compile(r"pod([0-9a-f][0-9a-f_-]{30,34}[0-9a-f])")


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
    with open(f"/proc/{pid}/cgroup", errors="replace") as file:
        return {uid.replace("_", "-") for uid in _POD_CGROUP.findall(file.read())}


def find_held(
    device: int, pods: Collection[str], outside: Collection[str] | None = None
) -> list[Held]:
    """Look at the processes of `pods`, and at those in no pod, or only the `outside` ones."""
    found: list[Held] = []
    the_nodes = pods_of("1")
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # It has exited.
            uids = pods_of(pid) - the_nodes
            uid = next((uid for uid in uids if uid in pods), "")
            if uid or (not uids and (outside is None or pid in outside)):
                for link in _links(pid, device):
                    if held := _look(link, device, pid, uid):
                        found.append(held)
    return found


def _links(pid: str, device: int) -> Iterator[str]:
    folder = f"/proc/{pid}"
    yield from (f"{folder}/cwd", f"{folder}/root")
    yield from (f"{folder}/fd/{number}" for number in os.listdir(f"{folder}/fd"))
    with open(f"{folder}/maps", "rb") as file:
        maps = file.read()
    wanted = b"%02x:%02x" % (os.major(device), os.minor(device))
    for line in maps.splitlines() if b" %s " % wanted in maps else ():
        span, _, _, numbers, _ = line.split(maxsplit=4)
        if numbers == wanted:
            start, end = (int(address, 16) for address in span.split(b"-"))
            yield f"{folder}/map_files/{start:x}-{end:x}"


def _look(link: str, device: int, pid: str, uid: str) -> Held | None:
    try:
        fd = os.open(link, os.O_PATH)
    except OSError:
        return None
    try:
        info = linux.statx(fd, "", linux.AT_EMPTY_PATH | linux.AT_STATX_DONT_SYNC, 0)
        if os.makedev(info.major, info.minor) != device:
            return None
        folder = stat.S_ISDIR(info.mode)
        # The link's own mode tells how the file was opened.
        writing = not folder and bool(os.lstat(link).st_mode & stat.S_IWUSR)
        return Held(pid, uid, linux.file_handle(fd), writing, folder)
    except OSError:
        return None
    finally:
        os.close(fd)

"""The one way to walk /proc: the node's processes, their pods, and the files that they refer to.

None of this touches those files, so they may be on a dead mount. Helpers import this, so it
imports little.
"""

import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_POD_CGROUP = re.compile(rb"pod([0-9a-f][0-9a-f_-]{30,34}[0-9a-f])")


class MappedFile(NamedTuple):
    device: int
    path: str
    """As its process sees it."""
    link: str
    """Its link under /proc, which leads to the file even if that has no name any more."""


def process_ids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdecimal()]


def pods_of(pid: str) -> set[str]:
    """The UIDs in a process's cgroup path. More than one where a cluster runs inside a pod."""
    groups = read(f"/proc/{pid}/cgroup")
    return {uid.decode().replace("_", "-") for uid in set(_POD_CGROUP.findall(groups))}


def processes_of(pods: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each process of these pods, with its pod's UID."""
    for pid in process_ids():
        try:
            uids = pods_of(pid)
        except (FileNotFoundError, ProcessLookupError):
            continue
        if uid := next((uid for uid in uids if uid in pods), None):
            yield pid, uid


def descriptors(thread: str) -> list[str]:
    """The links to all that a thread has open."""
    return [f"/proc/{thread}/fd/{number}" for number in os.listdir(f"/proc/{thread}/fd")]


def descriptor_field(link: str, name: bytes) -> int | None:
    """A number that the kernel shows for one of `descriptors`, such as `pos` or `mnt_id`."""
    match = re.search(rb"(?m)^%s:\s*(\d+)" % name, read(link.replace("/fd/", "/fdinfo/")))
    return int(match[1]) if match else None


def mapped_files(thread: str, only_on: int | None = None) -> Iterator[MappedFile]:
    """Each mapping of a file, which outlives the file's descriptor. `only_on` is a device."""
    maps = read(f"/proc/{thread}/maps")
    mark = b"" if only_on is None else b" %02x:%02x " % (os.major(only_on), os.minor(only_on))
    for line in maps.splitlines() if mark in maps else ():
        if mark in line and len(fields := line.split(maxsplit=5)) == 6:
            device = os.makedev(*(int(number, 16) for number in fields[3].split(b":")))
            start, end = (int(address, 16) for address in fields[0].split(b"-"))
            if only_on in (None, device):
                link = f"/proc/{thread}/map_files/{start:x}-{end:x}"
                yield MappedFile(device, os.fsdecode(fields[5]), link)


def read(path: str) -> bytes:
    """A file's bytes. This runs for every process, so it makes no file object."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
    finally:
        os.close(fd)

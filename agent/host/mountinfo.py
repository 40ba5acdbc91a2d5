"""The kernel's mount table. Reading it never touches a mounted file system."""

import os
import re
from typing import NamedTuple

_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")
_DELETED = "//deleted"
_FLAGS = {b"ro": 1, b"nosuid": 2, b"nodev": 4, b"noexec": 8}


class Mount(NamedTuple):
    """One line of the mount table. It is no dataclass, because short-lived helpers import it."""

    id: int
    parent: int
    device: int
    """As in `st_dev`."""
    root: str
    """The subtree of the file system that is mounted here."""
    deleted: bool
    """The subtree has been removed since it was mounted."""
    path: str
    read_only: bool
    shared: bool
    slave: bool
    fstype: str
    source: str
    super_options: str
    flags: int = 0
    """Its restrictions, as MS_RDONLY, MS_NOSUID, MS_NODEV and MS_NOEXEC."""


def _text(field: bytes) -> str:
    if b"\\" in field:
        field = _ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field)
    return os.fsdecode(field)


def parse_mountinfo(data: bytes) -> list[Mount]:
    mounts = []
    for line in data.split(b"\n"):
        if not line:
            continue
        fields = line.split(b" ")
        separator = fields.index(b"-", 6)
        tags = {tag.partition(b":")[0] for tag in fields[6:separator]}
        major, minor = fields[2].split(b":")
        root, options = _text(fields[3]), fields[5].split(b",")
        mounts.append(
            Mount(
                id=int(fields[0]),
                parent=int(fields[1]),
                device=os.makedev(int(major), int(minor)),
                root=root.removesuffix(_DELETED),
                deleted=root.endswith(_DELETED),
                path=_text(fields[4]),
                read_only=b"ro" in options,
                shared=b"shared" in tags,
                slave=b"master" in tags,
                fstype=_text(fields[separator + 1]),
                source=_text(fields[separator + 2]),
                super_options=_text(fields[separator + 3]),
                flags=sum(_FLAGS.get(option, 0) for option in options),
            )
        )
    return mounts


def read_mountinfo(pid: int | str = "self", proc: str = "/proc") -> list[Mount]:
    with open(f"{proc}/{pid}/mountinfo", "rb") as file:
        return parse_mountinfo(file.read())


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def mount_holding(mounts: list[Mount], path: str) -> Mount | None:
    """The mount that `path`, which must be free of symlinks, lives on."""
    holders = [mount for mount in reversed(mounts) if is_within(path, mount.path)]
    return max(holders, key=lambda mount: len(mount.path), default=None)

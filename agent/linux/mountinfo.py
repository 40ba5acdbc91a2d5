"""The kernel's mount table. Reading it never touches a mounted file system."""

import os
import re
from typing import NamedTuple

_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")
_DELETED = "//deleted"
_FLAGS = {"ro": 1, "nosuid": 2, "nodev": 4, "noexec": 8}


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
    peers: str = ""
    """If it is shared, the ID of the mounts that it exchanges events with."""


def _unescaped(field: str) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), os.fsencode(field)))


def parse_mountinfo(data: bytes) -> list[Mount]:
    mounts, flags_of = [], dict[str, int]()
    for line in filter(None, os.fsdecode(data).split("\n")):
        fields = line.split(" ")
        separator = fields.index("-", 6)
        tags = " ".join(fields[6:separator])
        if "\\" in line:
            fields = [_unescaped(field) for field in fields]
        number, parent, device, root, path, options = fields[:6]
        major, minor = device.split(":")
        if (flags := flags_of.get(options)) is None:
            flags = flags_of[options] = sum(_FLAGS.get(name, 0) for name in options.split(","))
        mounts.append(
            Mount(
                id=int(number),
                parent=int(parent),
                device=os.makedev(int(major), int(minor)),
                root=root.removesuffix(_DELETED),
                deleted=root.endswith(_DELETED),
                path=path,
                read_only=bool(flags & _FLAGS["ro"]),
                shared="shared:" in tags,
                slave="master:" in tags,
                fstype=fields[separator + 1],
                source=fields[separator + 2],
                super_options=fields[separator + 3],
                flags=flags,
                peers=tags.partition("shared:")[2].partition(" ")[0],
            )
        )
    return mounts


def read_mountinfo(pid: int | str = "self") -> list[Mount]:
    with open(f"/proc/{pid}/mountinfo", "rb") as file:
        return parse_mountinfo(file.read())


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def mount_holding(mounts: list[Mount], path: str) -> Mount | None:
    """The mount that `path`, which must be free of symlinks, lives on."""
    holders = [mount for mount in reversed(mounts) if is_within(path, mount.path)]
    return max(holders, key=lambda mount: len(mount.path), default=None)

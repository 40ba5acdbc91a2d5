"""The numbers of the kernel's FUSE protocol, and all that is sent to the kernel.

A library would not do: each one starts a connection with INIT, and a relay joins one midway.
"""

import fcntl
import os
import stat
import struct
from collections.abc import Iterable
from typing import NamedTuple

LOOKUP, FORGET, GETATTR, SETATTR, READLINK = 1, 2, 3, 4, 5
SYMLINK, MKNOD, MKDIR, UNLINK, RMDIR, RENAME, LINK = 6, 8, 9, 10, 11, 12, 13
OPEN, READ, WRITE, STATFS, RELEASE, FSYNC = 14, 15, 16, 17, 18, 20
FLUSH, INIT, OPENDIR, READDIR, RELEASEDIR, FSYNCDIR, ACCESS = 25, 26, 27, 28, 29, 30, 34
CREATE, INTERRUPT, BATCH_FORGET, READDIRPLUS, RENAME2 = 35, 36, 42, 44, 45

# What a SETATTR changes.
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME = 1, 2, 4, 8, 16, 32
SET_HANDLE, SET_MTIME_NOW = 64, 256

# What INIT can agree on.
CAN_TRUNCATE_IN_OPEN, CAN_WRITE_BIG, CAN_READDIRPLUS = 1 << 3, 1 << 5, 1 << 13
CAN_READ_ASYNC, CAN_CHOOSE_READDIRPLUS = 1 << 0, 1 << 14
CAN_LOOK_UP_IN_PARALLEL, CAN_SET_MAX_PAGES = 1 << 18, 1 << 22

ROOT = 1
NOTIFY_RESEND = 7
RESENT = 1 << 63
"""This bit is added to the ID of a request that the kernel sends again."""

_OUT = struct.Struct("<IiQ")
_ATTR = struct.Struct("<3Q3q10I")
_ENTRY = struct.Struct("<4Q8x")
_CLONE = 0x8004E500
_HANDLE_TYPE = 0x81


class Attributes(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    mode: int
    uid: int
    gid: int

    @classmethod
    def of(cls, found: os.stat_result, inode: int) -> "Attributes":
        return cls(
            inode, found.st_size, found.st_mtime_ns, found.st_mode, found.st_uid, found.st_gid
        )

    def describe_the_same(self, found: os.stat_result) -> bool:
        """Whether `found` may be the same object. Some of S3's answers have only whole seconds."""
        if stat.S_ISDIR(self.mode) or stat.S_ISDIR(found.st_mode):
            return stat.S_ISDIR(self.mode) and stat.S_ISDIR(found.st_mode)
        (ours, our_part), (theirs, their_part) = (
            divmod(time, 10**9) for time in (self.mtime_ns, found.st_mtime_ns)
        )
        same_part = our_part == their_part or not our_part or not their_part
        return self.size == found.st_size and ours == theirs and same_part

    def pack(self) -> bytes:
        seconds, part = divmod(self.mtime_ns, 10**9)
        times = (seconds,) * 3 + (part,) * 3
        links = 2 if stat.S_ISDIR(self.mode) else 1
        owner = (self.mode, links, self.uid, self.gid)
        return _ATTR.pack(self.inode, self.size, -(-self.size // 512), *times, *owner, 0, 4096, 0)


def reply(fd: int, unique: int, body: bytes | bytearray = b"", error: int = 0) -> bool:
    """Answer a request. False if its caller has gone, or there never was such a request."""
    try:
        os.writev(fd, [_OUT.pack(_OUT.size + len(body), -error, unique), body])
    except OSError:
        return False
    return True


def _notify(fd: int, code: int, body: bytes = b"") -> bool:
    return reply(fd, 0, body, -code)


def resend(fd: int) -> bool:
    """Have the requests that the dead daemon had taken queued again. False before Linux 6.9."""
    return _notify(fd, NOTIFY_RESEND)


def clone(fresh: int, connected: int) -> None:
    """Make `fresh`, an unused `/dev/fuse` descriptor, a second one of the same connection."""
    fcntl.ioctl(fresh, _CLONE, struct.pack("<I", connected))


def node_of_handle(handle: bytes) -> tuple[int, int]:
    """The node ID and the generation in a FUSE file's `struct file_handle`."""
    high, low, generation = struct.unpack_from("<3I", handle, 8)
    return high << 32 | low, generation


def handle_of_node(node: int, generation: int = 0) -> bytes:
    return struct.pack("<5I", 12, _HANDLE_TYPE, node >> 32, node & 0xFFFFFFFF, generation)


def init_out(readahead: int, flags: int, largest_write: int) -> bytes:
    pages = largest_write // os.sysconf("SC_PAGESIZE")
    return struct.pack("<4I2H2IH34x", 7, 31, readahead, flags, 64, 48, largest_write, 1, pages)


def attr_out(attributes: Attributes, seconds: int) -> bytes:
    """The answer to GETATTR or SETATTR, which the kernel keeps for `seconds`."""
    return struct.pack("<Q8x", seconds) + attributes.pack()


def entry_out(
    node: int, generation: int, attributes: Attributes, *, name_seconds: int, attribute_seconds: int
) -> bytes:
    """The answer to a lookup, with how long the kernel keeps the name and the attributes."""
    return _ENTRY.pack(node, generation, name_seconds, attribute_seconds) + attributes.pack()


def open_out(handle: int, *, keep_pages: bool = False, no_flush: bool = False) -> bytes:
    return struct.pack("<QI4x", handle, keep_pages << 1 | no_flush << 5)


def write_out(written: int) -> bytes:
    return struct.pack("<I4x", written)


def statfs_out(found: os.statvfs_result) -> bytes:
    counts = (found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree)
    sizes = (found.f_bsize, found.f_namemax, found.f_frsize)
    return struct.pack("<5Q3I28x", *(count % 2**64 for count in counts), *sizes)


class Entry(NamedTuple):
    """One name in a folder. `offset` is where the listing goes on after it."""

    inode: int
    offset: int
    kind: int
    name: bytes
    lookup: bytes = bytes(_ENTRY.size + _ATTR.size)
    """For READDIRPLUS, an `entry_out`. With zeros, the kernel looks the name up itself."""

    def pack(self, *, plus: bool) -> bytes:
        head = struct.pack("<QQII", self.inode, self.offset, len(self.name), self.kind)
        return (self.lookup if plus else b"") + head + self.name + bytes(-len(self.name) % 8)


def entries_out(entries: Iterable[Entry], size: int, *, plus: bool) -> tuple[bytes, int]:
    """The answer to READDIR or READDIRPLUS, and how many of the entries fit into its `size`."""
    fitting = []
    for entry in entries:
        packed = entry.pack(plus=plus)
        if (size := size - len(packed)) < 0:
            break
        fitting.append(packed)
    return b"".join(fitting), len(fitting)


def parse_entries(data: bytes) -> list[Entry]:
    """The entries in what `syscalls.read_folder` returned."""
    entries, position = [], 0
    while position < len(data):
        inode, offset, length, kind = struct.unpack_from("<QQHB", data, position)
        name = data[position + 19 : position + length].partition(b"\0")[0]
        entries.append(Entry(inode, offset, kind, name))
        position += length
    return entries

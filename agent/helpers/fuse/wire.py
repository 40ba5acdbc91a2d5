"""The parts of the kernel's FUSE protocol that a relay needs.

A library would not do: each one starts a connection with INIT, and a relay joins one midway.
"""

import fcntl
import os
import stat
import struct
from typing import NamedTuple

LOOKUP, FORGET, GETATTR, SETATTR, READLINK = 1, 2, 3, 4, 5
SYMLINK, MKNOD, MKDIR, UNLINK, RMDIR, RENAME, LINK = 6, 8, 9, 10, 11, 12, 13
OPEN, READ, WRITE, STATFS, RELEASE, FSYNC = 14, 15, 16, 17, 18, 20
FLUSH, OPENDIR, READDIR, RELEASEDIR = 25, 27, 28, 29
CREATE, INTERRUPT, BATCH_FORGET, READDIRPLUS, RENAME2 = 35, 36, 42, 44, 45

# What a SETATTR changes.
SET_MODE, SET_OWNER, SET_SIZE, SET_ATIME, SET_MTIME = 1, 6, 8, 16, 32
SET_HANDLE, SET_MTIME_NOW = 64, 256

ROOT = 1
NOTIFY_RESEND = 7
BUFFER_BYTES = (16 << 20) + 8192
"""The kernel refuses a read that could not hold the largest write that the daemon had allowed."""

_IN = struct.Struct("<IIQQIII4x")
_OUT = struct.Struct("<IiQ")
_ATTR = struct.Struct("<6Q10I")
_ENTRY = struct.Struct("<4Q8x")
_CLONE = 0x8004E500
_HANDLE_TYPE = 0x81
_VALID_SECONDS = 1


class Request(NamedTuple):
    opcode: int
    unique: int
    node: int
    uid: int
    pid: int
    body: bytes
    early: bool = False
    """It was waiting when the relay started."""

    def name(self, offset: int = 0) -> str:
        return os.fsdecode(self.body[offset:].partition(b"\0")[0])

    def releases_a_writer(self) -> bool:
        return self.opcode == RELEASE and self.body[8] & os.O_ACCMODE != os.O_RDONLY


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
        seconds, part = divmod(max(0, self.mtime_ns), 10**9)
        times = (seconds,) * 3 + (part,) * 3
        links = 2 if stat.S_ISDIR(self.mode) else 1
        owner = (self.mode, links, self.uid, self.gid)
        return _ATTR.pack(self.inode, self.size, -(-self.size // 512), *times, *owner, 0, 4096, 0)


def parse(data: bytes, *, early: bool = False) -> Request:
    _, opcode, unique, node, uid, _, pid = _IN.unpack_from(data)
    return Request(opcode, unique, node, uid, pid, data[_IN.size :], early)


def reply(fd: int, unique: int, body: bytes = b"", error: int = 0) -> bool:
    """Answer a request. False if its caller has gone, or there never was such a request."""
    try:
        os.writev(fd, [_OUT.pack(_OUT.size + len(body), -error, unique), body])
    except OSError:
        return False
    return True


def resend(fd: int) -> bool:
    """Have the requests that the dead daemon had taken queued again. False before Linux 6.9."""
    try:
        os.write(fd, _OUT.pack(_OUT.size, NOTIFY_RESEND, 0))
    except OSError:
        return False
    return True


def clone(fresh: int, connected: int) -> None:
    """Make `fresh`, an unused `/dev/fuse` descriptor, a second one of the same connection."""
    fcntl.ioctl(fresh, _CLONE, struct.pack("<I", connected))


def node_of_handle(handle: bytes) -> tuple[int, int]:
    """The node ID and the generation in a FUSE file's `struct file_handle`."""
    high, low, generation = struct.unpack_from("<3I", handle, 8)
    return high << 32 | low, generation


def handle_of_node(node: int) -> bytes:
    return struct.pack("<5I", 12, _HANDLE_TYPE, node >> 32, node & 0xFFFFFFFF, 0)


def attr_out(attributes: Attributes, seconds: int = _VALID_SECONDS) -> bytes:
    return struct.pack("<Q8x", seconds) + attributes.pack()


def entry_out(node: int, generation: int, attributes: Attributes) -> bytes:
    """A lookup's answer. A file is looked up each time, as it may change on the new mount."""
    seconds = _VALID_SECONDS if stat.S_ISDIR(attributes.mode) else 0
    return _ENTRY.pack(node, generation, seconds, _VALID_SECONDS) + attributes.pack()


def open_out(handle: int) -> bytes:
    return struct.pack("<Q8x", handle)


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

    def pack(self, *, plus: bool) -> bytes:
        """The entry as READDIR or READDIRPLUS sends it.

        READDIRPLUS's attributes stay empty, which makes the kernel look the name up itself.
        """
        head = struct.pack("<QQII", self.inode, self.offset, len(self.name), self.kind)
        attributes = bytes(_ENTRY.size + _ATTR.size if plus else 0)
        return attributes + head + self.name + bytes(-len(self.name) % 8)


def parse_entries(data: bytes) -> list[Entry]:
    """The entries in what `syscalls.read_folder` returned."""
    entries, position = [], 0
    while position < len(data):
        inode, offset, length, kind = struct.unpack_from("<QQHB", data, position)
        name = data[position + 19 : position + length].partition(b"\0")[0]
        entries.append(Entry(inode, offset, kind, name))
        position += length
    return entries

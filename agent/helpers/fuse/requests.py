"""The kernel's FUSE requests, as typed objects. Nothing else decodes them.

To serve another call, give its opcode a name in `wire.py` and a class in `_CLASSES` below. Then
answer that class in `stagedfs/kernel/operations.py`, `relay/operations.py` and `relay/writers.py`.

These are plain classes because importing `dataclasses` would lengthen every heal.
"""

import os
import struct
from struct import unpack_from

from agent.helpers.fuse import wire

_HEADER = struct.Struct("<4xIQQIII4x")
_BODY = _HEADER.size


class Request:
    """What every request has. A call that has no class of its own is a plain `Request`."""

    opcode: int
    unique: int
    node: int
    uid: int
    gid: int
    pid: int
    """The calling thread, or 0 if the kernel itself asks."""
    early = False
    """Whether it was already waiting when a relay took the connection over."""

    def __init__(self, data: bytes | memoryview) -> None:
        """Decode one request. Only a `Write` still refers to `data` afterwards."""
        header = _HEADER.unpack_from(data)
        self.opcode, self.unique, self.node, self.uid, self.gid, self.pid = header
        self._decode(data[_BODY:])

    def _decode(self, body: bytes | memoryview) -> None:
        pass


def _names(body: bytes | memoryview, start: int = 0) -> list[str]:
    return os.fsdecode(bytes(body[start:])).split("\0")


class Init(Request):
    readahead: int
    offered: int
    """The `wire.CAN_*` flags that the kernel offers."""

    def _decode(self, body: bytes | memoryview) -> None:
        self.readahead, self.offered = unpack_from("<8xII", body)


class Interrupt(Request):
    """A caller has got a signal. Its request may be failed with EINTR; this one takes no reply."""

    interrupted: int
    """The `unique` of the caller's request."""

    def _decode(self, body: bytes | memoryview) -> None:
        (self.interrupted,) = unpack_from("<Q", body)


class Forget(Request):
    """FORGET or BATCH_FORGET. It takes no reply."""

    lookups: list[tuple[int, int]]
    """Each node, and how many of its lookups the kernel gives back."""

    def _decode(self, body: bytes | memoryview) -> None:
        if self.opcode == wire.FORGET:
            self.lookups = [(self.node, unpack_from("<Q", body)[0])]
        else:
            self.lookups = list(struct.iter_unpack("<QQ", body[8:]))


class GetAttributes(Request):
    pass


class SetAttributes(Request):
    """chmod, chown, truncate or utimes. Whatever is None stays as it is."""

    handle: int | None
    size: int | None
    mode: int | None
    new_uid: int | None
    new_gid: int | None
    atime_ns: int | None
    mtime_ns: int | None
    mtime_is_now: bool
    """The caller gave no time, so `mtime_ns` is the kernel's clock."""

    def _decode(self, body: bytes | memoryview) -> None:
        valid, handle, size, atime, mtime, atime_part, mtime_part, mode, uid, gid = unpack_from(
            "<I4xQQ8xqq8xII4xI4xII", body
        )
        self.handle = handle if valid & wire.SET_HANDLE else None
        self.size = size if valid & wire.SET_SIZE else None
        self.mode = mode if valid & wire.SET_MODE else None
        self.new_uid = uid if valid & wire.SET_UID else None
        self.new_gid = gid if valid & wire.SET_GID else None
        self.atime_ns = atime * 10**9 + atime_part if valid & wire.SET_ATIME else None
        self.mtime_ns = mtime * 10**9 + mtime_part if valid & wire.SET_MTIME else None
        self.mtime_is_now = bool(valid & wire.SET_MTIME_NOW)


class Access(Request):
    wanted: int
    """The rights, as for `os.access`."""

    def _decode(self, body: bytes | memoryview) -> None:
        (self.wanted,) = unpack_from("<I", body)


class StatFilesystem(Request):
    pass


class ReadLink(Request):
    pass


class Lookup(Request):
    name: str

    def _decode(self, body: bytes | memoryview) -> None:
        self.name = _names(body)[0]


class FolderChange(Request):
    """A request that adds, removes or renames `name` in the folder `node`."""

    name: str


class Create(FolderChange):
    flags: int
    mode: int

    def _decode(self, body: bytes | memoryview) -> None:
        self.flags, self.mode = unpack_from("<II", body)
        self.name = _names(body, 16)[0]


class MakeNode(FolderChange):
    mode: int

    def _decode(self, body: bytes | memoryview) -> None:
        (self.mode,) = unpack_from("<I", body)
        self.name = _names(body, 16)[0]


class MakeFolder(FolderChange):
    mode: int

    def _decode(self, body: bytes | memoryview) -> None:
        (self.mode,) = unpack_from("<I", body)
        self.name = _names(body, 8)[0]


class Symlink(FolderChange):
    target: str

    def _decode(self, body: bytes | memoryview) -> None:
        self.name, self.target = _names(body)[:2]


class HardLink(FolderChange):
    existing: int
    """The node that gets a second name."""

    def _decode(self, body: bytes | memoryview) -> None:
        (self.existing,) = unpack_from("<Q", body)
        self.name = _names(body, 8)[0]


class Remove(FolderChange):
    """UNLINK or RMDIR."""

    is_folder: bool

    def _decode(self, body: bytes | memoryview) -> None:
        self.name, self.is_folder = _names(body)[0], self.opcode == wire.RMDIR


class Rename(FolderChange):
    """RENAME or RENAME2."""

    new_folder: int
    new_name: str
    flags: int
    """As for renameat2."""

    def _decode(self, body: bytes | memoryview) -> None:
        has_flags = self.opcode == wire.RENAME2
        (self.new_folder,) = unpack_from("<Q", body)
        (self.flags,) = unpack_from("<8xI", body) if has_flags else (0,)
        self.name, self.new_name = _names(body, 16 if has_flags else 8)[:2]


class Open(Request):
    flags: int

    def _decode(self, body: bytes | memoryview) -> None:
        (self.flags,) = unpack_from("<I", body)

    @property
    def writes(self) -> bool:
        return bool(self.flags & (os.O_ACCMODE | os.O_TRUNC))


class OpenFolder(Request):
    pass


class HandleRequest(Request):
    """A request on a file or a folder that is open."""

    handle: int

    def _decode(self, body: bytes | memoryview) -> None:
        (self.handle,) = unpack_from("<Q", body)


class Read(HandleRequest):
    offset: int
    size: int

    def _decode(self, body: bytes | memoryview) -> None:
        self.handle, self.offset, self.size = unpack_from("<QQI", body)


class ReadFolder(Read):
    """READDIR or READDIRPLUS."""

    @property
    def plus(self) -> bool:
        return self.opcode == wire.READDIRPLUS


class Write(HandleRequest):
    offset: int
    data: bytes | memoryview
    """It may be a view of the reader's buffer. Copy it to keep it past the next request."""
    from_page_cache: bool
    """The kernel writes back a mapping's pages, on any handle that it finds."""

    def _decode(self, body: bytes | memoryview) -> None:
        self.handle, self.offset, flags = unpack_from("<QQ4xI", body)
        self.data, self.from_page_cache = body[40:], bool(flags & 1)


class Flush(HandleRequest):
    """One `close`. It does not say how the file was opened."""


class Sync(HandleRequest):
    pass


class SyncFolder(HandleRequest):
    pass


class Release(HandleRequest):
    """RELEASE or RELEASEDIR: the handle's last user has gone."""

    was_writer: bool

    def _decode(self, body: bytes | memoryview) -> None:
        self.handle, flags = unpack_from("<QI", body)
        self.was_writer = flags & os.O_ACCMODE != os.O_RDONLY


_CLASSES: dict[int, type[Request]] = {
    wire.INIT: Init,
    wire.INTERRUPT: Interrupt,
    wire.FORGET: Forget,
    wire.BATCH_FORGET: Forget,
    wire.GETATTR: GetAttributes,
    wire.SETATTR: SetAttributes,
    wire.ACCESS: Access,
    wire.STATFS: StatFilesystem,
    wire.READLINK: ReadLink,
    wire.LOOKUP: Lookup,
    wire.CREATE: Create,
    wire.MKNOD: MakeNode,
    wire.MKDIR: MakeFolder,
    wire.SYMLINK: Symlink,
    wire.LINK: HardLink,
    wire.UNLINK: Remove,
    wire.RMDIR: Remove,
    wire.RENAME: Rename,
    wire.RENAME2: Rename,
    wire.OPEN: Open,
    wire.OPENDIR: OpenFolder,
    wire.READ: Read,
    wire.READDIR: ReadFolder,
    wire.READDIRPLUS: ReadFolder,
    wire.WRITE: Write,
    wire.FLUSH: Flush,
    wire.FSYNC: Sync,
    wire.FSYNCDIR: SyncFolder,
    wire.RELEASE: Release,
    wire.RELEASEDIR: Release,
}


def parse(data: bytes | memoryview) -> Request:
    return _CLASSES.get(unpack_from("<4xI", data)[0], Request)(data)

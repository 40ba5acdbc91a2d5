"""What a staged volume answers to each FUSE request.

Modes and owners are not stored. `chmod` and `chown` succeed and change nothing, and each caller is
shown as the owner, since tar, git and rsync insist on both. So the kernel cannot check who may do
what, and `Owner` does.
"""

import errno
import itertools
import os
import stat
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing

from agent.helpers.fuse import wire
from agent.helpers.fuse.access import Owner, rights_needed
from agent.helpers.fuse.wire import Request
from agent.helpers.stagedfs import BARRIER
from agent.helpers.stagedfs.content import File
from agent.helpers.stagedfs.disk import BLOCK, Disk, place_of
from agent.helpers.stagedfs.names import Names
from agent.helpers.stagedfs.tree import NAME_SECONDS, Entry, Tree, failure
from agent.helpers.stagedfs.uploads import Uploads

LARGEST_WRITE = 1 << 20

_INIT, _FSYNCDIR, _ACCESS = 26, 30, 34
_ATOMIC_TRUNCATE, _BIG_WRITES, _PARALLEL_LOOKUPS, _MAX_PAGES = 1 << 3, 1 << 5, 1 << 18, 1 << 22
_NO_REPLACE = _WRITE_CACHE = 1


class Operations:
    def __init__(
        self, fuse: int, tree: Tree, disk: Disk, names: Names, uploads: Uploads, owner: Owner
    ) -> None:
        self._fuse = fuse
        self._tree = tree
        self._disk = disk
        self._names = names
        self._uploads = uploads
        self._owner = owner
        self._barrier = Entry(None, BARRIER, stat.S_IFREG, number=2)
        self._nodes = {wire.ROOT: tree.root}
        self._handles = itertools.count(1)
        self._files: dict[int, File] = {}
        self._listings: dict[int, list[wire.Entry]] = {}
        self._interrupted: deque[int] = deque(maxlen=1000)
        self._answers: dict[int, Callable[[Request], bytes | None]] = {
            _INIT: _init,
            wire.INTERRUPT: self._interrupt,
            wire.LOOKUP: self._lookup,
            wire.FORGET: self._forget,
            wire.BATCH_FORGET: self._forget,
            wire.GETATTR: self._get_attributes,
            wire.SETATTR: self._set_attributes,
            _ACCESS: self._access,
            wire.STATFS: self._statfs,
            wire.READLINK: self._read_link,
            wire.OPEN: self._open,
            wire.CREATE: self._create,
            wire.READ: self._read,
            wire.WRITE: self._write,
            wire.FLUSH: self._sync,
            wire.FSYNC: self._sync,
            wire.RELEASE: self._release,
            wire.OPENDIR: self._open_folder,
            wire.READDIR: self._list,
            _FSYNCDIR: self._sync_folder,
            wire.RELEASEDIR: self._release,
            wire.MKNOD: self._make,
            wire.MKDIR: self._make,
            wire.SYMLINK: self._make,
            wire.LINK: self._make,
            wire.UNLINK: self._remove,
            wire.RMDIR: self._remove,
            wire.RENAME: self._rename,
            wire.RENAME2: self._rename,
        }

    def answer(self, request: Request) -> bytes | None:
        """The reply's body, or None if the request takes none now. Raises OSError."""
        if request.opcode not in self._answers:
            raise failure(errno.ENOSYS)
        if wanted := rights_needed(request):
            self._owner.require(request, self._nodes[request.node].kind, wanted)
        return self._answers[request.opcode](request)

    def has_writers(self) -> bool:
        return any(file.writes for file in self._files.values())

    def _access(self, request: Request) -> bytes:
        (wanted,) = struct.unpack_from("<I", request.body)
        kind = self._nodes[request.node].kind
        if wanted & os.X_OK and not self._owner.mode_of(kind) & 0o111:
            raise failure(errno.EACCES)
        self._owner.require(request, kind, wanted & 0o7)
        return b""

    def _attributes(self, entry: Entry, request: Request) -> wire.Attributes:
        uid = request.uid if self._owner.uid is None else self._owner.uid
        mode = entry.kind | self._owner.mode_of(entry.kind)
        return wire.Attributes(entry.number, entry.size, entry.mtime_ns, mode, uid, self._owner.gid)

    def _get_attributes(self, request: Request) -> bytes:
        return wire.attr_out(self._attributes(self._nodes[request.node], request), seconds=0)

    def _enter(self, entry: Entry, request: Request) -> bytes:
        """The kernel keeps the name. The attributes depend on the caller, so none is kept."""
        entry.lookups += 1
        self._nodes[entry.number] = entry
        head = struct.pack("<4Q8x", entry.number, 0, NAME_SECONDS, 0)
        return head + self._attributes(entry, request).pack()

    def _lookup(self, request: Request) -> bytes:
        folder, name = self._nodes[request.node], request.name()
        if entry := self._barrier if name == BARRIER else self._tree.find(folder, name):
            return self._enter(entry, request)
        raise failure(errno.ENOENT)

    def _forget(self, request: Request) -> None:
        one = request.opcode == wire.FORGET
        pairs = struct.pack("<Q", request.node) + request.body if one else request.body[8:]
        for number, lookups in struct.iter_unpack("<QQ", pairs):
            entry = self._nodes[number]
            entry.lookups -= lookups
            if entry.lookups <= 0 and number != wire.ROOT:
                del self._nodes[number]

    def _interrupt(self, request: Request) -> None:
        """Only the wait for uploads has no end of its own, so only that is interrupted."""
        (unique,) = struct.unpack_from("<Q", request.body)
        self._interrupted.append(unique)  # Another thread may only just have read that request.
        self._uploads.end_wait(unique, errno.EINTR)

    def _set_attributes(self, request: Request) -> bytes:
        valid, handle, size, seconds, part = struct.unpack_from("<I4xQQ16xq12xI", request.body)
        entry = self._nodes[request.node]
        if valid & wire.SET_SIZE and valid & wire.SET_HANDLE:
            self._files[handle].truncate(size)
        elif valid & wire.SET_SIZE:
            with closing(File(self._tree, self._disk, entry, writes=True)) as file:
                file.truncate(size)
                file.sync()
        if valid & wire.SET_MTIME:
            given = seconds * 10**9 + part
            entry.mtime_ns = time.time_ns() if valid & wire.SET_MTIME_NOW else given
            if entry.local:
                os.utime(place_of(entry), ns=(entry.mtime_ns,) * 2)
            else:
                self._tree.pass_on_time(entry)
        return self._get_attributes(request)

    def _statfs(self, _: Request) -> bytes:
        blocks, free = self._disk.limit // BLOCK, self._disk.room() // BLOCK
        sizes = (BLOCK, BLOCK, blocks, free, free, blocks, free, free, 0, 255)
        return wire.statfs_out(os.statvfs_result(sizes))

    def _read_link(self, request: Request) -> bytes:
        with closing(File(self._tree, self._disk, self._nodes[request.node], writes=False)) as file:
            return file.read(0, BLOCK - 1)

    def _open(self, request: Request) -> bytes | None:
        entry, (flags,) = self._nodes[request.node], struct.unpack_from("<I", request.body)
        writes = bool(flags & (os.O_ACCMODE | os.O_TRUNC))
        if entry is not self._barrier:
            return self._keep(entry, writes=writes, truncates=bool(flags & os.O_TRUNC))
        if writes:
            raise failure(errno.EPERM)
        if request.unique in self._interrupted:
            raise failure(errno.EINTR)

        def answer(error: int) -> None:
            wire.reply(self._fuse, request.unique, b"" if error else wire.open_out(0), error)

        self._uploads.wait(request.unique, answer)
        return None

    def _create(self, request: Request) -> bytes:
        folder, name = self._nodes[request.node], request.name(16)
        if self._tree.find(folder, name):  # It has come since the lookup, which is now repeated.
            raise failure(errno.ESTALE)
        entry = self._names.make(folder, name, stat.S_IFREG)
        opened = self._keep(entry, writes=True, truncates=True)
        return self._enter(entry, request) + opened

    def _keep(self, entry: Entry, *, writes: bool, truncates: bool) -> bytes:
        if not entry.parent:  # The kernel still had the name, and looks it up again.
            raise failure(errno.ESTALE)
        handle = next(self._handles)
        file = self._files[handle] = File(self._tree, self._disk, entry, writes=writes)
        try:
            file.truncate(0) if truncates else file.check()
        except OSError:
            self._files.pop(handle).close()
            raise
        return wire.open_out(handle)

    def _read(self, request: Request) -> bytes:
        handle, offset, size = struct.unpack_from("<QQI", request.body)
        return self._files[handle].read(offset, size) if handle else b""

    def _write(self, request: Request) -> bytes:
        handle, offset, flags = struct.unpack_from("<QQ4xI", request.body)
        file, paged = self._files[handle], bool(flags & _WRITE_CACHE)
        return struct.pack("<I4x", file.write(offset, request.body[40:], paged=paged))

    def _sync(self, request: Request) -> bytes:
        if file := self._files.get(*struct.unpack_from("<Q", request.body)):
            file.sync(always=request.opcode == wire.FSYNC)
        return b""

    def _release(self, request: Request) -> bytes:
        (handle,) = struct.unpack_from("<Q", request.body)
        self._listings.pop(handle, None)
        if file := self._files.pop(handle, None):
            file.close()
        return b""

    def _open_folder(self, request: Request) -> bytes:
        return wire.open_out(next(self._handles))

    def _list(self, request: Request) -> bytes:
        handle, offset, size = struct.unpack_from("<QQI", request.body)
        if not offset or handle not in self._listings:
            self._tree.refresh(folder := self._nodes[request.node])
            named = [(".", folder), ("..", folder.parent or folder)]
            self._listings[handle] = [
                wire.Entry(entry.number, after, entry.kind >> 12, os.fsencode(name))
                for after, (name, entry) in enumerate(named + sorted(folder.children.items()), 1)
            ]
        answer = bytearray()
        for each in self._listings[handle][offset : offset + size // 32]:
            if len(answer) + len(packed := each.pack(plus=False)) > size:
                break
            answer += packed
        return bytes(answer)

    def _sync_folder(self, request: Request) -> bytes:
        if (folder := self._nodes[request.node]).local:
            self._disk.sync(os.open(place_of(folder), os.O_RDONLY))
        return b""

    def _make(self, request: Request) -> bytes:
        folder, make = self._nodes[request.node], self._names.make
        if request.opcode == wire.MKDIR:
            return self._enter(make(folder, request.name(8), stat.S_IFDIR), request)
        if request.opcode == wire.SYMLINK:
            target = request.body.split(b"\0")[1]
            return self._enter(make(folder, request.name(), stat.S_IFLNK, target), request)
        if request.opcode == wire.MKNOD and stat.S_ISREG(*struct.unpack_from("<I", request.body)):
            return self._enter(make(folder, request.name(16), stat.S_IFREG), request)
        raise failure(errno.EPERM)  # A bucket has no hard links, pipes or sockets.

    def _remove(self, request: Request) -> bytes:
        self._names.remove(self._nodes[request.node], request.name())
        return b""

    def _rename(self, request: Request) -> bytes:
        start = 16 if request.opcode == wire.RENAME2 else 8
        new_folder = self._nodes[struct.unpack_from("<Q", request.body)[0]]
        name, new_name = map(os.fsdecode, request.body[start:].split(b"\0")[:2])
        if int.from_bytes(request.body[8:start][:4], "little") & ~_NO_REPLACE:
            raise failure(errno.EINVAL)
        self._names.rename(self._nodes[request.node], name, new_folder, new_name)
        return b""


def _init(request: Request) -> bytes:
    """Locks are not asked for, so the kernel keeps them. Reads come one at a time, in order."""
    readahead, offered = struct.unpack_from("<8xII", request.body)
    flags = offered & (_ATOMIC_TRUNCATE | _BIG_WRITES | _PARALLEL_LOOKUPS | _MAX_PAGES)
    pages = LARGEST_WRITE // os.sysconf("SC_PAGESIZE")
    return struct.pack("<4I2H2IH34x", 7, 31, readahead, flags, 64, 48, LARGEST_WRITE, 1, pages)

"""What a staged volume answers to each FUSE request.

Modes and owners are not stored. `chmod` and `chown` succeed and change nothing, and each caller is
shown as the owner, since tar, git and rsync insist on both. So the kernel cannot check who may do
what, and `Owner` does.
"""

import errno
import itertools
import os
import stat
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Any

from agent.helpers.fuse import requests, wire
from agent.helpers.fuse.access import Owner, rights_needed
from agent.helpers.fuse.requests import Request
from agent.helpers.stagedfs import BARRIER
from agent.helpers.stagedfs.content import File
from agent.helpers.stagedfs.disk import BLOCK, Disk, place_of
from agent.helpers.stagedfs.names import Names
from agent.helpers.stagedfs.tree import NAME_SECONDS, Entry, Tree, failure
from agent.helpers.stagedfs.uploads import Uploads

LARGEST_WRITE = 1 << 20

_NO_REPLACE = 1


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
        self._answers: dict[type[Request], Callable[[Any], bytes | None]] = {
            requests.Interrupt: self._interrupt,
            requests.Lookup: self._lookup,
            requests.Forget: self._forget,
            requests.GetAttributes: self._get_attributes,
            requests.SetAttributes: self._set_attributes,
            requests.Access: self._access,
            requests.ReadLink: self._read_link,
            requests.Open: self._open,
            requests.Create: self._create,
            requests.Read: self._read,
            requests.Write: self._write,
            requests.Release: self._release,
            requests.OpenFolder: self._open_folder,
            requests.ReadFolder: self._list,
            requests.SyncFolder: self._sync_folder,
            requests.Remove: self._remove,
            requests.Rename: self._rename,
            requests.Init: _init,
            requests.StatFilesystem: self._statfs,
            requests.Flush: self._sync,
            requests.Sync: self._sync,
            requests.MakeNode: self._make,
            requests.MakeFolder: self._make,
            requests.Symlink: self._make,
            requests.HardLink: self._make,
        }

    def answer(self, request: Request) -> bytes | None:
        """The reply's body, or None if the request takes none now. Raises OSError."""
        if type(request) not in self._answers:
            raise failure(errno.ENOSYS)
        if wanted := rights_needed(request):
            self._owner.require(request, self._nodes[request.node].kind, wanted)
        return self._answers[type(request)](request)

    def has_writers(self) -> bool:
        return any(file.writes for file in self._files.values())

    def _access(self, request: requests.Access) -> bytes:
        wanted = request.wanted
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
        attributes = self._attributes(entry, request)
        return wire.entry_out(
            entry.number, 0, attributes, name_seconds=NAME_SECONDS, attribute_seconds=0
        )

    def _lookup(self, request: requests.Lookup) -> bytes:
        folder, name = self._nodes[request.node], request.name
        if entry := self._barrier if name == BARRIER else self._tree.find(folder, name):
            return self._enter(entry, request)
        raise failure(errno.ENOENT)

    def _forget(self, request: requests.Forget) -> None:
        for number, lookups in request.lookups:
            entry = self._nodes[number]
            entry.lookups -= lookups
            if entry.lookups <= 0 and number != wire.ROOT:
                del self._nodes[number]

    def _interrupt(self, request: requests.Interrupt) -> None:
        """Only the wait for uploads has no end of its own, so only that is interrupted."""
        unique = request.interrupted
        self._interrupted.append(unique)  # Another thread may only just have read that request.
        self._uploads.end_wait(unique, errno.EINTR)

    def _set_attributes(self, request: requests.SetAttributes) -> bytes:
        handle, size = request.handle, request.size
        entry = self._nodes[request.node]
        if size is not None and handle is not None:
            self._files[handle].truncate(size)
        elif size is not None:
            with closing(File(self._tree, self._disk, entry, writes=True)) as file:
                file.truncate(size)
                file.sync()
        if (given := request.mtime_ns) is not None:
            entry.mtime_ns = time.time_ns() if request.mtime_is_now else given
            if entry.local:
                os.utime(place_of(entry), ns=(entry.mtime_ns,) * 2)
            else:
                self._tree.pass_on_time(entry)
        return self._get_attributes(request)

    def _statfs(self, _: Request) -> bytes:
        blocks, free = self._disk.limit // BLOCK, self._disk.room() // BLOCK
        sizes = (BLOCK, BLOCK, blocks, free, free, blocks, free, free, 0, 255)
        return wire.statfs_out(os.statvfs_result(sizes))

    def _read_link(self, request: requests.ReadLink) -> bytes:
        with closing(File(self._tree, self._disk, self._nodes[request.node], writes=False)) as file:
            return file.read(0, BLOCK - 1)

    def _open(self, request: requests.Open) -> bytes | None:
        entry, flags, writes = self._nodes[request.node], request.flags, request.writes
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

    def _create(self, request: requests.Create) -> bytes:
        folder, name = self._nodes[request.node], request.name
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

    def _read(self, request: requests.Read) -> bytes:
        handle, offset, size = request.handle, request.offset, request.size
        return self._files[handle].read(offset, size) if handle else b""

    def _write(self, request: requests.Write) -> bytes:
        file, paged = self._files[request.handle], request.from_page_cache
        return wire.write_out(file.write(request.offset, request.data, paged=paged))

    def _sync(self, request: requests.HandleRequest) -> bytes:
        if file := self._files.get(request.handle):
            file.sync(always=request.opcode == wire.FSYNC)
        return b""

    def _release(self, request: requests.Release) -> bytes:
        handle = request.handle
        self._listings.pop(handle, None)
        if file := self._files.pop(handle, None):
            file.close()
        return b""

    def _open_folder(self, request: requests.OpenFolder) -> bytes:
        return wire.open_out(next(self._handles))

    def _list(self, request: requests.ReadFolder) -> bytes:
        handle, offset, size = request.handle, request.offset, request.size
        if not offset or handle not in self._listings:
            self._tree.refresh(folder := self._nodes[request.node])
            named = [(".", folder), ("..", folder.parent or folder)]
            self._listings[handle] = [
                wire.Entry(entry.number, after, entry.kind >> 12, os.fsencode(name))
                for after, (name, entry) in enumerate(named + sorted(folder.children.items()), 1)
            ]
        entries = self._listings[handle][offset : offset + size // 32]
        return wire.entries_out(entries, size, plus=False)[0]

    def _sync_folder(self, request: requests.SyncFolder) -> bytes:
        if (folder := self._nodes[request.node]).local:
            self._disk.sync(os.open(place_of(folder), os.O_RDONLY))
        return b""

    def _make(self, request: requests.FolderChange) -> bytes:
        folder, make = self._nodes[request.node], self._names.make
        if request.opcode == wire.MKDIR:
            return self._enter(make(folder, request.name, stat.S_IFDIR), request)
        if isinstance(request, requests.Symlink):
            target = os.fsencode(request.target)
            return self._enter(make(folder, request.name, stat.S_IFLNK, target), request)
        if isinstance(request, requests.MakeNode) and stat.S_ISREG(request.mode):
            return self._enter(make(folder, request.name, stat.S_IFREG), request)
        raise failure(errno.EPERM)  # A bucket has no hard links, pipes or sockets.

    def _remove(self, request: requests.Remove) -> bytes:
        self._names.remove(self._nodes[request.node], request.name)
        return b""

    def _rename(self, request: requests.Rename) -> bytes:
        new_folder, name, new_name = self._nodes[request.new_folder], request.name, request.new_name
        if request.flags & ~_NO_REPLACE:
            raise failure(errno.EINVAL)
        self._names.rename(self._nodes[request.node], name, new_folder, new_name)
        return b""


def _init(request: requests.Init) -> bytes:
    """Locks are not asked for, so the kernel keeps them. Reads come one at a time, in order."""
    wanted = wire.CAN_TRUNCATE_IN_OPEN | wire.CAN_WRITE_BIG
    wanted |= wire.CAN_LOOK_UP_IN_PARALLEL | wire.CAN_SET_MAX_PAGES
    return wire.init_out(request.readahead, request.offered & wanted, LARGEST_WRITE)

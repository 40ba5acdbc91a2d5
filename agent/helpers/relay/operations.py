"""What a relay answers to each request.

It never gives bytes of another object than the one that was opened, and never confirms a write that
the dead daemon took. Whatever it does not know is stale. `writers.py` gets each request first.
"""

import errno
import itertools
import os
import stat
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from agent.helpers.fuse import requests, wire
from agent.helpers.fuse.access import Owner, require, rights_needed
from agent.helpers.fuse.requests import Request
from agent.helpers.relay.files import (
    FIRST_OWN,
    OpenListing,
    OpenReader,
    OpenWriter,
    RelayedNode,
    RelayedNodes,
    stale,
)
from agent.helpers.relay.upstream import Descriptor, Upstream
from agent.linux import syscalls as linux
from agent.linux.mounts import fd_path

# As for mount-s3, whoever has a file open may use it, whatever its user.
_ON_AN_OPEN_FILE = (requests.HandleRequest, requests.Forget, requests.Interrupt)
_VALID_SECONDS = 1
_PASSED_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC | os.O_EXCL | os.O_SYNC

_Open = OpenReader | OpenWriter


class RelayOperations:
    """Answers each kind of FUSE request.

    `users` may enter the volume; None means anyone. `had_writers` is as of the crash.
    `on_writers` gets the process and the path of each open writer, whenever those change.
    Only a staged volume has `owners`.
    """

    def __init__(
        self,
        upstream: Upstream,
        nodes: RelayedNodes,
        users: tuple[int, ...] | None,
        had_writers: bool,
        on_writers: Callable[[list[tuple[str, str]]], None],
        owners: Sequence[Owner],
    ) -> None:
        self._owners = owners
        self._upstream = upstream
        self._nodes = nodes
        self._users = users
        self._had_writers = had_writers
        self._on_writers = on_writers
        self._lock = threading.Lock()
        self._writers: dict[int, tuple[str, str]] = {}
        self._open: dict[tuple[int, int], _Open] = {}
        self._handles = itertools.count(FIRST_OWN)
        self._answers: dict[type[Request], Callable[[Any], bytes | None]] = {
            requests.Lookup: self._lookup,
            requests.Forget: self._forget,
            requests.Interrupt: lambda _: None,
            requests.GetAttributes: self._get_attributes,
            requests.SetAttributes: self._set_attributes,
            requests.StatFilesystem: self._stat_filesystem,
            requests.ReadLink: self._read_link,
            requests.Open: self._open_file,
            requests.OpenFolder: self._open_folder,
            requests.Read: self._read,
            requests.ReadFolder: self._list,
            requests.Write: self._write,
            requests.Flush: self._flush,
            requests.Sync: self._flush,
            requests.Release: self._release,
            requests.Create: self._create,
            requests.MakeNode: self._make,
            requests.MakeFolder: self._make,
            requests.Remove: self._remove,
            requests.Rename: self._rename,
            requests.Symlink: self._link,
            requests.HardLink: self._link,
        }

    def answer(self, request: Request) -> bytes | None:
        """The reply's body, or None if the request takes no reply. Raises OSError."""
        may_enter = self._users is None or request.uid in self._users
        if not may_enter and not isinstance(request, _ON_AN_OPEN_FILE):
            raise OSError(errno.EACCES, "allow-root")
        if type(request) not in self._answers:
            raise OSError(errno.ENOSYS, "not relayed")
        if self._owners and (wanted := rights_needed(request)):
            require(self._owners, request, self._nodes.get(request.node).attributes, wanted)
        return self._answers[type(request)](request)

    def let_go_of_upstream(self) -> None:
        """Close what can be opened again, so that an earlier upstream's daemon can exit."""
        for file in self._open.copy().values():
            if isinstance(file, OpenReader):
                file.let_go()

    def _lookup(self, request: requests.Lookup) -> bytes:
        parent, name = request.node, request.name
        node = self._nodes.mount_point(parent, name) or self._find(self._nodes.child(parent, name))
        return self._entry(node)

    def _find(self, path: str) -> RelayedNode:
        found = self._upstream.call(lambda root: os.lstat(f".{path}", dir_fd=root.fd))
        return self._nodes.enter(path, found)

    def _entry(self, node: RelayedNode) -> bytes:
        """A file is looked up each time, as it may change on the new mount."""
        return wire.entry_out(
            node.number,
            node.generation,
            node.attributes,
            name_seconds=_VALID_SECONDS if stat.S_ISDIR(node.attributes.mode) else 0,
            attribute_seconds=_VALID_SECONDS,
        )

    def _forget(self, request: requests.Forget) -> None:
        for number, lookups in request.lookups:
            self._nodes.forget(number, lookups)

    def _get_attributes(self, request: Request) -> bytes:
        return wire.attr_out(self._nodes.get(request.node).attributes, _VALID_SECONDS)

    def _stat_filesystem(self, _: Request) -> bytes:
        return wire.statfs_out(self._upstream.call(lambda root: os.statvfs(root.fd)))

    def _keep(self, node: RelayedNode, file: _Open) -> bytes:
        handle = next(self._handles)
        self._open[node.number, handle] = file
        with self._lock:
            if isinstance(file, OpenWriter):
                self._writers[handle] = file.opener, node.path
                self._on_writers(list(self._writers.values()))
            else:
                node.readers += 1
        return wire.open_out(handle)

    def _open_file(self, request: requests.Open) -> bytes:
        node = self._nodes.uncovered(request.node)
        try:
            if request.writes:
                return self._keep(node, self._writer(node, request.flags, request.pid))
            reader = OpenReader(self._upstream, node)
            reader.open()
            return self._keep(node, reader)
        except OSError as error:
            if error.errno in (errno.ESTALE, errno.ENOENT):
                raise self._nodes.retire(node) from error
            raise

    def _writer(self, node: RelayedNode, flags: int, pid: int) -> OpenWriter:
        """Open for writing. A node's files share its cached pages, so it must have no other."""
        if node.readers or node.writers or node.unlinked:
            raise stale()
        passed = flags & _PASSED_FLAGS & ~os.O_EXCL | os.O_NOFOLLOW
        file = Descriptor(
            self._upstream.once(lambda r: os.open(node.relative, passed, dir_fd=r.fd))
        )
        if flags & os.O_TRUNC:
            node.attributes = node.attributes._replace(size=0)
            self._nodes.written(node)
        elif not node.attributes.describe_the_same(os.fstat(file.fd)):
            raise stale()
        return OpenWriter(file, node, pid)

    def _open_folder(self, request: Request) -> bytes:
        node = self._nodes.uncovered(request.node)
        return self._keep(node, OpenListing(self._upstream, node))

    def _file(self, request: requests.Read, kind: type[OpenReader]) -> _Open:
        """The open file that a request names.

        A handle that the dead daemon gave out gets its file at its first use.
        """
        key = request.node, request.handle
        return self._open.get(key) or self._open.setdefault(
            key, kind(self._upstream, self._nodes.get(request.node))
        )

    def _read(self, request: requests.Read) -> bytes:
        return self._file(request, OpenReader).read(request.offset, request.size)

    def _list(self, request: requests.ReadFolder) -> bytes:
        listing = self._file(request, OpenListing)
        if not isinstance(listing, OpenListing):
            raise stale()
        return listing.entries(request.offset, request.size, plus=request.plus)

    def _write(self, request: requests.Write) -> bytes:
        writer = self._open.get((request.node, request.handle))
        if not isinstance(writer, OpenWriter):
            raise stale()
        written = writer.write(request.offset, request.data)
        if not request.offset:  # An append leaves what earlier readers see as it was.
            self._nodes.written(self._nodes.get(request.node))
        return wire.write_out(written)

    def _flush(self, request: requests.Flush | requests.Sync) -> bytes:
        """Answer FLUSH or FSYNC.

        FLUSH does not say how its file was opened, so it fails unless no write can be lost. A known
        node had no writer that the survey could see. It could not see one whose `close` had begun,
        and such a FLUSH is an early one.
        """
        handle = request.handle
        file = self._open.get((request.node, handle))
        unseen = request.early or request.node not in self._nodes
        if isinstance(file, OpenWriter) and isinstance(request, requests.Sync):
            os.fsync(file.file.fd)
        elif isinstance(file, OpenWriter):
            file.flush(request.pid)
        elif handle < FIRST_OWN and self._had_writers and unseen:
            raise stale()
        elif file and isinstance(request, requests.Flush):
            file.flush()
        return b""

    def _release(self, request: requests.Release) -> bytes:
        handle = request.handle
        file = self._open.pop((request.node, handle), None)
        with self._lock:
            if self._writers.pop(handle, None):
                self._on_writers(list(self._writers.values()))
            elif file and handle >= FIRST_OWN and request.node in self._nodes:
                node = self._nodes.get(request.node)
                node.readers -= 1
                if not node.readers:  # The kernel drops its pages at the next open.
                    node.samples = []
        if isinstance(file, OpenWriter):
            file.release()
        return b""

    def _in_its_folder(self, path: str, make: Callable[[int], int | None]) -> int | None:
        """Call `make`, creating the folders above `path` if they are missing.

        mount-s3 keeps an empty folder only in its memory, so the upstream may lack this one.
        """

        def attempt(root: Descriptor) -> int | None:
            try:
                return make(root.fd)
            except FileNotFoundError:
                os.makedirs(fd_path(root.fd) + os.path.dirname(path), exist_ok=True)
                return make(root.fd)

        return self._upstream.once(attempt)

    def _create(self, request: requests.Create) -> bytes:
        flags, mode = request.flags, request.mode
        path = self._nodes.child(request.node, request.name)
        passed = flags & _PASSED_FLAGS | os.O_CREAT | os.O_NOFOLLOW
        fd = self._in_its_folder(path, lambda root: os.open(f".{path}", passed, mode, dir_fd=root))
        assert fd is not None
        file = Descriptor(fd)
        node = self._nodes.enter(path, os.fstat(fd))
        return self._entry(node) + self._keep(node, OpenWriter(file, node, request.pid))

    def _make(self, request: requests.MakeNode | requests.MakeFolder) -> bytes:
        is_folder, mode = isinstance(request, requests.MakeFolder), request.mode
        path = self._nodes.child(request.node, request.name)
        make: Callable[..., None] = os.mkdir if is_folder else os.mknod
        self._in_its_folder(path, lambda root: make(f".{path}", mode, dir_fd=root))
        return self._entry(self._find(path))

    def _link(self, request: requests.Symlink | requests.HardLink) -> bytes:
        """Only a staged volume has symlinks, and none has hard links. Each has its own error."""
        if isinstance(request, requests.HardLink):
            old = self._nodes.uncovered(request.existing).relative
            path = self._nodes.child(request.node, request.name)
            self._in_its_folder(
                path, lambda r: os.link(old, f".{path}", src_dir_fd=r, dst_dir_fd=r)
            )
        else:
            path = self._nodes.child(request.node, request.name)
            text = request.target
            self._in_its_folder(path, lambda root: os.symlink(text, f".{path}", dir_fd=root))
        return self._entry(self._find(path))

    def _read_link(self, request: Request) -> bytes:
        path = os.fsencode(self._nodes.uncovered(request.node).relative)
        return self._upstream.call(lambda root: os.readlink(path, dir_fd=root.fd))

    def _remove(self, request: requests.Remove) -> bytes:
        path = self._nodes.child(request.node, request.name)
        remove = os.rmdir if request.is_folder else os.unlink
        self._upstream.once(lambda root: remove(f".{path}", dir_fd=root.fd))
        self._nodes.removed(path)
        return b""

    def _rename(self, request: requests.Rename) -> bytes:
        old = self._nodes.child(request.node, request.name)
        new = self._nodes.child(request.new_folder, request.new_name)
        flags = request.flags
        self._in_its_folder(new, lambda root: linux.rename(root, f".{old}", f".{new}", flags))
        self._nodes.renamed(old, new)
        return b""

    def _set_attributes(self, request: requests.SetAttributes) -> bytes:
        node = self._nodes.uncovered(request.node)
        writer = None if request.handle is None else self._open.get((node.number, request.handle))

        def change(root: Descriptor) -> os.stat_result:
            what = (
                writer.file.fd if isinstance(writer, OpenWriter) else fd_path(root.fd) + node.path
            )
            follow = isinstance(what, int)  # A path may be a symlink's own.
            look = partial(os.stat, what, follow_symlinks=follow)
            if node.unlinked and not writer:
                raise stale()
            if not node.writers and not node.attributes.describe_the_same(look()):
                raise self._nodes.retire(node)
            if request.size is not None:
                if node.readers and not node.writers:
                    raise self._nodes.retire(node)
                os.truncate(what, request.size)
                self._nodes.written(node)
            if (request.new_uid, request.new_gid) != (None, None):
                ids = (request.new_uid, request.new_gid) if self._owners else (None, None)
                uid, gid = (-1 if each is None else each for each in ids)
                os.chown(what, uid, gid, follow_symlinks=follow)  # Only a staged volume keeps them.
            if request.mode is not None:
                os.chmod(what, request.mode & 0o777)
            if request.mtime_is_now:
                os.utime(what, follow_symlinks=follow)
            elif (request.atime_ns, request.mtime_ns) != (None, None):
                atime = look().st_atime_ns if request.atime_ns is None else request.atime_ns
                mtime = look().st_mtime_ns if request.mtime_ns is None else request.mtime_ns
                os.utime(what, ns=(atime, mtime), follow_symlinks=follow)
            return look()

        node.attributes = wire.Attributes.of(self._upstream.once(change), node.attributes.inode)
        return wire.attr_out(node.attributes, _VALID_SECONDS)

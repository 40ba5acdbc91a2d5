"""Carries on the files that were open for writing on a staged volume's dead daemon.

That daemon has left a note on each. The relay opens the file on the new mount, writes the unsaved
bytes again, and from then on passes the writer's calls on. A file for which any of this fails is
lost like one with no note: its calls fail, and it stays as it was at its last `close` or `fsync`.
"""

import errno
import mmap
import os
import stat
import threading
import time
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from functools import partial
from typing import TypeVar

from agent.helpers.fuse import requests, wire
from agent.helpers.fuse.access import GIVE_UP, process_of, was_killed
from agent.helpers.fuse.requests import Request
from agent.helpers.jobs import UnsavedFile
from agent.helpers.relay.files import read_all, stale
from agent.helpers.relay.upstream import Descriptor, Upstream
from agent.helpers.writer_notes import UNKNOWN, WriterNote
from agent.linux import syscalls as linux
from agent.linux.mounts import DISCONNECTED

T = TypeVar("T")

_PIECE = 1 << 20
_WAIT_FOR_STORE, _PAUSE = 60.0, 0.2
_BY_NAME = (requests.Lookup, requests.FolderChange, requests.Open)


class CarriedFile:
    def __init__(self, unsaved: UnsavedFile) -> None:
        self.note = note = WriterNote.unpack(unsaved["slot"])
        self.handles = set(note.handles)
        self._inline = unsaved["data"]
        self._layer = None if unsaved["layer"] is None else Descriptor(unsaved["layer"])
        self._writers = {note.last_writer}
        self._file: Descriptor | None = None
        self._patient_until = time.monotonic() + _WAIT_FOR_STORE

    @property
    def is_open(self) -> bool:
        return bool(self._file)

    @property
    def _open(self) -> Descriptor:
        if file := self._file:
            return file
        raise stale()

    def _patiently(self, call: Callable[[], T]) -> T:
        """The new daemon has no listing and no cache yet, so it fails calls in an outage."""
        while True:
            try:
                return call()
            except OSError as error:
                if error.errno != errno.EIO or time.monotonic() > self._patient_until:
                    raise
            time.sleep(_PAUSE)

    def reopen(self, root: Descriptor) -> None:
        note, path = self.note, f"./{self.note.key}"
        flags, mode = note.flags | os.O_NOFOLLOW, 0o644 if note.mode == UNKNOWN else note.mode
        open_it = partial(os.open, path, flags, mode, dir_fd=root.fd)
        try:
            fd = self._patiently(open_it)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            _make_folders_above(note.key, root)
            fd = open_it()
        self._file = Descriptor(fd)
        found = self._patiently(partial(os.fstat, fd))
        version = note.version_size, note.version_ns
        if note.version_size != UNKNOWN and (found.st_size, found.st_mtime_ns) != version:
            raise stale()

    def write_again(self) -> None:
        note, fd = self.note, self._open.fd
        if note.start < note.version_size:
            self._patiently(partial(os.ftruncate, fd, note.start))
        for offset in range(note.start, note.end, _PIECE):
            size = min(_PIECE, note.end - offset)
            data = read_all(self._layer, offset, size) if self._layer else self._inline
            if len(data) != size:
                raise stale()
            self._free(offset, offset + size)
            self._write_all(offset, data)
        self._layer = None
        if note.is_changed:
            if (note.uid, note.gid) != (UNKNOWN, UNKNOWN):
                os.chown(fd, note.uid, note.gid)
            if note.mode != UNKNOWN:
                os.chmod(fd, stat.S_IMODE(note.mode))
            os.utime(fd, ns=(note.mtime_ns, note.mtime_ns))

    def _free(self, start: int, end: int) -> None:
        """Give back the room of bytes that have been read, as the disk may not hold them twice.

        If the new daemon has kept their file, it is part of a version.
        """
        if self._layer and not os.fstat(self._layer.fd).st_nlink:
            start -= start % mmap.PAGESIZE
            size = (end - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size:
                with suppress(OSError), mmap.mmap(self._layer.fd, size, offset=start) as pages:
                    pages.madvise(mmap.MADV_REMOVE)

    def _write_all(self, offset: int, data: bytes) -> None:
        has_synced = False
        while data:
            try:
                written = self._patiently(partial(os.pwrite, self._open.fd, data, offset))
                offset, data = offset + written, data[written:]
            except OSError as error:
                if error.errno != errno.ENOSPC or has_synced or not self._layer:
                    raise
                os.fsync(self._layer.fd)  # Only then may freed blocks count as free.
                has_synced = True

    def give_up(self) -> None:
        """Close it so that no part of a version is stored."""
        file, self._file, self._layer = self._file, None, None
        if file:
            with suppress(OSError):
                os.ftruncate(file.fd, GIVE_UP)

    def read(self, request: requests.Read) -> bytes:
        return os.pread(self._open.fd, request.size, request.offset)

    def write(self, request: requests.Write) -> int:
        if request.from_page_cache:  # A mapping is not shared with those on the new mount.
            self.give_up()
        fd = self._open.fd
        self._writers.add(request.pid)
        if request.early and request.unique & ~wire.RESENT == self.note.last_request:
            return len(request.data)
        return os.pwrite(fd, request.data, request.offset)

    def sync(self) -> None:
        os.fsync(self._open.fd)

    def flush(self, request: requests.Flush) -> None:
        """Pass a `close` on as the opener's if the dead daemon would have let it end a version."""
        note = self.note
        if note.is_relays and was_killed(request.pid):
            self.give_up()
        ends_version = (
            note.flags & os.O_APPEND
            or process_of(request.pid) == str(note.opener)
            or (request.pid in self._writers and not note.is_held)
        )
        (os.close if ends_version else linux.close_in_child)(os.dup(self._open.fd))

    def release(self, handle: int) -> None:
        self.handles.discard(handle)
        if not self.handles and (file := self._file):
            self._file, fd, file.fd = None, file.fd, -1
            linux.close_in_child(fd)

    def attributes(self) -> wire.Attributes:
        return wire.Attributes.of(os.fstat(self._open.fd), self.note.node)

    def change(self, request: requests.SetAttributes) -> None:
        fd = self._open.fd
        if request.size is not None:
            os.ftruncate(fd, request.size)
        ids = [UNKNOWN if each is None else each for each in (request.new_uid, request.new_gid)]
        if ids != [UNKNOWN, UNKNOWN]:
            os.chown(fd, ids[0], ids[1])
        if request.mode is not None:
            os.chmod(fd, stat.S_IMODE(request.mode))
        if request.mtime_ns is not None:
            os.utime(fd, ns=(request.mtime_ns, request.mtime_ns))


def _make_folders_above(key: str, root: Descriptor) -> None:
    """A folder has no object if it held nothing but files that were still being written."""
    path, mode = ".", stat.S_IMODE(os.fstat(root.fd).st_mode)
    for name in key.split("/")[:-1]:
        with suppress(FileExistsError):
            os.mkdir(path := f"{path}/{name}", mode, dir_fd=root.fd)


class CarriedWriters:
    """`on_writers` is as for `RelayOperations`. `barrier` is the name that waits for uploads."""

    def __init__(self, barrier: str, on_writers: Callable[[list[tuple[str, str]]], None]) -> None:
        self._barrier, self._on_writers = barrier, on_writers
        self._files: dict[int, CarriedFile] = {}
        self._taking_over: threading.Thread | None = None
        self._ready = threading.Event()
        self._changed = threading.Lock()

    def take_over(
        self, root: Descriptor, unsaved: Collection[UnsavedFile], then: Callable[[], None]
    ) -> None:
        """Begin to write them again, on the new mount `root`, before pods could miss them there."""

        def work() -> None:
            # Pods do not wait for a large file, and may then rename or delete any of the others.
            for step in (partial(CarriedFile.reopen, root=root), CarriedFile.write_again):
                for file in self._files.values():
                    try:
                        step(file)
                    except OSError:
                        file.give_up()
            then()

        self._files = {file.note.node: file for file in map(CarriedFile, unsaved)}
        self._taking_over = threading.Thread(target=work)
        self._taking_over.start()

    def confirm(self, held: Container[int], unanswered: Collection[Request] | None) -> set[int]:
        """Wait for that, and return the nodes that go on.

        A file has no writer if the dead daemon took its `open`, but did not answer it. Where the
        kernel does not send `unanswered` requests again, `held` has to tell. That lacks the files
        of a process that is exiting.
        """
        resent = {each.unique & ~wire.RESENT for each in unanswered or ()}
        if self._taking_over:
            self._taking_over.join()
        for node, file in self._files.items():
            request = file.note.last_request
            was_answered = unanswered is not None and request and request not in resent
            if not (node in held or file.note.last_writer or was_answered):
                file.give_up()
        saved = {node for node, file in self._files.items() if file.is_open}
        self._tell()
        self._ready.set()
        return saved

    def wait(self) -> None:
        if self._files:
            self._ready.wait()

    def _tell(self) -> None:
        notes = (file.note for file in self._files.values() if file.is_open)
        self._on_writers([(str(note.opener), f"/{note.key}") for note in notes])

    def answer(self, request: Request, upstream: Upstream) -> bytes | None:
        """The reply to a request on a carried file, and None for any other. Raises OSError."""
        file = self._files.get(request.node)
        if file or isinstance(request, _BY_NAME):
            self.wait()
        if not file:
            return None
        try:
            return self._answer(request, file, upstream)
        except OSError as error:
            if error.errno not in (*DISCONNECTED, errno.ESTALE):
                raise
            file.give_up()  # Or the next daemon's relay would have to stay for it.
            raise stale() from error

    def _answer(self, request: Request, file: CarriedFile, upstream: Upstream) -> bytes | None:
        is_writers = getattr(request, "handle", None) in file.handles
        if isinstance(request, requests.Read):
            return file.read(request)
        if isinstance(request, requests.Write):
            return wire.write_out(file.write(request))
        if isinstance(request, requests.GetAttributes):
            return wire.attr_out(file.attributes(), seconds=0)
        if isinstance(request, requests.SetAttributes):
            # It may come by a path, and only the writer is known to have the right.
            if not (is_writers or process_of(request.pid) == str(file.note.opener)):
                return None
            file.change(request)
            return wire.attr_out(file.attributes(), seconds=0)
        if isinstance(request, requests.Sync) and is_writers:
            file.sync()
        elif isinstance(request, requests.Flush) and is_writers:
            file.flush(request)
            if request.early and not file.note.is_held:  # It may have been waiting for its upload.
                upstream.call(lambda root: os.close(os.open(self._barrier, 0, dir_fd=root.fd)))
        elif isinstance(request, requests.Release):
            with self._changed:
                try:
                    file.release(request.handle)
                finally:
                    self._tell()
        else:
            return None
        return b""

"""The bytes of open files. A file is read from the bucket until its first write makes it local."""

import errno
import os
import time
from collections import deque
from contextlib import suppress

from agent.helpers.stagedfs.disk import Disk, place_of
from agent.helpers.stagedfs.store import StoreError, Stream
from agent.helpers.stagedfs.tree import Entry, Tree, failure

INCOMING = "incoming"
"""The folder for downloads that are not whole yet."""

_PIECE = 1 << 20
_STREAMS = 4


class File:
    """One `open` of an entry."""

    def __init__(self, tree: Tree, disk: Disk, entry: Entry, *, writes: bool) -> None:
        self._tree = tree
        self._disk = disk
        self._streams: deque[Stream] = deque(maxlen=_STREAMS)
        self._unsynced = False
        self._written = 0.0
        self._opened = time.monotonic()
        self.entry = entry
        self.writes = writes
        if entry.local and entry.fd is None:
            entry.fd = os.open(place_of(entry), os.O_RDWR)
        entry.handles += 1

    def close(self) -> None:
        entry = self.entry
        entry.handles -= 1
        entry.writers -= bool(self._written)
        written = max(self._written, entry.paged if self._may_have_mapped() else 0)
        if written and written >= entry.emptied:
            entry.closed = time.monotonic()
        if not entry.handles:
            self._tree.times.forget(entry.number)
        if not entry.handles and entry.fd is not None:
            os.close(entry.fd)
            entry.fd = None
            self._disk.charge(entry)

    def _may_have_mapped(self) -> bool:
        return self.writes and self.entry.paged >= self._opened

    def check(self) -> None:
        """Begin the download. ESTALE at `open` makes the kernel look for the newer object."""
        entry = self.entry
        if not entry.local and not entry.writers:
            with self._tree.use(entry) as key:
                stream = self._download(key, 0)
            if entry.fd is None and not self.writes:  # On MinIO, an idle one holds up an upload.
                self._streams.append(stream)
            self._tree.pass_on_time(entry)

    def read(self, offset: int, size: int) -> bytes:
        with suppress(StoreError):  # A download that was idle for long may have been cut.
            return self._read(offset, size)
        return self._read(offset, size)

    def _read(self, offset: int, size: int) -> bytes:
        entry = self.entry
        if entry.fd is not None:
            return os.pread(entry.fd, size, offset)
        if (size := min(size, entry.size - offset)) <= 0:
            return b""
        stream = next((s for s in self._streams if 0 <= offset - s.offset <= _PIECE), None)
        if stream:
            self._streams.remove(stream)
        else:
            with self._tree.use(entry) as key:
                stream = self._download(key, offset)
        with self._tree.unlocked():
            stream.read(offset - stream.offset)
            data = stream.read(size)
        self._streams.append(stream)
        return data

    def _download(self, key: str, offset: int) -> Stream:
        """Raises ESTALE if the object is no longer the one that the entry stands for."""
        entry, size = self.entry, self.entry.size
        try:
            with self._tree.unlocked():
                stream = self._tree.store.open(key, offset)
        except StoreError as error:
            if not error.absent:
                raise
        else:
            if stream.size == size and entry.served in (None, stream.version):
                entry.served = stream.version
                return stream
        if entry.parent and not entry.local:
            entry.parent.expire()
            entry.lose()
        raise failure(errno.ESTALE)

    def write(self, offset: int, data: bytes | memoryview, *, paged: bool = False) -> int:
        fd = self._writable(offset, offset + len(data))
        try:
            return os.pwrite(fd, data, offset)
        finally:
            self._note_change(fd)
            if paged:
                self.entry.paged = self._written

    def truncate(self, size: int) -> None:
        fd = self._writable(size, size, keep=size)
        os.ftruncate(fd, size)
        if not size:
            self.entry.emptied = time.monotonic()
        self._note_change(fd)

    def sync(self, *, always: bool = False) -> None:
        """Make what was written outlast a power cut. Each `close` of a writer does this too."""
        entry, wrote, self._unsynced = self.entry, self._unsynced, False
        if self._written and entry.lost:
            raise failure(errno.ESTALE)
        if (wrote or always or self._may_have_mapped()) and entry.local and entry.fd is not None:
            self._disk.sync(os.dup(entry.fd))

    def _note_change(self, fd: int) -> None:
        entry, found = self.entry, os.fstat(fd)
        entry.size, entry.mtime_ns = found.st_size, found.st_mtime_ns
        if not entry.writers:
            entry.opened = time.monotonic()
        entry.writers += not self._written
        self._unsynced, self._written = True, time.monotonic()
        self._disk.mark_changed(entry)

    def _writable(self, start: int, end: int, keep: int | None = None) -> int:
        """The local file, once it may be changed from `start` and has room up to `end`.

        An upload sends only as many bytes as it found, so only an append need not wait for it.
        """
        entry = self.entry
        while True:
            if entry.lost:
                raise failure(errno.ESTALE)
            pending = self._disk.pending.get(entry)
            if pending and pending.sending and start < entry.size:
                self._tree.changed.wait()
            elif entry.fd is None or (entry.parent and not entry.local):
                with self._tree.change(entry):
                    self._make_local(entry.size if keep is None else min(keep, entry.size))
            elif self._disk.has_room(entry, end):
                return entry.fd

    def _make_local(self, size: int) -> None:
        """Bring the first `size` bytes to the disk. Only a whole copy becomes a pending file."""
        entry, key = self.entry, self.entry.key
        if entry.local or not entry.parent or not self._disk.has_room(entry, size):
            return
        partial = f"{INCOMING}/{entry.number}"
        fd = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        self._disk.charge(entry, coming=size)
        try:
            if size:
                self._fill(fd, key, size)
            self._disk.make_folders(entry.parent)
            os.rename(partial, place_of(entry))
        except OSError:
            os.close(fd)
            os.unlink(partial)
            self._disk.charge(entry)
            raise
        if entry.fd is not None:
            os.close(entry.fd)
        entry.fd, entry.local = fd, True
        self._streams.clear()
        self._note_change(fd)

    def _fill(self, fd: int, key: str, size: int) -> None:
        """A kept copy is used only if it is still the object, or a writer is in the midst of it."""
        kept = self.entry.fd
        if kept is None or not self.entry.writers:
            stream = self._download(key, 0)
        with self._tree.unlocked(), open(fd, "wb", closefd=False) as copy:
            for offset in range(0, size, _PIECE):
                piece = min(_PIECE, size - offset)
                copy.write(stream.read(piece) if kept is None else os.pread(kept, piece, offset))
            copy.flush()
            os.fsync(fd)

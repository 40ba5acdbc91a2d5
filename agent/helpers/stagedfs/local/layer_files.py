"""The sparse files that hold layers. A small one stays in memory, where it costs no system call.

That loses nothing in a crash, since the journal has a small layer's bytes in its row.
"""

import errno
import os
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress

from agent.helpers.stagedfs.waiting import failure, in_a_thread

IN_THE_ROW = 64 << 10
"""A layer of up to this many bytes is small."""

_MOST_IN_MEMORY = 32 << 20
_MOST_WRITES = 32
_MOST_OPEN = 256
_WRITTEN_IN_PLACE = 256 << 10

_Writes = list[tuple[int, bytes]]


class LayerFiles:
    """Each is known by its number. Only what was written may be read."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.in_memory = 0
        """How many bytes the disk has yet to take."""
        self._writes: OrderedDict[int, _Writes] = OrderedDict()
        """Those that are in memory, the oldest first. A later write hides an earlier one."""
        self._on_disk: set[int] = set()
        self._open: OrderedDict[int, int] = OrderedDict()

    def path(self, file: int) -> str:
        return f"{self.folder}/{file}"

    def is_in_memory(self, file: int) -> bool:
        return file not in self._on_disk

    def adopt(self, file: int) -> None:
        """Take up a file that is on the disk already."""
        self._on_disk.add(file)

    def fd(self, file: int) -> int:
        """A descriptor that lasts until the next call. The file is on the disk from now on."""
        if file in self._open:
            self._open.move_to_end(file)
        else:
            self._open[file] = os.open(self.path(file), os.O_RDWR | os.O_CREAT, 0o600)
            if len(self._open) > _MOST_OPEN:
                os.close(self._open.popitem(last=False)[1])
        if file not in self._on_disk:
            for offset, data in self._writes.get(file, ()):
                write_exactly(self._open[file], offset, data)
            self._forget_writes(file)
            self._on_disk.add(file)
        return self._open[file]

    def write(self, file: int, offset: int, data: bytes | memoryview) -> None:
        writes = self._writes.get(file, [])
        is_small = len(writes) < _MOST_WRITES and len(data) + _size_of(writes) <= IN_THE_ROW
        if file in self._on_disk or not is_small:
            write_exactly(self.fd(file), offset, data)
            return
        self._writes.setdefault(file, writes).append((offset, bytes(data)))
        self.in_memory += len(data)
        with suppress(OSError):  # The disk is full, so writers are about to get ENOSPC.
            while self.in_memory > _MOST_IN_MEMORY:
                self.fd(next(iter(self._writes)))

    async def write_all(self, file: int, writes: list[tuple[int, memoryview]]) -> None:
        """Many bytes are written in a thread, so that calls are answered meanwhile."""
        if sum(len(data) for _, data in writes) <= _WRITTEN_IN_PLACE:
            for offset, data in writes:
                self.write(file, offset, data)
            return
        fd = os.dup(self.fd(file))
        try:
            for offset, data in writes:
                await in_a_thread(write_exactly, fd, offset, data)
        finally:
            os.close(fd)

    def read(self, file: int, start: int, end: int) -> bytes:
        if (writes := self._writes.get(file)) is None:
            return read_exactly(self.fd(file), start, end)
        offset, data = writes[-1]
        if offset <= start and end <= offset + len(data):
            return data[start - offset : end - offset]
        found = bytearray(end - start)
        for offset, data in writes:
            first, stop = max(start, offset), min(end, offset + len(data))
            if first < stop:
                found[first - start : stop - start] = data[first - offset : stop - offset]
        return bytes(found)

    def shorten(self, file: int, size: int) -> None:
        if file in self._on_disk:
            os.ftruncate(self.fd(file), size)

    def remove(self, file: int) -> None:
        self._forget_writes(file)
        if is_open := file in self._open:
            os.close(self._open.pop(file))
        if is_open or file in self._on_disk:
            self._on_disk.discard(file)
            with suppress(FileNotFoundError):
                os.unlink(self.path(file))

    def _forget_writes(self, file: int) -> None:
        self.in_memory -= _size_of(self._writes.pop(file, []))

    def make_durable(self, files: Iterable[int]) -> None:
        """Have large files outlast a power cut. It touches no state, so it may run in a thread."""
        for path in (*map(self.path, files), self.folder):
            with suppress(FileNotFoundError):
                sync_path(path)

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])


def _size_of(writes: _Writes) -> int:
    return sum(len(data) for _, data in writes)


def write_exactly(fd: int, offset: int, data: bytes | memoryview) -> None:
    if os.pwrite(fd, data, offset) < len(data):
        raise failure(errno.ENOSPC)


def read_exactly(fd: int, start: int, end: int) -> bytes:
    if len(data := os.pread(fd, end - start, start)) < end - start:
        raise OSError(errno.EIO, "a file on the node's disk has lost some of its bytes")
    return data


def sync_path(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)

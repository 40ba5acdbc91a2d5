"""Tells two objects apart that have the same size and time, by bytes that a reader has had.

mount-s3 shows no ETag, and S3's times have only whole seconds. So a relay notes a digest of some
of a file's bytes, and serves that file from a new mount only if those bytes are the same there.
"""

import mmap
import os
from typing import NamedTuple

from agent.linux import syscalls as linux
from agent.linux.mounts import closing

_PAGE = mmap.PAGESIZE
_MOST_SEARCHED = 4 << 30
_ONLY_THE_LOW_BIT = bytes(value & 1 for value in range(256))


class Sample(NamedTuple):
    offset: int
    length: int
    digest: int
    """Python's own keyed hash, whose key the relay and its forked survey share."""

    @classmethod
    def of(cls, offset: int, data: bytes) -> "Sample":
        return cls(offset, len(data), hash(data))


def cached_samples(fd: int, size: int, most: int) -> list[Sample]:
    """Samples of the first and the last bytes that the kernel has cached of an open file.

    Each has at most `most` bytes. Taking them asks the file system for no data.
    """
    length, pages = min(size, _MOST_SEARCHED), max(1, most // _PAGE)
    address = linux.map_without_readahead(fd, length)
    try:
        cached = linux.resident_pages(address, length).translate(_ONLY_THE_LOW_BIT) + b"\0"
        if (first := cached.find(1)) < 0:
            return []
        first_end, last_end = min(cached.find(0, first), first + pages), cached.rfind(1) + 1
        last = max(cached.rfind(0, 0, last_end) + 1, last_end - pages, first_end)
        spans = [(first, first_end), (last, last_end)]
        in_bytes = [(a * _PAGE, min(b * _PAGE, length) - a * _PAGE) for a, b in spans if a < b]
        # A page that has gone meanwhile gives EIO here, where touching it would give SIGBUS.
        with closing(os.open("/proc/self/mem", os.O_RDONLY)) as memory:
            return [Sample.of(at, os.pread(memory, count, address + at)) for at, count in in_bytes]
    finally:
        linux.unmap(address, length)

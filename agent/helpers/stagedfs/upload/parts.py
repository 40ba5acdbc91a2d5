"""Reads one version of a file for the store, and sends a large one in parts."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from agent.helpers.stagedfs.local.content import Content
from agent.helpers.stagedfs.local.disk import Disk
from agent.helpers.stagedfs.local.journal import Journal
from agent.helpers.stagedfs.local.layer_files import read_exactly, sync_path
from agent.helpers.stagedfs.store.bucket import (
    Bucket,
    Condition,
    Headers,
    Part,
    Stored,
    StoreError,
    Trouble,
    Upload,
)
from agent.helpers.stagedfs.upload.pace import Pace
from agent.helpers.stagedfs.waiting import Allowance, in_a_thread, start

PART = 8 << 20
"""The size of a part, unless the file has too many. A file of up to this size is sent whole."""

_MOST_PARTS = 10_000
_PAUSES = (0.2, 1.0)
_READ_IN_PLACE = 256 << 10
_COPY_COST = 4 << 20  # A copied part takes no memory, but there must not be thousands at once.


def part_size_for(size: int) -> int:
    """All parts but the last have one size, which some stores insist on."""
    return PART * max(1, -(-size // (_MOST_PARTS * PART)))


@dataclass(frozen=True)
class Line:
    """What every upload needs."""

    bucket: Bucket
    disk: Disk
    journal: Journal
    pace: Pace
    memory: Allowance

    async def read(self, content: Content, rank: int, first: int, end: int) -> bytes:
        """These bytes of the version at that rank. The caller has taken the memory for them."""
        base, (pieces, gaps) = content.base, content.pieces(first, end, rank)
        if not gaps and end - first <= _READ_IN_PLACE:
            return bytes(self.disk.read(pieces, first, end))
        # Descriptors of its own keep the files, whatever becomes of their layers meanwhile.
        fds = {file: os.dup(self.disk.files.fd(file)) for file in {piece.file for piece in pieces}}
        try:
            found = await in_a_thread(
                lambda: [(at, read_exactly(fds[file], at, stop)) for at, stop, file in pieces]
            )
        finally:
            for fd in fds.values():
                os.close(fd)
        if gaps:
            assert base
            fetched, _ = await self.bucket.get(base, low := gaps[0][0], gaps[-1][1])
            found += [(at, fetched[at - low : stop - low]) for at, stop in gaps]
        if len(found) == 1 and len(found[0][1]) == end - first:
            return found[0][1]
        data = bytearray(end - first)
        for at, piece in found:
            data[at - first : at - first + len(piece)] = piece
        return bytes(data)

    async def abort(self, upload: Upload) -> None:
        """If this fails for now, the next daemon tries again."""
        try:
            await self.bucket.abort(upload)
        except StoreError as error:
            if error.trouble is Trouble.UNKNOWN or "NoSuchUpload" not in error.reason:
                return
        self.journal.end_upload(upload)


class PartedUpload:
    """One multipart upload, of the version at `rank()`. It copies unchanged parts of `source`."""

    def __init__(
        self,
        line: Line,
        content: Content,
        rank: Callable[[], int],
        key: str,
        headers: Headers,
        part_size: int,
        source: Stored | None,
    ) -> None:
        self.key, self.headers, self.part_size = key, headers, part_size
        self._line, self._content, self._rank, self._source = line, content, rank, source
        self._begun = start(self._begin())
        self._parts: dict[int, asyncio.Task[Part]] = {}
        self._outdated: set[int] = set()
        self._is_over = False
        self.unsent = 0
        """How many bytes wait for their turn or are on their way."""

    async def _begin(self) -> Upload:
        upload = await self._line.bucket.begin(self.key, self.headers)
        self._line.journal.begin_upload(upload)
        with suppress(OSError):
            self._line.journal.write()
        return upload

    def can_store(self, key: str, headers: Headers) -> bool:
        return key == self.key and headers.keys() <= self.headers.keys()

    def send_early(self, written: int, file: int) -> None:
        """Send the parts that a writer has finished, and start writing them to the disk too."""
        for index in range(len(self._parts), min(written // self.part_size, _MOST_PARTS)):
            self._send(index, (index + 1) * self.part_size)
            if index % 4 == 3:
                start(self._write_out(file))

    async def _write_out(self, file: int) -> None:
        await in_a_thread(sync_path, self._line.disk.files.path(file))

    def note_overwritten(self, first: int, end: int) -> None:
        last = min((end - 1) // self.part_size, len(self._parts) - 1)
        self._outdated.update(range(first // self.part_size, last + 1))

    def _send(self, index: int, end: int) -> None:
        self._parts[index] = start(self._try_part(index, end, self._parts.get(index)))

    async def _try_part(self, index: int, end: int, earlier: "asyncio.Task[Part] | None") -> Part:
        """One part's passing failure must not cost all the others."""
        size = end - index * self.part_size
        self.unsent += size
        try:
            if earlier:
                await asyncio.wait([earlier])
            with self._line.pace.uploading():
                upload = await self._begun
                for pause in _PAUSES:
                    try:
                        return await self._part(upload, index, end)
                    except StoreError as error:
                        if self._is_over or error.trouble not in (Trouble.PASSING, Trouble.UNKNOWN):
                            raise
                    await asyncio.sleep(pause)
                return await self._part(upload, index, end)
        finally:
            self.unsent -= size

    async def _part(self, upload: Upload, index: int, end: int) -> Part:
        line, first = self._line, index * self.part_size
        if self._source and self._content.is_untouched(first, end, self._rank()):
            async with line.memory.take(_COPY_COST):
                self._end_if_over()
                try:
                    return await line.bucket.copy_part(upload, index + 1, self._source, first, end)
                except StoreError as error:
                    if error.trouble not in (Trouble.UNSUPPORTED, Trouble.REFUSED):
                        raise
                    self._source = None
        async with line.memory.take(end - first):
            self._end_if_over()
            data = await line.read(self._content, self._rank(), first, end)
            part = await line.bucket.put_part(upload, index + 1, data)
        line.pace.note_taken(end - first, 0)
        return part

    def _end_if_over(self) -> None:
        if self._is_over:
            raise StoreError(Trouble.PASSING, "the upload was given up")

    async def send_rest(self, size: int) -> list[Part]:
        count = -(-size // self.part_size)
        for index in range(count):
            sent = self._parts.get(index)
            if not sent or index in self._outdated or (sent.done() and sent.exception()):
                self._send(index, min(size, (index + 1) * self.part_size))
        self._outdated.clear()
        return await asyncio.gather(*(self._parts[index] for index in range(count)))

    async def complete(self, parts: list[Part], condition: Condition | None) -> str:
        upload = await self._begun
        etag = await self._line.bucket.complete(upload, parts, condition)
        self._is_over = True
        self._line.journal.end_upload(upload)
        return etag

    def abandon(self) -> None:
        if not self._is_over:
            self._is_over = True
            start(self._abort())

    async def _abort(self) -> None:
        await asyncio.wait([self._begun, *self._parts.values()])
        await self._line.abort(await self._begun)

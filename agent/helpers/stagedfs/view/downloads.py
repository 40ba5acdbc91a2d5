"""Brings an object's headers and bytes. Every request names the version that it wants."""

import asyncio
import errno
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from agent.helpers.stagedfs.local.content import Content, Standing
from agent.helpers.stagedfs.local.disk import Disk
from agent.helpers.stagedfs.local.ranges import Ranges, Span
from agent.helpers.stagedfs.store.bucket import Bucket, Headers, Stored, StoreError, Trouble
from agent.helpers.stagedfs.view.listings import Listings, split_key
from agent.helpers.stagedfs.waiting import (
    Allowance,
    SharedTasks,
    Wait,
    failure,
    stale,
    start,
)

SMALL = 1 << 20
"""A file of up to this size is fetched whole when it is opened. Of a larger one, only its start."""

_START = 128 << 10
_LEAST = 16 << 10
_LEAST_MISSES, _SHARE_MISSED = 4, 1 / 8
_LARGEST_REQUEST = 8 << 20
_REQUESTS_AHEAD = 16
_GROWTH = 8
"""How far it reads ahead, as a multiple of what has been read in a row."""
_STREAMS = 8


@dataclass(slots=True)
class Stream:
    """Reads that follow each other."""

    start: int
    end: int
    asked: int = 0
    """How far its bytes have been asked for."""


class _Request(NamedTuple):
    start: int
    end: int
    base: Stored
    task: "asyncio.Task[None]"


class _Arrival(NamedTuple):
    content: Content
    etag: str
    start: int
    data: bytes


class Downloads:
    def __init__(self, bucket: Bucket, disk: Disk, listings: Listings, memory: int) -> None:
        self._bucket, self._disk, self._listings = bucket, disk, listings
        self._allowance = Allowance(memory)
        self._under_way: dict[Content, list[_Request]] = {}
        self._shared = SharedTasks()
        self._arrivals: deque[_Arrival] = deque()
        """The latest downloads that the disk had no room for, so that reading works without it."""

    def fetch_headers(self, content: Content) -> "asyncio.Task[None] | None":
        """Start fetching the base's headers. Returns None if they are known."""
        if not (base := content.base) or base.headers is not None:
            return None
        if requests := self._under_way.get(content):
            return requests[0].task
        return self._shared.join(("head", content), lambda: self._head(content, base))

    async def _head(self, content: Content, base: Stored) -> None:
        try:
            found = await self._bucket.head(base.key)
        except StoreError as error:
            if error.trouble is not Trouble.REFUSED:
                raise
            found = base._replace(headers={})  # It can still be listed, moved and deleted.
        if found and (found.etag == base.etag or base.key.endswith("/")):
            self._take_headers(content, base, found.headers or {})
        elif content.is_pending or content.standing is not Standing.LIVE:
            self._take_headers(content, base, {})
        else:
            self._note_replaced(content, base)

    def _take_headers(self, content: Content, base: Stored, headers: Headers) -> None:
        if content.base and content.base.headers is None and content.base.etag == base.etag:
            content.base = content.base._replace(headers=headers)

    def _note_replaced(self, content: Content, base: Stored) -> None:
        """Raise ESTALE, unless it is this daemon that has moved the content on."""
        if _is_on(content, base):
            if base.key.endswith("/"):
                self._listings.expire(base.key)
            elif (
                not (content.is_pending or content.appenders) and content.standing is Standing.LIVE
            ):
                content.standing = Standing.OVERTAKEN  # Or the kernel could open it again.
            self._listings.expire(split_key(base.key)[0])
            raise stale()

    def fetch_small(self, content: Content) -> "asyncio.Task[None] | None":
        """Start fetching what opening a file needs. Returns None if that is here."""
        base = content.base
        end = (base.size if base.size <= SMALL else _START) if base else 0
        if gaps := self._from_arrivals(content, content.pieces(0, end)[1])[1]:
            return self._ask(content, gaps[0][0], gaps[-1][1], SMALL)
        return self.fetch_headers(content)

    def read(
        self, content: Content, streams: list[Stream], offset: int, size: int
    ) -> bytes | bytearray:
        """Exactly these bytes, up to the file's end. Raises Wait."""
        end = min(offset + size, content.size)
        if offset >= end:
            return b""
        pieces, gaps = content.pieces(offset, end)
        arrived, lacking = self._from_arrivals(content, gaps) if gaps else ([], [])
        for first, stop in lacking:
            is_miss = not self._covering(content, first)
            self._ask_around(content, first, stop, _LEAST)
            content.misses += is_miss
            if is_miss and self._is_read_all_over(content):
                self._ask_around(content, first, stop, _LARGEST_REQUEST)
        if content.base and content.base.size > SMALL:
            self._read_ahead(content, streams, offset, end)
        if lacking:
            request = self._covering(content, lacking[0][0])
            raise Wait(request) if request else stale()
        self._disk.touch(content)
        data = self._disk.read(pieces, offset, end)
        for first, part in arrived:
            assert isinstance(data, bytearray)
            data[first - offset : first - offset + len(part)] = part
        return data

    def _is_read_all_over(self, content: Content) -> bool:
        """Whether each further miss should bring a large block too, while the reader goes on.

        One round trip takes about as long as such a block does beside others. So that starts once
        the reader has waited for a share of the time that the whole file would take.
        """
        size = content.size
        is_earned = content.misses > max(_LEAST_MISSES, _SHARE_MISSED * size / _LARGEST_REQUEST)
        return is_earned and size <= self._disk.room() // 2

    def _ask_around(self, content: Content, first: int, end: int, unit: int) -> None:
        self._ask(content, first // unit * unit, -(-end // unit) * unit, _LARGEST_REQUEST)

    def _from_arrivals(
        self, content: Content, gaps: list[Span]
    ) -> tuple[list[tuple[int, memoryview]], list[Span]]:
        found, have = [], Ranges()
        for each in self._arrivals:
            if each.content is content and content.base and each.etag == content.base.etag:
                for first, stop in gaps:
                    first, stop = max(first, each.start), min(stop, each.start + len(each.data))
                    if first < stop:
                        view = memoryview(each.data)[first - each.start : stop - each.start]
                        found.append((first, view))
                        have.add(first, stop)
        return found, [(a, b) for gap in gaps for a, b, has in have.split(*gap) if not has]

    def _read_ahead(self, content: Content, streams: list[Stream], offset: int, end: int) -> None:
        """Fetch as far ahead as the reader has earned. The kernel's reads may swap places."""
        near = (each for each in streams if each.start <= offset <= each.end + SMALL)
        if not (stream := next(near, None)):
            streams[:] = [Stream(offset, end), *streams[: _STREAMS - 1]]
            return
        run = stream.end - stream.start
        if offset > stream.end + run:  # A short read says little about one some way after it.
            stream.start = offset
        stream.end = max(stream.end, end)
        run = stream.end - stream.start
        room = max(self._disk.room() // 4, self._allowance.most // 8)
        ahead = min(_GROWTH * run, self._allowance.most, room) if run >= _START else 0
        request = min(max(ahead // _REQUESTS_AHEAD, SMALL), _LARGEST_REQUEST)
        first = max(stream.asked, stream.end)
        if (whole := (stream.end + ahead - first) // request) > 0:
            stream.asked = first + whole * request
            self._ask(content, first, stream.asked, request)

    def _covering(self, content: Content, offset: int) -> "asyncio.Task[None] | None":
        requests = self._under_way.get(content, ())
        return next((each.task for each in requests if each.start <= offset < each.end), None)

    def _ask(
        self, content: Content, first: int, end: int, most: int
    ) -> "asyncio.Task[None] | None":
        """Fetch what the cache lacks of a span, unless that is on its way. Returns its task."""
        base = content.base
        if not base:
            return None
        gaps = content.pieces(first, min(end, base.size), content.base_rank)[1]
        requests = self._under_way.get(content, [])
        coming = Ranges(each[:2] for each in requests)
        wanted: list[Span] = []
        for gap in self._from_arrivals(content, gaps)[1]:
            for low, high, is_coming in coming.split(*gap):
                if not is_coming:  # A few bytes that come twice cost less than another request.
                    is_near = wanted and low - wanted[-1][1] <= _START
                    wanted.append((wanted.pop()[0] if is_near else low, high))
        for low, high in wanted:
            for at in range(low, high, most):
                span = at, min(high, at + most)
                requests.append(_Request(*span, base, start(self._get(content, base, *span))))
                self._under_way[content] = requests
        return next((each.task for each in requests if each.start < end and first < each.end), None)

    async def _get(self, content: Content, base: Stored, first: int, end: int) -> None:
        try:
            async with self._allowance.take(end - first):
                if not (content.node or content.handles) or not _is_on(content, base):
                    return
                data, headers = await self._bucket.get(base, first, end)
                self._take_headers(content, base, headers)
                is_wanted = (content.node or content.handles) and _is_on(content, base)
                if is_wanted and not await self._disk.cache(content, first, data):
                    self._keep_in_memory(_Arrival(content, base.etag, first, data))
        except StoreError as error:
            if error.trouble is not Trouble.CHANGED:
                raise
            await self._let_own_change_end(content, base)
            self._note_replaced(content, base)
        finally:
            requests = self._under_way[content]
            requests[:] = (each for each in requests if each[:3] != (first, end, base))
            if not requests:
                del self._under_way[content]

    def _keep_in_memory(self, arrival: _Arrival) -> None:
        self._arrivals.append(arrival)
        while sum(len(each.data) for each in self._arrivals) > self._allowance.most // 2:
            self._arrivals.popleft()
        asyncio.get_running_loop().call_later(10, self._forget_arrival, id(arrival.data))

    async def _let_own_change_end(self, content: Content, base: Stored) -> None:
        """The store may have taken a change of ours, whose answer is still on its way."""
        for _ in range(100):
            if not content.changes or not _is_on(content, base):
                return
            await asyncio.sleep(0.1)

    def _forget_arrival(self, identity: int) -> None:
        if self._arrivals and id(self._arrivals[0].data) == identity:
            self._arrivals.popleft()

    def lacking(self, content: Content, end: int) -> int:
        """How many of the base's bytes before `end` show through, and are not on the disk."""
        return sum(stop - first for first, stop in content.pieces(0, end)[1])

    def is_fetching(self, content: Content) -> bool:
        return content in self._under_way

    def fill(self, content: Content, end: int) -> "asyncio.Task[None]":
        """Start bringing those bytes to the disk. The caller has seen that there is room."""
        return self._shared.join(("fill", content), lambda: self._fill(content, end))

    async def _fill(self, content: Content, end: int) -> None:
        content.filling = True
        self._disk.charge(content)
        self._arrivals = deque(each for each in self._arrivals if each.content is not content)
        try:
            for gap in content.pieces(0, end)[1]:
                self._ask(content, *gap, _LARGEST_REQUEST)
            await asyncio.gather(*(each.task for each in self._under_way.get(content, ())))
            if any(each.content is content for each in self._arrivals):
                raise failure(errno.ENOSPC)
        finally:
            # The call that waits for this runs first, and its patch then keeps the bytes.
            asyncio.get_running_loop().call_later(0.05, self._end_filling, content)

    def _end_filling(self, content: Content) -> None:
        content.filling = bool(self._shared.get(("fill", content)))
        self._disk.charge(content)


def _is_on(content: Content, base: Stored) -> bool:
    """Whether the content still has that base."""
    return bool(content.base and (content.base.key, content.base.etag) == (base.key, base.etag))

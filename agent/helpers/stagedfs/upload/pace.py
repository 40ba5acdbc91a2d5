"""Slows writers while more is pending than the store has lately taken in under a minute.

Autoscalers wait only about a minute for a pod, so the backlog must fit into that.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from agent.helpers.stagedfs.local.changes import ChangeQueue
from agent.helpers.stagedfs.waiting import now

_BACKLOG_SECONDS = 45.0
_MEMORY_SECONDS = 30.0
_LEAST_BYTES, _LEAST_FILES = 128 << 20, 500
"""This much may always be pending, as before anything has been measured."""
_RESUME_AT = 0.9


class Pace:
    def __init__(self, queue: ChangeQueue) -> None:
        self._queue = queue
        self._seconds = self._bytes = self._files = 0.0
        """How long uploads have run, and what they took. The past counts less and less."""
        self._under_way = 0
        self._counted_at = 0.0
        self._is_slowing = False

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Only the time in which uploads run counts, since an idle store is not a slow one."""
        self._count_time()
        self._under_way += 1
        try:
            yield
        finally:
            self._count_time()
            self._under_way -= 1

    def _count_time(self) -> None:
        passed, self._counted_at = now() - self._counted_at, now()
        if self._under_way:
            weight = math.exp(-passed / _MEMORY_SECONDS)
            self._seconds = self._seconds * weight + passed
            self._bytes, self._files = self._bytes * weight, self._files * weight

    def note_taken(self, size: int, files: int) -> None:
        self._bytes, self._files = self._bytes + size, self._files + files

    def is_behind(self, unsent: int) -> bool:
        """`unsent` is how many bytes of the writer's own open file wait for the store."""
        size, files = self._queue.weight + unsent, self._queue.uploads
        if size <= _LEAST_BYTES and files <= _LEAST_FILES:
            self._is_slowing = False
            return False
        self._count_time()
        times = _BACKLOG_SECONDS * (_RESUME_AT if self._is_slowing else 1) / max(self._seconds, 0.1)
        has_many_bytes = size > max(_LEAST_BYTES, self._bytes * times)
        self._is_slowing = has_many_bytes or files > max(_LEAST_FILES, self._files * times)
        return self._is_slowing

"""How a call waits without a thread, and how work runs in the background.

A call is a plain function. If it needs something that is not there yet, it starts getting that and
raises `Wait` before it has changed anything. It is then run again from its beginning. So no call
ever acts on what it saw before a wait, and a killed caller leaves nothing half done.
"""

import asyncio
import errno
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

call_began: ContextVar[float] = ContextVar("call_began", default=0.0)
"""When the running call was made. What was fresh then stays fresh for it, however long it waits."""
call_was_let_down: ContextVar[bool] = ContextVar("call_was_let_down", default=False)
"""Whether an optional wait of the running call has failed, so that it should not wait again."""

_running: set["asyncio.Task[Any]"] = set()


def now() -> float:
    """The monotonic clock. It is the loop's, so that a test can turn it."""
    return asyncio.get_running_loop().time()


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Wait(Exception):
    """Run the call again once `event` is done, or after `seconds`.

    If `event` fails, the call fails with it, unless the wait is `optional`.
    """

    def __init__(
        self, event: "asyncio.Future[Any]", seconds: float | None = None, *, optional: bool = False
    ) -> None:
        self.event, self.seconds, self.optional = event, seconds, optional


class Signal:
    """Something that happens again and again."""

    def __init__(self) -> None:
        self._next: asyncio.Future[None] | None = None

    def next(self) -> "asyncio.Future[None]":
        self._next = self._next or asyncio.get_running_loop().create_future()
        return self._next

    def fire(self) -> None:
        if self._next:
            self._next.set_result(None)
            self._next = None


def start(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Run `work` in the background. An OSError is for its waiters; any other ends the daemon."""
    task = asyncio.get_running_loop().create_task(work)
    _running.add(task)
    task.add_done_callback(_ended)
    return task


def _ended(task: "asyncio.Task[Any]") -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, OSError):
        raise error


def in_a_thread(work: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
    """For slow work on the disk. It must touch none of the daemon's state."""
    return asyncio.get_running_loop().run_in_executor(None, work, *arguments)


class SharedTasks:
    """Background work by name, so that all who need the same thing wait for one request."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}

    def get(self, name: Hashable) -> "asyncio.Task[None] | None":
        return self._tasks.get(name)

    def join(
        self, name: Hashable, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> "asyncio.Task[None]":
        async def run() -> None:
            try:
                await work()
            finally:
                del self._tasks[name]

        if name not in self._tasks:
            self._tasks[name] = start(run())
        return self._tasks[name]


class Allowance:
    """Bounds the bytes that requests hold in memory. They get their turns in order."""

    def __init__(self, most: int) -> None:
        self.most = self._free = most
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    @asynccontextmanager
    async def take(self, size: int) -> AsyncIterator[None]:
        """Its user must not be cancelled."""
        size = min(size, self.most)
        if self._waiting or size > self._free:
            self._waiting.append((size, turn := asyncio.get_running_loop().create_future()))
            await turn
        else:
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            while self._waiting and self._waiting[0][0] <= self._free:
                size, turn = self._waiting.popleft()
                self._free -= size
                turn.set_result(None)


def stale() -> OSError:
    """ESTALE. For a call by path, the kernel then looks the name up again and repeats the call."""
    return failure(errno.ESTALE)

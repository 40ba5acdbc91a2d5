"""Answers the kernel from the event loop. A call that must wait is put by, and run again later."""

import asyncio
import errno
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agent.helpers.fuse import requests, wire
from agent.helpers.fuse.requests import Request
from agent.helpers.fuse.serving import Disconnected, RequestReader
from agent.helpers.stagedfs.calls.callers import is_dying
from agent.helpers.stagedfs.calls.recorder import Condition
from agent.helpers.stagedfs.kernel.operations import LARGEST_WRITE, Body, Operations
from agent.helpers.stagedfs.waiting import Wait, call_began, call_was_let_down, now

_IN_A_ROW = 16
"""After this many requests, the store's answers get their turn."""
_WATCH_EVERY = 0.5


@dataclass(eq=False, slots=True)
class _Call:
    request: Request
    began: float
    body: Body = None
    condition: Condition | None = None
    """If it has one, its work is done, and only its reply waits."""
    was_let_down: bool = False
    wait: Wait | None = None


class Calls:
    def __init__(self, fuse: int, operations: Operations, on_end: Callable[[], object]) -> None:
        """`fuse` must not block. `on_end` is called when its last mount has gone."""
        self._fuse, self._operations, self._on_end = fuse, operations, on_end
        self._reader = RequestReader(fuse, LARGEST_WRITE)
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, _Call] = {}
        self._watch: asyncio.TimerHandle | None = None
        self._loop.add_reader(fuse, self.serve)

    def has_unconfirmed_changes(self) -> bool:
        waiting = self._waiting.values()
        return any(
            call.condition and not isinstance(call.request, requests.Open) for call in waiting
        )

    def serve(self, most: int = _IN_A_ROW) -> None:
        """Take the requests that the kernel has now."""
        for _ in range(most):
            try:
                request = self._reader.read()
            except Disconnected:
                if self._loop.remove_reader(self._fuse):
                    self._on_end()
                return
            if not request:
                return
            if not isinstance(request, requests.Interrupt):
                self._run(_Call(request, now()))
            elif call := self._waiting.get(request.interrupted):
                self._end_if_dying(call)

    def _run(self, call: _Call) -> None:
        call_began.set(call.began)
        call_was_let_down.set(call.was_let_down)
        try:
            if not call.condition:
                call.body, call.condition = self._operations.answer(call.request)
            if call.condition:
                call.condition()
        except Wait as wait:
            self._put_by(call, wait)
        except OSError as error:
            self._fail(call, error)
        else:
            self._waiting.pop(call.request.unique, None)
            if call.body is not None:
                wire.reply(self._fuse, call.request.unique, call.body)

    def _put_by(self, call: _Call, wait: Wait) -> None:
        request, timer = call.request, None
        if isinstance(request, requests.Write):
            request.data = bytes(request.data)
        self._waiting[request.unique], call.wait = call, wait.with_traceback(None)

        def resume(event: "asyncio.Future[Any] | None" = None) -> None:
            wait.event.remove_done_callback(resume)
            if timer:
                timer.cancel()
            if call.wait is not wait or request.unique not in self._waiting:
                return
            call.wait = None
            error = event and event.exception()
            if isinstance(error, OSError) and not wait.optional:
                self._fail(call, error)
            else:
                call.was_let_down |= bool(error)
                self._run(call)

        wait.event.add_done_callback(resume)
        if wait.seconds is not None:
            timer = self._loop.call_later(wait.seconds, resume)
        self._watch = self._watch or self._loop.call_later(_WATCH_EVERY, self._end_the_dying)

    def _fail(self, call: _Call, error: OSError) -> None:
        self._waiting.pop(call.request.unique, None)
        if error.errno != errno.ENOENT:
            self._operations.note_failure(call.request, error)
        wire.reply(self._fuse, call.request.unique, error=error.errno or errno.EIO)

    def _end_the_dying(self) -> None:
        """Even SIGKILL waits for our answer. The kernel tells of only a caller's first signal."""
        for call in list(self._waiting.values()):
            if now() - call.began > _WATCH_EVERY / 2:
                self._end_if_dying(call)
        self._watch = (
            self._loop.call_later(_WATCH_EVERY, self._end_the_dying) if self._waiting else None
        )

    def _end_if_dying(self, call: _Call) -> None:
        request = call.request
        if request.pid and is_dying(request.pid):
            self._fail(call, OSError(errno.EINTR, "its caller has been killed"))

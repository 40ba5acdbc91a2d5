"""The loop that reads a FUSE connection's requests and has them answered."""

import errno
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

from agent.helpers.fuse import wire
from agent.helpers.fuse.requests import Request, parse

_ROOM_FOR_HEADERS = 8192


class Disconnected(Exception):
    """The last mount of the connection has gone, or the connection was aborted."""


class RequestReader:
    """Reads requests into a buffer of its own, so each thread needs one.

    The kernel refuses a read that could not hold the `largest_write` that INIT has allowed.
    """

    def __init__(self, fuse: int, largest_write: int) -> None:
        self._fuse = fuse
        self._buffer = memoryview(mmap.mmap(-1, largest_write + _ROOM_FOR_HEADERS))

    def read(self, *, copy: bool = False) -> Request | None:
        """The next request, or None if the descriptor does not block and none waits.

        A write's data lasts only until the next call, unless `copy` is set.
        """
        while True:
            try:
                data = self._buffer[: os.readv(self._fuse, [self._buffer])]
            except BlockingIOError:
                return None
            except FileNotFoundError:  # The request's caller was killed just then.
                continue
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    raise Disconnected from None
                raise
            return parse(bytes(data) if copy else data)


def respond(fuse: int, request: Request, answer: Callable[[Request], bytes | None]) -> None:
    """Reply with what `answer` returns, or with the OSError that it raises.

    It returns None if the request takes no reply, or will get one later through `wire.reply`.
    """
    try:
        if (body := answer(request)) is not None:
            wire.reply(fuse, request.unique, body)
    except OSError as error:
        wire.reply(fuse, request.unique, error=error.errno or errno.EIO)


class Server:
    """Calls `serve` with each request of a connection.

    Threads start as they are needed, so that a slow call holds up no other. While `most_threads`
    calls wait, nothing is read, not even an interrupt. So a call that can wait without end should
    return at once, and reply later from any thread.

    `on_end` is called when the last mount has gone, and ends the process. So does any exception
    from `serve`, since the state may then be wrong; the agent heals that like any other death.
    """

    def __init__(
        self,
        fuse: int,
        serve: Callable[[Request], None],
        on_end: Callable[[], NoReturn],
        *,
        largest_write: int,
        most_threads: int,
    ) -> None:
        self._fuse = fuse
        self._serve = serve
        self._on_end = on_end
        self._largest_write = largest_write
        self._most_threads = most_threads
        self._lock = threading.Lock()
        """Guards the three fields below."""
        self._threads = self._busy = 0
        self._backlog: list[Request] = []

    def start(self, already_read: Iterable[Request] = ()) -> None:
        """Start serving in the background, first the requests that were `already_read`."""
        with self._lock:
            self._backlog += reversed(list(already_read))
            self._add_thread()

    def _add_thread(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()
        self._threads += 1

    def _work(self) -> None:
        try:
            try:
                self._serve_requests()
            except Disconnected:
                self._on_end()
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(1)

    def _serve_requests(self) -> NoReturn:
        reader = RequestReader(self._fuse, self._largest_write)
        while True:
            if request := (self._backlog and self._take_from_backlog()) or reader.read():
                with self._lock:
                    self._busy += 1
                    if self._busy == self._threads < self._most_threads:
                        with suppress(RuntimeError):  # The node has no thread to spare.
                            self._add_thread()
                self._serve(request)
                with self._lock:
                    self._busy -= 1

    def _take_from_backlog(self) -> Request | None:
        with self._lock:
            return self._backlog.pop() if self._backlog else None

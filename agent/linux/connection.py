"""A copy of a FUSE daemon's descriptor. While it is held, a crash makes callers wait, not fail.

A process that holds a connection must never send a request on it: it could not be killed.
"""

import os
import select
import socket
import threading
import time
from contextlib import suppress

from agent.linux import syscalls as linux
from agent.linux.processes import Process

_FUSE_DEVICE = os.makedev(10, 229)
_LONGEST_HOLD = 12
"""How many times its length a hold can be prolonged to."""


class FuseConnection:
    def __init__(self, fd: int) -> None:
        self._lock = threading.Lock()
        self._fd: int | None = fd
        self._timer: threading.Timer | None = None
        self._deadline = self._latest = float("inf")
        self._hold = 0.0

    @classmethod
    def take(cls, process: Process, number: int) -> "FuseConnection | None":
        """Copy descriptor `number` of a daemon. None if that is denied, or is not `/dev/fuse`."""
        try:
            fd = linux.pidfd_getfd(process.pidfd, number)
        except OSError:
            return None
        if os.fstat(fd).st_rdev != _FUSE_DEVICE:
            os.close(fd)
            return None
        return cls(fd)

    def is_open(self) -> bool:
        """Whether the connection lives: it is not closed or aborted, and still has a mount."""
        with self._lock:
            if self._fd is None:
                return False
            poller = select.poll()
            poller.register(self._fd, select.POLLERR)
            return not poller.poll(0)

    def close_after(self, seconds: float) -> None:
        """Close it after `seconds`, unless a deadline is already set.

        The timer has its own thread, so a stuck heal cannot hold callers.
        """
        with self._lock:
            if self._fd is not None and not self._timer:
                now, self._hold = time.monotonic(), seconds
                self._deadline, self._latest = now + seconds, now + _LONGEST_HOLD * seconds
                self._set_timer()

    def prolong(self) -> None:
        """Let the time of `close_after` begin anew, within a bound."""
        with self._lock:
            if self._timer:
                self._deadline = min(time.monotonic() + self._hold, self._latest)

    def _set_timer(self) -> None:
        timer = threading.Timer(self.seconds_left, self._expire)
        timer.daemon = True
        timer.start()
        # Keep the timer only once it runs, so that one that did not start is tried again.
        self._timer = timer

    def _expire(self) -> None:
        # If no thread can start, the connection closes now.
        with self._lock, suppress(RuntimeError):
            if self._fd is not None and self.seconds_left > 0:
                self._set_timer()
                return
        self.close()

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def hand_over(self, receiver: socket.socket, *others: int) -> bool:
        """Send `others` and then the descriptor, and close this copy. False if it was closed."""
        with self._lock:
            if self._fd is None:
                return False
            socket.send_fds(receiver, [b"."], [*others, self._fd], socket.MSG_DONTWAIT)
        self.close()
        return True

    def close(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._fd is not None:
                os.close(self._fd)
            self._fd = None

"""A process held by pidfd, so that no signal can reach a stranger who got its PID."""

import functools
import os
import select
import signal
import subprocess
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class ProcessId:
    pid: int
    start_ticks: int
    """Since boot. Unlike a wall-clock time, this does not move when the clock is set."""
    boot_id: str


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _stat(pid: int) -> list[bytes]:
    """The first thread's `stat` from the state on. The process's own adds up every thread."""
    fd = os.open(f"/proc/{pid}/task/{pid}/stat", os.O_RDONLY)
    try:
        return os.read(fd, 2048).rpartition(b")")[2].split()
    finally:
        os.close(fd)


class Process:
    def __init__(self, pid: int, child: subprocess.Popen[bytes] | None = None) -> None:
        self._child = child
        self.pidfd = os.pidfd_open(pid)
        # Closed with the last reference, so that no thread ever polls a reused number.
        weakref.finalize(self, os.close, self.pidfd)
        self.id = ProcessId(pid, int(_stat(pid)[19]), boot_id())

    @classmethod
    def adopt(cls, identity: ProcessId) -> "Process | None":
        try:
            process = cls(identity.pid)
        except (OSError, OverflowError):
            return None
        return process if process.id == identity and not process.wait(0) else None

    def wait(self, seconds: float) -> bool:
        """Wait a while for it to exit, and return whether it has. A child of ours is reaped."""
        poller = select.poll()
        poller.register(self.pidfd, select.POLLIN)
        exited = bool(poller.poll(max(0, seconds) * 1000))
        if exited and self._child:
            self._child.poll()
        return exited

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.pidfd, number)

    def is_stopped(self) -> bool:
        """Whether a signal has stopped it. One that a debugger holds does not count."""
        try:
            if self._child:  # The kernel tells a parent, with no file to read.
                peek = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
                return os.waitid(os.P_PIDFD, self.pidfd, peek) is not None
            return _stat(self.id.pid)[0] == b"T"
        except (OSError, IndexError):
            return False

    @property
    def exit_code(self) -> int | None:
        """Its exit code.

        None while it runs, and for an adopted process: only a parent learns it.
        """
        return self._child.poll() if self._child else None

    def describe_exit(self) -> str:
        code = self.exit_code
        if code is None:
            return "exited"
        return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"

    def bytes_moved(self) -> int:
        """The bytes that it has passed through `read` and `write`, or 0 if that is unknown."""
        try:
            counters = psutil.Process(self.id.pid).io_counters()
        except (psutil.Error, OSError, AttributeError):  # A kernel can be built without them.
            return 0
        return counters.read_chars + counters.write_chars

    def usage(self) -> tuple[int, float] | None:
        """Resident bytes and CPU seconds, while it lives."""
        try:
            process = psutil.Process(self.id.pid)
            usage = process.memory_info().rss, sum(process.cpu_times()[:2])
        except psutil.Error:
            return None
        return None if self.wait(0) else usage

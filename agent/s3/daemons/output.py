"""A daemon's output: a file, so that it needs no agent, on a tmpfs, so that it is bounded."""

import os
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agent.base.logs import Log
from agent.linux.syscalls import punch_hole

log = Log(__name__)

LOG_BYTES = 1 << 20

_FREE_PAST = LOG_BYTES // 4
_BYTES_PER_PASS = 32 << 10
_LINE_LIMIT = 2000
_LEVEL = re.compile(r"(?:\S+ +|[\d/]+ [\d:]+ )(WARN|ERROR|CRITICAL)")
_FAILED_CLOSE = re.compile(rb"(?:flush|release) failed|Handle\.(?:Flush|Release) error")
_MOST_FAILED_CLOSES = 200
_MOST_LINES = 50
_WINDOW_SECONDS = 600.0


class Output:
    def __init__(self, folder: Path, redact: Callable[[str], str], **tags: str) -> None:
        self._path = folder / "output"
        self._bookmark = folder / "forwarded"
        self._redact = redact
        self._tags = tags
        self._lock = threading.Lock()
        self._recent: deque[str] = deque(maxlen=40)
        self._offset = 0
        self._logged: Counter[str] = Counter()
        self._window_ends = 0.0
        self.listeners: list[Callable[[str], None]] = []
        """Each gets every line that is forwarded, with no secret in it."""
        with suppress(OSError, ValueError):
            self._offset = int(self._bookmark.read_text())

    def open_for_daemon(self) -> int:
        self.forward(to_the_end=True)
        self._recent.clear()
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def last_words(self) -> str:
        self.forward(to_the_end=True)
        with self._lock:
            return "\n".join(self._recent)

    def close(self) -> None:
        """Pass no more text on, and drop the callbacks.

        They refer back to the daemon, which would then stay in memory until a full collection.
        """
        self.listeners, self._redact = [], lambda _: ""

    def forward(self, *, to_the_end: bool = False) -> None:
        """Log the new lines. Of a flood it keeps the newest, and those that tell of a lost file."""
        with self._lock, suppress(FileNotFoundError):
            found = os.stat(self._path)
            if found.st_size == self._offset:
                return
            start = self._offset if self._offset < found.st_size else 0
            with self._path.open("r+b", buffering=0) as file:
                try:
                    start = file.seek(start, os.SEEK_DATA)
                except OSError:  # All of it has been freed.
                    return
                data = file.readall()
                self._offset = start + len(data) - self._pass_on(data, to_the_end)
                # Only now, so that an agent that is killed midway leaves its lines to the next.
                if found.st_blocks * 512 > _FREE_PAST:
                    with suppress(OSError):  # Truncating would drop what has come since the read.
                        punch_hole(file.fileno(), self._offset)
            with suppress(OSError):
                self._bookmark.write_text(str(self._offset))

    def _pass_on(self, data: bytes, to_the_end: bool) -> int:
        """Returns the length of the unfinished line that is left for the next time."""
        *lines, unfinished = data.lstrip(b"\0").split(b"\n")
        if to_the_end or len(unfinished) > _BYTES_PER_PASS:
            lines, unfinished = [*lines, unfinished], b""
        if len(data) > _BYTES_PER_PASS:
            older = data.count(b"\n", 0, -_BYTES_PER_PASS) + 1
            losses = list(filter(_FAILED_CLOSE.search, lines[:older]))
            lines[:older] = losses[:_MOST_FAILED_CLOSES]
            if self._may_log("dropped"):
                dropped = len(data) - _BYTES_PER_PASS
                log.warning("daemon output dropped", **self._tags, bytes=dropped)
        for raw in filter(bytes.strip, lines):
            line = self._redact(raw.decode(errors="replace"))
            self._recent.append(line[:_LINE_LIMIT])
            self._log(line[:_LINE_LIMIT])
            self._tell_listeners(line)
        return len(unfinished)

    def _tell_listeners(self, line: str) -> None:
        for listener in self.listeners:
            try:
                listener(line)
            except Exception:  # The lines after it are never read again, and may tell of a loss.
                log.exception("could not act on a daemon's line", **self._tags)

    def _log(self, line: str) -> None:
        if not (level := _LEVEL.match(line)):
            log.info("daemon output", **self._tags, line=line)
        elif self._may_log(level[1]):
            write = log.warning if level[1] == "WARN" else log.error
            write("daemon output", **self._tags, line=line)

    def _may_log(self, kind: str) -> bool:
        """Bounds each kind of warning, as a pod's program can cause one with every call."""
        if (now := time.monotonic()) >= self._window_ends:
            self._logged, self._window_ends = Counter(), now + _WINDOW_SECONDS
        self._logged[kind] += 1
        if self._logged[kind] == _MOST_LINES + 1:
            seconds = round(self._window_ends - now)
            log.warning("daemon output muted", **self._tags, kind=kind, seconds=seconds)
        return self._logged[kind] <= _MOST_LINES

"""Passes the times of open files on to the next daemon.

A file that was written here shows the time of that write, and its object has that of its upload.
A relay takes a file with another time for another file, so the next daemon must show the same one.
"""

import json
import os
import time
from contextlib import suppress
from email.utils import formatdate

from agent.helpers.stagedfs.store import Listed

_FOLDER = "times"


class Times:
    def __init__(self) -> None:
        self._own = f"{_FOLDER}/{time.time_ns()}"
        self._inherited: dict[tuple[object, ...], int] = {}
        """Their files stay, since nobody knows when a relay's last reader goes."""
        os.makedirs(_FOLDER, exist_ok=True)
        for name in sorted(os.listdir(_FOLDER)):
            with suppress(ValueError), open(f"{_FOLDER}/{name}", "rb") as file:
                *stored, mtime_ns = json.load(file)
                self._inherited[tuple(stored)] = mtime_ns

    def of(self, listed: Listed) -> int:
        version = self._inherited and formatdate(listed.mtime_ns // 10**9, usegmt=True)
        return self._inherited.get((listed.key, listed.size, version or ""), listed.mtime_ns)

    def keep(self, number: int, key: str, size: int, version: str, mtime_ns: int) -> None:
        with open(f"{self._own}-{number}", "w") as file:
            json.dump([key, size, version, mtime_ns], file)

    def forget(self, number: int) -> None:
        with suppress(OSError):
            os.unlink(f"{self._own}-{number}")

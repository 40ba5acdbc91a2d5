"""What a relay tells the agent, in two files beside its source. Either may outlive the other.

A file has one entry for each loss, ended by a zero byte, and then an empty entry.
"""

import os
from collections.abc import Iterable
from typing import NamedTuple

LOST = ".lost"
"""What the daemon's death has cost. It is written once."""
WRITING = ".writing"
"""What the relay's own death would cost. A relay that ends in order empties it."""

_MOST_NAMED = 100
_MOST_BYTES = 1 << 18


class Loss(NamedTuple):
    pod_uid: str = ""
    """Empty if that is unknown."""
    path: str = ""
    """From the volume's root. Empty if that is unknown."""
    written: bool = True
    """Otherwise it was only open, and must be opened again."""


def create(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)


def write(fd: int, losses: Iterable[Loss]) -> None:
    """Replace the file's entries. Past a limit, they lose their paths."""
    bounded = (
        loss._replace(path=loss.path[:1024] if number < _MOST_NAMED else "")
        for number, loss in enumerate(dict.fromkeys(losses))
    )
    entries = (f"{written:d}/{uid}/{path}\0" for uid, path, written in dict.fromkeys(bounded))
    os.pwrite(fd, os.fsencode("".join(entries)) + b"\0", 0)


def read(path: str) -> list[Loss] | None:
    """The file's entries. None if it is missing, empty, unfinished or damaged."""
    try:
        with open(path, "rb") as file:
            entries = os.fsdecode(file.read(_MOST_BYTES)).split("\0")[:-1]
        fields = (entry.split("/", 2) for entry in entries[: entries.index("")])
        return [Loss(uid, name, written == "1") for written, uid, name in fields]
    except (OSError, ValueError):
        return None

"""What a staged daemon notes of each file that is open for writing, so that a relay can go on.

The notes are slots of one file in the daemon's folder. They are never synced, since they only have
to outlast the process. The next agent may be of another release, so a new layout needs a new name.
"""

import os
import struct
from typing import NamedTuple

FILE = "writers.1"
MOST_NOTES, MOST_HANDLES = 256, 8
ROOM_FOR_NOTE, ROOM_FOR_BYTES = 4096, 64 << 10
SLOT = ROOM_FOR_NOTE + ROOM_FOR_BYTES
UNKNOWN = -1
CARRIED = os.O_NONBLOCK
"""A relay opens a file with this flag only to carry on its writer."""

_NUMBERS = struct.Struct(f"<{18 + MOST_HANDLES}q")
EMPTY = bytes(_NUMBERS.size)


class WriterNote(NamedTuple):
    daemon: int
    """The PID of the daemon that wrote it."""
    node: int
    flags: int
    """How to open the file again."""
    opener: int
    is_relays: int
    """Whether that process is a relay."""
    last_writer: int
    """The thread that made the last write."""
    last_request: int
    """The ID of that write's request, which the kernel sends again if it has got no answer.

    Before the first write, it is that of the `open`.
    """
    is_held: int
    """Whether its pod is held. If not, a `close` must wait for the upload."""
    version_size: int
    version_ns: int
    """The size and the time of the version that it builds on. UNKNOWN if any version will do."""
    start: int
    end: int
    """The file is that version up to `start`, and then the unsaved bytes up to `end`."""
    layer: int
    """The file in `data/` that has those bytes. Zero if they are in the slot."""
    is_changed: int
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    """What programs have set, or UNKNOWN."""
    handles: tuple[int, ...]
    key: str

    def pack(self) -> bytes:
        unused = (0,) * (MOST_HANDLES - len(self.handles))
        return _NUMBERS.pack(*self[:-2], *self.handles, *unused) + self.key.encode() + b"\0"

    @classmethod
    def unpack(cls, slot: bytes) -> "WriterNote":
        """Raises ValueError."""
        key, found, _ = slot[_NUMBERS.size : ROOM_FOR_NOTE].partition(b"\0")
        if not found:
            raise ValueError("the note is cut short")
        numbers = _NUMBERS.unpack_from(slot)
        handles = tuple(filter(None, numbers[-MOST_HANDLES:]))
        return cls._make((*numbers[:-MOST_HANDLES], handles, key.decode()))

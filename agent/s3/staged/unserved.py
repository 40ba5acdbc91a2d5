"""What a staging folder has pending, read from the disk, for when no daemon tells."""

import os
import sqlite3
import stat
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from agent.helpers import writer_notes
from agent.helpers.jobs import UnsavedFile
from agent.helpers.stagedfs import BARRIER, DATA, JOURNAL, PENDING_MARK, UPLOADS
from agent.helpers.writer_notes import ROOM_FOR_NOTE, SLOT, WriterNote


class PendingFile(NamedTuple):
    size: int
    since: float
    """In seconds since the epoch."""


def plain_files(work: Path) -> dict[str, PendingFile]:
    """Those from before the journal, by path. An empty folder's ends in a slash."""
    top, found = work / UPLOADS, {}
    with suppress(FileNotFoundError):
        for path, folders, files, fd in os.fwalk(top):
            below = path.removeprefix(str(top))[1:]
            if below and not folders and not files:
                found[f"{below}/"] = PendingFile(0, os.fstat(fd).st_ctime)
            for name in set(files) - {BARRIER}:
                with suppress(FileNotFoundError):
                    about = os.stat(name, dir_fd=fd, follow_symlinks=False)
                    found[os.path.join(below, name)] = PendingFile(about.st_size, about.st_ctime)
    return found


def journal_files(work: Path) -> dict[str, PendingFile]:
    """Those in the journal, by key. The caller keeps daemons out. Raises sqlite3.Error."""
    if not os.path.lexists(work / PENDING_MARK):
        return {}
    if any(os.path.islink(work / (JOURNAL + ending)) for ending in ("", "-wal")):
        raise sqlite3.DatabaseError("it is a symlink")
    # It changes nothing, and takes no lock of SQLite's, which a reader could not.
    address = f"{(work / JOURNAL).as_uri()}?mode=ro&vfs=unix-none"
    with closing(sqlite3.connect(address, uri=True)) as db:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        rows = db.execute("SELECT key, size, since FROM changes ORDER BY number")
        return {str(key): PendingFile(int(size), float(since)) for key, size, since in rows}


def unsaved_files(work: Path, pid: int, stack: ExitStack) -> list[UnsavedFile]:
    """The files that the dead daemon with that PID has left a note on, with their bytes.

    Call it before the next daemon starts, which removes both. `stack` closes the descriptors.
    """

    def open_below(*names: str) -> int:
        """The daemon can change its folder, so nothing in it is followed or waited for."""
        fd = os.open(work, os.O_PATH)
        for name in names:
            stack.callback(os.close, fd)
            access = os.O_RDONLY if name == DATA else os.O_RDWR  # The relay frees what it has read.
            fd = os.open(name, access | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)
        stack.callback(os.close, fd)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise FileNotFoundError(names)
        return fd

    found = []
    with suppress(OSError):
        notes = open_below(writer_notes.FILE)
        for offset in range(0, min(os.fstat(notes).st_size, writer_notes.MOST_NOTES * SLOT), SLOT):
            with suppress(OSError, ValueError):
                slot = os.pread(notes, ROOM_FOR_NOTE, offset)
                if (note := WriterNote.unpack(slot)).daemon == pid:
                    layer = open_below(DATA, str(note.layer)) if note.layer else None
                    size = 0 if note.layer else min(note.end - note.start, SLOT - ROOM_FOR_NOTE)
                    data = os.pread(notes, size, offset + ROOM_FOR_NOTE)
                    found.append(UnsavedFile(slot=slot, data=data, layer=layer))
    return found

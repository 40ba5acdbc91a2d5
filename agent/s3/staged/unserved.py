"""What a staging folder has pending, read from the disk, for when no daemon tells."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from agent.helpers.stagedfs import BARRIER, JOURNAL, PENDING_MARK, UPLOADS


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

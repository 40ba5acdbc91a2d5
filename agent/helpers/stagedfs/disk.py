"""What a staged volume keeps on the node's disk: which entries are pending, and their room."""

import errno
import os
import time
from contextlib import suppress
from dataclasses import dataclass

from agent.helpers.stagedfs import UPLOADS
from agent.helpers.stagedfs.tree import Entry, Tree, failure, named

BLOCK = 4096
_MOST_PENDING = 100_000


@dataclass
class Pending:
    since: float
    """When the oldest change that the bucket lacks was made."""
    due: float | None = None
    """When to upload it. None until it is closed."""
    awaited: bool = False
    """Somebody waits for what one writer has closed, so it goes although another has it open."""
    sending: bool = False
    changed: float | None = None
    """When it was first changed during this upload."""
    tries: int = 0
    failure: str = ""


def place_of(entry: Entry) -> str:
    return f"{UPLOADS}/{entry.key}"


def _cost(size: int) -> int:
    """Whole blocks, and one more for the file's name and inode."""
    return (-(-size // BLOCK) + 1) * BLOCK


class Disk:
    """`keep_free` bytes of the node's disk are never taken, whatever `limit` is."""

    def __init__(self, tree: Tree, limit: int, keep_free: int) -> None:
        self._tree = tree
        self._keep_free = keep_free
        self._used = 0
        self.limit = limit
        self.pending: dict[Entry, Pending] = {}
        self.refused: float | None = None
        """When a write last found no room."""

    def recover(self) -> None:
        """Take up what the last daemon left. Whatever is there is pending."""
        os.makedirs(UPLOADS, exist_ok=True)
        self._tree.root.local = True
        folders = [self._tree.root]
        for folder in folders:
            for found in list(os.scandir(place_of(folder))):
                about = found.stat()
                name, kind = named(found.name, is_folder=found.is_dir())
                size = 0 if found.is_dir() else about.st_size
                entry = Entry(None, name, kind, size, about.st_mtime_ns, stored=True, local=True)
                entry.attach(folder, name)
                age = max(0, time.time() - about.st_ctime)
                entry.closed = entry.emptied = time.monotonic() - age
                self.pending[entry] = Pending(entry.closed, due=0)
                self.charge(entry)
                folders += [entry] if entry.is_folder else []

    def room(self) -> int:
        disk = os.statvfs(".")
        return max(0, min(self.limit - self._used, disk.f_bavail * disk.f_frsize - self._keep_free))

    def has_room(self, entry: Entry, size: int) -> bool:
        """Whether the entry can have this size now. If not, it has waited: check all again.

        Raises ENOSPC unless an upload that has not failed is about to free some room.
        """
        more = _cost(size) - entry.charged
        if more <= 0 or (
            more <= self.room() and (entry.local or len(self.pending) < _MOST_PENDING)
        ):
            return True
        others = (p for e, p in self.pending.items() if e is not entry and not e.writers)
        if _cost(size) > self.limit or all(pending.failure for pending in others):
            self.refused = time.monotonic()
            raise failure(errno.ENOSPC)
        self._tree.changed.wait(1)
        return False

    def charge(self, entry: Entry, coming: int | None = None) -> None:
        """Count what the entry takes now, or the size that is `coming`."""
        takes = _cost(entry.size) if entry.local or entry.fd is not None else 0
        takes = takes if coming is None else _cost(coming)
        self._used += takes - entry.charged
        entry.charged = takes

    def make_folders(self, folder: Entry) -> None:
        """Each is pending, so that it leaves the disk again even if no file comes into it."""
        for each in reversed([each for each in folder.ancestry() if not each.local]):
            os.makedirs(place_of(each), exist_ok=True)
            each.local = True
            self.mark_changed(each)

    def mark_changed(self, entry: Entry) -> None:
        self.charge(entry)
        if not entry.local:  # It is open, and has lost its name.
            return
        if not (pending := self.pending.get(entry)):
            self.pending[entry] = Pending(time.monotonic())
            self._tree.changed.notify_all()
        elif pending.sending and pending.changed is None:
            pending.changed = time.monotonic()

    def drop(self, entry: Entry, *, is_replaced: bool = False) -> None:
        """Remove a file, or an empty folder, from the disk."""
        if entry.local and not is_replaced:
            with suppress(FileNotFoundError):
                (os.rmdir if entry.is_folder else os.unlink)(place_of(entry))
        entry.local = False
        entry.touch()
        self.pending.pop(entry, None)
        self.charge(entry)

    def prune(self, folder: Entry) -> None:
        """Remove the local folders that were there only for a file that has left."""
        with suppress(OSError):
            for each in folder.ancestry():
                if not each.parent or each in self.pending:
                    return
                self.drop(each)

    def sync(self, fd: int) -> None:
        """Make a file or folder outlast a power cut, and close `fd`."""
        try:
            with self._tree.unlocked():
                os.fsync(fd)
        finally:
            os.close(fd)

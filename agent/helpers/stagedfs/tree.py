"""The names that a staged volume has: those in the bucket, with the pending ones laid over them.

One lock guards all of a daemon's state, and is let go only around slow calls. Every method here and
in the modules above expects it to be held. A path is either *used* by calls to the store, or
*changed* by one operation, never both. So no upload can land under a name that has been left.
"""

import errno
import itertools
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from agent.helpers.stagedfs.store import Listed, Store, StoreError
from agent.helpers.stagedfs.times import Times

LINK_SUFFIX = ".rclonelink"
"""A symlink is an object with this ending that holds its target, as for rclone itself."""
NAME_SECONDS = 1
"""For how long the kernel keeps the answer to a lookup."""

_PATIENCE = 5.0
_LISTING_SHARE = 0.2  # The most of its time that a program waits for one folder's listings.
_TRIM_AFTER = 50_000
_numbers = itertools.count(3)  # After the root and the barrier.


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@dataclass(eq=False, slots=True)
class Entry:
    """A file, a folder or a symlink. It keeps its number through renames and uploads."""

    parent: "Entry | None"
    """None for the root, and for an entry that has lost its name."""
    name: str
    kind: int
    size: int = 0
    mtime_ns: int = field(default_factory=time.time_ns)
    number: int = field(default_factory=lambda: next(_numbers))
    lookups: int = 0
    stored: bool = False
    """The bucket may have something under its name."""
    listed: int | None = None
    """Its object's time in listings. None until it is listed after a change of ours."""
    served: str | None = None
    """Likewise in downloads, for which some stores give another time."""
    local: bool = False
    """It is on the node's disk."""
    lost: bool = False
    """An operator has discarded it, or another node has replaced or deleted it."""
    charged: int = 0
    fd: int | None = None
    """Its local content while it is open. That outlasts its upload, and its name."""
    handles: int = 0
    writers: int = 0
    """How many of its handles have changed it."""
    opened: float = 0
    """When its first writer came."""
    closed: float = 0
    """When a writer last left some of its bytes in it."""
    emptied: float = 0
    paged: float = 0
    """When a mapping's pages last came. The kernel sends them through any writable handle."""
    children: "dict[str, Entry]" = field(default_factory=dict)
    fresh_until: float | None = None
    """When `children` must be listed again. None if they never were."""
    failures: int = 0
    """How many listings in a row have failed. Each gives the next more time."""
    touched: set[str] | None = None
    """During a listing, the names that it is out of date for."""

    @property
    def is_folder(self) -> bool:
        return self.kind == stat.S_IFDIR

    @property
    def key(self) -> str:
        """Its name in the bucket and on the disk. Raises ESTALE if it has none."""
        names = [entry.name for entry in self.ancestry()]
        if names.pop():
            raise failure(errno.ESTALE)
        return "/".join(reversed(names)) + (LINK_SUFFIX if self.kind == stat.S_IFLNK else "")

    def ancestry(self) -> "Iterator[Entry]":
        entry: Entry | None = self
        while entry:
            yield entry
            entry = entry.parent

    def descendants(self) -> "list[Entry]":
        """Itself and all that is known below it, each folder before its children."""
        found = [self]
        for entry in found:
            found += entry.children.values()
        return found

    def touch(self) -> None:
        if self.parent and self.parent.touched is not None:
            self.parent.touched.add(self.name)

    def attach(self, parent: "Entry", name: str) -> None:
        self.detach()
        if occupant := parent.children.get(name):
            occupant.detach()
        self.parent, self.name, parent.children[name] = parent, name, self
        self.touch()

    def detach(self) -> None:
        self.touch()
        if self.parent and self.parent.children.get(self.name) is self:
            del self.parent.children[self.name]
        self.parent = None

    def lose(self) -> None:
        self.lost = True
        self.detach()

    def mark_stored(self) -> None:
        for entry in self.ancestry():
            entry.stored = True

    def expire(self) -> None:
        if self.fresh_until is not None:
            self.fresh_until = 0


def named(name: str, *, is_folder: bool) -> tuple[str, int]:
    """The name and the kind that a program sees for the last part of a key."""
    if is_folder:
        return name, stat.S_IFDIR
    link = name.removesuffix(LINK_SUFFIX)
    return (link, stat.S_IFLNK) if link and link != name else (name, stat.S_IFREG)


class Tree:
    def __init__(self, store: Store, ttl: float) -> None:
        self.store = store
        self.times = Times()
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.root = Entry(None, "", stat.S_IFDIR, number=1, lookups=1, stored=True)
        self.using: list[Entry] = []
        self.changing: list[Entry] = []
        self._ttl = ttl
        self._listed_since_trim = 0

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    def is_changing(self, entry: Entry) -> bool:
        return bool(self.changing) and any(each in self.changing for each in entry.ancestry())

    @contextmanager
    def use(self, entry: Entry) -> Iterator[str]:
        """Keep the entry's key as it is, and yield it."""
        self.changed.wait_for(lambda: not self.is_changing(entry))
        self.using.append(entry)
        try:
            yield entry.key
        finally:
            self.using.remove(entry)
            self.changed.notify_all()

    @contextmanager
    def change(self, *entries: Entry) -> Iterator[None]:
        """Have the entries, and all below them, to oneself. It waits for their uploads."""

        def has_any(others: list[Entry]) -> bool:
            return any(each in entries for other in others for each in other.ancestry())

        self.changed.wait_for(
            lambda: not has_any(self.changing) and not any(map(self.is_changing, entries))
        )
        self.changing += entries
        try:
            self.changed.wait_for(lambda: not has_any(self.using))
            yield
        finally:
            for entry in entries:
                self.changing.remove(entry)
            self.changed.notify_all()

    def version(self, entry: Entry) -> str:
        key = entry.key
        with self.unlocked():
            return self.store.version(key)

    def pass_on_time(self, entry: Entry) -> None:
        """Call it when a file is opened, and when its object, key or time has changed."""
        if entry.handles and entry.served and entry.mtime_ns != entry.listed:
            with suppress(OSError):  # It has lost its name, or the disk is full.
                self.times.keep(entry.number, entry.key, entry.size, entry.served, entry.mtime_ns)

    def find(self, folder: Entry, name: str) -> Entry | None:
        known = folder.children.get(name)
        if not known or not known.local:
            self.refresh(folder)
        return folder.children.get(name)

    def refresh(self, folder: Entry) -> None:
        """List a folder if that is due. While the store fails, the last listing stays in use."""
        self.changed.wait_for(lambda: folder.touched is None)
        if (folder.fresh_until or 0) > (began := time.monotonic()):
            return
        patience = (_PATIENCE + len(folder.children) / 1000) * (1 + folder.failures)
        folder.touched = set()
        try:
            with self.use(folder) as key:
                with self.unlocked():
                    found = self.store.list(key, None if folder.fresh_until is None else patience)
                self._merge(folder, found, folder.touched)
            folder.failures = 0
        except StoreError:
            if folder.fresh_until is None:
                raise
            folder.failures += 1
        finally:
            folder.touched = None
            self.changed.notify_all()
        self.set_fresh(folder, (time.monotonic() - began) / _LISTING_SHARE)

    def set_fresh(self, folder: Entry, at_least: float = 0) -> None:
        folder.fresh_until = time.monotonic() + max(self._ttl, at_least)

    def _merge(self, folder: Entry, found: list[Listed], touched: set[str]) -> None:
        theirs = {}
        for each in sorted(found, key=lambda each: each.is_folder):  # A folder hides a file.
            name, kind = named(os.path.basename(each.key), is_folder=each.is_folder)
            if name not in ("", ".", "..") and "\0" not in name:
                theirs[name] = kind, each
        for name in (theirs.keys() | folder.children.keys()) - touched:
            ours, (kind, listed) = folder.children.get(name), theirs.get(name, (0, None))
            if ours and (ours.local or ours.writers or ours in self.changing):
                ours.stored |= listed is not None
            elif ours and listed and kind == ours.kind and _is_the_same(ours, listed):
                ours.listed, ours.stored = listed.mtime_ns, True
            else:
                if ours:
                    ours.lose()
                if listed:
                    shown = self.times.of(listed)
                    new = Entry(None, name, kind, listed.size, shown, listed=listed.mtime_ns)
                    new.attach(folder, name)
                    new.mark_stored()
                    self._listed_since_trim += 1
        if self._listed_since_trim > _TRIM_AFTER:
            self._trim()

    def _trim(self) -> None:
        """Forget the names that only old listings know, so that a walk cannot fill the memory."""
        self._listed_since_trim, now = 0, time.monotonic()
        for entry in reversed(self.root.descendants()):
            parent = entry.parent
            if not parent or entry.lookups or entry.local or entry.children:
                continue
            is_old = parent.touched is None and (parent.fresh_until or 0) < now
            if is_old and not self.is_changing(entry):
                entry.detach()
                parent.fresh_until = None


def _is_the_same(ours: Entry, listed: Listed) -> bool:
    return ours.is_folder or (ours.size == listed.size and ours.listed in (None, listed.mtime_ns))

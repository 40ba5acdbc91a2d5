"""The changes that the bucket lacks, in the order in which programs made them.

Carrying out any beginning of the queue gives a state that the programs could have left. A later
change may take an earlier one out of the queue, but only where `_may_drop` shows that this holds.
"""

import asyncio
import math
import os
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from typing import Protocol

from agent.helpers.stagedfs.local.content import Content
from agent.helpers.stagedfs.local.disk import Disk
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.waiting import Signal, now

COMPANION_SUFFIXES = ("-journal", "-wal", ".wal")
"""A database's *companion* has its name and one of these endings. The two only fit as a pair."""
DOUBT_SECONDS = 20.0
"""For how long a request that got no answer may still be carried out."""

_BURST_GAP = 0.1
_OVERDUE = 5.0


class Stage(Enum):
    WAITING = auto()
    SENDING = auto()
    ASIDE = auto()
    """The store has refused it, or a change that it depends on. Others go past it."""
    GONE = auto()
    """It is in the bucket, or is no longer needed."""


class EarlyUpload(Protocol):
    """The parts of a large file that were sent while it was written."""

    unsent: int

    def abandon(self) -> None: ...


@dataclass(eq=False, slots=True)
class Change:
    """Storing one version of a file under a key or, with no content, deleting the key."""

    key: str
    content: Content | None
    pods: set[str]
    """Whose work it is. Empty text stands for a caller in no known pod."""
    metadata: Metadata = field(default_factory=Metadata)
    replaces: bool = False
    """It may replace whatever has the key, as a rename does."""
    occupied: bool = False
    """The key has an earlier version, in the bucket or in the queue."""
    etag: str = ""
    """The object that it takes the place of, if that is known. A delete spares any other."""
    follows: Content | None = None
    """For the second half of a rename: what must be under its new name first."""
    database: str = ""
    """For a companion: its database's key."""
    is_empty: bool = False
    """The file that it stores or deletes has no bytes, so it may stand for other files."""
    token: str = field(default_factory=lambda: os.urandom(8).hex())
    was_sent: bool = False
    """A request for it may have been carried out."""
    since: float = field(default_factory=now)
    """When the oldest work in it was done."""
    number: int = 0
    queued: float = 0

    # The journal has none of the following.
    stage: Stage = Stage.WAITING
    ends_burst: bool = True
    """Its pod closed no other file just after it, so it may stand for those before it."""
    due: float = math.inf
    weight: int = 0
    """How many bytes it brings."""
    tries: int = 0
    retry_at: float = 0
    failure: str = ""
    is_refused: bool = False
    """It has been set aside, and the store has not taken it since."""
    early: EarlyUpload | None = None

    @property
    def is_barrier(self) -> bool:
        """Whether it says something about all that came before it, as `_SUCCESS` or `rm old` do."""
        is_plain_file = not self.database and not self.key.endswith("/")
        return is_plain_file and (self.is_empty or not self.content)


class ChangeQueue:
    def __init__(self, disk: Disk, numbers: Iterator[int]) -> None:
        self._disk = disk
        self._numbers = numbers
        self.active: OrderedDict[int, Change] = OrderedDict()
        self.aside: dict[int, Change] = {}
        self._by_key: dict[str, list[Change]] = {}
        self._barriers: OrderedDict[int, None] = OrderedDict()
        self._last_outdated = 0
        """The last version that is stored although a newer one follows. It may name any before."""
        self._left_at: dict[Content, int] = {}
        """For a renamed file: the number of the last delete of a key that it has left."""
        self._last_of_pod: dict[str, Change] = {}
        self.doubts: dict[str, tuple[str, float]] = {}
        """By key: the token of a change whose request got no answer, and when that ends."""
        self.released = 0
        """The changes up to this number have had their delay."""
        self.weight = self.uploads = 0
        """The bytes and the number of the active changes that store something."""
        self.discards = 0
        """How many times an operator has given changes up."""
        self.unrecorded: dict[int, Change] = {}
        """The changes whose rows in the journal are out of date."""
        self.news = Signal()
        """Something may be able to start."""
        self.progress = Signal()
        """A change has left the queue, or has failed."""

    def __len__(self) -> int:
        return len(self.active) + len(self.aside)

    def __iter__(self) -> Iterator[Change]:
        return chain(self.active.values(), self.aside.values())

    def get(self, number: int) -> Change:
        return self.active.get(number) or self.aside[number]

    def of(self, key: str) -> list[Change]:
        return self._by_key.get(key, [])

    def deletes(self, key: str) -> bool:
        """Whether the key will be gone once the queue is empty."""
        return key in self._by_key and not self._by_key[key][-1].content

    def will_have(self, key: str, *, has_now: bool) -> bool:
        return not self.deletes(key) if key in self._by_key else has_now

    def companions_of(self, key: str) -> list[Change]:
        found = (change for ending in COMPANION_SUFFIXES for change in self.of(key + ending))
        return [change for change in found if change.database]

    def add(self, change: Change, delay: float, *, stored: bool) -> None:
        """Queue a change. `stored` says whether the bucket has an object under its key now."""
        if self._amend_marker(change):
            return
        change.due = min(change.due, now() + delay)
        while (earlier := self.of(change.key)) and self._may_drop(earlier[-1], change):
            old = earlier[-1]
            change.replaces |= old.replaces or not old.content
            change.follows = change.follows or old.follows
            change.etag = change.etag or old.etag
            stored = old.occupied
            self._supersede(old, change)
        change.occupied = self.will_have(change.key, has_now=stored)
        if change.content or change.occupied or change.key.endswith("/"):
            self._append(change)
            self._keep_companions_behind(change)

    def _amend_marker(self, change: Change) -> bool:
        """Give a folder's new mode or time to its waiting marker, as nothing relies on those."""
        if not (change.content and change.key.endswith("/") and (earlier := self.of(change.key))):
            return False
        old = earlier[-1]
        if old.content is not change.content or old.number != change.content.changes[-1]:
            return False
        if old.stage is not Stage.WAITING or old.was_sent:
            return False
        old.metadata = change.metadata
        old.pods |= change.pods
        self.unrecorded[old.number] = old
        return True

    def withdraw(self, key: str, content: Content, successor: Change, *, stored: bool) -> bool:
        """Drop the changes that would store a file under a name which it has just left.

        `stored` is as for `add`. Returns what it is afterwards.
        """
        while (earlier := self.of(key)) and (old := earlier[-1]).content is content:
            if old.early or not self._is_unneeded(old):
                break
            stored = old.occupied
            self._supersede(old, successor)
        return stored

    def _supersede(self, old: Change, new: Change) -> None:
        new.pods |= old.pods
        new.since = min(new.since, old.since)
        new.due = min(new.due, old.due)
        self._take_out(old)

    def _must_stay(self, old: Change) -> bool:
        """Whether it may be under way, or stores a file whose old object a later change deletes."""
        if old.stage is Stage.SENDING or old.was_sent:
            return True
        return old.content is not None and self._left_at.get(old.content, 0) > old.number

    def _is_unneeded(self, old: Change) -> bool:
        """Whether nothing in the queue relies on a change that is out of date."""
        if self._must_stay(old):
            return False
        if old.database or old.key.endswith("/"):
            return True
        if self._last_outdated > old.number and not old.is_refused:
            return False
        return next(reversed(self._barriers), 0) <= old.number

    def _may_drop(self, old: Change, new: Change) -> bool:
        """Whether a change can go, since a newer one for its key joins the end of the queue."""
        content = old.content
        if not self._is_unneeded(old):
            return False
        is_last = old.number == next(reversed(self.active), 0)
        if not content:  # What came after a delete may rely on it, as on a marker's absence.
            return not old.follows and (is_last or bool(old.database))
        if content is new.content and old.early:
            top = content.layers[-1]
            if top.cut or top.rank < old.number:  # Its parts are sent, and are still wanted.
                return False
        if content is not new.content and content.changes[-1] != old.number:
            return False  # The file lives on under another name, and its old object waits for this.
        if is_last or old.database or old.is_refused or not new.content:
            return True
        # A later file may name this one, so the key's first version keeps its place. So does one
        # that has waited long, or a file that is saved often would never get its turn.
        is_overdue = now() > old.due + _OVERDUE and self.of(old.key)[0] is old
        return old.occupied and not is_overdue

    def _append(self, change: Change) -> None:
        change.number, change.queued = next(self._numbers), now()
        self.restore(change)
        if change.content:
            self._disk.tidy(change.content)
        self.unrecorded[change.number] = change
        asyncio.get_running_loop().call_at(change.due, self._release, change)

    def restore(self, change: Change) -> None:
        """Put a change at the end, as it is."""
        self.active[change.number] = change
        of_key = self._by_key.setdefault(change.key, [])
        if of_key and of_key[-1].content and not (change.database or change.key.endswith("/")):
            self._last_outdated = max(self._last_outdated, of_key[-1].number)
        of_key.append(change)
        if content := change.content:
            after = max(content.changes, default=0)
            layers = content.unstored(change.number)
            change.weight = sum(layer.ranges.total for layer in layers if layer.rank > after)
            change.weight = change.early.unsent if change.early else change.weight
            change.is_empty = not content.size_at(change.number)
            content.changes.append(change.number)
        if change.content and not change.key.endswith("/"):
            for pod in change.pods:
                last = self._last_of_pod.get(pod)
                if last and change.queued - last.queued < _BURST_GAP:
                    last.ends_burst = False
                self._last_of_pod[pod] = change
        if change.is_barrier:
            self._barriers[change.number] = None
        if change.follows:
            self._left_at[change.follows] = change.number
        self._count(change, 1)

    def _keep_companions_behind(self, database: Change) -> None:
        """A companion is stored only beside the version of its database that it was made for.

        What it has had to say so far is in the database's new version.
        """
        companions = self.companions_of(database.key)
        staying = {each.key: each.number for each in companions if self._must_stay(each)}
        for old in companions:
            if old.number > staying.get(old.key, 0):
                database.pods |= old.pods
                database.since = min(database.since, old.since)
                new = Change(old.key, old.content, old.pods, old.metadata, old.replaces)
                new.occupied, new.etag, new.database = old.occupied, old.etag, old.database
                new.follows, new.due = old.follows, database.due
                self._append(new)
                self._take_out(old)

    def bring_forward(self, change: Change, delay: float) -> None:
        if change.due > now() + delay:
            change.due = now() + delay
            asyncio.get_running_loop().call_at(change.due, self._release, change)

    def _release(self, change: Change) -> None:
        if change.stage is not Stage.GONE:
            self.hurry(change.number)

    def hurry(self, number: int | None = None) -> None:
        """End the delay of the changes up to that number, or of all."""
        number = next(reversed(self.active), 0) if number is None else number
        if number > self.released:
            self.released = number
            self.news.fire()

    def _count(self, change: Change, sign: int) -> None:
        if change.content:
            self.weight += sign * change.weight
            self.uploads += sign

    def remove(self, change: Change) -> None:
        self._take_out(change)
        self.news.fire()

    def _take_out(self, change: Change) -> None:
        if self.active.pop(change.number, None):
            self._count(change, -1)
        self.aside.pop(change.number, None)
        self._barriers.pop(change.number, None)
        if change.follows and self._left_at.get(change.follows) == change.number:
            del self._left_at[change.follows]
        self._unlist(change)
        for pod in change.pods:
            if self._last_of_pod.get(pod) is change:
                del self._last_of_pod[pod]
        change.stage = Stage.GONE
        self.unrecorded[change.number] = change
        if change.early:
            change.early.abandon()
        if change.content:
            change.content.changes.remove(change.number)
            self._disk.update(change.content)
        self.progress.fire()

    def _unlist(self, change: Change) -> None:
        self._by_key[change.key].remove(change)
        if not self._by_key[change.key]:
            del self._by_key[change.key]

    def redirect(self, change: Change, key: str) -> None:
        """Send a change to a new key, which nothing else has."""
        self._unlist(change)
        change.key, change.replaces = key, True
        self._by_key.setdefault(key, []).append(change)
        self.unrecorded[change.number] = change

    def set_aside(self, change: Change) -> None:
        self._count(self.active.pop(change.number), -1)
        change.stage, change.is_refused, change.tries = Stage.ASIDE, True, 0
        self.aside[change.number] = change
        self.progress.fire()

    def bring_back(self) -> None:
        """Give all that was set aside its old place again."""
        for change in self.aside.values():
            change.stage = Stage.WAITING
            self._count(change, 1)
        self.active = OrderedDict(sorted((self.active | self.aside).items()))
        self.aside = {}

    def check(self) -> None:
        assert list(self.active) == sorted(self.active)
        assert self.weight == sum(change.weight for change in self.active.values())
        assert sum(map(len, self._by_key.values())) == len(self)
        for change in self:
            assert change in self.of(change.key)
            assert (change.stage is Stage.ASIDE) == (change.number in self.aside)
            if change.content:
                assert change.number in change.content.changes
                change.content.check()

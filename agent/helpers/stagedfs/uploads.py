"""Sends each pending file to the bucket once the programs that wrote to it have closed it."""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from agent.helpers.stagedfs.disk import Disk, Pending, place_of
from agent.helpers.stagedfs.tree import Entry, Tree

_AT_ONCE = 8
_TICK = 0.2
_DELAY = 1.0  # A temporary file is usually renamed or deleted by then.
_LONGEST_PAUSE = 10.0
_CLOSE_LAG = 1.0  # The kernel tells of a `close` only after that has returned.
_NAMES_SHOWN = 10


class Uploads:
    def __init__(self, tree: Tree, disk: Disk) -> None:
        self._tree = tree
        self._disk = disk
        self._due: deque[Entry] = deque()
        self._has_work = threading.Condition(tree.lock)
        self._waits: dict[int, tuple[float, Callable[[int], object]]] = {}

    def loops(self) -> list[Callable[[], NoReturn]]:
        """What must run, each in a thread of its own."""
        return [self._schedule, *[self._send] * _AT_ONCE]

    def holding_up(self, before: float) -> list[Entry]:
        """The entries that were changed before that time, closed, and are not in the bucket.

        From now on they are awaited.
        """
        recently, found = time.monotonic() - _CLOSE_LAG, []
        for entry, pending in self._disk.pending.items():
            if pending.since <= before:
                pending.awaited |= before <= recently
                if self._is_closed(entry) or max(before, entry.opened) > recently:
                    found.append(entry)
        return found

    def wait(self, request: int, answer: Callable[[int], object]) -> None:
        """Call `answer` with 0 once all that has been closed so far is in the bucket.

        It returns at once, so that no number of waits can use up the daemon's threads.
        """
        self._waits[request] = time.monotonic(), answer
        self._end_waits()

    def end_wait(self, request: int, error: int) -> None:
        if request in self._waits:
            self._waits.pop(request)[1](error)

    def _end_waits(self) -> None:
        for request, (before, _) in list(self._waits.items()):
            if self.holding_up(before):
                return
            self.end_wait(request, 0)

    def _is_closed(self, entry: Entry) -> bool:
        pending = self._disk.pending[entry]
        is_owed = entry.closed >= max(pending.since, entry.emptied)
        return not entry.writers or (pending.awaited and is_owed)

    def describe(self, before: float) -> dict[str, Any]:
        now, pending = time.monotonic(), self._disk.pending
        files = [entry for entry in pending if not entry.children]
        closed = list(filter(self._is_closed, files))
        closed.sort(key=lambda entry: not pending[entry].failure)
        waits = (now - max(pending[entry].since, entry.closed) for entry in closed)
        return {
            "files": len(files),
            "bytes": sum(entry.size for entry in pending),
            "open": len(files) - len(closed),
            "holding_up": len(self.holding_up(before)),
            "seconds": max(waits, default=0),
            "names": [entry.key for entry in closed[:_NAMES_SHOWN]],
            "failure": pending[closed[0]].failure if closed else "",
            "refused": self._disk.refused,
        }

    def discard(self) -> list[tuple[str, int]]:
        """Delete all that is pending, and return the files' keys and sizes.

        Calls on those that are open fail from now on.
        """
        for request in list(self._waits):
            self.end_wait(request, errno.EIO)
        lost = [(entry.key, entry.size) for entry in self._disk.pending if not entry.is_folder]
        for entry in reversed(self._tree.root.descendants()[1:]):
            if entry.local and entry.parent:
                entry.parent.expire()
                if entry.fd is not None:
                    os.close(entry.fd)
                    entry.fd = None
                self._disk.drop(entry)
                if not entry.is_folder:
                    entry.lose()
        return lost

    def _schedule(self) -> NoReturn:
        with self._tree.lock:
            while True:
                self._tree.changed.wait_for(lambda: self._disk.pending or self._waits)
                self._end_waits()
                if not self._due:
                    self._due += filter(self._is_due, self._disk.pending)
                    self._has_work.notify(len(self._due))
                with self._tree.unlocked():
                    time.sleep(_TICK)

    def _is_due(self, entry: Entry) -> bool:
        pending = self._disk.pending.get(entry)
        if not pending or pending.sending or self._tree.is_changing(entry):
            return False
        if not self._is_closed(entry):
            return False
        if pending.due is None:
            pending.due = max(pending.since, entry.closed) + _DELAY
        return pending.due <= time.monotonic()

    def _send(self) -> NoReturn:
        with self._tree.lock:
            while True:
                self._has_work.wait_for(lambda: self._due)
                if not self._is_due(entry := self._due.popleft()):
                    continue
                pending = self._disk.pending[entry]
                try:
                    with self._tree.use(entry) as key:
                        self._upload(entry, key, pending)
                except OSError as error:
                    pending.tries, pending.failure = pending.tries + 1, error.strerror or str(error)
                    pending.due = time.monotonic() + min(pending.tries, _LONGEST_PAUSE)
                    with self._tree.unlocked():
                        time.sleep(_TICK)

    def _upload(self, entry: Entry, key: str, pending: Pending) -> None:
        store = self._tree.store
        pending.sending, pending.changed = True, None
        try:
            if not entry.children:  # A folder with anything in it needs no object of its own.
                entry.mark_stored()
                with self._tree.unlocked():
                    (store.make_folder if entry.is_folder else store.upload)(key)
            entry.served = self._tree.version(entry) if entry.handles else None
        finally:
            pending.sending = False
        if self._disk.pending.get(entry) is not pending or not entry.parent:
            return
        if pending.changed is not None:
            self._disk.pending[entry] = Pending(pending.changed)
        elif entry.is_folder:
            del self._disk.pending[entry]
            self._disk.prune(entry)
        else:
            entry.listed = None
            self._tree.pass_on_time(entry)
            self._disk.drop(entry)
            folder = os.open(place_of(entry.parent), os.O_RDONLY)
            self._disk.prune(entry.parent)
            self._disk.sync(folder)  # Or a power cut could bring it back, over a newer object.

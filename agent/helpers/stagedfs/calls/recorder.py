"""Turns what a call has done into changes, and says when the call may return."""

import errno
from collections.abc import Callable

from agent.helpers.stagedfs.calls.handles import Writers
from agent.helpers.stagedfs.local.changes import COMPANION_SUFFIXES, Change, ChangeQueue, Stage
from agent.helpers.stagedfs.local.content import Content
from agent.helpers.stagedfs.local.journal import Journal
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.view.tree import Node
from agent.helpers.stagedfs.waiting import Wait, failure, now

_DELAY = 0.1
"""A temporary file is usually renamed or deleted by then."""
_DELAY_IF_BUSY = 1.0
"""For a key whose last change is still on its way, since more are likely to follow."""
_DELAY_IF_OPEN = 10.0
"""For a file that is synced and stays open, such as a database."""

Condition = Callable[[], None]
"""It raises Wait until a call may return, or OSError if the call has failed."""


class Recorder:
    def __init__(
        self, queue: ChangeQueue, journal: Journal, writers: Writers, is_held: Callable[[str], bool]
    ) -> None:
        self._queue, self._journal, self._writers = queue, journal, writers
        self.is_held = is_held
        self._keys: list[str] = []
        """Those that the running call has changed, or waits for."""
        self._pod = ""
        self._is_durable = False

    def storing(self, node: Node, pod: str) -> Change:
        """A change that stores the node's latest complete version. It is not queued yet."""
        content = node.content
        change = Change(node.key, content, {pod}, content.metadata, database=database_of(node))
        change.replaces = node.replaces or node.is_folder
        return change

    def metadata_of_last_version(self, content: Content) -> Metadata:
        return self._queue.get(content.changes[-1]).metadata if content.changes else Metadata()

    def deleting(self, node: Node, pod: str) -> Change:
        key, base = node.key, node.content.base
        change = Change(key, None, {pod}, database=database_of(node))
        change.etag = base.etag if base and base.key == key else ""
        change.is_empty = not node.content.size
        return change

    def add(self, change: Change, *, stored: bool, stays_open: bool = False) -> None:
        delay = _DELAY
        if stays_open or change.database:
            delay = _DELAY_IF_OPEN
        elif change.content and any(
            each.stage is Stage.SENDING for each in self._queue.of(change.key)
        ):
            delay = _DELAY_IF_BUSY
        self._pod = min(change.pods)
        self._queue.add(change, delay, stored=stored)
        self._keys += [] if stays_open else [change.key]

    def store(self, node: Node, pod: str, *, stays_open: bool = False) -> None:
        self.add(self.storing(node, pod), stored=node.is_stored, stays_open=stays_open)
        node.replaces = False

    def note_closed(self, content: Content, pod: str) -> None:
        """What was synced while a file was open now goes without the longer delay."""
        for change in map(self._queue.get, content.changes):
            if not change.database:
                self._queue.bring_forward(change, _DELAY_IF_BUSY)
            if pod not in change.pods:  # Another pod's call has made a version of its bytes.
                change.pods.add(pod)
                self._queue.unrecorded[change.number] = change
            self._keys.append(change.key)
            self._pod = pod

    def make_durable(self) -> None:
        """Have the running call return only once all so far would outlast a power cut."""
        self._is_durable = True

    def end_call(self) -> Condition | None:
        """Write the journal and the writers' notes. Returns what the call must still wait for.

        A pod that nothing keeps from ending waits until its changes are in the bucket.
        """
        keys, is_durable, self._keys, self._is_durable = self._keys, self._is_durable, [], False
        try:
            transaction = self._journal.write()
        except OSError:
            self._writers.save(is_journal_current=False)
            if is_durable:
                raise
            return None  # It has happened all the same, and a later transaction records it.
        self._writers.save(is_journal_current=True)
        if keys and not self.is_held(self._pod):
            self._queue.hurry()
            return self._once_stored(keys, now())
        return (lambda: self._journal.require(transaction)) if is_durable else None

    def _once_stored(self, keys: list[str], before: float) -> Condition:
        latest = [change for key in keys for change in self._queue.of(key)[-1:]]

        def is_pending() -> bool:
            while latest:
                of_key = self._queue.of(latest[-1].key)  # A conflict gives a change another key.
                if changes := [each for each in of_key if each.since <= before]:
                    if changes[-1].stage is Stage.ASIDE:
                        raise failure(errno.EACCES)
                    return True
                latest.pop()
            return False

        return self._once_not(is_pending)

    def once_all_stored(self, pod: str) -> Condition:
        """All that has been closed so far. What the store refuses holds up only its own pod."""
        before = now()

        def is_pending() -> bool:
            self._queue.hurry()
            return any(
                each.since <= before and (not each.is_refused or is_of(each, pod))
                for each in self._queue
            )

        return self._once_not(is_pending)

    def _once_not(self, is_pending: Callable[[], bool]) -> Condition:
        """A power cut must not bring back a change that was said to be stored."""
        transaction, discards = None, self._queue.discards

        def condition() -> None:
            nonlocal transaction
            if transaction is None:
                if is_pending():
                    raise Wait(self._queue.progress.next())
                if self._queue.discards != discards:
                    raise failure(errno.EIO)
                transaction = self._journal.write()
            self._journal.require(transaction)

        return condition


def is_of(change: Change, pod: str) -> bool:
    """Whether a change may be that pod's work. A caller in no known pod may act for any."""
    return not pod or pod in change.pods or "" in change.pods


def database_of(node: Node) -> str:
    """The key of the database whose companion this is, or empty text."""
    if node.name.endswith(COMPANION_SUFFIXES) and node.parent and not node.is_folder:
        for ending in COMPANION_SUFFIXES:
            database = node.parent.children.get(node.name.removesuffix(ending))
            if database and database is not node and not database.is_folder:
                return database.key
    return ""

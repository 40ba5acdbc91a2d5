"""Which changes may start now. Many go at once, but never in an order that could mislead.

- Changes to one key, to one file, or to a database and its companions go one after another.
- A delete, an empty file and the last file of a burst wait for all that came before them.
- A small file does not start before an earlier large one has ended.
- Nothing goes past a change that is being tried again.
- No file replaces an object ahead of an earlier delete, and none goes ahead of a marker's.
- A refused change holds back only what depends on it, and its own pod's deletes and markers.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from agent.helpers.stagedfs.local.changes import Change, ChangeQueue, Stage

_AT_ONCE = 64
_LARGEST_BATCH = 1000
_LOOKAHEAD = 128
_LARGE = 1 << 20


@dataclass
class Turn:
    uploads: list[Change] = field(default_factory=list)
    deletes: list[Change] = field(default_factory=list)
    """They go in one request."""
    held_back: list[Change] = field(default_factory=list)
    """They depend on a refused change, and are to be set aside with it."""


def predecessors(queue: ChangeQueue, change: Change) -> list[Change]:
    """The earlier changes that this one builds on."""
    found = queue.of(change.key) + queue.of(change.database) + queue.companions_of(change.key)
    for content in filter(None, (change.content, change.follows)):
        found += map(queue.get, content.changes)
    return [each for each in found if each.number < change.number]


class _Refusals:
    """Refused changes, and what they hold back."""

    def __init__(self, queue: ChangeQueue, changes: Iterable[Change]) -> None:
        self._queue = queue
        self.changes: dict[Change, None] = {}
        self._first_of_pod: dict[str, int] = {}
        for change in changes:
            self.add(change)

    def add(self, change: Change) -> None:
        self.changes[change] = None
        for pod in change.pods:
            self._first_of_pod[pod] = min(self._first_of_pod.get(pod, change.number), change.number)

    def hold_back(self, change: Change) -> bool:
        firsts = (self._first_of_pod.get(pod, change.number) for pod in change.pods)
        if change.is_barrier and min(firsts) < change.number:
            return True
        if not change.content and change.key.endswith("/"):  # Or the folder would show again.
            below = (each for each in self.changes if each.key.startswith(change.key))
            if any(each.number < change.number for each in below):
                return True
        return any(each in self.changes for each in predecessors(self._queue, change))


def refused_with_dependants(queue: ChangeQueue) -> list[Change]:
    """What must be given up together, for the rest of the queue to stay right."""
    refusals, known = _Refusals(queue, (change for change in queue if change.is_refused)), 0
    while len(refusals.changes) > known:
        known = len(refusals.changes)
        # A file's bytes are given up as a whole, so its earlier versions go too.
        contents = {change.content for change in refusals.changes if change.content}
        for change in queue.active.values():
            if change.content in contents or refusals.hold_back(change):
                refusals.add(change)
    return list(refusals.changes)


def next_turn(queue: ChangeQueue, now: float, refusals_tried_at: float) -> Turn:
    """`refusals_tried_at` is when the refused changes were last brought back for another try."""
    turn, refusals = Turn(), _Refusals(queue, queue.aside.values())
    sending = passed = largest = 0
    is_first = True  # Nothing is ahead, but for this turn's deletes.
    after_delete = after_marker_delete = False
    for change in queue.active.values():
        if change.number > queue.released or sending >= _AT_ONCE or passed > _LOOKAHEAD:
            break
        content = change.content
        if change.stage is Stage.SENDING:
            sending += bool(content)
        elif refusals.changes and refusals.hold_back(change):
            turn.held_back.append(change)
            refusals.add(change)
            continue
        else:
            waits_for_all = not content or change.is_barrier or change.ends_burst
            if content and change.key.endswith("/"):
                waits_for_all = False
            # The store may have come back since it refused them, and they would then go first.
            is_early = refusals.changes and waits_for_all and refusals_tried_at < change.queued
            if change.retry_at > now or is_early or _is_in_doubt(queue, change, now):
                passed += 1
            elif not content:
                if (
                    is_first
                    and len(turn.deletes) < _LARGEST_BATCH
                    and queue.of(change.key)[0] is change
                ):
                    turn.deletes.append(change)
                    after_delete |= not change.follows and change.is_barrier
                    after_marker_delete |= change.is_empty and change.is_barrier
                    continue
                passed += 1
            elif (
                (waits_for_all and (not is_first or turn.deletes))
                or after_marker_delete
                or (after_delete and change.occupied)
                or (largest > max(_LARGE, 4 * content.size_at(change.number)))
                or predecessors(queue, change)
            ):
                passed += 1
            else:
                turn.uploads.append(change)
                sending += 1
        if change.tries:
            break
        is_first = False
        if content:
            largest = max(largest, content.size_at(change.number))
        elif change.is_barrier:
            after_delete |= not change.follows
            after_marker_delete |= change.is_empty
    return turn


def _is_in_doubt(queue: ChangeQueue, change: Change, now: float) -> bool:
    """Whether another change's request, which got no answer, could still undo this one."""
    if not queue.doubts:
        return False
    keys = (change.key, change.database, *(each.key for each in queue.companions_of(change.key)))
    doubts = filter(None, map(queue.doubts.get, keys))
    return any(token != change.token and until > now for token, until in doubts)

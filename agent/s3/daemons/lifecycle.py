"""A daemon's states, what moves it between them, and what it needs next. All of it is pure."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple

STEADY_AFTER = 60.0
"""A daemon that lived this long was not in a crash loop."""

REPLACEMENTS_AT_ONCE = 3
"""Each has two processes for a while, in one memory budget."""

_NEEDS_CPU_FOR = 3.0
"""A step that has run for longer is waiting for a store, and must not hold up other daemons."""


class State(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    UNRESPONSIVE = "unresponsive"
    DOWN = "down"
    STOPPING = "stopping"


class DaemonChange(Enum):
    """Something that happened to a daemon."""

    SERVED = auto()
    """A new process answers: the first one, a heal's or a replacement's."""
    DIED = auto()
    START_FAILED = auto()
    WENT_SILENT = auto()
    ANSWERED = auto()
    STOPPED = auto()


class Step(Enum):
    """What a daemon needs next."""

    NOTHING = auto()
    NOTE_DEATH = auto()
    RESTART = auto()
    SETTLE = auto()
    """Move pods off its earlier mounts, and let go of those."""
    RETIRE = auto()
    SHRINK = auto()
    """End its process, so that the heal starts one with smaller buffers."""
    TAKE_OVER = auto()
    """Swap out a mount that another driver made."""
    REPLACE = auto()
    TIDY = auto()


_ASKED_IN_ORDER = (Step.SHRINK, Step.TAKE_OVER, Step.REPLACE, Step.TIDY)


class Urgency(IntEnum):
    """Why one daemon's step goes before another's. The lowest goes first."""

    CALLERS_WAIT = auto()
    DEATH = auto()
    """A process has died, or the memory is running out."""
    REFUSED = auto()
    """The store refuses its keys."""
    AWAITED = auto()
    """kubelet or an operator waits for the answer."""
    ROUTINE = auto()


SERVING = (State.RUNNING, State.UNRESPONSIVE)

_MOVES = {
    DaemonChange.SERVED: ((State.STARTING, State.DOWN, *SERVING), State.RUNNING),
    DaemonChange.DIED: ((State.STARTING, *SERVING), State.DOWN),
    DaemonChange.START_FAILED: ((State.DOWN,), State.DOWN),
    DaemonChange.WENT_SILENT: ((State.RUNNING,), State.UNRESPONSIVE),
    DaemonChange.ANSWERED: ((State.UNRESPONSIVE,), State.RUNNING),
    DaemonChange.STOPPED: ((State.STARTING, State.DOWN, *SERVING), State.STOPPING),
}


def advance(state: State, change: DaemonChange) -> State | None:
    """The state after `change`, or None if that change means nothing in this state.

    News can arrive late, such as a probe's answer after a death. Nothing leaves STOPPING.
    """
    origins, destination = _MOVES[change]
    return destination if state in origins else None


@dataclass(frozen=True)
class StepFacts:
    state: State
    alive: bool
    """Its serving process runs."""
    wanted: bool
    """It has a target, or files to upload."""
    due: bool
    """Its back-off, or the wait for a second look, is over."""
    ended: bool = False
    """An earlier process has ended, and has not been cleared away."""
    start_failed: bool = False
    asked: frozenset[Step] = frozenset()
    """What other parts of the agent have asked for."""


def next_step(facts: StepFacts) -> Step:
    """The daemon's next step. A death and what follows from it come before any request."""
    if facts.state is State.STOPPING and Step.RETIRE in facts.asked:
        return Step.RETIRE
    if facts.state in (State.STARTING, State.STOPPING):
        return Step.NOTHING
    if facts.alive:
        asked = () if facts.due or facts.ended else facts.asked
        return next((step for step in _ASKED_IN_ORDER if step in asked), Step.SETTLE)
    if not facts.wanted:
        return Step.RETIRE
    if facts.state is not State.DOWN:
        return Step.NOTE_DEATH
    if facts.start_failed and Step.REPLACE in facts.asked:  # Its old command may never work again.
        return Step.REPLACE
    return Step.RESTART if facts.due else Step.SETTLE if facts.ended else Step.NOTHING


class Job(NamedTuple):
    daemon: str
    step: Step
    urgency: Urgency
    since: float
    """When it began to wait, or to run."""


def admit(
    waiting: Iterable[Job],
    running: Collection[Job],
    draining: Collection[str],
    slots: int,
    now: float,
) -> list[Job]:
    """Those of the node's waiting jobs that start now, in order.

    A heal waits only for other heals. `draining` are the daemons whose replaced process has only
    just begun to drain; a replacement that can wait counts them as under way.
    """
    busy = [job for job in running if now - job.since < _NEEDS_CPU_FOR]
    doubled = {job.daemon for job in running if job.step is Step.REPLACE}
    started = []
    for job in sorted(waiting, key=lambda job: (job.urgency, job.since, job.daemon)):
        is_heal = job.urgency <= Urgency.DEATH
        if sum(other.urgency <= Urgency.DEATH or not is_heal for other in busy) >= slots:
            continue
        if job.step is Step.REPLACE and not is_heal:
            beside = {*doubled, *draining} if job.urgency is Urgency.ROUTINE else doubled
            if len(beside) >= REPLACEMENTS_AT_ONCE:
                continue
            doubled.add(job.daemon)
        busy.append(job)
        started.append(job)
    return started


def restart_delay(quick_deaths: int, longest: float) -> float:
    """The seconds to wait before a heal.

    The first death in a row is healed at once; then the wait doubles from half a second.
    """
    return 0 if quick_deaths <= 1 else min(longest, 0.5 * 2.0 ** min(quick_deaths - 2, 30))

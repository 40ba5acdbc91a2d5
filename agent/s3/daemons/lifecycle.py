"""A daemon's states, what moves it between them, and what it needs next. All of it is pure."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

STEADY_AFTER = 60.0
"""A daemon that lived this long was not in a crash loop."""


class State(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    UNRESPONSIVE = "unresponsive"
    DOWN = "down"
    STOPPING = "stopping"


class Change(Enum):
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


SERVING = (State.RUNNING, State.UNRESPONSIVE)

_MOVES = {
    Change.SERVED: ((State.STARTING, State.DOWN, *SERVING), State.RUNNING),
    Change.DIED: ((State.STARTING, *SERVING), State.DOWN),
    Change.START_FAILED: ((State.DOWN,), State.DOWN),
    Change.WENT_SILENT: ((State.RUNNING,), State.UNRESPONSIVE),
    Change.ANSWERED: ((State.UNRESPONSIVE,), State.RUNNING),
    Change.STOPPED: ((State.STARTING, State.DOWN, *SERVING), State.STOPPING),
}


def advance(state: State, change: Change) -> State | None:
    """The state after `change`, or None if that change means nothing in this state.

    News can arrive late, such as a probe's answer after a death. Nothing leaves STOPPING.
    """
    origins, destination = _MOVES[change]
    return destination if state in origins else None


@dataclass(frozen=True)
class Facts:
    state: State
    alive: bool
    """Its serving process runs."""
    wanted: bool
    """It has a target."""
    due: bool
    """Its back-off, or the wait for a second look, is over."""


def next_step(facts: Facts) -> Step:
    if facts.state in (State.STARTING, State.STOPPING):
        return Step.NOTHING
    if facts.alive:
        return Step.SETTLE
    if not facts.wanted:
        return Step.RETIRE
    if facts.state is not State.DOWN:
        return Step.NOTE_DEATH
    return Step.RESTART if facts.due else Step.NOTHING


def restart_delay(quick_deaths: int, longest: float) -> float:
    """The seconds to wait before a heal.

    The first death in a row is healed at once; then the wait doubles from half a second.
    """
    return 0 if quick_deaths <= 1 else min(longest, 0.5 * 2.0 ** min(quick_deaths - 2, 30))

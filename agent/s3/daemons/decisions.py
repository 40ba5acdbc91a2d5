"""When a daemon is replaced, and how soon."""

from dataclasses import dataclass
from enum import StrEnum

STOPPED_GRACE = 1.0
"""A profiler stops a process for an instant. Longer than this is no instant."""

STEADY_AFTER = 60.0
"""A daemon that lived this long was not in a crash loop."""


class Verdict(StrEnum):
    FINE = "fine"
    SLOW = "slow"
    DEAD = "dead"
    STOPPED = "was stopped by a signal"
    DISCONNECTED = "lost its FUSE connection"
    SILENT = "did not answer within --mount-replace-after"


@dataclass(frozen=True)
class Signs:
    alive: bool
    stopped_for: float = 0
    disconnected: bool = False
    silent_for: float = 0


def judge(signs: Signs, *, slow_after: float, replace_after: float) -> Verdict:
    """Silence alone is no reason to kill: a slow store looks the same, on every node at once."""
    if not signs.alive:
        return Verdict.DEAD
    if signs.stopped_for > STOPPED_GRACE:
        return Verdict.STOPPED
    if signs.disconnected:
        return Verdict.DISCONNECTED
    if replace_after and signs.silent_for > replace_after:
        return Verdict.SILENT
    return Verdict.SLOW if signs.silent_for > slow_after else Verdict.FINE


def restart_delay(quick_deaths: int, longest: float) -> float:
    """The first death in a row is healed at once; then the wait doubles from half a second."""
    return 0 if quick_deaths <= 1 else min(longest, 0.5 * 2.0 ** min(quick_deaths - 2, 30))

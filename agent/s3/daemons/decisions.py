"""When a daemon is replaced, and how soon."""

from dataclasses import dataclass
from enum import StrEnum

STOPPED_GRACE = 1.0
"""The seconds for which a daemon may be stopped. A profiler stops one for an instant."""

STEADY_AFTER = 60.0
"""A daemon that lived this long was not in a crash loop."""


class Verdict(StrEnum):
    FINE = "fine"
    SLOW = "slow"
    UNCHECKED = "could not be checked"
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
    probe_failed: bool = False
    """The probe ended with neither an answer nor a lost connection."""


def judge(signs: Signs, *, slow_after: float, replace_after: float) -> Verdict:
    """The verdict on a daemon's signs of life.

    Silence alone is no reason to kill: a slow store looks the same, on every node at once.
    """
    if not signs.alive:
        return Verdict.DEAD
    if signs.stopped_for > STOPPED_GRACE:
        return Verdict.STOPPED
    if signs.disconnected:
        return Verdict.DISCONNECTED
    if replace_after and signs.silent_for > replace_after:
        return Verdict.SILENT
    if signs.silent_for > slow_after:
        return Verdict.SLOW
    return Verdict.UNCHECKED if signs.probe_failed else Verdict.FINE


def restart_delay(quick_deaths: int, longest: float) -> float:
    """The seconds to wait before a heal.

    The first death in a row is healed at once; then the wait doubles from half a second.
    """
    return 0 if quick_deaths <= 1 else min(longest, 0.5 * 2.0 ** min(quick_deaths - 2, 30))


class Drain(StrEnum):
    """What to do with a replaced process."""

    UNUSED = "unused"
    WAIT = "wait"
    RELAY = "relay"
    RELAY_WHEN_QUIET = "relay when quiet"


@dataclass(frozen=True)
class DrainSigns:
    in_use: bool
    writers: bool
    near_inner_mount: bool
    """A folder is held, and from there a path may lead into another mount."""
    can_relay: bool
    overdue: bool
    refused: bool
    """The store refuses its keys."""
    read_only: bool
    resends: bool
    """The kernel can give a relay the requests that the process had taken."""


def judge_drain(signs: DrainSigns) -> Drain:
    """What to do with a replaced process now.

    A relay takes over only where no caller would notice, or where they are failing already.
    """
    if not signs.in_use:
        return Drain.UNUSED
    if signs.writers or not signs.can_relay:
        return Drain.WAIT
    if not signs.refused and (not signs.overdue or signs.near_inner_mount):
        return Drain.WAIT
    at_once = signs.read_only and (signs.resends or signs.refused)
    return Drain.RELAY if at_once else Drain.RELAY_WHEN_QUIET

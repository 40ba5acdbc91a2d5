"""What a process's signs mean: whether it is in good health, and whether its drain is over."""

from dataclasses import dataclass
from enum import StrEnum

STOPPED_GRACE = 1.0
"""The seconds for which a daemon may be stopped. A profiler stops one for an instant."""


class Health(StrEnum):
    FINE = "fine"
    SLOW = "slow"
    UNCHECKED = "could not be checked"
    DEAD = "dead"
    STOPPED = "was stopped by a signal"
    DISCONNECTED = "lost its FUSE connection"
    SILENT = "did not answer within --mount-replace-after"


@dataclass(frozen=True)
class LifeSigns:
    alive: bool
    stopped_for: float = 0
    disconnected: bool = False
    silent_for: float = 0
    probe_failed: bool = False
    """The probe ended with neither an answer nor a lost connection."""


def judge(signs: LifeSigns, *, slow_after: float, replace_after: float) -> Health:
    """The verdict on a daemon's signs of life.

    Silence alone is no reason to kill: a slow store looks the same, on every node at once.
    """
    if not signs.alive:
        return Health.DEAD
    if signs.stopped_for > STOPPED_GRACE:
        return Health.STOPPED
    if signs.disconnected:
        return Health.DISCONNECTED
    if replace_after and signs.silent_for > replace_after:
        return Health.SILENT
    if signs.silent_for > slow_after:
        return Health.SLOW
    return Health.UNCHECKED if signs.probe_failed else Health.FINE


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
    listings: bool
    """A folder is being listed, which a relay could not go on with."""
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
    if not signs.refused and (not signs.overdue or signs.listings or signs.near_inner_mount):
        return Drain.WAIT
    at_once = signs.read_only and (signs.resends or signs.refused)
    return Drain.RELAY if at_once else Drain.RELAY_WHEN_QUIET

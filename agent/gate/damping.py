"""When a limit that differs from CSINode's has lasted long enough to act on.

Some drivers' limits move by themselves: EBS's follows the node's network interfaces. A limit below
CSINode's lets the scheduler overfill the node. One above it only wastes slots, so it waits longer.
"""

from dataclasses import dataclass

from agent.gate.model import Verdict

_READINGS_FOR_A_FALL = 2
_READINGS_FOR_A_RISE = 12


@dataclass(frozen=True)
class Drift:
    lower: bool
    """Whether the driver's limit is below CSINode's."""
    due: float
    """When it starts to count."""


def follow_drift(old: Drift | None, verdict: Verdict, now: float, interval: float) -> Drift | None:
    """When to act on a limit that differs from CSINode's, or None if they agree.

    `interval` is the time between two readings of the limit. The limit that a plugin starts with
    counts at once: that is how a new setting arrives.
    """
    if not verdict.drift:
        return None
    if old and old.lower == verdict.overstated and (old.due <= now or verdict.plugin.limit_moved):
        return old
    readings = _READINGS_FOR_A_FALL if verdict.overstated else _READINGS_FOR_A_RISE
    wait = readings * interval if verdict.plugin.limit_moved else 0
    return Drift(verdict.overstated, now + wait)

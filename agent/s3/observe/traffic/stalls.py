"""Decides whether a mount's callers wait while nothing completes.

A read that hangs on the store leaves the daemon free to answer the probe of the mount's root.
"""

from dataclasses import dataclass

from agent.s3.observe.traffic.failures import is_routine
from agent.s3.observe.traffic.report import Report

_LEAST_LEEWAY = 2.0
# What an idle daemon moves for its housekeeping, and for the retries of a request.
_IDLE_BYTES_PER_SECOND = 8 << 10


@dataclass(frozen=True)
class Progress:
    at: float
    waiting: int
    """FUSE requests that have not been answered."""
    moved: int
    """The bytes that the daemon has read and written, in all."""


def shows_progress(report: Report) -> bool:
    failed = sum(count for key, count in report.errors.items() if not is_routine(*key))
    return report.calls_answered > 0 or report.requests.total() > failed


def waiting_since(since: float | None, before: Progress | None, now: Progress) -> float | None:
    """Since when a caller has been waiting at every sample, with next to no bytes moving."""
    if not now.waiting:
        return None
    if since is None or before is None:
        return now.at
    busy = abs(now.moved - before.moved) > _IDLE_BYTES_PER_SECOND * (now.at - before.at)
    return now.at if busy else since


def is_stalled(since: float | None, now: float, interval: float) -> bool:
    """Whether callers have waited long enough to call it a stall.

    `interval` is the time between reports, and the next may show that calls do complete.
    """
    leeway = max(_LEAST_LEEWAY, interval / 3)
    return since is not None and now - since >= interval + leeway

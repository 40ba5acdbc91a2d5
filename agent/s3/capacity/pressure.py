"""Decides which daemon gives way when the budget runs out, and says why one was killed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agent.base.units import format_bytes

WATCH_FROM = 0.75
"""The part of the budget past which some daemon is over its share."""
ACT_FROM = 0.9
"""The part of the budget from which a daemon is restarted with smaller buffers."""

_FULL = 0.95  # The kernel counts some memory of its own besides.
_NAMED = 5


@dataclass(frozen=True)
class MemoryUse:
    """What one of a daemon's cgroups holds, and the kernel cannot reclaim."""

    unit: str
    volume: str
    used: int
    request: int = 0
    writing: bool = False


def fair_share(uses: Sequence[MemoryUse], budget: int) -> int:
    """The level to which the largest daemons must fall, with the others left as they are."""
    left = int(budget * WATCH_FROM)
    sizes = sorted(use.used for use in uses)
    for count, size in enumerate(sizes):
        if size > (level := left // (len(sizes) - count)):
            return level
        left -= size
    return budget


def giving_way(uses: Sequence[MemoryUse], budget: int) -> list[MemoryUse]:
    """The daemons that are over their share, in the order in which they should go.

    Those with no upload under way come first, and of them the one that is furthest over.
    """
    share = fair_share(uses, budget)

    def excess(use: MemoryUse) -> int:
        return use.used - max(share, use.request)

    over = (use for use in uses if excess(use) > 0)
    return sorted(over, key=lambda use: (use.writing, -excess(use)))


def at_budget_kill(killed: MemoryUse, seen: Sequence[MemoryUse], budget: int) -> list[MemoryUse]:
    """Who held what when the budget ran out. Empty if `killed` met its own limit first.

    `killed.used` is that limit. `seen` are measurements from about then, in any order.
    """
    largest = {use.unit: use for use in sorted(seen, key=lambda use: use.used)}
    own = largest.pop(killed.unit, replace(killed, used=0))
    others = sum(use.used for use in largest.values())
    if not budget or others + killed.used < budget * _FULL:
        return []
    return [*largest.values(), replace(own, used=max(own.used, budget - others))]


def budget_users(uses: Sequence[MemoryUse], budget: int) -> str:
    """Names the budget and the volumes that use the most of it."""
    by_volume: dict[str, int] = {}
    for use in uses:
        by_volume[use.volume] = by_volume.get(use.volume, 0) + use.used
    largest = sorted(by_volume.items(), key=lambda item: -item[1])
    named = ", ".join(f"{volume} ({format_bytes(used)})" for volume, used in largest[:_NAMED])
    more = f" and {len(largest) - _NAMED} more" if len(largest) > _NAMED else ""
    return f"the node's --mount-budget of {format_bytes(budget)}, used by volumes {named}{more}"

"""Whether a driver is ready, from its socket and CSINode, and when a change starts to count."""

from dataclasses import dataclass, replace

from agent.gate.model import UNKNOWN, CsiNodeEntry, Fault, Plugin, Verdict
from agent.kube.client import Json

_READINGS_FOR_A_FALL = 2
_READINGS_FOR_A_RISE = 12


def entries_of(csinode: Json | None) -> dict[str, CsiNodeEntry]:
    drivers = ((csinode or {}).get("spec") or {}).get("drivers") or ()
    return {
        driver["name"]: CsiNodeEntry(
            driver["nodeID"], (driver.get("allocatable") or {}).get("count")
        )
        for driver in drivers
    }


def disagree(plugin: Plugin, entry: CsiNodeEntry | None) -> bool:
    return (
        not plugin.fault
        and entry is not None
        and entry != CsiNodeEntry(plugin.node_id, plugin.limit)
    )


def could_not_check(plugin: Plugin, why: str) -> Plugin:
    return Plugin(Fault.CHECK_FAILED, f"the agent could not check it, as {why}", plugin.socket)


def limit_text(limit: int | None) -> str:
    return "none" if limit is None else str(limit)


def judge(
    name: str, plugin: Plugin, entry: CsiNodeEntry | None, *, can_fix_limit: bool = False
) -> Verdict:
    """Whether a driver is ready, and if not why.

    A volume limit that differs from CSINode's holds the node only if the agent is about to put it
    right.
    """

    def held(fault: Fault, detail: str) -> Verdict:
        return Verdict(name, plugin, entry, fault, detail)

    if plugin.fault:
        return held(plugin.fault, plugin.detail)
    if entry is None:
        return held(Fault.NO_ENTRY, "its socket answers, but CSINode has no entry for it")
    if entry.node_id != plugin.node_id:
        ids = f"node ID {plugin.node_id!r}, but CSINode has {entry.node_id!r}"
        return held(Fault.WRONG_NODE_ID, f"NodeGetInfo gives {ids}")
    if plugin.limit is not None and entry.limit is None:
        detail = f"NodeGetInfo gives a limit of {plugin.limit}, but CSINode has no count"
        return held(Fault.NO_COUNT, detail)
    if plugin.limit != entry.limit and can_fix_limit:
        change = f"from {limit_text(entry.limit)} to {limit_text(plugin.limit)}"
        return held(Fault.NEW_LIMIT, f"its volume limit is changing {change}")
    return Verdict(name, plugin, entry, drift=plugin.limit != entry.limit)


@dataclass(frozen=True)
class Trend:
    """A driver's recent past, which keeps a blip or a crash loop from moving the taint."""

    ready: bool
    since: float
    down: bool = False
    """The driver failed for long enough to count, and has not yet worked for long enough."""
    has_worked: bool = False


def follow(trend: Trend, verdict: Verdict, now: float, debounce: float) -> Trend:
    """The trend after one more verdict.

    A missing entry counts at once, as the scheduler reads it as "no limit". A driver's first
    success also counts at once, so that a new node does not wait.
    """
    if verdict.fault in UNKNOWN:
        return replace(trend, since=now, down=trend.down or verdict.entry is None)
    if verdict.ready != trend.ready:
        trend = replace(trend, ready=verdict.ready, since=now)
    lasting = now >= trend.since + debounce
    if verdict.ready:
        return replace(trend, down=trend.down and trend.has_worked and not lasting, has_worked=True)
    return replace(trend, down=trend.down or lasting or verdict.entry is None)


@dataclass(frozen=True)
class Drift:
    lower: bool
    """Whether the driver's limit is below CSINode's."""
    due: float
    """When the difference has lasted long enough to act on."""


def follow_drift(old: Drift | None, verdict: Verdict, now: float, interval: float) -> Drift | None:
    """When to act on a limit that differs from CSINode's, or None if they agree.

    Some limits move by themselves: EBS's follows the node's network interfaces. A limit below
    CSINode's lets the scheduler overfill the node. One above it only wastes slots, so it waits
    longer. The limit that a plugin starts with counts at once, as that is how a new setting
    arrives. `interval` is the time between two readings of the limit.
    """
    if not verdict.drift:
        return None
    if old and old.lower == verdict.overstated and (old.due <= now or verdict.plugin.limit_moved):
        return old
    readings = _READINGS_FOR_A_FALL if verdict.overstated else _READINGS_FOR_A_RISE
    wait = readings * interval if verdict.plugin.limit_moved else 0
    return Drift(verdict.overstated, now + wait)

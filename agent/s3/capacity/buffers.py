"""Decides how much memory one mount-s3 may spend on buffers, given the daemons beside it.

mount-s3 fixes its buffers' size when it starts, and knows nothing of its neighbours. So each new
daemon gets a part of what the budget has not yet promised to the others.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from agent.base.units import MIB, format_bytes
from agent.s3.model import Resources
from agent.s3.stored import Buffers
from agent.s3.volume import Volume
from agent.s3.volume.types import TARGET_SHARE

LEAST_TARGET = 512 * MIB
"""mount-s3 assumes this much, however little it has."""

_USUAL_PART = 8 * MIB
_LEAST_PEAK = int(LEAST_TARGET * TARGET_SHARE)  # What a daemon with the least target grows to.
_LEAST_SHARE = 128 * MIB
_WINDOWS_IN_A_SHARE = 32
_BYTES_PER_GBPS = 64 * MIB
# The load that a volume with large parts is sized for. A file that is being read holds two parts.
_READ_PARTS = 64
_WRITE_PARTS = 16
_READ_PARTS_IF_STRICT = 4
_USUAL_WRITERS = 47  # With the least target and the usual parts.
_RAISE = "raise the attribute mountpointContainerResourcesLimitsMemory or the --mount-budget"


@dataclass(frozen=True)
class BudgetState:
    """How much of the memory budget is spoken for, when a new daemon is sized."""

    budget: int
    promised: int = 0
    daemons: int = 0
    inherited: int = 0
    """The share of the process that the new one replaces, which it keeps."""


def appetite(volume: Volume) -> int:
    """The target that the volume's part sizes call for, or 0 if they are the usual ones."""
    read, write = _parts(volume)
    if max(read, write) <= _USUAL_PART:
        return 0
    return max(_READ_PARTS * read, _WRITE_PARTS * write + read) * 8 // 7


def size_buffers(
    asked: Volume, given: Resources, budget_state: BudgetState, *, strict: bool
) -> Buffers:
    """The buffers of a new daemon whose memory limit and cache are those in `given`.

    It gets a quarter of the unpromised budget. A volume that asks for more, by its own limit or
    by large parts, gets up to three quarters. A memory request or target is met in full.
    """
    read, write = _parts(asked)
    if pinned := int(asked.value("memory-target") or 0) * MIB:
        return Buffers(pinned, pinned, None, read, write, strict, pinned=True)
    cache = memory_cache(given.cache, given.cache_bytes)
    most = int(((given.memory_limit or budget_state.budget) - cache) * TARGET_SHARE)
    wish = most if asked.resources.memory_limit else appetite(asked)
    requested = int(((given.memory_request or 0) - cache) * TARGET_SHARE)
    free = budget_state.budget - budget_state.promised - cache
    least = max(requested, budget_state.inherited, _LEAST_SHARE)
    share = min(most, max(free // 4, min(wish, free * 3 // 4), least))
    even = min(most, budget_state.budget // max(4, budget_state.daemons + 1))
    return _within(Buffers(0, 0, None, read, write, strict), share, even)


def tightened(buffers: Buffers, share: int) -> Buffers:
    """Smaller buffers for a daemon that has outgrown `share`, or the same if it can have none."""
    if buffers.pinned:
        return buffers
    share = min(buffers.share, max(share * 3 // 4, _LEAST_SHARE))
    smaller = _within(buffers, share, share)
    gains = smaller.target < buffers.target * 0.9 or smaller.window != buffers.window
    # A volume that could write must still be able to.
    return smaller if gains and (smaller.writers or not buffers.writers) else buffers


def memory_cache(cache: str, cache_bytes: int | None) -> int:
    """How much of a daemon's memory its cache takes."""
    return (cache_bytes or 0) if cache == "memory" else 0


def buffer_warnings(volume: Volume, buffers: Buffers, room: int) -> list[str]:
    """What its owner should know. `room` is the daemon's limit without a cache in memory."""
    warnings = []
    if room < LEAST_TARGET:
        warnings.append(
            f"its daemon has {format_bytes(room)} of memory for itself, but mount-s3 assumes "
            f"{format_bytes(LEAST_TARGET)}, so many open files can get it killed; {_RAISE}"
        )
    if buffers.read_part < (wanted := _parts(volume)[0]):
        warnings.append(
            f"it reads in parts of {format_bytes(buffers.read_part)}, not {format_bytes(wanted)}, "
            f"to fit a memory target of {format_bytes(buffers.target)}; {_RAISE}"
        )
    large = buffers.write_part > _USUAL_PART
    if large and not volume.read_only and buffers.writers < _USUAL_WRITERS:
        beyond = "opening another fails" if buffers.strict else "more can get the daemon killed"
        remedy = "raise memory-target" if buffers.pinned else _RAISE
        warnings.append(
            f"with parts of {format_bytes(buffers.write_part)} and a memory target of "
            f"{format_bytes(buffers.target)}, {buffers.writers} files can be open for writing, "
            f"and {beyond}; lower write-part-size, or {remedy}"
        )
    return warnings


def _parts(volume: Volume) -> tuple[int, int]:
    both = volume.value("part-size") or _USUAL_PART
    return (
        int(volume.value("read-part-size") or both),
        int(volume.value("write-part-size") or both),
    )


def _within(buffers: Buffers, share: int, even: int) -> Buffers:
    """The buffers resized to fit `share`.

    `even` is what the daemon could use if all daemons were equally busy.
    """
    target = max(LEAST_TARGET, share // MIB * MIB)
    parts = _READ_PARTS_IF_STRICT if buffers.strict else _READ_PARTS
    read = min(buffers.read_part, max(_USUAL_PART, share // parts // MIB * MIB))
    buffers = replace(buffers, target=target, share=share, read_part=read)
    if share >= _LEAST_PEAK:
        return buffers
    window = max(1, even // _WINDOWS_IN_A_SHARE // read) * read
    gbps = max(1, even // _BYTES_PER_GBPS)
    return replace(
        buffers, window=min(window, buffers.window or window), gbps=min(gbps, buffers.gbps or gbps)
    )

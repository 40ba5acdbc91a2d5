"""How much of the node the daemons may take."""

from dataclasses import dataclass, replace

from agent.base.units import MIB, format_bytes
from agent.s3.volume import Volume
from agent.s3.volume.attributes import DEFAULT_CACHE_BYTES, largest_memory_cache

BYTES_PER_VOLUME = 256 * MIB
_DISK_KEPT_FREE_PERCENT = 15  # Below this, kubelet by default starts to evict pods.


@dataclass(frozen=True)
class Budget:
    memory: int
    max_volumes: int
    max_daemons: int


def plan_budget(
    node_memory: int, memory: int | None, max_volumes: int | None, max_daemons: int | None
) -> Budget:
    """Each setting that is None follows from the one before it.

    The scheduler counts handles, but one handle needs a daemon per identity and fsGroup. The
    headroom is there so that a pod which the scheduler placed is rarely refused.
    """
    memory = memory or node_memory // 4
    max_volumes = max_volumes or min(max(1, memory // BYTES_PER_VOLUME), 2**31 - 1)
    return Budget(memory, max_volumes, max_daemons or 2 * max_volumes)


def disk_cache_room(total: int, free: int) -> int:
    """kubelet cannot reclaim a daemon's cache, so it would evict pods in vain."""
    return max(DEFAULT_CACHE_BYTES["disk"], free - total * _DISK_KEPT_FREE_PERCENT // 100)


def fit(volume: Volume, *, default_memory: int, budget: int, disk_room: int) -> Volume:
    """mount-s3 sizes its buffers by the limit that it sees, and it cannot see the budget."""
    asked = volume.resources
    memory = min(volume.memory_limit(default_memory), budget)
    room = largest_memory_cache(memory) if asked.cache == "memory" else disk_room
    cache = asked.cache_bytes and min(asked.cache_bytes, room)
    return replace(volume, resources=replace(asked, memory_limit=memory, cache_bytes=cache))


def cuts(volume: Volume, memory: int, cache: int | None) -> list[str]:
    """Warnings for a volume whose daemon has less than the volume itself asked for."""
    warnings, asked = [], volume.resources
    if (wanted := volume.memory_limit(default=0)) > memory:
        warnings.append(
            f"its daemon has {format_bytes(memory)} of memory, not {format_bytes(wanted)}; raise "
            "the agent's --mount-budget"
        )
    if cache and asked.cache_bytes and asked.cache_bytes > cache:
        warnings.append(
            f"its cache has {format_bytes(cache)}, not {format_bytes(asked.cache_bytes)}, as no "
            f"more {asked.cache} can be spared"
        )
    return warnings

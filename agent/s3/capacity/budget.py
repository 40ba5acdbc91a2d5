"""How much of the node the daemons may take."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from agent.base.logs import Log
from agent.base.units import GIB, MIB, format_bytes
from agent.linux.files import write_atomic
from agent.s3.capacity.buffers import appetite, buffer_warnings, memory_cache
from agent.s3.stored import Buffers
from agent.s3.volume import Volume
from agent.s3.volume.attributes import largest_memory_cache

log = Log(__name__)

BYTES_PER_VOLUME = 256 * MIB
NO_LIMIT = 0
"""As a volume limit. kubelet then writes none in CSINode."""
LEAST_DEFAULT_LIMIT = 2 * GIB

_LEAST_DEFAULT_VOLUMES = 16  # A pod with more waits until a new node raises its limit.
_LEAST_BYTES_PER_VOLUME = 32 * MIB  # A raised limit leaves this for a daemon and its one file.
_LARGEST_LIMIT = 2**31 - 1
_DISK_KEPT_FREE_PERCENT = 15  # Below this, kubelet by default starts to evict pods.
_OTHER_DISK_KEPT_FREE_PERCENT = 5


@dataclass(frozen=True)
class Budget:
    memory: int
    max_volumes: int
    max_daemons: int
    capped: bool = field(default=False, compare=False)
    """The operator set `max_daemons`, so it binds even volumes that the scheduler placed."""

    @property
    def spare_daemons(self) -> int:
        """How many daemons may run besides the first of each volume that the scheduler placed."""
        if 0 < self.max_volumes <= self.max_daemons:
            return self.max_daemons - self.max_volumes
        return self.max_daemons // 2

    @property
    def default_limit(self) -> int:
        """One daemon's ceiling. It leaves room above a target of a quarter of the budget."""
        return max(LEAST_DEFAULT_LIMIT, self.memory // 3 // MIB * MIB)


def plan_budget(
    node_memory: int, memory: int | None, max_volumes: int | None, max_daemons: int | None
) -> Budget:
    """The node's memory budget, volume limit and daemon limit.

    Each setting that is None follows from the one before it. The scheduler counts a volume once,
    but the volume needs a daemon for each identity and fsGroup. So there is room for twice as many
    daemons as volumes, and a pod that the scheduler placed is rarely refused.
    """
    least = 1 if memory else _LEAST_DEFAULT_VOLUMES
    memory = memory or node_memory // 4
    volumes = max_volumes or min(max(least, memory // BYTES_PER_VOLUME), _LARGEST_LIMIT)
    advertised = NO_LIMIT if max_volumes == NO_LIMIT else volumes
    return Budget(memory, advertised, max_daemons or 2 * volumes, capped=bool(max_daemons))


class NodeBudget:
    """The budget in force: the planned one, unless its volume limit was raised for a pod.

    `file` keeps a raised limit for the next agent, since the pod still needs it then. `may_rise`
    is False where the operator has set the limit.
    """

    def __init__(self, planned: Budget, file: Path, *, may_rise: bool) -> None:
        self._file = file
        self._may_rise = may_rise
        self._listeners: list[Callable[[], None]] = []
        self.current = planned
        try:
            self.current = self._raised_to(int(file.read_text())) or planned
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.warning("cannot read the raised volume limit", file=file, error=error)

    def subscribe(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def raise_limit(self, volumes: int) -> bool:
        """Raise the volume limit, and return whether the budget and the settings allow that."""
        if not (raised := self._raised_to(volumes)):
            return False
        write_atomic(self._file, f"{volumes}\n".encode(), durable=True)
        self.current = raised
        for listener in self._listeners:
            listener()
        return True

    def _raised_to(self, volumes: int) -> Budget | None:
        now = self.current
        slots = now.max_daemons if now.capped else _LARGEST_LIMIT
        most = min(slots, now.memory // _LEAST_BYTES_PER_VOLUME)
        if not (self._may_rise and now.max_volumes < volumes <= most):
            return None
        daemons = now.max_daemons if now.capped else 2 * volumes
        return replace(now, max_volumes=volumes, max_daemons=daemons)


def disk_cache_room(total: int, free: int, owed: int = 0, *, kubelets: bool = True) -> int:
    """The largest cache that the disk can still take. `owed` is what others have yet to fill.

    kubelet cannot reclaim a daemon's cache, so on its own disk it would evict pods in vain.
    """
    return max(0, free - owed - disk_kept_free(total, kubelets=kubelets)) // MIB * MIB


def disk_kept_free(total: int, *, kubelets: bool = True) -> int:
    """How much of a disk neither caches nor staged files may take."""
    return total * (_DISK_KEPT_FREE_PERCENT if kubelets else _OTHER_DISK_KEPT_FREE_PERCENT) // 100


def fit(volume: Volume, *, default_memory: int, budget: int, disk_room: int) -> Volume:
    """The volume with its memory limit filled in, and that and its cache cut to the node."""
    asked = volume.resources
    # Before 1.24, mount-s3 keeps no account of the parts that it is sending.
    memory = min(volume.memory_limit(max(default_memory, 2 * appetite(volume))), budget)
    room = largest_memory_cache(memory) if asked.cache == "memory" else disk_room
    cache = asked.cache_bytes and min(asked.cache_bytes, room)
    return replace(volume, resources=replace(asked, memory_limit=memory, cache_bytes=cache))


def cuts(
    volume: Volume, memory: int, cache: int | None, buffers: Buffers | None = None
) -> list[str]:
    """Warnings for a volume whose daemon has less than the volume asked for, or needs."""
    warnings, asked = [], volume.resources
    if (wanted := volume.memory_limit(default=0)) > memory:
        warnings.append(
            f"its daemon has {format_bytes(memory)} of memory, not {format_bytes(wanted)}; raise "
            "the agent's --mount-budget"
        )
    if cache is not None and asked.cache_bytes and asked.cache_bytes > cache:
        by_own_limit = asked.cache == "memory" and asked.memory_limit == memory
        warnings.append(
            f"its cache has {format_bytes(cache) if cache else 'no room'}, not "
            f"{format_bytes(asked.cache_bytes)}, as no more {asked.cache} can be spared"
            + ("; raise mountpointContainerResourcesLimitsMemory" if by_own_limit else "")
        )
    if buffers:
        warnings += buffer_warnings(volume, buffers, memory - memory_cache(asked.cache, cache))
    return warnings

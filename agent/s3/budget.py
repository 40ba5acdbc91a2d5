"""How much of the node the daemons may take."""

from dataclasses import dataclass

from agent.base.units import MIB

BYTES_PER_VOLUME = 256 * MIB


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

"""One process of a daemon, and the source mount that it serves."""

import time
from dataclasses import dataclass, field
from enum import StrEnum

from agent.helpers.probes import Probe
from agent.linux.connection import FuseConnection
from agent.linux.processes import Process
from agent.s3.stored import Recipe

MOST_EARLIER = 32
"""How many draining processes and relays one daemon may have."""


class Role(StrEnum):
    SERVING = "serving"
    """Pods' paths lead to it."""
    DRAINING = "draining"
    """It has been replaced, and serves the files that are still open on it."""
    WAITING = "waiting"
    """It is dead. The agent holds its connection, so its callers wait for a relay."""
    RELAY = "relay"
    """It answers for a dead process, from the serving one's mount."""


@dataclass(eq=False)
class Run:
    """One process of a daemon. What is learnt about a process ends with it."""

    process: Process
    source: str
    device: int
    started: float = field(default_factory=time.monotonic)
    """When it took its role."""
    probe: Probe | None = None
    """The latest, until the supervisor has seen that it was answered."""
    stopped_since: float | None = None
    killed_because: str = ""
    role: Role = Role.SERVING
    generation: int = 0
    unit: str = ""
    """The name of its cgroup, and of its cache folder."""
    recipe: Recipe | None = None
    """What it was started with. A relay has none."""
    connection: FuseConnection | None = None
    ended: bool = False
    """The supervisor has seen its process exit."""
    swapped_out: bool = False
    """Every mount of it that the agent may swap has been swapped."""
    kept_by_tenant: bool = False
    """A user namespace that a pod made still shows its mount, and can only be given a relay."""
    refused: bool = False
    """The store refuses its keys, so it is no use to the files that are open on it."""
    healer: Process | None = None
    """The last helper that swapped its mount in. It may still be waiting for the store."""

    def is_held(self) -> bool:
        return self.connection is not None and self.connection.is_open()

    def let_go(self) -> None:
        if self.connection:
            self.connection.close()

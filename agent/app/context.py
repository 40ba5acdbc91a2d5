"""What the features' wiring shares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry

from agent.base.loop import Loop
from agent.helpers.probes import MountProber
from agent.kube.cluster import Cluster
from agent.report.control import Handler
from agent.report.events import Events
from agent.report.findings import Findings
from agent.report.health import Checks
from agent.settings import Settings


@dataclass(frozen=True)
class OwnDriver:
    """The CSI driver in this process, which the gate requires and registers."""

    name: str
    socket: Path
    problem: Callable[[], str | None]
    """While this says something, the socket may be missing or another plugin's."""
    subscribe: Callable[[Callable[[], None]], None]
    """Takes a function to call when `problem` or the volume limit changes."""
    raise_limit: Callable[[int], bool]
    """Raises the volume limit, and returns whether the operator's settings allow that."""
    pods_served: Callable[[], set[str]]
    """The UIDs of the pods that have a target published."""
    prober: MountProber | None = None
    """Looks at a path on one of its mounts, without the risk of hanging on it."""


@dataclass
class Context:
    settings: Settings
    cluster: Cluster
    events: Events
    findings: Findings
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)
    live: Checks = field(default_factory=Checks)
    ready: Checks = field(default_factory=Checks)
    status: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """Sections of `status`, by key. Each answers with JSON types, from memory."""
    commands: dict[str, Handler] = field(default_factory=dict)
    """Requests that the control socket takes."""
    linger: list[Callable[[], str | None]] = field(default_factory=list)
    """After SIGTERM the agent keeps running while one of these gives a reason to."""
    on_exit: list[Callable[[], None]] = field(default_factory=list)
    """Run in reverse order, just before the process ends."""
    loops: list[Loop] = field(default_factory=list)

    def loop_problem(self) -> str | None:
        return next(filter(None, (loop.problem() for loop in self.loops)), None)

    def run_loop(self, loop: Loop) -> None:
        self.loops.append(loop)
        self.live.add(loop.name, loop.problem)
        self.on_exit.append(loop.stop)
        loop.start()

"""One daemon as this agent knows it."""

import dataclasses
import threading
import time
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from agent.host.files import write_atomic
from agent.host.mounts import mounted_device
from agent.host.probes import Probe
from agent.host.processes import Process
from agent.report.events import PodRef
from agent.s3.credentials import CredentialFolder
from agent.s3.daemons.output import Output
from agent.s3.daemons.record import Record, encode
from agent.s3.layout import DaemonFolder


class State(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    UNRESPONSIVE = "unresponsive"
    DOWN = "down"
    STOPPING = "stopping"


@dataclass
class Run:
    """One process and the source that it serves. What is learnt about it ends with it."""

    process: Process
    source: str
    device: int
    started: float = field(default_factory=time.monotonic)
    probe: Probe | None = None
    stopped_since: float | None = None
    killed_because: str = ""


class Daemon:
    """Change it only under `lock`. Reading needs none: fields are replaced, never edited."""

    def __init__(self, folder: DaemonFolder, record: Record) -> None:
        self.id = folder.id
        self.folder = folder
        self.record = record
        self.lock = threading.Lock()
        self.credentials_lock = threading.Lock()
        """Apart from `lock`: a heal may be waiting for the token that a republish brings."""
        self.state = State.STARTING
        self.detail = ""
        """Why it is not simply running."""
        self.run: Run | None = None
        self.due: float | None = None
        """When to restart it, or to look again for dead mounts."""
        self.quick_deaths = 0
        self.down_since: float | None = None
        self.dead_since: dict[int, float] = {}
        """For each dead source, by generation, when its replacement was first in place."""
        self.unhealed: dict[str, str] = {}
        """By target: why its pod still has a dead mount."""
        self.output = Output(folder.log, self.redact, volume=record.volume, daemon=self.id)

    @cached_property
    def credentials(self) -> CredentialFolder:
        self.folder.credentials.mkdir(mode=0o700, exist_ok=True)
        return CredentialFolder(self.folder.credentials, self.record.recipe.gid)

    def redact(self, text: str) -> str:
        with self.credentials_lock:
            return self.credentials.redact(text)

    def save(self, **changes: Any) -> None:
        record = dataclasses.replace(self.record, **changes)
        write_atomic(self.folder.record, encode(record))
        self.record = record

    def set_state(self, state: State, detail: str = "") -> None:
        self.state, self.detail = state, detail

    def live_run(self) -> Run | None:
        run = self.run
        return run if run and not run.process.wait(0) else None

    def dead_sources(self) -> dict[int, int]:
        """Devices by generation. While a dead source is mounted, its number cannot be reused."""
        live = self.run.source if self.run else None
        sources = {n: self.folder.source(n) for n in self.folder.generations()}
        devices = {n: mounted_device(path) for n, path in sources.items() if path != live}
        return {n: device for n, device in devices.items() if device is not None}

    def has_device(self, device: int) -> bool:
        run = self.run
        return bool(run and run.device == device) or device in self.dead_sources().values()

    def next_generation(self) -> int:
        return max([self.record.generation, *self.folder.generations()]) + 1

    def pods(self) -> list[PodRef | None]:
        """Where Events about it go. None, the Node, stands for pods that kubelet did not name."""
        return list(dict.fromkeys(target.pod for target in self.record.targets.values()))

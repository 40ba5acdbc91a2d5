"""Every setting of `run`, in groups that other commands reuse."""

from dataclasses import dataclass, field

from agent.settings.core import ControlSettings, NodeSettings, ProcessSettings
from agent.settings.daemons import DaemonSettings
from agent.settings.drain import DrainSettings
from agent.settings.gate import GateSettings
from agent.settings.option import defaults_of
from agent.settings.s3 import S3Settings, VolumeSettings


@dataclass(frozen=True)
class Settings:
    node: NodeSettings
    gate: GateSettings
    s3: S3Settings
    volumes: VolumeSettings
    drain: DrainSettings
    process: ProcessSettings
    control: ControlSettings

    def __post_init__(self) -> None:
        if self.s3.enabled:
            _ = self.volumes.policy  # A bad default stops the agent before it starts anything.

    daemons: DaemonSettings = field(default_factory=lambda: defaults_of(DaemonSettings))

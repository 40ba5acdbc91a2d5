"""Settings of drain diagnosis and repair."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DrainSettings:
    pass

"""Settings of the gate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GateSettings:
    pass

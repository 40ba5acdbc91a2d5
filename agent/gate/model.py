"""The plain types that pass between the parts of the gate."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

OPEN_ANNOTATION = "csi-node-agent/gate"
CONDITION = "StorageReady"


class Mode(StrEnum):
    STARTUP = "startup"
    CONTINUOUS = "continuous"
    OBSERVE = "observe"


class Fault(StrEnum):
    """Why a driver is not ready. The values are the reasons of findings and of the condition."""

    UNCHECKED = "DriverNotChecked"
    CHECK_FAILED = "DriverCheckFailed"
    BUILT_IN = "BuiltInDriverUnavailable"
    NO_SOCKET = "DriverSocketMissing"
    NO_ANSWER = "DriverNotAnswering"
    WRONG_NAME = "DriverNameMismatch"
    UNHEALTHY = "DriverUnhealthy"
    BAD_INFO = "DriverInfoInvalid"
    NO_ENTRY = "DriverNotRegistered"
    WRONG_NODE_ID = "NodeIdMismatch"
    NO_COUNT = "VolumeLimitMissing"
    NEW_LIMIT = "VolumeLimitChanging"
    UNCONFIRMED = "RegistrationUnconfirmed"
    NO_CSIDRIVER = "CSIDriverMissing"
    STARTING = "DriverStarting"
    RESTARTING = "DriverRestarting"


UNKNOWN = (Fault.UNCHECKED, Fault.CHECK_FAILED)
"""The faults that say nothing about the driver. They lift no taint, and add none."""


@dataclass(frozen=True)
class Required:
    name: str
    socket: Path | None = None
    register: bool = False


@dataclass(frozen=True)
class Plugin:
    """What a driver's socket last said. `node_id` and `limit` count only without a fault."""

    fault: Fault | None = Fault.UNCHECKED
    detail: str = "it has not been probed yet"
    socket: Path | None = None
    node_id: str = ""
    limit: int | None = None
    limit_moved: bool = False
    """This run of the plugin has given another limit before."""


@dataclass(frozen=True)
class CsiNodeEntry:
    """A driver's entry in CSINode, which is all that the scheduler knows of it."""

    node_id: str
    limit: int | None


@dataclass(frozen=True)
class Verdict:
    """Whether one driver is ready, with the evidence."""

    name: str
    plugin: Plugin
    entry: CsiNodeEntry | None
    fault: Fault | None = None
    detail: str = ""
    drift: bool = False
    """It is ready, but the scheduler works with another limit than the plugin's."""

    @property
    def ready(self) -> bool:
        return self.fault is None

    @property
    def overstated(self) -> bool:
        """Whether the scheduler counts on more volumes than the plugin can take."""
        ours, theirs = self.plugin.limit, self.entry.limit if self.entry else None
        return self.drift and ours is not None and theirs is not None and ours < theirs

    @property
    def message(self) -> str:
        if self.ready:
            return f"CSI driver {self.name} is ready."
        return _not_ready(self.name, self.detail)


@dataclass(frozen=True)
class NodeHold:
    """A reason to hold the node that does not come from a required driver's socket."""

    driver: str
    """Empty while the agent has yet to learn which drivers there are."""
    fault: Fault
    detail: str
    next_step: str
    since: float
    endless: bool = False
    """No time-out ends it."""

    @property
    def message(self) -> str:
        return _not_ready(self.driver, self.detail) if self.driver else self.detail


def _not_ready(driver: str, detail: str) -> str:
    return f"CSI driver {driver} is not ready: {detail.rstrip('.')}."

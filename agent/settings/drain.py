"""Settings of drain diagnosis and repair."""

from dataclasses import dataclass

from agent.settings import values
from agent.settings.option import option


@dataclass(frozen=True)
class DrainSettings:
    stuck_after: float = option(
        "--stuck-after",
        "How long a volume may take to attach, unmount or detach before it is reported.",
        values.positive_duration,
        "2m",
        metavar="DURATION",
    )
    host_access: bool = option(
        "--host-access",
        "Inspect the host's processes and block devices to find what holds a volume. "
        "It takes effect only in the host's PID namespace, in a privileged container.",
        bool,
        True,
    )
    repair: str = option(
        "--repair",
        "Delete this node's leaked VolumeAttachments once they are proven unused. "
        "Needs host access.",
        values.one_of("off", "dry-run", "on"),
        "off",
        metavar="off|dry-run|on",
    )
    repair_grace: float = option(
        "--repair-grace",
        "How long an attachment must have been reported as leaked before it is repaired.",
        values.positive_duration,
        "10m",
        metavar="DURATION",
    )

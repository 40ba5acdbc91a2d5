"""What is kept only because a release had it. The agent itself uses none of this."""

from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each module that has gone, the modules that have its names now.
_MOVED = {
    "csi.timers": "_released",
    "s3.admission": "s3.capacity.slots s3.daemons.record",
    "s3.budget": "s3.capacity.budget",
    "s3.buffers": "s3.capacity.buffers",
    "s3.caches": "s3.capacity.disk",
    "s3.daemons.decisions": "s3.recovery.signs s3.daemons.lifecycle",
    "s3.daemons.draining": "s3.recovery.draining",
    "s3.daemons.healing": "s3.recovery.healing",
    "s3.daemons.relays": "s3.recovery.relays",
    "s3.daemons.remount": "s3.recovery.remount",
    "s3.daemons.replacing": "s3.replace.swap",
    "s3.daemons.supervisor": "s3.recovery.supervisor",
    "s3.failures": "s3.publish.failures",
    "s3.guard": "s3.recovery.low_memory",
    "s3.head_start": "s3.publish.head_start",
    "s3.observation": "s3.observe.metrics",
    "s3.planning": "s3.daemons.planning",
    "s3.predecessor": "s3.replace.aws_driver",
    "s3.prerequisites": "s3.driver",
    "s3.pressure": "s3.capacity.pressure",
    "s3.publishing": "s3.publish.targets",
    "s3.readiness": "s3.driver",
    "s3.rollout": "s3.replace.schedule",
    "s3.service": "s3.publish.service",
    "s3.sharing": "s3.publish.joining",
    "s3.succession": "s3.replace.outdated s3.daemons.planning",
    "s3.token_expiry": "s3.observe.token_expiry",
    "s3.traffic": "s3.observe.traffic",
    "s3.traffic.export": "s3.observe.traffic.export",
    "s3.traffic.failures": "s3.observe.traffic.failures",
    "s3.traffic.monitor": "s3.observe.traffic.monitor",
    "s3.traffic.receiver": "s3.observe.traffic.receiver",
    "s3.traffic.report": "s3.observe.traffic.report",
    "s3.traffic.stalls": "s3.observe.traffic.stalls",
    "s3.traffic.watch": "s3.observe.traffic.watch",
    "s3.upkeep": "s3.driver",
}
# The names that changed with their module.
_RENAMED = {
    "s3.daemons.decisions": {"Verdict": "Health"},
    "s3.guard": {"Guard": "LowMemory"},
    "s3.predecessor": {"Predecessor": "AwsDriver"},
    "s3.rollout": {"Rollout": "Schedule"},
    "s3.sharing": {"Sharing": "Joiner"},
    "s3.succession": {"Succession": "Assessor"},
}


def relax_server_threads() -> None:
    """Does nothing: every thread keeps the usual timers."""


def be_punctual() -> None:
    """Does nothing: every thread keeps the usual timers."""


def find_moved(name: str) -> ModuleSpec | None:
    old = name.removeprefix("agent.")
    is_package = any(other.startswith(f"{old}.") for other in _MOVED)
    return ModuleSpec(name, _Forwarder(), is_package=is_package) if old in _MOVED else None


class _Forwarder(Loader):
    def exec_module(self, module: ModuleType) -> None:
        old, names = module.__name__.removeprefix("agent."), vars(module)
        for new in reversed(_MOVED[old].split()):
            found = vars(import_module(f"agent.{new}"))
            names |= {name: value for name, value in found.items() if not name.startswith("_")}
        names |= {was: names[now] for was, now in _RENAMED.get(old, {}).items()}

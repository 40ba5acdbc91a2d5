"""What needs attention on one node, from its Node and from its agent's metrics."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from agent.cli.remote.reader import condition, flag_of
from agent.diagnosis.placement import driver_behind
from agent.gate.model import CONDITION
from agent.gate.taints import taints_of
from agent.kube.client import Json
from agent.kube.scheduling import selects, tolerates
from agent.settings.gate import GateSettings
from agent.settings.option import options_of

# The series that name the volumes behind a finding.
_VOLUMES: dict[str, tuple[str, dict[str, str]]] = {
    "VolumeFailing": ("s3_volume_failing", {}),
    "PublishFailed": ("s3_publish_failures_total", {}),
    "MountDown": ("s3_daemon_state", {"state": "down"}),
    "MountUnresponsive": ("s3_daemon_state", {"state": "unresponsive"}),
}
_ROUTINE = ("PodSlotsFull", "VolumeLimitReached")  # Every well-packed node has these.
_TAINT_KEY = options_of(GateSettings)["taint_key"]


@dataclass
class Row:
    node: str
    reason: str
    message: str
    volumes: list[str] = field(default_factory=list)


def of_node(node: Json, templates: list[Json], has_agent: bool | None) -> Iterator[Row]:
    """`templates` are the pod specs of the agent's DaemonSets. `has_agent` is None if unknown."""
    name, storage = node["metadata"]["name"], condition(node, CONDITION)
    keys = {flag_of(spec, _TAINT_KEY) for spec in templates} or {str(_TAINT_KEY.default)}
    held = [t["key"] for t in taints_of(node) if t["key"] in keys or driver_behind(t["key"])]
    why = storage.get("message") or "No agent has reported on this node."
    if held:
        yield Row(name, "NodeStaysTainted", f"Held by {', '.join(held)}. {why}")
    elif storage and storage["status"] != "True":
        yield Row(name, "StorageNotReady", why)
    if has_agent is False:
        if any(_runs_on(spec, node) for spec in templates):
            yield Row(name, "AgentMissing", "The DaemonSet has no pod on this node.")
        elif keys.intersection(held) or storage:
            yield Row(name, "AgentMissing", "It has the agent's taint or condition, but no agent.")


def _runs_on(spec: Json, node: Json) -> bool:
    """Kubernetes' own taints do not count: they pass, or every DaemonSet's pod tolerates them."""
    return selects(spec, node) and all(
        tolerates(spec.get("tolerations") or (), taint)
        for taint in taints_of(node)
        if taint["effect"] != "PreferNoSchedule"
        and not taint["key"].startswith("node.kubernetes.io/")
    )


def of_metrics(node: str, page: str) -> Iterator[Row]:
    """Raises ValueError for a page that is not an agent's metrics."""
    lines = page.split("\n")

    def series(name: str, **labels: str) -> list[Sample]:
        """Only the lines that are asked for are parsed, since the parser is slow."""
        words = [f'{label}="{value}"' for label, value in labels.items()]
        start = f"csi_node_agent_{name}"
        mine = (x for x in lines if x.startswith(start) and all(word in x for word in words))
        return [s for f in text_string_to_metric_families("\n".join(mine)) for s in f.samples]

    if not series("build_info"):
        raise ValueError("the agent's version is not among them")
    if failing := ", ".join(s.labels["check"] for s in series("ready") if not s.value):
        yield Row(node, "AgentNotReady", f"These checks of /readyz fail: {failing}.")
    for finding in series("findings"):
        if finding.value and (reason := finding.labels["reason"]) not in _ROUTINE:
            name, labels = _VOLUMES.get(reason, ("", {}))
            found = [s.labels for s in series(name, **labels) if s.value] if name else []
            # Only this series tells an inline volume from a PV of the same name.
            names = {s.labels["daemon"]: s.labels["volume"] for s in series("s3_volume_failing")}
            volumes = {names.get(each.get("daemon", ""), each["volume"]) for each in found}
            yield Row(node, reason, f"{finding.value:g} open.", sorted(volumes))
    if count := sum(s.value for s in series("s3_daemon_versions", outdated="true")):
        yield Row(node, "DaemonsOutdated", f"Daemons that wait to be replaced: {count:g}.")
    if count := sum(s.value for s in series("s3_daemons_with_old_keys")):
        yield Row(node, "OldKeysNeeded", f"Daemons that may still need rotated keys: {count:g}.")

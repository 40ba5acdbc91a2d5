"""What needs attention on one node, from its Node and from its agent's metrics."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from agent.cli.remote.reader import flag_of
from agent.diagnosis.causes import startup_taints
from agent.diagnosis.verdict import explain_command
from agent.gate.model import CONDITION, Fault
from agent.kube.client import Json
from agent.kube.fields import condition
from agent.kube.scheduling import selects, taints_against_daemonset
from agent.report.findings import Finding
from agent.settings.gate import GateSettings
from agent.settings.option import options_of

# The series that name the volumes behind a finding.
_VOLUMES: dict[str, tuple[str, dict[str, str]]] = {
    "VolumeFailing": ("s3_volume_failing", {}),
    "PublishFailed": ("s3_publish_failures_total", {}),
    "MountDown": ("s3_daemon_state", {"state": "down"}),
    "MountUnresponsive": ("s3_daemon_state", {"state": "unresponsive"}),
    "UploadsPending": ("s3_pending_files", {}),
}
FULL = ("PodSlotsFull", "VolumeLimitReached")
"""Every well-packed node has these reasons, so they need no attention."""

AGENT_ABSENT = ("AgentDown", "AgentMissing")

_OUT_OF_SERVICE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
GATE = ("NodeStaysTainted", "StorageNotReady")
_DRIVER_CHECKS = {"registered", "s3-driver"}
_HISTOGRAMS = re.compile(r"\n\w+_bucket\{.*")
_TAINT_KEY = options_of(GateSettings)["taint_key"]


@dataclass
class Row:
    node: str
    reason: str
    message: str
    volumes: list[str] = field(default_factory=list)
    repeats_gate: bool = False
    """It tells of a driver that is not ready, as the Node's condition does once that lasts."""


def gate_keys(templates: list[Json]) -> set[str]:
    return {flag_of(spec, _TAINT_KEY) for spec in templates} or {str(_TAINT_KEY.default)}


def without_repeats(rows: list[Row]) -> list[Row]:
    """The rows, but for an agent's report of the driver that its Node's condition names."""
    gated = {row.node for row in rows if row.reason in GATE}
    return [row for row in rows if not (row.node in gated and row.repeats_gate)]


def of_node(node: Json, templates: list[Json], has_agent: bool | None) -> Iterator[Row]:
    """`templates` are the pod specs of the agent's DaemonSets. `has_agent` is None if unknown."""
    name, storage = node["metadata"]["name"], condition(node, CONDITION)
    keys = gate_keys(templates)
    held = startup_taints(node, keys)
    why = storage.get("message") or "No agent has reported on this node."
    if held:
        yield Row(name, "NodeStaysTainted", f"Held by {', '.join(held)}. {why}")
    elif storage and storage["status"] != "True":
        yield Row(name, "StorageNotReady", why)
    if has_agent is False:
        if any(selects(s, node) and not taints_against_daemonset(s, node) for s in templates):
            yield Row(name, "AgentMissing", "The DaemonSet has no pod on this node.")
        elif keys.intersection(held) or storage:
            yield Row(name, "AgentMissing", "It has the agent's taint or condition, but no agent.")


def of_metrics(node: str, page: str) -> Iterator[Row]:
    """Raises ValueError for a page that is not an agent's metrics."""
    lines = _HISTOGRAMS.sub("", page).split("\n")  # Those are most of the page.

    def series(name: str, **labels: str) -> list[Sample]:
        """Only the lines that are asked for are parsed, since the parser is slow."""
        words = [f'{label}="{value}"' for label, value in labels.items()]
        start = f"csi_node_agent_{name}"
        mine = (x for x in lines if x.startswith(start) and all(word in x for word in words))
        return [s for f in text_string_to_metric_families("\n".join(mine)) for s in f.samples]

    if not series("build_info"):
        raise ValueError("the agent's version is not among them")
    if failing := [s.labels["check"] for s in series("ready") if not s.value]:
        message = f"These checks of /readyz fail: {', '.join(failing)}."
        yield Row(node, "AgentNotReady", message, repeats_gate=set(failing) <= _DRIVER_CHECKS)
    for reason, kind in zip(FULL, ("pod", "volume"), strict=True):
        taken = {s.labels.get("driver"): s.value for s in series(f"{kind}_slots_used")}
        for limit in series(f"{kind}_slots_limit"):
            if (used := taken.get(driver := limit.labels.get("driver"), 0)) >= limit.value:
                slots = f"{kind} slots of driver {driver}" if driver else "pod slots"
                yield Row(node, reason, f"{used:g} of {limit.value:g} {slots} are taken.")
    for finding in series("findings"):
        if finding.value and (reason := finding.labels["reason"]) not in FULL:
            name, labels = _VOLUMES.get(reason, ("", {}))
            found = [s.labels for s in series(name, **labels) if s.value] if name else []
            # Only this series tells an inline volume from a PV of the same name.
            names = {s.labels["daemon"]: s.labels["volume"] for s in series("s3_volume_failing")}
            volumes = {names.get(each.get("daemon", ""), each["volume"]) for each in found}
            yield Row(
                node,
                reason,
                f"Open findings: {finding.value:g}.",
                sorted(volumes),
                reason in list(Fault),
            )
    if count := sum(s.value for s in series("s3_daemon_versions", outdated="true")):
        yield Row(node, "DaemonsOutdated", f"Daemons that wait to be replaced: {count:g}.")
    if count := sum(s.value for s in series("s3_daemons_with_old_keys")):
        yield Row(node, "OldKeysNeeded", f"Daemons that may still need rotated keys: {count:g}.")


def not_ready(node: Json) -> Iterator[Finding]:
    name, ready = node["metadata"]["name"], condition(node, "Ready")
    if ready and ready["status"] != "True":
        yield Finding(
            "NodeNotReady",
            name,
            f"Node {name} is not Ready: {ready.get('message', '').rstrip('.')}.",
            "Check its kubelet. If it is powered off, and only then, free its volumes with "
            f"`kubectl taint node {name} {_OUT_OF_SERVICE}`.",
        )


def as_finding(row: Row) -> Finding:
    volumes = f" Volumes: {', '.join(row.volumes)}." if row.volumes else ""
    evidence = f"On node {row.node}: {row.message}{volumes}"
    step = f"The node's agent has the details: {explain_command(f'--node {row.node}')}."
    if row.reason in AGENT_ABSENT:
        step = "S3 volumes are neither mounted nor removed without it. Check the agent's DaemonSet."
    elif row.reason in ("DaemonsOutdated", "OldKeysNeeded"):
        step = f"`kubectl csi-node-agent status --node {row.node}` names them."
    elif row.reason == "UploadsPending":
        step = f"`kubectl csi-node-agent status --node {row.node}` says why they wait."
    elif row.reason == "UploadsLost":
        step = ""  # The row has it, and no agent is left to ask.
    is_warning = row.reason not in ("NodeDraining", "GateOpen", "DaemonsOutdated")
    return Finding(row.reason, f"node {row.node}", evidence, step, warning=is_warning)

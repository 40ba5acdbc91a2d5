"""The answer to `explain` with a kubeconfig. Only the object that is named must be readable."""

import re
from collections.abc import Collection

import click

from agent.cli.remote import events as told
from agent.cli.remote.attention import (
    AGENT_ABSENT,
    FULL,
    GATE,
    Row,
    as_finding,
    gate_keys,
    not_ready,
)
from agent.cli.remote.late_files import with_late_files
from agent.cli.remote.overview import NodeReport, node_report, quote_events, with_claims
from agent.cli.remote.reader import Reader, flag_of, pod_path
from agent.cli.target import FORMS, ObjectName
from agent.controller.address import ANNOTATION, address_of
from agent.diagnosis import causes
from agent.diagnosis.inventory.model import KubeNode
from agent.diagnosis.signals import drained_by
from agent.diagnosis.verdict import explain_command, ranked, verdict
from agent.kube.claims import claim_names
from agent.kube.client import Json, segment
from agent.kube.fields import condition, is_finished
from agent.kube.leases import Leases, Purpose
from agent.report.control import SCHEMA_VERSION
from agent.report.findings import Finding
from agent.report.metrics import INLINE
from agent.settings.option import options_of
from agent.settings.s3 import VolumeSettings

_MOST_PODS = 10
_DRIVER_NAME = options_of(VolumeSettings)["driver_name"]
_BROKEN = ("VolumeFailing", "MountDown", "MountUnresponsive")
_MOUNT_ERROR = re.compile(r"mount|volume", re.IGNORECASE)


def explain(reader: Reader, target: ObjectName) -> Json:
    """Raises ApiError if the target cannot be read."""
    label, draft = target.label(reader.namespace), _RemoteDraft(reader)
    namespace = target.namespace or reader.namespace
    if target.kind == "node":
        item = reader.api.find(f"/api/v1/nodes/{segment(label)}")
    elif target.kind == "claim":
        item = reader.lookup.claim(namespace, target.name)
    else:
        item = reader.api.find(pod_path(label))
    if item is None:
        hint = f"; for another namespace give -n, and for a kind {FORMS}" * (target.kind == "pod")
        raise click.ClickException(f"there is no {target.kind} {label}{hint}")
    {"node": draft.about_node, "claim": draft.about_claim, "pod": draft.about_pod}[target.kind](
        item
    )
    about, findings = f"{target.kind} {label}", ranked(draft.findings)
    return {
        "schemaVersion": SCHEMA_VERSION,
        "verdict": verdict(about, findings, doubt=draft.doubt, remark=draft.remark),
        "about": about,
        **draft.head,
        "pods": draft.pods,
        "findings": [finding.as_json() for finding in findings],
        "obstacles": [f.evidence for f in findings if f.reason == "TooManyVolumes"],
        "volumes": draft.volumes,
        "events": told.worth_showing(draft.events),
        "attention": with_claims(reader, draft.rows),
        "couldNotCheck": reader.gaps,
    }


class _RemoteDraft:
    """Gathers the parts of one answer."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._causes = causes.Causes(reader.api, reader.lookup, reader.trying)
        self._reports: dict[str, NodeReport] = {}
        self._troubles: dict[str, list[Finding]] = {}
        """What is wrong with a node itself, which matters to its unfinished pods."""
        self.head: Json = dict.fromkeys(("pod", "node", "phase", "scheduler"))
        self.pods: list[Json] = []
        self.volumes: list[Json] = []
        self.events: list[Json] = []
        self.rows: list[Row] = []
        self.findings: list[Finding] = []
        self.doubt = self.remark = ""

    def about_pod(self, pod: Json) -> None:
        for name in claim_names(pod):
            self._add_claim(pod["metadata"]["namespace"], name, with_events=False)
        for entry in pod["spec"].get("volumes") or ():
            if csi := entry.get("csi"):
                where = {"driver": csi["driver"], "address": address_of({"csi": csi})}
                self.volumes.append(_volume(volume=entry["name"], state="Inline", **where))
        self._add_pod(pod, claim_names(pod))
        self.head = self.pods[0] | {"scheduler": condition(pod, "PodScheduled").get("message")}

    def about_claim(self, claim: Json) -> None:
        namespace, name = claim["metadata"]["namespace"], claim["metadata"]["name"]
        self._add_claim(namespace, name, with_events=True)
        self.findings += self._causes.of_claim(namespace, name)
        self.doubt = "Its pods could not be listed."
        with self._reader.trying("the claim's pods"):
            pods = sorted(
                self._causes.pods_of(namespace, name),
                key=lambda pod: (_is_settled(pod), is_finished(pod)),
            )
            self.doubt, self.remark = "", "" if pods else "No pod uses it."
            for pod in self._first_of(pods):
                self._add_pod(pod, [name])
        with self._reader.trying("late staged files"):
            self._add_late_files(claim)

    def about_node(self, node: Json) -> None:
        name = self.head["node"] = node["metadata"]["name"]
        report = self._reports[name] = node_report(self._reader, node)
        self.findings += not_ready(node)
        self.doubt = "Its pods could not be listed."
        with self._reader.trying("the node's pods"):
            pods = self._reader.items("/api/v1/pods", fieldSelector=f"spec.nodeName={name}")
            unsettled = [pod for pod in pods if _has_volumes(pod) and not _is_settled(pod)]
            self.doubt = ""
            for pod in self._first_of(sorted(unsettled, key=told.is_ending, reverse=True)):
                self._add_pod(pod, claim_names(pod))
        self.events, self.rows = [], [row for row in report.rows if row.reason not in FULL]
        with self._reader.trying("late staged files"):
            leases = Leases(self._reader.api).all(Purpose.LATE_FILES, name)
            self.rows = with_late_files(self.rows, leases, {name: node["metadata"]["uid"]})
        known = {finding.reason for finding in self.findings}
        known |= {"PublishFailed"} if "FailedMount" in known else set()
        rows = [row for row in self.rows if row.reason not in known]
        quote_events(self._reader, rows)
        for row in rows:
            if row.reason == "NodeStaysTainted":
                keys = causes.startup_taints(node, self._gate_keys())
                self.findings.append(causes.node_held(node, keys))
            else:
                self.findings.append(as_finding(row))
        if not report.is_heard:
            self.doubt = f"Its agent was not heard. Try {explain_command(f'--node {name}')}."
        by = drained_by(KubeNode.parse(name, node))
        remarks = [f"It is draining ({by})."] if by else []
        self.remark = " ".join(remarks + [row.message for row in report.rows if row.reason in FULL])

    def _first_of(self, pods: list[Json]) -> list[Json]:
        """The pods to look at. Each costs several requests."""
        if (more := len(pods) - _MOST_PODS) > 0:
            self._reader.note_gap(f"{more} more of its pods", "name one")
            self.doubt = (
                f"Only {_MOST_PODS} of {len(pods)} pods were looked at. "
                "`kubectl csi-node-agent status` covers every node."
            )
        return pods[:_MOST_PODS]

    def _add_late_files(self, claim: Json) -> None:
        """Adds the nodes that have files of the claim which the bucket lacks, or went with them."""
        leases = Leases(self._reader.api).all(Purpose.LATE_FILES)
        mine = [lease for lease in leases if lease.claim.volume == claim["spec"].get("volumeName")]
        nodes = (self._reader.api.find(f"/api/v1/nodes/{segment(lease.node)}") for lease in mine)
        uids = {node["metadata"]["name"]: node["metadata"]["uid"] for node in nodes if node}
        told_of = {finding.reason for finding in self.findings}
        rows = [row for row in with_late_files([], mine, uids) if row.reason not in told_of]
        self.rows += rows
        self.findings += map(as_finding, rows)

    def _add_claim(self, namespace: str, name: str, *, with_events: bool) -> None:
        """Adds the claim's volume. A bound claim's Events are read only if `with_events`."""
        self.volumes.append(volume := _volume(claim=name))
        with self._reader.trying("the pod's claims"):
            claim = self._reader.lookup.claim(namespace, name)
            volume |= _bound(self._reader, claim) if claim else {"state": "Missing"}
            if claim and (with_events or volume["state"] != "Bound"):
                events = self._events_of(claim)
                self.events += events
                warnings = [e for e in told.latest_first(events) if e.get("type") == "Warning"]
                if volume["state"] != "Bound":
                    step = "Correct what that names. It is tried again by itself."
                    self.findings += (
                        Finding(e["reason"], f"{namespace}/{name}", e["message"], step)
                        for e in warnings
                    )

    def _events_of(self, item: Json) -> list[Json]:
        path = f"/api/v1/namespaces/{segment(item['metadata']['namespace'])}/events"
        with self._reader.trying("Events"):
            selector = f"involvedObject.uid={item['metadata']['uid']}"
            return list(self._reader.items(path, fieldSelector=selector))
        self.doubt = self.doubt or "Its Events could not be read."
        return []

    def _add_pod(self, pod: Json, claims: Collection[str]) -> None:
        """Adds what is wrong with the pod's volumes of `claims`."""
        ref, node = causes.ref_of(pod), pod["spec"].get("nodeName")
        phase = "Terminating" if "deletionTimestamp" in pod["metadata"] else pod["status"]["phase"]
        self.pods.append({"pod": str(ref), "node": node, "phase": phase})
        others = self._pv_names(pod, set(claim_names(pod)).difference(claims))
        volumes = self._pv_names(pod, claims)
        events = [e for e in self._events_of(pod) if not told.is_only_about(e, others, volumes)]
        self.events += events
        own = next((volume["driver"] for volume in self.volumes if volume["address"]), None)
        if own and phase == "Pending" and pod["spec"].get("hostUsers") is False:
            with self._reader.trying("the claims' PVs"):
                uses = self._reader.lookup.uses(pod)
                self.findings += causes.user_namespace_findings(ref, pod, uses, own)
        if not node:
            self._add_unscheduled(pod, claims)
        else:
            inline = any("csi" in entry for entry in pod["spec"].get("volumes") or ())
            self._add_placed(pod, claims, volumes + [INLINE] * inline, events)

    def _add_unscheduled(self, pod: Json, claims: Collection[str]) -> None:
        gaps = self._reader.gaps
        self.findings += self._causes.of_unscheduled_pod(
            pod, claims, self._gate_keys, self._is_ours
        )
        said = condition(pod, "PodScheduled").get("message")
        self.remark = f"The scheduler says: {said}" if said else "The pod waits for the scheduler."
        if self._reader.gaps != gaps:
            self.doubt = f"{self.remark} Someone who may list Nodes can see more."

    def _add_placed(
        self, pod: Json, claims: Collection[str], volumes: list[str], events: list[Json]
    ) -> None:
        ref, node = causes.ref_of(pod), pod["spec"]["nodeName"]
        report, is_mounting = self._report_of(node), told.is_mounting(pod, events)
        found = list(told.current_findings(pod, volumes, events, report))
        found += () if is_finished(pod) else self._troubles.get(node, ())
        if is_mounting:
            is_multi_attach = any("Multi-Attach" in (e.get("message") or "") for e in events)
            found += self._causes.of_starting_pod(pod, claims, is_multi_attach=is_multi_attach)
        for container, message in causes.container_errors(pod):
            if _MOUNT_ERROR.search(message):
                step = f"For a subPath, {told.ask_agent(pod)} looks at the path."
                evidence = f"Container {container['name']} cannot start: {message.rstrip('.')}."
                found.append(Finding("ContainerMountFailed", str(ref), evidence, step, ref))
        told_of = {finding.reason for finding in found}
        for row in report.rows:
            mine = [volume for volume in row.volumes if volume in volumes]
            is_broken = bool(mine) and row.reason in _BROKEN and not is_finished(pod)
            is_cause = is_broken or (not _is_settled(pod) and self._stops_a_driver(row))
            is_refused = bool(mine) and is_mounting and row.reason == "PublishFailed"
            if is_cause or is_refused or row.reason in told_of:
                self.rows.append(own := Row(node, row.reason, row.message, mine))
                found += [as_finding(own)] if is_cause and row.reason not in told_of else []
        self.findings += found
        self.doubt = self.doubt or told.doubt(pod, events, report)

    def _stops_a_driver(self, row: Row) -> bool:
        """Whether the row tells that a driver of the volumes in question is down."""
        if row.reason in AGENT_ABSENT:
            return any(volume["address"] for volume in self.volumes)
        named = row.message.split() if row.reason in GATE else ()
        return any(volume["driver"] in named for volume in self.volumes)

    def _report_of(self, name: str) -> NodeReport:
        if name not in self._reports:
            self._reports[name] = NodeReport([], is_heard=False)
            with self._reader.trying(f"node {name} and its agent"):
                node = self._reader.api.find(f"/api/v1/nodes/{segment(name)}")
                gone = Finding("NodeGone", name, f"Node {name} is gone.", "Delete its pods.")
                self._troubles[name] = list(not_ready(node)) if node else [gone]
                if node:
                    self._reports[name] = node_report(self._reader, node)
        return self._reports[name]

    def _pv_names(self, pod: Json, claims: Collection[str]) -> list[str]:
        with self._reader.trying("the pod's claims"):
            found = (self._reader.lookup.claim(pod["metadata"]["namespace"], c) for c in claims)
            return [name for claim in found if claim and (name := claim["spec"].get("volumeName"))]
        return []

    def _gate_keys(self) -> set[str]:
        with self._reader.trying("which nodes should have an agent"):
            return gate_keys(self._reader.templates)
        return gate_keys([])

    def _is_ours(self, driver: str) -> bool:
        if any(volume["address"] and volume["driver"] == driver for volume in self.volumes):
            return True
        with self._reader.trying("the S3 driver's name"):  # An unbound claim has no address yet.
            return any(flag_of(spec, _DRIVER_NAME) == driver for spec in self._reader.templates)
        return False


def _has_volumes(pod: Json) -> bool:
    return bool(claim_names(pod)) or any("csi" in v for v in pod["spec"].get("volumes") or ())


def _is_settled(pod: Json) -> bool:
    return pod["status"].get("phase") != "Pending" and not told.is_ending(pod)


def _volume(**known: str | None) -> Json:
    return dict.fromkeys(("claim", "volume", "driver", "state", "address")) | known


def _bound(reader: Reader, claim: Json) -> Json:
    """The PV is believed before the claim's annotations, which its owner can edit."""
    notes, name = claim["metadata"].get("annotations") or {}, claim["spec"].get("volumeName")
    found = {
        "volume": name,
        "state": claim["status"].get("phase"),
        "driver": notes.get("volume.kubernetes.io/storage-provisioner"),
        "address": notes.get(ANNOTATION),
    }
    with reader.trying("the claims' PVs"):
        if pv := name and reader.lookup.pv(name):
            driver = pv["spec"].get("csi", {}).get("driver")
            found |= {"driver": driver, "address": address_of(pv["spec"])}
    return found

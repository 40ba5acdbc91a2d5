"""The answer to `csi-node-agent explain`. Someone asked, so it may read what loops do not."""

import itertools
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

from agent.diagnosis import causes, export, placement, waits
from agent.diagnosis.facts import Facts, some
from agent.diagnosis.inventory.model import Pod
from agent.diagnosis.monitor import Diagnosis, Monitor
from agent.diagnosis.observer import DriverProblem
from agent.diagnosis.suspects import is_complete
from agent.diagnosis.verdict import explain_command, ranked, verdict
from agent.kube import scheduling
from agent.kube.claims import Use, VolumeLookup, claim_names
from agent.kube.client import ApiError, Json, segment
from agent.kube.cluster import Cluster
from agent.kube.fields import condition
from agent.report.control import SCHEMA_VERSION, ControlError
from agent.report.findings import Finding, Findings

Probe = Callable[[Collection[str], float], Mapping[str, int | None]]
"""Like `NodeView.probe`, and is told how many seconds to wait."""

_NAME = re.compile(r"(?:([a-z0-9][-a-z0-9]{0,62})/)?([a-z0-9][-a-z0-9.]{0,252})")
_PAGE_LIMIT = 20
# All probes of an answer share one wait, or a stopped store would cost it once for each pod.
_ALL_PROBES, _LEAST_FOR_A_PROBE = 5.0, 0.5
_NEVER_WAITS = {"name", "emptyDir", "downwardAPI"}


def parse_name(text: str) -> tuple[str, str]:
    """The namespace and the name in NAMESPACE/NAME. A bare name is in the default namespace."""
    if match := _NAME.fullmatch(text.strip()):
        return match[1] or "default", match[2]
    raise ControlError(f"{text[:80]!r} is not a pod or a claim; write it as NAMESPACE/NAME")


class Explainer:
    def __init__(
        self,
        cluster: Cluster,
        monitor: Monitor,
        findings: Findings,
        gate: Callable[[], Json | None],
        *,
        own_driver: str | None,
        driver_problem: DriverProblem,
        probe: Probe,
    ) -> None:
        self._cluster = cluster
        self._monitor = monitor
        self._findings = findings
        self._gate = gate
        self._own_driver = own_driver
        self._driver_problem = driver_problem
        self._probe = probe

    def answer(self, request: Json) -> Json:
        """Explains the request's `pod` or `claim`, or else this node."""
        node, kind = self._cluster.node_name, next(filter(request.get, ("pod", "claim")), None)
        if request.get("node") not in (None, node):
            command = explain_command(f"node/{request['node']}")
            raise ControlError(f"this agent serves node {node}; from a laptop, run {command}")
        wanted = parse_name(str(request[kind])) if kind else None
        if problem := self._cluster.problem():
            raise ControlError(f"the agent has not seen its node yet: {problem}")
        report, gate = self._monitor.look_now(), self._gate()
        deadline = time.monotonic() + _ALL_PROBES
        view = waits.NodeView(
            report.facts,
            self._own_driver,
            lambda driver: self._driver_problem(driver, report.facts.snapshot),
            lambda paths: self._probe(paths, max(_LEAST_FOR_A_PROBE, deadline - time.monotonic())),
            self._findings.all(),
        )
        draft = _Draft(self._cluster, report, view, [gate["taintKey"]] if gate else [])
        with draft.trying("the pods as they are now"):
            if wanted is None:
                draft.about_node()
            elif kind == "pod":
                draft.about_pod(*wanted)
            else:
                draft.about_claim(*wanted)
        drain, findings = export.section(report), view.findings
        if wanted:
            pods = {"/".join(wanted)} if kind == "pod" else {entry["pod"] for entry in draft.pods}
            volumes = [*draft.volumes, *(v for entry in draft.pods for v in entry["volumes"])]
            findings = [f for f in findings if _concerns(f, pods, volumes)]
            names = {volume["volume"] for volume in volumes}
            drain["volumes"] = [each for each in drain["volumes"] if each["volume"] in names]
        findings = ranked(f for f in (*draft.findings, *findings) if f.subject not in draft.others)
        about = f"{kind} {'/'.join(wanted)}" if wanted else f"node {node}"
        doubt = draft.doubt or next((f"Could not check {gap}" for gap in draft.gaps), "")
        return {
            "schemaVersion": SCHEMA_VERSION,
            "verdict": verdict(about, findings, doubt=doubt, remark=draft.remark),
            "about": about,
            "node": node,
            "gate": gate,
            "drain": drain,
            "pods": draft.pods,
            "findings": [finding.as_json() for finding in findings],
            "couldNotCheck": draft.gaps,
        }


class _Draft:
    """Gathers the parts of one answer. Its methods raise ApiError, and keep what they had found."""

    def __init__(
        self, cluster: Cluster, report: Diagnosis, view: waits.NodeView, gate_keys: list[str]
    ) -> None:
        self._cluster = cluster
        self._report = report
        self._view = view
        self._gate_keys = gate_keys
        self._lookup = VolumeLookup(cluster.api)
        self._causes = causes.Causes(cluster.api, self._lookup, self.trying)
        self.pods: list[Json] = []
        self.volumes: list[Json] = []
        """The claim's volume, which may have findings and no pod."""
        self.others: set[str | None] = set()
        """The other volumes of the claim's pods, which the answer leaves out."""
        self.findings: list[Finding] = []
        self.doubt = self.remark = ""
        self.gaps = [f"attachments: {report.facts.api_error}"] if report.facts.api_error else []
        if not is_complete(report.facts.snapshot):
            self.gaps.append(
                "the claims of every pod here, so no more volumes are reported as left behind"
            )
        self.gaps += {f"that the caches are current: {w.error}" for w in cluster.watches if w.error}

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if (gap := f"{what}: {error}") not in self.gaps:
                self.gaps.append(gap)

    def about_pod(self, namespace: str, name: str) -> None:
        for pod in self._report.facts.snapshot.pods:
            if (pod.ref.namespace, pod.ref.name) == (namespace, name):
                self._add_local(pod)
                return
        if item := self._read(namespace, name):
            self._add_other(item)
            self._judge_other(item)
        elif not any(_concerns(f, {f"{namespace}/{name}"}, []) for f in self._view.findings):
            raise ControlError(f"there is no pod {namespace}/{name}")

    def about_claim(self, namespace: str, name: str) -> None:
        label, claim = f"{namespace}/{name}", self._lookup.claim(namespace, name)
        if claim is None:
            raise ControlError(f"there is no claim {label}")
        names = {label, claim["spec"].get("volumeName")} - {None}
        self.volumes += ({"volume": each, "driver": None, "state": ""} for each in names)
        self.findings += self._causes.of_claim(namespace, name)
        for pod in self._report.facts.snapshot.pods:
            if any(names & {each.claim, each.pv} for each in pod.volumes):
                entry = self._add_local(pod)
                self.others |= {volume["volume"] for volume in entry["volumes"]} - names
                entry["volumes"] = [v for v in entry["volumes"] if v["volume"] in names]
        if not self.pods:
            command = explain_command(f"pvc/{name}", namespace)
            self.doubt = f"No pod on this node uses it. From a laptop, {command} sees every node."

    def about_node(self) -> None:
        here, node = self._report.facts.snapshot.pods, self._cluster.node.one()
        if node and (keys := causes.startup_taints(node, self._gate_keys)):
            told = " ".join(finding.evidence for finding in self._view.findings if finding.warning)
            self.findings += (causes.node_held(node, [key]) for key in keys if key not in told)
        self.findings += waits.stale_subpaths(self._view, here)
        for pod in here:
            if not pod.finished and (pod.waiting or pod.deadline or pod.phase == "Pending"):
                self._examine(pod)
        pages = self._cluster.api.pages("/api/v1/pods", fieldSelector=scheduling.UNSCHEDULED)
        for page in itertools.islice(pages, _PAGE_LIMIT):
            for item in page["items"] or ():
                if node and scheduling.is_pinned(item["spec"], node):
                    self._add_other(item)
            if not page["metadata"].get("continue"):
                return
        self.gaps.append("every unscheduled pod, as there are thousands; ask about one by name")

    def _read(self, namespace: str, name: str) -> Json | None:
        path = f"/api/v1/namespaces/{segment(namespace)}/pods/{segment(name)}"
        return self._cluster.api.find(path)

    def _add_local(self, pod: Pod) -> Json:
        self.pods.append(entry := _local_pod(self._report.facts, pod))
        self.findings += waits.stale_subpaths(self._view, [pod])
        inline = (use for use in self._examine(pod) if use.inline)
        listed = {volume["volume"] for volume in entry["volumes"]}
        entry["volumes"] += (
            {"volume": use.label, "driver": use.driver, "state": "not mounted"}
            for use in inline
            if use.label not in listed
        )
        return entry

    def _examine(self, pod: Pod) -> list[Use]:
        """Adds what keeps a pod of this node waiting, and returns its volumes."""
        item = self._read(pod.ref.namespace, pod.ref.name)
        if item is None or item["metadata"]["uid"] != pod.ref.uid:
            return []
        uses = self._lookup.uses(item)
        self.findings += waits.wait_findings(self._view, pod, item, uses)
        if not causes.awaits_volumes(item):
            return uses
        if lacking := [use for use in uses if not waits.target_of(self._report.facts, pod, use)]:
            claims = [use.volume.claim.partition("/")[2] for use in lacking if use.volume.claim]
            self.findings += self._causes.of_starting_pod(item, claims, is_multi_attach=False)
            return uses
        is_foreign = any(use.driver != self._view.own_driver for use in uses)
        if is_foreign and (slow := causes.ownership_change(item, is_certain=False)):
            self.doubt = f"Pod {pod.ref} has its mounts and has not started. {slow.message}"
        csi = {use.name for use in uses}
        volumes = item["spec"].get("volumes") or ()
        if others := [
            v["name"] for v in volumes if v["name"] not in csi and v.keys() - _NEVER_WAITS
        ]:
            command = explain_command(f"pod/{pod.ref.name}", pod.ref.namespace)
            self.gaps.append(
                f"volume {some(others)} of pod {pod.ref}, which has not started: no CSI driver "
                f"serves it. From a laptop, {command} names a missing ConfigMap, Secret or share"
            )
        return uses

    def _add_other(self, item: Json) -> None:
        node, spec, ref = self._cluster.node.one(), item["spec"], causes.ref_of(item)
        entry = _pod_entry(str(ref), spec.get("nodeName"), item["status"].get("phase"))
        if node and not spec.get("nodeName"):
            volumes, own = self._lookup.volumes(item), self._view.own_driver
            entry |= {
                "pinned": scheduling.is_pinned(spec, node),
                "obstacles": [*placement.obstacles(spec, volumes, node, self._report.slots, own)],
                "scheduler": condition(item, "PodScheduled").get("message"),
            }
            self.findings += causes.user_namespace_findings(ref, item, self._lookup.uses(item), own)
        elif spec.get("nodeName") == self._cluster.node_name:
            self.gaps.append(f"pod {ref}, which the agent's watch has not brought yet; ask again")
        self.pods.append(entry)

    def _judge_other(self, item: Json) -> None:
        """Adds what the whole cluster tells about a pod that is not on this node."""
        ref, node = causes.ref_of(item), item["spec"].get("nodeName")
        if not node:
            self.findings += self._causes.of_unscheduled_pod(
                item,
                claim_names(item),
                lambda: self._gate_keys,
                lambda d: d == self._view.own_driver,
            )
            self.remark = "The pod waits for the scheduler."
        elif node != self._cluster.node_name:
            command = explain_command(f"pod/{ref.name}", ref.namespace)
            self.doubt = f"It is on node {node}. From a laptop, run {command}."


def _pod_entry(pod: str, node: str | None, phase: str | None) -> Json:
    blank: Json = {"pinned": False, "obstacles": [], "scheduler": None, "volumes": []}
    return {"pod": pod, "node": node, "phase": phase} | blank


def _local_pod(facts: Facts, pod: Pod) -> Json:
    snapshot = facts.snapshot
    mine = [local for local in snapshot.local if local.pod_uid == pod.ref.uid]
    mounted = {local.id for local in mine if local.mounted}
    labels = [(v.pv or v.claim, v.id) for v in pod.volumes if v.id or not v.settled]
    labels += [(local.name, local.id) for local in mine if local.inline and local.kind == "target"]
    volumes = []
    for label, volume in labels:
        if volume is None:
            state = "its claim or PV is missing"
        elif volume in mounted:
            state = "mounted"
        elif volume in snapshot.node.attached:
            state = "attached, not mounted"
        else:
            state = "waiting to attach" if volume in snapshot.node.in_use else "not mounted"
        name = label or (volume and volume.handle)
        volumes.append({"volume": name, "driver": volume and volume.driver, "state": state})
    phase = pod.phase if pod.deadline is None else "Terminating"
    return _pod_entry(str(pod.ref), snapshot.node.name, phase) | {"volumes": volumes}


def _concerns(finding: Finding, pods: set[str], volumes: list[Json]) -> bool:
    """Whether a finding is about one of the pods, or about the volumes or their drivers."""
    if finding.pod:
        return str(finding.pod) in pods
    if finding.reason == "VolumeLimitReached":  # A pod that is on the node has its slot.
        return False
    if finding.reason == "VolumeLimitExceeded":
        volumes = [volume for volume in volumes if volume["state"] != "mounted"]
    return any(finding.subject in (volume["volume"], volume["driver"]) for volume in volumes)

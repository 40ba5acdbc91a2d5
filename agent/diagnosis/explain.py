"""The answer to `csi-node-agent explain`. Someone asked, so it may read what loops do not."""

import itertools
import re
from collections.abc import Callable

from agent.diagnosis import export, placement, waits
from agent.diagnosis.facts import Facts, some
from agent.diagnosis.inventory.model import Pod
from agent.diagnosis.monitor import Monitor, Report
from agent.diagnosis.observer import DriverProblem
from agent.diagnosis.suspects import is_complete
from agent.kube import scheduling
from agent.kube.claims import Lookup, Use
from agent.kube.client import ApiError, Json, segment
from agent.kube.cluster import Cluster
from agent.report.control import SCHEMA_VERSION, ControlError
from agent.report.events import PodRef
from agent.report.findings import Finding, Findings

_POD_NAME = re.compile(r"(?:([a-z0-9][-a-z0-9]{0,62})/)?([a-z0-9][-a-z0-9.]{0,252})")
_PAGE_LIMIT = 20
_NEVER_WAITS = {"name", "emptyDir", "downwardAPI"}


def parse_pod_name(text: str) -> tuple[str, str]:
    """The namespace and the name in NAMESPACE/POD.

    As with kubectl, a bare name is in the default namespace.
    """
    if match := _POD_NAME.fullmatch(text.strip()):
        return match[1] or "default", match[2]
    raise ControlError(f"{text[:80]!r} is not a pod; write it as NAMESPACE/POD")


class Explainer:
    def __init__(
        self,
        cluster: Cluster,
        monitor: Monitor,
        findings: Findings,
        gate: Callable[[], Json | None],
        *,
        own_driver: str | None = None,
        driver_problem: DriverProblem = lambda *_: None,
        probe: waits.Probe = lambda _: {},
    ) -> None:
        self._cluster = cluster
        self._monitor = monitor
        self._findings = findings
        self._gate = gate
        self._own_driver = own_driver
        self._driver_problem = driver_problem
        self._probe = probe

    def answer(self, request: Json) -> Json:
        wanted = None if request.get("pod") is None else parse_pod_name(str(request["pod"]))
        if problem := self._cluster.problem():
            raise ControlError(f"the agent has not seen its node yet: {problem}")
        report = self._monitor.look_now()
        sight = waits.Sight(
            report.facts,
            self._own_driver,
            lambda driver: self._driver_problem(driver, report.facts.snapshot),
            self._probe,
            self._findings.all(),
        )
        inquiry = _Inquiry(self._cluster, report, sight)
        try:
            if wanted:
                inquiry.about_pod(*wanted)
            else:
                inquiry.about_node()
        except ApiError as error:
            inquiry.gaps.append(f"the pods as they are now: {error}")
        findings = [f for f in sight.findings if not wanted or _concerns(f, wanted, inquiry.pods)]
        return {
            "schemaVersion": SCHEMA_VERSION,
            "node": self._cluster.node_name,
            "gate": self._gate(),
            "drain": export.section(report),
            "pods": inquiry.pods,
            "findings": [finding.as_json() for finding in (*inquiry.findings, *findings)],
            "couldNotCheck": inquiry.gaps,
        }


class _Inquiry:
    """Gathers the parts of one answer. Its methods raise ApiError, and keep what they had found."""

    def __init__(self, cluster: Cluster, report: Report, sight: waits.Sight) -> None:
        self._cluster = cluster
        self._report = report
        self._sight = sight
        self._lookup = Lookup(cluster.api)
        self.pods: list[Json] = []
        self.findings: list[Finding] = []
        self.gaps = [f"attachments: {report.facts.api_error}"] if report.facts.api_error else []
        if not is_complete(report.facts.snapshot):
            self.gaps.append(
                "the claims of every pod here, so no more volumes are reported as left behind"
            )
        self.gaps += {f"that the caches are current: {w.error}" for w in cluster.watches if w.error}

    def about_pod(self, namespace: str, name: str) -> None:
        facts = self._report.facts
        for pod in facts.snapshot.pods:
            if (pod.ref.namespace, pod.ref.name) == (namespace, name):
                self.pods.append(entry := _local_pod(facts, pod))
                self.findings += waits.stale_subpaths(self._sight, [pod])
                inline = (use for use in self._examine(pod) if use.inline)
                listed = {volume["volume"] for volume in entry["volumes"]}
                entry["volumes"] += (
                    {"volume": use.label, "driver": use.driver, "state": "not mounted"}
                    for use in inline
                    if use.label not in listed
                )
                return
        if item := self._read(namespace, name):
            self._add_other(item)
        elif not any(_concerns(f, (namespace, name), []) for f in self._sight.findings):
            raise ControlError(f"there is no pod {namespace}/{name}")

    def about_node(self) -> None:
        here = self._report.facts.snapshot.pods
        self.findings += waits.stale_subpaths(self._sight, here)
        for pod in here:
            if not pod.finished and (pod.waiting or pod.deadline or pod.phase == "Pending"):
                self._examine(pod)
        node = self._cluster.node.one()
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

    def _examine(self, pod: Pod) -> list[Use]:
        """Adds what keeps a pod of this node waiting, and returns its volumes."""
        item = self._read(pod.ref.namespace, pod.ref.name)
        if item is None or item["metadata"]["uid"] != pod.ref.uid:
            return []
        uses = self._lookup.uses(item)
        self.findings += waits.wait_findings(self._sight, pod, item, uses)
        csi = {use.name for use in uses}
        volumes = item["spec"].get("volumes") or ()
        others = [v["name"] for v in volumes if v["name"] not in csi and v.keys() - _NEVER_WAITS]
        mounted = all(waits.target_of(self._report.facts, pod, use) for use in uses)
        if others and mounted and waits.awaits_volumes(item):
            self.gaps.append(
                f"volume {some(others)} of pod {pod.ref}, which has not started: no CSI driver "
                "serves it. `kubectl describe pod` names a missing ConfigMap, Secret or share"
            )
        return uses

    def _add_other(self, item: Json) -> None:
        node, metadata, spec = self._cluster.node.one(), item["metadata"], item["spec"]
        ref = PodRef(metadata["namespace"], metadata["name"], metadata["uid"])
        entry = _pod_entry(ref, spec.get("nodeName"), item["status"].get("phase"))
        if node and not spec.get("nodeName"):
            said = {c["type"]: c.get("message") for c in item["status"].get("conditions") or ()}
            volumes, own = self._lookup.volumes(item), self._sight.own_driver
            entry |= {
                "pinned": scheduling.is_pinned(spec, node),
                "obstacles": [*placement.obstacles(spec, volumes, node, self._report.slots, own)],
                "scheduler": said.get("PodScheduled"),
            }
            self.findings += waits.user_namespace_findings(ref, item, self._lookup.uses(item), own)
        elif spec.get("nodeName") == self._cluster.node_name:
            self.gaps.append(f"pod {ref}, which the agent's watch has not brought yet; ask again")
        self.pods.append(entry)


def _pod_entry(pod: PodRef, node: str | None, phase: str | None) -> Json:
    blank: Json = {"pinned": False, "obstacles": [], "scheduler": None, "volumes": []}
    return {"pod": str(pod), "node": node, "phase": phase} | blank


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
    return _pod_entry(pod.ref, snapshot.node.name, phase) | {"volumes": volumes}


def _concerns(finding: Finding, wanted: tuple[str, str], pods: list[Json]) -> bool:
    """Whether a finding is about the pod, or about its volumes or their drivers."""
    if finding.pod:
        return (finding.pod.namespace, finding.pod.name) == wanted
    volumes = [volume for pod in pods for volume in pod["volumes"]]
    if finding.reason in ("VolumeLimitReached", "VolumeLimitExceeded"):
        volumes = [volume for volume in volumes if volume["state"] != "mounted"]
    return any(finding.subject in (volume["volume"], volume["driver"]) for volume in volumes)

"""The answer to `csi-node-agent explain`. Someone asked, so it may read what loops do not."""

import itertools
import re
from collections.abc import Callable
from dataclasses import asdict

from agent.drain import export, placement
from agent.drain.monitor import Monitor, Report
from agent.drain.suspects import is_complete
from agent.inventory.claims import Lookup
from agent.inventory.model import Pod
from agent.kube.client import ApiError, Json, segment
from agent.kube.cluster import Cluster
from agent.report.control import ControlError
from agent.report.findings import Finding, Findings

_POD_NAME = re.compile(r"(?:([a-z0-9][-a-z0-9]{0,62})/)?([a-z0-9][-a-z0-9.]{0,252})")
_UNSCHEDULED = "spec.nodeName=,status.phase=Pending"
_PAGE_LIMIT = 20


def parse_pod_name(text: str) -> tuple[str, str]:
    """As with kubectl, a bare name is in the default namespace."""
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
    ) -> None:
        self._cluster = cluster
        self._monitor = monitor
        self._findings = findings
        self._gate = gate

    def answer(self, request: Json) -> Json:
        wanted = None if request.get("pod") is None else parse_pod_name(str(request["pod"]))
        if problem := self._cluster.problem():
            raise ControlError(f"the agent has not seen its node yet: {problem}")
        report = self._monitor.look_now()
        findings, pods = self._findings.all(), []
        gaps = [f"attachments: {report.facts.api_error}"] if report.facts.api_error else []
        if not is_complete(report.facts.snapshot):
            gaps.append(
                "the claims of every pod here, so no more volumes are reported as left behind"
            )
        gaps += {
            f"that the caches are current: {w.error}" for w in self._cluster.watches if w.error
        }
        try:
            pods = [self._one_pod(report, *wanted)] if wanted else self._pinned(report, gaps)
        except ApiError as error:
            gaps.append(f"pods that are not on this node: {error}")
        if wanted:
            findings = [f for f in findings if _concerns(f, wanted, pods)]
        return {
            "node": self._cluster.node_name,
            "gate": self._gate(),
            "drain": export.section(report),
            "pods": pods,
            "findings": [asdict(finding) for finding in findings],
            "couldNotCheck": gaps,
        }

    def _one_pod(self, report: Report, namespace: str, name: str) -> Json:
        for pod in report.facts.snapshot.pods:
            if (pod.ref.namespace, pod.ref.name) == (namespace, name):
                return _local_pod(report, pod)
        api = self._cluster.api
        found = api.find(f"/api/v1/namespaces/{segment(namespace)}/pods/{segment(name)}")
        if found is None:
            raise ControlError(f"there is no pod {namespace}/{name}")
        return self._other_pod(report, found, Lookup(api))

    def _pinned(self, report: Report, gaps: list[str]) -> list[Json]:
        node, api = self._cluster.node.one(), self._cluster.api
        pods: list[Json] = []
        lookup = Lookup(api)
        pages = api.pages("/api/v1/pods", fieldSelector=_UNSCHEDULED)
        for page in itertools.islice(pages, _PAGE_LIMIT):
            for pod in page["items"] or ():
                if node and placement.is_pinned(pod["spec"], node):
                    pods.append(self._other_pod(report, pod, lookup))
            if not page["metadata"].get("continue"):
                return pods
        gaps.append("every unscheduled pod, as there are thousands; ask about one by name")
        return pods

    def _other_pod(self, report: Report, pod: Json, lookup: Lookup) -> Json:
        node, spec, status = self._cluster.node.one(), pod["spec"], pod["status"]
        answer = _pod_entry(f"{pod['metadata']['namespace']}/{pod['metadata']['name']}")
        answer |= {"node": spec.get("nodeName"), "phase": status.get("phase")}
        if node and not spec.get("nodeName"):
            conditions = {c["type"]: c.get("message") for c in status.get("conditions") or ()}
            answer |= {
                "pinned": placement.is_pinned(spec, node),
                "obstacles": [*placement.obstacles(spec, lookup.volumes(pod), node, report.slots)],
                "scheduler": conditions.get("PodScheduled"),
            }
        return answer


def _pod_entry(name: str) -> Json:
    return {"pod": name, "pinned": False, "obstacles": [], "scheduler": None, "volumes": []}


def _local_pod(report: Report, pod: Pod) -> Json:
    snapshot = report.facts.snapshot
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
    return _pod_entry(str(pod.ref)) | {
        "node": snapshot.node.name,
        "phase": phase,
        "volumes": volumes,
    }


def _concerns(finding: Finding, wanted: tuple[str, str], pods: list[Json]) -> bool:
    """Its own findings, and the node's about its volumes and their drivers."""
    if finding.pod:
        return (finding.pod.namespace, finding.pod.name) == wanted
    volumes = [volume for pod in pods for volume in pod["volumes"]]
    return any(finding.subject in (volume["volume"], volume["driver"]) for volume in volumes)

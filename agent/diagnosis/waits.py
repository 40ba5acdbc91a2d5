"""What keeps one pod from its volumes, worked out for `explain` from the pod as it is now.

These findings are made only when someone asks, so they need no patience and post no Event.
"""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

import psutil

from agent.diagnosis.causes import awaits_volumes, container_errors, user_namespace_findings
from agent.diagnosis.facts import Facts, shorten, some
from agent.diagnosis.inventory.model import LocalVolume, Pod
from agent.diagnosis.pods import terminating_finding
from agent.kube.claims import Use
from agent.kube.client import Json
from agent.linux.mounts import DISCONNECTED
from agent.report.findings import Finding

_SUBPATH_ERROR = re.compile(r'subPath.* for volumeMount "([^"]+)"')
_MOUNT_ERROR = re.compile(r"mount|volume", re.IGNORECASE)
_LONGEST_BACKOFF = 150.0
_STALE = (errno.ENOENT, errno.ESTALE, errno.ENOTDIR, *DISCONNECTED)


@dataclass(frozen=True)
class NodeView:
    """What the agent can see of the node's volumes besides the API objects."""

    facts: Facts
    own_driver: str | None
    driver_problem: Callable[[str], str | None]
    probe: Callable[[Collection[str]], Mapping[str, int | None]]
    """Looks at paths on the built-in driver's mounts. Gives 0, an errno, or None for no answer."""
    findings: Collection[Finding]
    """Those that are open already."""


def target_of(facts: Facts, pod: Pod, use: Use) -> LocalVolume | None:
    for local in facts.snapshot.local:
        mine = local.pod_uid == pod.ref.uid and local.kind != "subpath" and local.mounted
        if mine and (local.name == use.label or local.id == use.volume.id):
            return local
    return None


def wait_findings(view: NodeView, pod: Pod, item: Json, uses: list[Use]) -> Iterator[Finding]:
    """Why the pod does not start, or does not end. `item` is the whole Pod object."""
    facts = view.facts
    explained = {f.subject for f in view.findings if f.pod == pod.ref and f.warning}
    if pod.deadline is not None:
        overdue = facts.now > pod.deadline or not pod.running
        if overdue and str(pod.ref) not in explained:
            yield from terminating_finding(facts, pod, pod.deadline)
        return
    for use in uses if awaits_volumes(item) else ():
        if use.label not in explained and not target_of(facts, pod, use):
            evidence, next_step = _why_not_mounted(view, pod, item, use)
            evidence = f"Volume {use.label} is not mounted: {evidence}."
            yield Finding("VolumeNotMounted", use.label, evidence, next_step, pod.ref)
    if not pod.running:
        yield from user_namespace_findings(pod.ref, item, uses, view.own_driver)
    for container, message in container_errors(item):
        if match := _SUBPATH_ERROR.search(message):
            yield _subpath_failed(view, pod, container, match[1], uses)
        elif _MOUNT_ERROR.search(message):
            yield Finding(
                "ContainerMountFailed",
                container["name"],
                f"Container {container['name']} cannot start: {shorten(message, 600).rstrip('.')}.",
                "Correct the container's volumeMounts, or what the message names.",
                pod.ref,
            )


def stale_subpaths(view: NodeView, pods: Collection[Pod]) -> Iterator[Finding]:
    """Findings about subPath mounts whose folder or daemon has gone.

    A subPath is bound once, so it does not follow a folder that is removed and made again.
    """
    refs = {pod.ref.uid: pod.ref for pod in pods if pod.holds_volumes}
    binds = [v for v in view.facts.snapshot.local if v.kind == "subpath" and v.pod_uid in refs]
    answers = view.probe([bind.path for bind in binds if bind.id.driver == view.own_driver])
    for bind in binds:
        error = answers.get(bind.path, errno.ENOENT if bind.deleted else 0)
        if error in _STALE and bind.source and bind.pod_uid:
            cause = "is on a mount whose daemon has gone"
            step = "Unless the mount is healed in a moment, restart the pod."
            if error not in DISCONNECTED:
                cause = "was removed after it was mounted"
                step = "Make it again, then restart the pod."
                if bind.id.driver == view.own_driver:
                    step += " A folder in a bucket goes with its last object, so keep one in it."
            yield Finding(
                "SubPathStale",
                bind.name or bind.id.handle,
                f"subPath {shorten(bind.source.root.lstrip('/'))!r} of volume {bind.name} in "
                f"container {bind.path.split('/')[-2]} {cause}.",
                step,
                refs[bind.pod_uid],
            )


def _why_not_mounted(view: NodeView, pod: Pod, item: Json, use: Use) -> tuple[str, str]:
    """The evidence and the next step, for the first thing that kubelet needs and lacks."""
    node, volume = view.facts.snapshot.node, use.volume
    if not volume.settled:
        lacks = f"its PV {volume.pv} does not exist" if volume.pv else "it is missing or not bound"
        return f"kubelet cannot use claim {volume.claim}, as {lacks}", "Create or bind it."
    if not node.ready:
        return "the node is not Ready", "Check that kubelet and the runtime are running."
    if use.driver and (problem := view.driver_problem(use.driver)):
        return problem, f"Get the node pod of driver {use.driver} running here."
    if volume.id in node.in_use and volume.id not in node.attached:
        step = f"If that lasts, read the log of driver {use.driver}'s controller."
        return "it has not been attached yet", step
    for other in view.findings:
        same_pv = other.subject == use.label and not (other.inline or use.inline)
        if other.reason == "PublishFailed" and same_pv:
            evidence = f"kubelet backs off for all pods of a volume, and it fails for {other.pod}"
            return f"{evidence}. {other.evidence.rstrip('.')}", other.next_step
    restarted = use.driver == view.own_driver and _may_have_missed_a_call(view, item)
    if restarted:
        evidence = "the agent has just started, and does not know of kubelet's earlier calls"
    elif use.driver == view.own_driver:
        evidence = "kubelet has not called the driver yet, or its first call is still running"
    else:
        evidence = f"driver {use.driver} has not done so, and only kubelet sees its errors"
    describe = f"`kubectl -n {pod.ref.namespace} describe pod {pod.ref.name}`"
    if use.secrets and not restarted:
        secrets = f"Check that Secret {some(use.secrets)} exists"
        return evidence, f"{secrets}: kubelet reads it before it calls the driver. See {describe}."
    return evidence, f"kubelet tries at least every 2 minutes. If it lasts, see {describe}."


def _may_have_missed_a_call(view: NodeView, item: Json) -> bool:
    """Whether the pod is older than this agent, and kubelet may not have tried again since."""
    started, created = psutil.Process().create_time(), item["metadata"].get("creationTimestamp")
    is_older = bool(created) and datetime.fromisoformat(created).timestamp() < started
    return is_older and view.facts.now - started < _LONGEST_BACKOFF


def _subpath_failed(
    view: NodeView, pod: Pod, container: Json, name: str, uses: list[Use]
) -> Finding:
    """The finding for a subPath that kubelet could not prepare.

    kubelet's message names only the volume, so the agent looks at the path itself.
    """
    mounts = [m for m in container.get("volumeMounts") or () if m["name"] == name]
    paths = [path for m in mounts if (path := m.get("subPath") or m.get("subPathExpr"))]
    use = next((each for each in uses if each.name == name), None)
    target = use and target_of(view.facts, pod, use)
    cause, step = "", "Check that the path exists in the volume. kubelet's log has the error."
    if target and target.id.driver == view.own_driver:
        answers = view.probe([f"{target.path}/{m['subPath']}" for m in mounts if m.get("subPath")])
        for path, error in answers.items():
            if error == 0:
                continue
            paths = [path.removeprefix(f"{target.path}/")]
            if error == errno.ENOENT:
                why = "the volume is read-only" if target.read_only else "kubelet cannot make it"
                cause = f": it does not exist in the bucket, and {why}"
                step = "Put an object under that prefix, or correct the subPath."
            else:
                cause = f": {os.strerror(error) if error else 'the volume does not answer'}"
                step = "Check the path, the store, and that the volume's identity may list it."
    label = use.label if use else name
    return Finding(
        "SubPathFailed",
        label,
        f"kubelet cannot prepare subPath {shorten(some(map(repr, paths)))} of volume {label} for "
        f"container {container['name']}{cause}.",
        step,
        pod.ref,
    )

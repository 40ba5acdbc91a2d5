"""Findings about pods: one that will not end, and one whose volumes will not come."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from agent.base.units import format_duration
from agent.diagnosis.attachments import Attachment
from agent.diagnosis.causes import csidriver_missing
from agent.diagnosis.facts import Facts, shorten, some
from agent.diagnosis.inventory.model import Pod
from agent.diagnosis.suspects import Suspect, VolumeStage
from agent.diagnosis.verdict import explain_command
from agent.kube.volumes import VolumeId
from agent.report.findings import Finding

# Not "limit" alone: a throttled cloud API says that to every node at once.
_BLAMES_ANOTHER = re.compile(
    r"in ?use|being used|already attached|attached to|multi-attach|ResourceExhausted", re.IGNORECASE
)


def needs_survey(own: Attachment | None) -> bool:
    """Whether some other attachment may be why this one is missing or fails."""
    return own is None or bool(_BLAMES_ANOTHER.search(own.attach_error or ""))


def pod_findings(facts: Facts) -> Iterator[Finding]:
    for pod in facts.snapshot.pods:
        if pod.deadline is not None:
            yield from _terminating(facts, pod, pod.deadline)
        elif not pod.finished:
            yield from _shared_handles(pod)
            for volume in pod.volume_ids:
                if pod.phase == "Pending" and Suspect(volume, VolumeStage.ATTACHING) in facts.stuck:
                    yield _waiting(facts, pod, volume)


def _shared_handles(pod: Pod) -> Iterator[Finding]:
    pvs = defaultdict(set)
    for volume in pod.volumes:
        if volume.id and volume.pv:
            pvs[volume.id].add(volume.pv)
    for volume_id, names in pvs.items():
        if len(names) > 1:
            yield Finding(
                "DuplicateVolumeHandle",
                volume_id.handle,
                f"PVs {' and '.join(sorted(names))} have the same volumeHandle "
                f"{shorten(volume_id.handle)!r}. kubelet takes them for one volume and mounts only "
                "one of them.",
                "Give each PV a volumeHandle of its own. The field is immutable, so recreate one.",
                pod.ref,
            )


def _terminating(facts: Facts, pod: Pod, deadline: float) -> Iterator[Finding]:
    """Findings about a pod that takes too long to end.

    A long grace period is the pod's own business, unless a drain waits for it.
    """
    since = deadline - pod.grace if facts.drained_by else deadline
    if facts.now - since >= facts.patience:
        yield from terminating_finding(facts, pod, deadline)


def terminating_finding(facts: Facts, pod: Pod, deadline: float) -> Iterator[Finding]:
    """What keeps a terminating pod, if it still has a volume and the agent does not hold it."""
    if not _still_has_volumes(facts, pod) or any(each.pod == pod.ref for each in facts.held):
        return
    lasted = facts.now - (deadline - pod.grace)
    causes, steps = zip(*_what_keeps(facts, pod, deadline), strict=True)
    volumes = some((_with_attachment(facts, volume) for volume in pod.volume_ids), 2, "; ")
    yield Finding(
        "PodStuckTerminating",
        str(pod.ref),
        f"Pod {pod.ref} has been Terminating for {format_duration(lasted)}: "
        f"{'; '.join(causes)}. Its replacement may be waiting. Volume {volumes}.",
        steps[0],
        pod.ref,
    )


def _still_has_volumes(facts: Facts, pod: Pod) -> bool:
    """Whether any of the pod's volumes is still on the node.

    A pod that only waits for a finalizer is not our business.
    """
    if pod.holds_volumes:
        return bool(pod.volume_ids)
    node = facts.snapshot.node
    left = [volume for volume in pod.volume_ids if volume not in facts.wanted]
    lingers = any(volume in node.in_use or volume in node.attached for volume in left)
    return lingers or (bool(pod.volume_ids) and pod.ref.uid in facts.pods_with_mounts)


def _what_keeps(facts: Facts, pod: Pod, deadline: float) -> list[tuple[str, str]]:
    """Each cause that keeps a terminating pod, with its remedy. The one to act on comes first."""
    found = []
    running = f"container {some(pod.running)} still runs"
    if facts.snapshot.node.exists and not facts.snapshot.node.ready:
        found.append(("the node is not Ready", "Check that kubelet and the runtime are running."))
    if pod.running and facts.now < deadline:
        left = format_duration(deadline - facts.now)
        step = "Wait, or delete the pod again with a shorter --grace-period."
        found.append((f"{running}, with {left} of its grace period left", step))
    elif pod.running:
        step = "Look in kubelet's log for why it cannot kill the container, such as hung I/O."
        found.append((f"{running} after its grace period", step))
    elif pod.ref.uid in facts.pods_with_mounts:
        step = "See the finding about that volume, which says what holds its mount."
        found.append(("kubelet has not unmounted its volume", step))
    if pod.finalizers:
        step = "Find out why the controller that owns the finalizer has not removed it."
        found.append((f"it has finalizer {some(pod.finalizers)}", step))
    return found or [("kubelet has not confirmed that it has ended", "Look in kubelet's log.")]


def _with_attachment(facts: Facts, volume: VolumeId) -> str:
    if volume in facts.snapshot.node.attached:
        return f"{facts.label(volume)} stays attached by {facts.attachment_name(volume)}"
    return f"{facts.label(volume)} has no attachment here"


def _waiting(facts: Facts, pod: Pod, volume: VolumeId) -> Finding:
    label, name = facts.label(volume), facts.attachment_name(volume)
    finding = partial(Finding, subject=label, pod=pod.ref)
    own = facts.attachments.get(name)
    error = shorten(own.attach_error) if own and own.attach_error else ""
    shared = any(v.multi_node for v in pod.volumes if v.id == volume)
    others = facts.elsewhere.get(volume) if needs_survey(own) and not shared else None
    if own and own.pv_marked_for_deletion:
        return finding(
            "VolumeMarkedForDeletion",
            evidence=f"PV {label} is being deleted, so attachment {name} is refused: {error}.",
            next_step="A deletion cannot be undone. To keep the data, set the PV's reclaim policy "
            "to Retain, delete the pod and its claim, then create a new PV and claim for the same "
            "volumeHandle. Deleting the attachment does not help.",
        )
    if others:
        other = others[0]
        state = " Its detach has been asked for." if other.deleted else ""
        state += f" That fails with: {shorten(other.detach_error)}." if other.detach_error else ""
        return finding(
            "VolumeAttachedElsewhere",
            evidence=f"Volume {label} is still attached to node {other.node} by {other.name}, "
            f"so it cannot be attached here.{state}",
            next_step=f"{explain_command(f'pod/{pod.ref.name}', pod.ref.namespace)} names any pod "
            "that uses it there. If that "
            "node is powered off, and only then, taint it node.kubernetes.io/out-of-service. If "
            "its Node has been deleted, wait: by default Kubernetes detaches after six minutes.",
        )
    if error:
        return finding(
            "AttachFailed",
            evidence=f"Attachment {name} of volume {label} fails with: {error}.",
            next_step=f"Fix that cause; the controller of driver {volume.driver} has more in its "
            "log and retries by itself.",
        )
    if own and own.csidriver_missing:
        return csidriver_missing(label, volume.driver, pod.ref)
    if name not in facts.attachments:
        state = f"could not check attachment {name}: {facts.api_error}"
    elif own is None:
        state = f"kube-controller-manager has not created attachment {name}"
    elif own.deleted:
        state = f"its earlier attachment {name} is still being detached"
        state += f", which fails with: {shorten(own.detach_error)}" if own.detach_error else ""
    elif own.attached:
        state = f"attachment {name} is attached, but the Node's status does not say so"
    else:
        state = f"attachment {name} has had no answer from the driver's attacher"
    waited = format_duration(facts.stuck[Suspect(volume, VolumeStage.ATTACHING)])
    return finding(
        "AttachStalled",
        evidence=f"The pod has waited {waited} for volume {label}: {state}.",
        next_step=f"Check that the controller of driver {volume.driver} and "
        "kube-controller-manager are running, and read their logs.",
    )

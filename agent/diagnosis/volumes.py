"""Findings about volumes that no pod needs any more, yet have not left the node."""

from collections.abc import Iterator

from agent.base.units import format_duration
from agent.diagnosis.attachments import Attachment
from agent.diagnosis.facts import Facts, shorten, some
from agent.diagnosis.inspector import Inspection
from agent.diagnosis.inventory.model import LocalVolume
from agent.diagnosis.suspects import VolumeStage, leftover_mounts
from agent.kube.volumes import VolumeId
from agent.linux.holders import VolumeUser
from agent.linux.mountinfo import is_within
from agent.report.findings import Finding


def volume_findings(facts: Facts) -> Iterator[Finding]:
    leftovers = leftover_mounts(facts.snapshot)
    for (volume, stage), seconds in facts.stuck.items():
        age = format_duration(seconds)
        if facts.held_for_files(volume):
            continue
        if stage in (VolumeStage.UNMOUNTING, VolumeStage.RELEASING):
            yield _not_released(
                facts, volume, leftovers.get(volume, []), age, volume in facts.wanted
            )
        elif stage is VolumeStage.DETACHING and volume in facts.snapshot.node.attached:
            yield from _listed_only(facts, volume, age)
    for attachment in facts.strays:
        if attachment.at_rest:
            yield _leaked(facts, attachment)
        elif attachment.deleted is None:
            yield _never_attached(attachment)
        elif attachment.detach_error or facts.now - attachment.deleted >= facts.patience:
            yield _not_detached(attachment, format_duration(facts.now - attachment.deleted))


def _not_released(
    facts: Facts, volume: VolumeId, mounts: list[LocalVolume], age: str, shared: bool
) -> Finding:
    label = facts.label(volume)
    uids = {mount.pod_uid for mount in mounts}
    pod = next((pod.ref for pod in facts.snapshot.pods if pod.ref.uid in uids), None)
    state = f"is still mounted at {mounts[-1].path}" if mounts else "is still in volumesInUse"
    state = f"Volume {label} {state}, {age} after its pod let go."
    if dead := facts.dead_drivers.get(volume.driver):
        return Finding(
            "VolumeDriverDown",
            label,
            f"{state} kubelet cannot unmount or unstage it, because {dead}.",
            f"Get the node pod of driver {volume.driver} running here again. It must tolerate "
            "the drain's taints and outlast the pods that use it.",
            pod,
        )
    inspection = facts.inspection(facts.attachment_name(volume))
    holders = facts.holders(inspection, _innocent(inspection, mounts, shared))
    if holders:
        cause = f"Held: {some(holders, 2, '; ')}."
        step = "End that use, and kubelet finishes by itself."
    elif inspection.gaps:
        cause = f"The agent could not check what holds it: {inspection.gaps[0]}."
        step = f"{_by_hand(inspection)}."
    else:
        cause = "No process or other mount holds it."
        step = (
            f"Look for UnmountVolume or UnmountDevice in the logs of kubelet and {volume.driver}."
        )
    return Finding(
        "VolumeStillMounted" if mounts else "VolumeStillInUse",
        label,
        f"{state} {cause}",
        f"{step} Do not delete its VolumeAttachment: that detaches a disk in use.",
        pod,
    )


def _by_hand(inspection: Inspection) -> str:
    """What a person can do about something that the agent could not check."""
    look = "Look on the node with `fuser -vm`, `lsblk` and `grep` in /proc/*/mountinfo"
    if inspection.needs_access:
        return f"{look}; with the chart's hostAccess value the agent looks for you"
    if not inspection.disks:
        return f"Ask the driver's storage which device or share this is. {look}"
    return look


def _innocent(inspection: Inspection, mounts: list[LocalVolume], shared: bool) -> set[VolumeUser]:
    """The holders that are not to blame.

    kubelet's own mounts and their copies go when it unmounts, and other pods may use a shared
    volume.
    """

    def innocent(holder: VolumeUser) -> bool:
        within = any(is_within(holder.path, mount.path) for mount in mounts)
        # The host and the agent may spell the kubelet folder differently.
        tails = tuple("/".join(mount.path.split("/")[-4:]) for mount in mounts)
        echo = holder.how in ("host mount", "propagated mount") and holder.path.endswith(tails)
        return echo or (shared and not within)

    return set(filter(innocent, inspection.holders))


def _listed_only(facts: Facts, volume: VolumeId, age: str) -> Iterator[Finding]:
    name = facts.attachment_name(volume)
    if name not in facts.attachments:
        state = f"the agent could not check attachment {name}: {facts.api_error}"
    elif facts.attachments[name] is None:
        state = f"attachment {name} does not exist"
    else:
        return
    yield Finding(
        "DetachStalled",
        facts.label(volume),
        f"The Node has listed volume {facts.label(volume)} in volumesAttached for {age} "
        f"without a pod, and {state}.",
        "Check that kube-controller-manager is running; it keeps that list.",
    )


def _leaked(facts: Facts, attachment: Attachment) -> Finding:
    inspection = facts.inspection(attachment.name)
    holders = facts.holders(inspection)
    delete = f"`kubectl delete volumeattachment {attachment.name}`"
    if holders:
        proof = f"It is not safe to detach: {some(holders, 2, '; ')}."
        step = "End that use first. Until then the attachment must not be deleted."
    elif not inspection.proven_free:
        proof = f"The agent could not check that the disk is unused: {some(inspection.gaps, 1)}."
        step = f"{_by_hand(inspection)}. Only if it is unused, run {delete}."
    else:
        proof = f"Nothing on the host uses /dev/{inspection.disks[0].name}."
        step = f"Run {delete}, or turn on --repair."
        if facts.repair == "on":
            step = "The agent will check again and delete it when --repair-grace has passed."
        elif facts.repair == "dry-run":
            step = f"Run {delete}, or change --repair from dry-run to on."
    pv = f"its PV {attachment.pv} is gone" if attachment.pv_missing else "no controller removes it"
    return Finding(
        "AttachmentLeaked",
        attachment.pv or attachment.name,
        f"Attachment {attachment.name} of volume {attachment.pv or '(inline)'} has no pod and no "
        f"kubelet mount here, and {pv}. {proof}",
        step,
    )


def _never_attached(attachment: Attachment) -> Finding:
    subject = attachment.pv or attachment.name
    error = shorten(attachment.attach_error or attachment.detach_error or "")
    reason = "AttachFailed" if error else "AttachStalled"
    return Finding(
        "VolumeMarkedForDeletion" if attachment.pv_marked_for_deletion else reason,
        subject,
        f"No pod here needs attachment {attachment.name} of volume {subject}, and it "
        + (f"fails with: {error}." if error else "has had no answer from the driver's attacher."),
        "The agent does not repair an attachment in this state. If `lsblk` on the node shows that "
        f"the disk is absent or unused, run `kubectl delete volumeattachment {attachment.name}`.",
    )


def _not_detached(attachment: Attachment, age: str) -> Finding:
    subject = attachment.pv or attachment.name
    state = f"Attachment {attachment.name} of volume {subject} was deleted {age} ago"
    finalizer = "Do not remove its finalizer: the disk would stay attached."
    if not attachment.detach_error:
        return Finding(
            "DetachStalled",
            subject,
            f"{state}, and the driver's attacher has not answered.",
            f"Check that the controller of driver {attachment.driver} is running. {finalizer}",
        )
    step = f"Fix that cause; the controller of driver {attachment.driver} retries by itself."
    if attachment.pv_missing:
        step = f"The attacher needs PV {subject} to detach: create it again with its volumeHandle."
    return Finding(
        "DetachFailed",
        subject,
        f"{state}, but the detach fails with: {shorten(attachment.detach_error)}.",
        f"{step} {finalizer}",
    )

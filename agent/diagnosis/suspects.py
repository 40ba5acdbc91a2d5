"""The states that a volume passes through in seconds, and is stuck in if it stays."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import NamedTuple

from agent.diagnosis.attachments import Attachment
from agent.diagnosis.inventory.model import LocalVolume, Snapshot
from agent.kube.volumes import VolumeId


class VolumeStage(StrEnum):
    ATTACHING = "attaching"
    """A pod waits for the controller to attach it."""
    UNMOUNTING = "unmounting"
    """It has a mount that no pod needs."""
    RELEASING = "releasing"
    """It has no pod and no mount, but kubelet still lists it in volumesInUse."""
    DETACHING = "detaching"
    """The node has let go of it, and its attachment is not known to be gone."""


class Suspect(NamedTuple):
    id: VolumeId
    stage: VolumeStage


def volumes_wanted(snapshot: Snapshot) -> set[VolumeId]:
    """The volumes that pods need, by their specs and by kubelet's files, which add inline ones."""
    holding = [pod for pod in snapshot.pods if pod.holds_volumes]
    uids = {pod.ref.uid for pod in holding}
    wanted = {volume for pod in holding for volume in pod.volume_ids}
    return wanted | {volume.id for volume in snapshot.local if volume.pod_uid in uids}


def leftover_mounts(snapshot: Snapshot) -> dict[VolumeId, list[LocalVolume]]:
    wanted = volumes_wanted(snapshot)
    uids = {pod.ref.uid for pod in snapshot.pods if pod.holds_volumes}
    leftovers = defaultdict(list)
    for volume in snapshot.local:
        if volume.pod_uid:  # A static pod's UID has no dashes, and the API server never sees it.
            needed = volume.pod_uid in uids or "-" not in volume.pod_uid
        else:  # Without its record, a staging mount could be any volume of its driver.
            needed = volume.id in wanted or not volume.id.handle
        if volume.mounted and not needed:
            leftovers[volume.id].append(volume)
    return leftovers


def is_complete(snapshot: Snapshot) -> bool:
    """Whether every pod's volumes are known.

    Until then, no further volume can be called unwanted.
    """
    return all(pod.resolved or pod.finished for pod in snapshot.pods)


def find_suspects(
    snapshot: Snapshot, once_attached: Collection[VolumeId], earlier: Collection[Suspect] = ()
) -> set[Suspect]:
    """The volumes that are attaching, unmounting, being released or detaching.

    While a pod's volumes are unknown, only the `earlier` suspects can be called unwanted.
    """
    node = snapshot.node
    waiting = {
        Suspect(volume, VolumeStage.ATTACHING)
        for pod in snapshot.pods
        if pod.phase == "Pending" and pod.deadline is None
        for volume in pod.volume_ids
        if volume in node.in_use and volume not in node.attached
    }
    leftovers = leftover_mounts(snapshot)
    suspects = {Suspect(volume, VolumeStage.UNMOUNTING) for volume in leftovers}
    unwanted = {*node.in_use, *node.attached, *once_attached} - volumes_wanted(snapshot)
    for volume in unwanted.difference(leftovers):
        suspects.add(
            Suspect(
                volume, VolumeStage.RELEASING if volume in node.in_use else VolumeStage.DETACHING
            )
        )
    return waiting | (suspects if is_complete(snapshot) else suspects.intersection(earlier))


def find_strays(
    snapshot: Snapshot,
    attachments: Iterable[Attachment],
    recent: Collection[VolumeId],
    earlier: Collection[str] = (),
) -> list[Attachment]:
    """Attachments that nothing on the node accounts for. `recent` volumes may yet detach.

    While a pod's volumes are unknown, only those with an `earlier` name can be strays.
    """
    if not is_complete(snapshot):
        attachments = [attachment for attachment in attachments if attachment.name in earlier]
    mounted = {volume.id for volume in snapshot.local if volume.mounted}
    busy = {*volumes_wanted(snapshot), *mounted, *snapshot.node.in_use, *recent}
    names = {volume.attachment_name(snapshot.node.name) for volume in busy}
    pvs = {v.pv for pod in snapshot.pods if pod.holds_volumes for v in pod.volumes if v.pv}
    return [a for a in attachments if a.name not in names and a.id not in busy and a.pv not in pvs]

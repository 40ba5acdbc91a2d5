"""Deletes a leaked VolumeAttachment, which detaches the disk with no further check by anyone.

So nothing that the diagnosis saw is trusted: every fact is read again, and whatever cannot be
read is a reason to refuse. Finalizers are never touched.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from agent.base.logs import Log
from agent.diagnosis.attachments import PATH, Attachment, read_attachment
from agent.diagnosis.facts import describe_holders, some
from agent.diagnosis.inspector import Inspection, Inspector, Subject
from agent.diagnosis.inventory.local import read_local
from agent.diagnosis.inventory.model import KubeNode, Pod, Snapshot
from agent.diagnosis.inventory.pacing import Backoff, Stopwatch
from agent.kube.claims import VolumeLookup
from agent.kube.client import ApiError, segment
from agent.kube.cluster import Cluster
from agent.linux.disks import Disks
from agent.linux.processes import boot_id
from agent.report.events import Events

log = Log(__name__)

OUTCOMES = ("deleted", "dry_run", "refused", "failed")
_SLOWEST_RETRY = 600


def objections(attachment: Attachment, snapshot: Snapshot, inspection: Inspection) -> Iterator[str]:
    """Every reason not to detach. Only an empty answer allows it."""
    if attachment.node != snapshot.node.name:
        yield f"it belongs to node {attachment.node}"
    if not attachment.at_rest:
        yield "its driver is still attaching or detaching it, or reports an error"
    if attachment.id and attachment.name != attachment.id.attachment_name(attachment.node):
        yield "could not check which disk it is: its name does not match its PV's volumeHandle"
    for pod in snapshot.pods:
        if pod.finished:
            continue
        for volume in pod.volumes:
            same_pv = volume.pv is not None and volume.pv == attachment.pv
            if same_pv or (volume.id and attachment.is_for(volume.id)):
                yield f"pod {pod.ref} uses it"
            elif not volume.settled:
                yield f"could not check claim {volume.claim} of pod {pod.ref}: it has no PV"
        if not pod.resolved:
            yield f"could not check the volumes of pod {pod.ref}"
    if any(map(attachment.is_for, snapshot.node.in_use)):
        yield "kubelet lists it in volumesInUse"
    for local in snapshot.local:
        if local.mounted and attachment.is_for(local.id):
            yield f"it is mounted at {local.path}"
        elif local.mounted and not local.id.handle:
            yield f"could not check which volume is mounted at {local.path}"
    yield from describe_holders(snapshot, inspection)
    yield from (f"could not check {problem}" for problem in snapshot.unreadable)
    yield from (f"could not check the host: {gap}" for gap in inspection.gaps)
    if not inspection.disks and not inspection.gaps:
        yield "could not check its block device"


class _Refused(Exception):
    pass


class Repairer:
    def __init__(
        self,
        cluster: Cluster,
        events: Events,
        inspector: Inspector,
        disks: Disks,
        kubelet_dir: Path,
        *,
        mode: str,
        grace: float,
    ) -> None:
        self._cluster = cluster
        self._events = events
        self._inspector = inspector
        self._disks = disks
        self._kubelet_dir = kubelet_dir
        self._grace = grace
        self._leaked_for: Stopwatch[str] = Stopwatch()
        self._retries: dict[str, Backoff] = {}
        self._last: dict[str, str] = {}
        self.mode = mode
        self.counts = Counter(dict.fromkeys(OUTCOMES, 0))

    def last_outcome(self, attachment: Attachment) -> str | None:
        return self._last.get(attachment.uid)

    def run(self, leaked: Iterable[Attachment]) -> str | None:
        """Repair at most one attachment whose grace has passed.

        Returns its name if it was deleted.
        """
        by_uid = {attachment.uid: attachment for attachment in leaked if self.mode != "off"}
        ages = self._leaked_for.update(by_uid)
        first_retry = min(self._grace, 60)
        self._retries = {
            u: self._retries.get(u) or Backoff(first_retry, _SLOWEST_RETRY) for u in ages
        }
        self._last = {uid: text for uid, text in self._last.items() if uid in ages}
        for uid, attachment in by_uid.items():
            if ages[uid] >= self._grace and self._retries[uid].take_turn():
                return attachment.name if self._attempt(attachment) == "deleted" else None
        return None

    def _attempt(self, seen: Attachment) -> str:
        what = f"VolumeAttachment {seen.name} of volume {seen.pv or '(inline)'}"
        try:
            disk = self._prove_and_delete(seen)
        except _Refused as refusal:
            outcome, reason, text = "refused", "RepairRefused", f"Left {what} alone: {refusal}."
        except ApiError as error:
            outcome, reason, text = "failed", "RepairFailed", f"Could not delete {what}: {error}."
        else:
            proof = f"no pod, mount or process on this node uses it or {disk}."
            if self.mode == "on":
                outcome, reason, text = "deleted", "AttachmentDeleted", f"Deleted {what}: {proof}"
            else:
                outcome, reason, text = "dry_run", "RepairDryRun", f"Would delete {what}: {proof}"
        self.counts[outcome] += 1
        if text != self._last.get(seen.uid):
            self._last[seen.uid] = text
            done = outcome in ("deleted", "dry_run")
            (log.info if done else log.warning)("repair", outcome=outcome, detail=text)
            (self._events.normal if done else self._events.warning)(reason, text)
        return outcome

    def _prove_and_delete(self, seen: Attachment) -> str:
        """Prove that nothing uses the attachment's disk, and delete the attachment.

        The slow host search comes first, and the disk stays claimed from then to the delete. A pod
        that arrives later is safe: kubelet does not mount once the attachment is deleted.
        """
        api = self._cluster.api
        with ExitStack() as claims:
            try:
                attachment = read_attachment(api, VolumeLookup(api), seen.name)
                if attachment is None or attachment.uid != seen.uid:
                    raise _Refused("it has been deleted or replaced")
                subject = Subject(attachment.id, attachment)
                inspection = self._inspector.inspect({seen.name: subject})[seen.name]
                for disk in inspection.disks if inspection.proven_free else ():
                    claims.enter_context(self._disks.claim(disk))
                snapshot = self._read_afresh()
            except (ApiError, OSError) as error:
                raise _Refused(f"could not check: {error}") from error
            if reasons := list(objections(attachment, snapshot, inspection)):
                raise _Refused(some(reasons, 3, "; "))
            if self.mode == "on":
                exactly = {"uid": attachment.uid, "resourceVersion": attachment.version}
                api.delete(f"{PATH}/{segment(attachment.name)}", {"preconditions": exactly})
        return f"/dev/{inspection.disks[0].name}"

    def _read_afresh(self) -> Snapshot:
        cluster = self._cluster
        lookup = VolumeLookup(cluster.api)
        pods = tuple(Pod.parse(item, lookup.volumes(item)) for item in cluster.read_pods())
        node = cluster.read_node()
        # Node names are reused, and flags mistyped. This host's word counts only for this host.
        if not node or node["status"].get("nodeInfo", {}).get("bootID") != boot_id():
            raise _Refused(f"could not check that this machine is node {cluster.node_name}")
        local, unreadable = read_local(self._kubelet_dir)
        return Snapshot(KubeNode.parse(cluster.node_name, node), pods, {}, local, unreadable)

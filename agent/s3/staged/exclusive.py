"""Keeps a staged ReadWriteOnce claim on one node, since two nodes would overwrite each other.

A node creates the claim's Lease before any daemon starts for it. It deletes the Lease when its
pods have gone and its files are in the bucket. In between it sends no request, so an outage of the
API server disturbs no running mount.

The node also keeps a receipt for each Lease on its disk. A Lease counts as held only while it is
the very one on the receipt. That settles two cases: a deletion that arrives late finds another
UID, and a node that comes back from the dead knows that its pending files may be out of date.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Protocol
from weakref import WeakValueDictionary

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.csi.plugin import Code, CsiError
from agent.kube.claims import BoundClaim, VolumeLookup, bound_claim
from agent.kube.client import ApiError, Json, segment
from agent.kube.cluster import Cluster
from agent.kube.leases import Lease, Leases, Purpose
from agent.report.events import Events
from agent.report.findings import Finding, Findings
from agent.s3.model import AccessMode, VolumeRequest
from agent.s3.staged.folder import StagingFolder, folders_in
from agent.s3.staged.receipts import Receipt, Receipts
from agent.s3.staged.succession import readiness_of, users_of, why_forfeited, why_waiting
from agent.s3.volume.parse import is_inline

log = Log(__name__)

_WHILE_LEAVING, _RETRY, _WHILE_SHARED, _IDLE = 0.5, 5.0, 30.0, 3600.0
_ONE_NODE = (
    AccessMode.SINGLE_NODE_WRITER,
    AccessMode.SINGLE_NODE_SINGLE_WRITER,
    AccessMode.SINGLE_NODE_MULTI_WRITER,
)


class FolderUsers(Protocol):
    """What the claims need of the node's daemons."""

    def has_daemon(self, folder: StagingFolder) -> bool: ...

    def mounted_volumes(self, folder: StagingFolder) -> set[str]:
        """The PVs that pods have mounted from the folder's daemon."""

    def retire(self, folder: StagingFolder) -> None:
        """Stop the folder's daemon if it has no pod and no pending file."""


class NotOurs(Exception):
    """This node may not use the claim now. The message says why, and what to do."""


def may_be_exclusive(request: VolumeRequest) -> bool:
    """False where no request is needed to know that any node may mount the volume."""
    return request.access_mode in _ONE_NODE and not is_inline(request)


def exclusive_claim(request: VolumeRequest, pv: Json | None) -> BoundClaim | None:
    """The claim, if its PV keeps this mount to one node. kubelet sends only the first mode."""
    modes = pv["spec"]["accessModes"] if pv else ()
    is_shared = "ReadWriteMany" in modes or (request.read_only and "ReadOnlyMany" in modes)
    return None if is_shared else bound_claim(pv)


class ExclusiveClaims:
    def __init__(
        self,
        root: Path,
        receipts: Receipts,
        cluster: Cluster,
        daemons: FolderUsers,
        findings: Findings,
        events: Events,
        is_ready: Callable[[], bool],
    ) -> None:
        """`root` has the staging folders. Until `is_ready`, daemons may not have been adopted."""
        self._root = root
        self._receipts = receipts
        self._cluster = cluster
        self._leases = Leases(cluster.api)
        self._daemons = daemons
        self._findings = findings
        self._events = events
        self._is_ready = is_ready
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        """By PV. Each covers that PV's Lease and receipt."""
        self._in_doubt = threading.Event()
        """Set when a request may have left a Lease that has no receipt."""
        # Only the loop uses the rest.
        self._surveyed_as: tuple[str, str] | None = None
        self._leftovers: set[Lease] = set()
        self._check_at: dict[StagingFolder, float] = {}
        self._shared: dict[StagingFolder, Finding] = {}
        self._unused_since: dict[str, float] = {}
        # An API server that hangs must not fail the liveness check.
        self.loop = Loop("s3-leases", self._step, stuck_after=math.inf)

    @contextmanager
    def reserved(self, request: VolumeRequest, staged_in: str) -> Iterator[None]:
        """Take the request's claim if it needs that, and keep it at least during the block.

        `staged_in` is empty for a volume that is not staged. Raises CsiError.
        """
        if not staged_in:
            yield
            return
        with self._lock_of(request.name) if may_be_exclusive(request) else nullcontext():
            try:
                self._take(request, StagingFolder(Path(staged_in)))
            except NotOurs as error:
                raise CsiError(Code.UNAVAILABLE, str(error)) from error
            except ApiError as error:
                message = f"cannot make sure that no other node has the volume: {error}"
                raise CsiError(Code.UNAVAILABLE, message) from error
            finally:
                self.loop.wake()
            yield

    def _lock_of(self, volume: str) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(volume, threading.Lock())

    def _take(self, request: VolumeRequest, folder: StagingFolder) -> None:
        """The caller has the volume's lock. Raises NotOurs, ApiError and OSError."""
        self._refuse_stale_files(request.name, folder)
        if not may_be_exclusive(request):
            return
        claim = exclusive_claim(request, VolumeLookup(self._cluster.api).pv(request.name))
        if not claim:
            return
        node = self._cluster.node.one() or self._cluster.api.get(self._cluster.node_path)
        wanted = Lease(Purpose.EXCLUSIVE, claim, self._cluster.node_name, node["metadata"]["uid"])
        receipt = self._receipts.get(claim.volume)
        folders = frozenset({folder.path.name, *(receipt.folders if receipt else ())})
        found = self._leases.find(wanted)
        if receipt and found == receipt.lease and found.node_uid == wanted.node_uid:
            self._receipts.put(Receipt(found, folders))
            return
        if found and found.node == wanted.node and (receipt or found.node_uid == wanted.node_uid):
            self._leases.delete(found)
        elif found:
            self._take_from_holder(found)
        try:
            if not (created := self._leases.create(wanted)):
                raise NotOurs(f"claim {claim} is for one node at a time, and another just took it")
            self._receipts.put(Receipt(created, folders))
        except (ApiError, OSError):
            self._in_doubt.set()
            raise
        log.info("took a claim", claim=claim, volume=claim.volume)

    def _refuse_stale_files(self, volume: str, folder: StagingFolder) -> None:
        """Keep files that were written under a lost Lease from replacing another node's."""
        for receipt in self._receipts.all():
            lease = receipt.lease
            if lease.claim.volume != volume and folder.path.name not in receipt.folders:
                continue
            left = (each for each in self._folders(receipt) if not self._daemons.has_daemon(each))
            if any(not each.is_empty() for each in left) and self._leases.find(lease) != lease:
                raise NotOurs(
                    f"this node lost claim {lease.claim} while it had files to upload, and they "
                    f"could replace newer ones. `csi-node-agent discard {lease.claim.volume}` in "
                    "the agent's pod shows where to copy them from, and how to give them up"
                )

    def _take_from_holder(self, lease: Lease) -> None:
        """Delete another node's Lease if that node is dead, and otherwise raise NotOurs."""
        api, claim = self._cluster.api, lease.claim
        path = f"/api/v1/namespaces/{segment(claim.namespace)}/pods"
        users = users_of(claim, api.items(path, fieldSelector=f"spec.nodeName={lease.node}"))
        node = api.find(f"/api/v1/nodes/{segment(lease.node)}")
        why = why_forfeited(lease, node, users, time.time())
        if node and not why:
            raise NotOurs(why_waiting(lease, node, users))
        self._leases.delete(lease)
        message = (
            f"Node {lease.node} {why}, so it has lost this claim. Any files that it had not "
            "uploaded are missing from the bucket."
        )
        log.warning("took a claim from a dead node", claim=claim, detail=message)
        self._events.warning("ClaimForfeited", message, claim)

    def _folders(self, receipt: Receipt) -> list[StagingFolder]:
        return [StagingFolder(self._root / name) for name in receipt.folders]

    def _step(self) -> float:
        node = self._cluster.node.one()
        if not (node and self._is_ready() and self._cluster.pods.synced.is_set()):
            return _IDLE
        delays = [_IDLE]
        for work in (partial(self._survey, node), self._confirm, self._release):
            try:
                delays.append(work())
            except ApiError as error:
                log.debug("could not tend the claims' Leases", error=error)
                delays.append(max(_RETRY, error.retry_after))
        return min(delays)

    def _survey(self, node: Json) -> float:
        """Look at the Leases again after a start, or after the node may have seemed dead."""
        state = node["metadata"]["uid"], readiness_of(node).get("lastTransitionTime", "")
        if state != self._surveyed_as or self._in_doubt.is_set():
            self._in_doubt.clear()
            self._surveyed_as = None
            leases = self._leases.all(Purpose.EXCLUSIVE, self._cluster.node_name)
            self._leftovers |= {lease for lease in leases if lease.node_uid == state[0]}
            self._surveyed_as, self._check_at = state, {}
        return _IDLE

    def _confirm(self) -> float:
        """Take the claims that are in use already, as after an upgrade. Their mounts stay up."""
        now, in_use = time.monotonic(), self._daemons.has_daemon
        folders = [f for f in folders_in(self._root) if in_use(f) or not f.is_empty()]
        self._check_at = {folder: self._check_at.get(folder, now) for folder in folders}
        for folder in folders:
            if self._check_at[folder] <= now and (about := folder.about()):
                self._check_at[folder] = now + self._confirm_one(about.request, folder)
        self._shared = {f: finding for f, finding in self._shared.items() if f in folders}
        self._findings.set("s3/leases", self._shared.values())
        return max(_WHILE_LEAVING, min([_IDLE, *(at - now for at in self._check_at.values())]))

    def _confirm_one(self, request: VolumeRequest, folder: StagingFolder) -> float:
        """Returns the seconds until the folder needs another look."""
        if (mounted := self._daemons.mounted_volumes(folder)) and request.name not in mounted:
            self._shared.pop(folder, None)
            return math.inf  # The PV that began the folder has left it to others.
        if not (lock := self._lock_of(request.name)).acquire(blocking=False):
            return _RETRY
        try:
            self._take(request, folder)
        except ApiError as error:
            log.debug("could not confirm a claim", volume=request.name, error=error)
            return max(_RETRY, error.retry_after)
        except NotOurs as error:
            if self._daemons.has_daemon(folder):  # Otherwise the backlog says why files wait.
                evidence = f"Volume {request.name} is in use on this node, although {error}."
                step = "The nodes can overwrite each other's files, so end the pods on one of them."
                self._shared[folder] = Finding("ClaimShared", request.name, evidence, step)
            return _WHILE_SHARED
        finally:
            lock.release()
        self._shared.pop(folder, None)
        return math.inf

    def _release(self) -> float:
        """Give up the claims with no pod and no pending file here, and Leases with no receipt."""
        pods, now = self._cluster.pods.items(), time.monotonic()
        unused = [r.lease.claim for r in self._receipts.all() if not users_of(r.lease.claim, pods)]
        since = self._unused_since
        self._unused_since = {each.volume: since.get(each.volume, now) for each in unused}
        for volume in {*self._unused_since, *(lease.claim.volume for lease in self._leftovers)}:
            if (lock := self._lock_of(volume)).acquire(blocking=False):
                try:
                    self._release_one(volume)
                finally:
                    lock.release()
        return _WHILE_LEAVING if self._unused_since or self._leftovers else _IDLE

    def _release_one(self, volume: str) -> None:
        receipt = self._receipts.get(volume)
        if receipt and volume in self._unused_since and not self._is_needed(receipt):
            for folder in self._folders(receipt):
                self._daemons.retire(folder)  # What it has cached is about to be out of date.
            self._receipts.remove(receipt.lease)
            self._leftovers.add(receipt.lease)
            receipt = None
        for lease in [each for each in self._leftovers if each.claim.volume == volume]:
            if not receipt or receipt.lease.uid != lease.uid:
                self._leases.delete(lease)
                log.info("gave up a claim", claim=lease.claim, volume=volume)
            self._leftovers.remove(lease)

    def _is_needed(self, receipt: Receipt) -> bool:
        """Whether the claim is still mounted here, or has files that the bucket lacks."""
        volume = receipt.lease.claim.volume
        for folder in self._folders(receipt):
            mounted = self._daemons.mounted_volumes(folder)
            if volume in mounted:
                self._unused_since[volume] = time.monotonic()
                return True
            # What another PV's pods write to the same folder from now on is not this claim's.
            if not folder.is_empty() and (
                not mounted or folder.pending(self._unused_since[volume]).holding_up
            ):
                return True
        return False

"""Tells the cluster of staged files that this node could take with it.

Their claim gets an Event, and autoscalers are asked to keep the node. An Event lasts only an hour,
so a Lease says the same until the files are in the bucket. If the node goes first, that Lease
stays, and `status --all-nodes` shows it.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.base.units import format_duration
from agent.kube.claims import VolumeLookup, bound_claim
from agent.kube.client import ApiError, Json
from agent.kube.cluster import Cluster
from agent.kube.leases import Lease, Leases, Purpose
from agent.report.events import Events
from agent.s3.staged.autoscalers import annotate

log = Log(__name__)

_EVERY, _RETRY, _IDLE = 2.0, 5.0, 3600.0
_LATE_IF_LEAVING, _LATE_IF_FAILING = 3.0, 10.0
_LATE = 120.0  # A store that is silent shows no failure for minutes.
_TELL_AGAIN = 45 * 60.0


def late_folders(folders: Iterable[Json], late: Collection[str], *, leaving: bool) -> list[Json]:
    """Those of the backlog's folders whose files are late. `leaving` is about the node.

    The volumes that are `late` already stay so between two failed attempts.
    """

    def limit(folder: Json) -> float:
        if leaving:
            return _LATE_IF_LEAVING
        return _LATE_IF_FAILING if folder["problem"] or folder["volume"] in late else _LATE

    return [each for each in folders if each["files"] and each["waitSeconds"] > limit(each)]


class LateFiles:
    def __init__(
        self,
        cluster: Cluster,
        backlog: Callable[[], list[Json]],
        mounted_from: Callable[[str], set[str]],
        is_leaving: Callable[[Json], bool],
        events: Events,
        is_ready: Callable[[], bool],
    ) -> None:
        """`backlog` describes each staging folder, and `is_leaving` judges this Node.

        `mounted_from` takes a folder's name, and gives all the PVs that pods have mounted from it.
        """
        self._cluster = cluster
        self._leases = Leases(cluster.api)
        self._backlog = backlog
        self._mounted_from = mounted_from
        self._is_leaving = is_leaving
        self._events = events
        self._is_ready = is_ready
        self._late: set[str] = set()
        self._posted: dict[str, Lease] | None = None
        """This node's Leases, by PV. None while they have to be listed."""
        self._tell_at: dict[str, float] = {}
        # An API server that hangs must not fail the liveness check.
        self.loop = Loop("s3-late-files", self._step, stuck_after=math.inf)

    def _step(self) -> float:
        node = self._cluster.node.one()
        if not node or not self._is_ready():
            return _IDLE
        folders = self._backlog()
        late = late_folders(folders, self._late, leaving=self._is_leaving(node))
        self._late = {folder["volume"] for folder in late}
        claimed = {
            volume: folder
            for folder in late
            if not folder["inline"]
            for volume in self._mounted_from(folder["folder"]) or {folder["volume"]}
        }
        self._tell_at = {volume: self._tell_at.get(volume, 0) for volume in claimed}
        uid = node["metadata"]["uid"]
        jobs = [partial(annotate, self._cluster, node, protect=bool(late))]
        jobs += [partial(self._withdraw, uid, claimed.keys())]
        jobs += [partial(self._post, uid, *each) for each in claimed.items()]
        delay = _EVERY if folders else _IDLE
        for job in jobs:
            try:
                job()
            except ApiError as error:
                log.debug("could not tell the cluster of late files", error=error)
                delay = max(_RETRY, error.retry_after)
        return delay

    def _withdraw(self, node_uid: str, still_late: Collection[str]) -> None:
        """Delete this node's Leases, except those of the volumes that are `still_late`."""
        if self._posted is None:
            leases = self._leases.all(Purpose.LATE_FILES, self._cluster.node_name)
            self._posted = {each.claim.volume: each for each in leases if each.node_uid == node_uid}
        for volume in self._posted.keys() - still_late:
            self._leases.delete(lease := self._posted[volume])
            del self._posted[volume]
            message = f"Node {lease.node} no longer has late files of this claim."
            self._events.normal("UploadsCaughtUp", message, lease.claim)

    def _post(self, node_uid: str, volume: str, folder: Json) -> None:
        if time.monotonic() < self._tell_at[volume]:
            return
        if claim := bound_claim(VolumeLookup(self._cluster.api).pv(volume)):
            lease = Lease(Purpose.LATE_FILES, claim, self._cluster.node_name, node_uid)
            self._events.warning("UploadsPending", _warning(lease, folder), claim)
            posted, self._posted = self._posted, None  # A request that fails may yet take effect.
            if (created := self._leases.create(lease)) and posted is not None:
                self._posted = posted | {volume: created}
        self._tell_at[volume] = time.monotonic() + _TELL_AGAIN


def _warning(lease: Lease, folder: Json) -> str:
    why = f" They are not being uploaded: {folder['problem'].rstrip('.')}."
    return (
        f"Node {lease.node} has files of this claim that are not in the bucket after "
        f"{format_duration(folder['waitSeconds'])}, {folder['files']} in all. They are lost if "
        "the node goes first."
    ) + (why if folder["problem"] else "")

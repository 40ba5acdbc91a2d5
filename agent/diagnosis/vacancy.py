"""Makes room on a new, empty node for a pending pod that has more S3 volumes than it allows.

An autoscaler would launch node after node for such a pod. So the node raises its limit, or tells
the pod if the operator has set that limit. No agent watches pending pods. Each lists them at most
once, and only from a new node that stays empty, so neither a fleet at rest nor a scale-up pays.
"""

import itertools
import time
from collections.abc import Callable, Iterator

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.diagnosis.inventory.model import Snapshot, timestamp
from agent.diagnosis.inventory.slots import slots_needed, too_many_volumes
from agent.kube import scheduling
from agent.kube.claims import VolumeLookup, claim_names
from agent.kube.client import ApiError, Json
from agent.kube.cluster import Cluster
from agent.report.events import Events, PodRef

log = Log(__name__)

_NEW_FOR = 900.0
_LOOK_EVERY = 1.0
_MOST_PODS = 10


class Vacancy:
    """`wait` is how long the open node must stay empty. The loop ends itself."""

    def __init__(
        self,
        cluster: Cluster,
        events: Events,
        snapshot: Callable[[], Snapshot | None],
        raise_limit: Callable[[int], bool],
        *,
        driver: str,
        taint_key: str,
        wait: float,
    ) -> None:
        self._cluster = cluster
        self._events = events
        self._snapshot = snapshot
        self._raise_limit = raise_limit
        self._driver = driver
        self._taint_key = taint_key
        self._wait = wait
        self._closed_at = time.monotonic()
        self._done = False
        self.loop = Loop("vacancy", self.step)

    def step(self) -> float:
        node, snapshot = self._cluster.node.one(), self._snapshot()
        if self._done:
            self.loop.stop()
        elif not (node and snapshot):
            self._closed_at = time.monotonic()
        elif not _is_new(node) or not all(pod.stays for pod in snapshot.pods):
            self._done = True
        elif not (limit := self._open_limit(snapshot)):
            self._closed_at = time.monotonic()
        elif time.monotonic() - self._closed_at >= self._wait:
            self._done = True
            try:
                self._make_room(node, limit)
            except (ApiError, OSError) as error:  # The next empty node tries again.
                log.warning("could not make room for pods with too many volumes", error=error)
        return _LOOK_EVERY

    def _open_limit(self, snapshot: Snapshot) -> int | None:
        """The driver's limit, once the scheduler may use the node."""
        keys = snapshot.node.taint_keys
        is_held = self._taint_key in keys or any(map(scheduling.is_startup_taint, keys))
        return snapshot.limits.get(self._driver) if snapshot.node.ready and not is_held else None

    def _make_room(self, node: Json, limit: int) -> None:
        driver, node_name = self._driver, self._cluster.node_name
        for count, pod in sorted(self._pods_over(limit, node), key=lambda each: -each[0]):
            if self._raise_limit(count):
                self._events.normal(
                    "VolumeLimitRaised",
                    f"Raised the volume limit of driver {driver} from {limit} to {count}, as the "
                    f"node was empty and pod {pod} has that many volumes.",
                )
                return
            self._events.warning(
                "TooManyVolumes",
                f"The pod can never fit on the new node {node_name}, whose limit is {limit}: "
                f"{too_many_volumes(count, driver, driver)} Until then, an autoscaler may launch "
                "one such node after another.",
                pod,
            )

    def _pods_over(self, limit: int, node: Json) -> Iterator[tuple[int, PodRef]]:
        """The pending pods that the limit keeps off this node, each with its count of volumes."""
        api = self._cluster.api
        page = next(api.pages("/api/v1/pods", fieldSelector=scheduling.UNSCHEDULED))
        suspects = (
            pod
            for pod in page["items"] or ()
            if len(claim_names(pod)) > limit
            and scheduling.selects(pod["spec"], node)
            and not scheduling.untolerated(pod["spec"], node)
        )
        lookup = VolumeLookup(api)
        for pod in itertools.islice(suspects, _MOST_PODS):
            if (count := slots_needed(lookup.volumes(pod))[self._driver]) > limit:
                yield count, PodRef(*(pod["metadata"][key] for key in ("namespace", "name", "uid")))


def _is_new(node: Json) -> bool:
    return time.time() - (timestamp(node["metadata"].get("creationTimestamp")) or 0) < _NEW_FOR

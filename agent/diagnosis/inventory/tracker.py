"""Builds snapshots of the node from the watch caches and the disk, with few API requests.

A running pod's volumes are all in kubelet's files, so a restarted agent asks for none of them.
The rest are looked up once per pod, and again with backoff only while a claim is unbound.
"""

import random
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from agent.base.logs import Log
from agent.diagnosis.inventory.local import read_local
from agent.diagnosis.inventory.model import KubeNode, LocalVolume, Pod, Snapshot
from agent.diagnosis.inventory.pacing import Backoff
from agent.kube import intree
from agent.kube.claims import VolumeLookup, claim_names, in_tree_volumes
from agent.kube.client import ApiError, Json
from agent.kube.cluster import Cluster, is_of_earlier_node
from agent.kube.fields import volume_limits
from agent.kube.volumes import PersistentVolume

log = Log(__name__)


@dataclass
class _KnownVolumes:
    retry: Backoff
    volumes: tuple[PersistentVolume, ...] | None = None

    @property
    def settled(self) -> bool:
        return self.volumes is not None and all(volume.settled for volume in self.volumes)


def volumes_on_disk(pod: Json, local: list[LocalVolume]) -> tuple[PersistentVolume, ...] | None:
    """The pod's volumes if kubelet's files account for every claim, one each."""
    inline = in_tree_volumes(pod)
    claims = claim_names(pod)
    if not claims:
        return tuple(inline)
    found = [v for v in local if v.kind in ("target", "block") and not v.inline and v.id.handle]
    if inline or len(found) != len(claims):
        return None
    if any(volume.id.driver in intree.UNCOUNTED_DRIVERS for volume in found):
        return None
    return tuple(PersistentVolume(volume.id, volume.name) for volume in found)


class Tracker:
    """Builds snapshots, for one thread at a time.

    `spread` is how long first lookups may be put off at start-up.
    """

    def __init__(self, cluster: Cluster, kubelet_dir: Path, spread: float) -> None:
        self._cluster = cluster
        self._kubelet_dir = kubelet_dir
        self._quiet_until = time.monotonic() + random.uniform(0, spread)
        self._paused_until = 0.0
        self._entries: dict[str, _KnownVolumes] = {}

    @property
    def warming_up(self) -> bool:
        """Whether this agent still waits for its turn, in case the whole fleet has restarted."""
        return time.monotonic() < self._quiet_until

    def snapshot(self, *, look_up_all: bool = False) -> Snapshot:
        """With `look_up_all`, no pod whose volumes are unknown waits for its turn."""
        cluster = self._cluster
        if look_up_all:
            self._quiet_until = 0
        local, unreadable = read_local(self._kubelet_dir)
        by_pod = defaultdict(list)
        for volume in local:
            by_pod[volume.pod_uid].append(volume)

        lookup, entries, pods = VolumeLookup(cluster.api), {}, []
        for pod in cluster.pods.items():
            uid = pod["metadata"]["uid"]
            entry = entries[uid] = self._entries.get(uid) or _KnownVolumes(Backoff(5, 600))
            if entry.volumes is None:
                entry.volumes = volumes_on_disk(pod, by_pod[uid])
            may_ask = time.monotonic() >= max(self._quiet_until, self._paused_until)
            due = may_ask and not entry.settled and not _is_over(pod)
            if (look_up_all and not entry.settled) or (due and entry.retry.take_turn()):
                try:
                    entry.volumes = lookup.volumes(pod)
                except ApiError as error:
                    log.debug("could not look up a pod's claims", error=error)
                    look_up_all = False  # Spare a failing server, and the person who waits.
                    self._paused_until = time.monotonic() + max(5, error.retry_after)
            pods.append(Pod.parse(pod, entry.volumes))
        self._entries = entries

        node, csinode = cluster.node.one(), cluster.csinode.one()
        return Snapshot(
            node=KubeNode.parse(cluster.node_name, node),
            pods=tuple(pods),
            limits={} if is_of_earlier_node(csinode, node) else volume_limits(csinode),
            local=local,
            unreadable=unreadable,
        )


def _is_over(pod: Json) -> bool:
    """Whether a pod has finished and is not being deleted. Only a stuck deletion would matter."""
    finished = pod["status"].get("phase") in ("Succeeded", "Failed")
    return finished and "deletionTimestamp" not in pod["metadata"]

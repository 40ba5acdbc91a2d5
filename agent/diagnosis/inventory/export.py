"""The inventory as a `status` section and as metrics."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client.core import GaugeMetricFamily, Metric

from agent.diagnosis.inventory.model import Snapshot
from agent.diagnosis.inventory.slots import Slots, Usage
from agent.kube.client import Json

_DRIVER_LABELS = 32


def section(snapshot: Snapshot, slots: Slots) -> Json:
    names = {pod.ref.uid: str(pod.ref) for pod in snapshot.pods}
    mounted = [volume for volume in snapshot.local if volume.mounted]
    mounts = Counter(volume.id.driver for volume in mounted)
    return {
        "pods": asdict(slots.pods),
        "drivers": [
            {"name": driver, "registered": driver in snapshot.limits, "mounts": mounts[driver]}
            | asdict(slots.volumes.get(driver, Usage(0, None)))
            for driver in sorted({*slots.volumes, *mounts})
        ],
        "mounts": [
            {
                "driver": volume.id.driver,
                "handle": volume.id.handle,
                "volume": volume.name,
                "kind": volume.kind,
                "path": volume.path,
                "pod": names.get(volume.pod_uid or ""),
                "podUid": volume.pod_uid,
            }
            for volume in mounted
        ],
        "podsNotLookedUp": sum(not pod.resolved and not pod.finished for pod in snapshot.pods),
        "unreadable": list(snapshot.unreadable),
    }


def metrics(snapshot: Snapshot, slots: Slots) -> Iterator[Metric]:
    """The slots as metrics.

    Any PV can name any driver, so only registered ones get a label of their own.
    """
    labelled = set(sorted(snapshot.limits)[:_DRIVER_LABELS])

    def label(driver: str) -> str:
        return driver if driver in labelled else "other"

    yield GaugeMetricFamily(
        "csi_node_agent_pod_slots_used", "Pods that the scheduler counts here.", slots.pods.used
    )
    if slots.pods.limit is not None:
        yield GaugeMetricFamily(
            "csi_node_agent_pod_slots_limit", "The node's allocatable pods.", slots.pods.limit
        )
    used = GaugeMetricFamily(
        "csi_node_agent_volume_slots_used",
        "Volumes that the scheduler counts here. Drivers that are not registered count as `other`.",
        labels=["driver"],
    )
    limit = GaugeMetricFamily(
        "csi_node_agent_volume_slots_limit",
        "The driver's volume limit in CSINode. Absent when it has none.",
        labels=["driver"],
    )
    totals: Counter[str] = Counter()
    for driver, usage in slots.volumes.items():
        totals[label(driver)] += usage.used
        if usage.limit is not None and driver in labelled:
            limit.add_metric([driver], usage.limit)
    for driver, total in totals.items():
        used.add_metric([driver], total)
    mounts = GaugeMetricFamily(
        "csi_node_agent_mounts",
        "CSI mounts on this node. The kind is staging, target, subpath or block.",
        labels=["driver", "kind"],
    )
    counts = Counter({(driver, "target"): 0 for driver in labelled})
    counts.update((label(v.id.driver), v.kind) for v in snapshot.local if v.mounted)
    for labels, count in sorted(counts.items()):
        mounts.add_metric(labels, count)
    yield from (used, limit, mounts)

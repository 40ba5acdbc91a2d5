"""Pod and volume slots, counted as the scheduler's NodeResourcesFit and NodeVolumeLimits do."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from agent.diagnosis.inventory.model import Snapshot
from agent.kube.volumes import PersistentVolume, VolumeId
from agent.report.findings import Finding


@dataclass(frozen=True)
class Usage:
    used: int
    limit: int | None

    def fits(self, more: int) -> bool:
        return self.limit is None or self.used + more <= self.limit


@dataclass(frozen=True)
class Slots:
    pods: Usage
    volumes: Mapping[str, Usage]
    taken: frozenset[VolumeId]
    """The slots that pods take. A new pod that shares one needs no other."""


def slot_of(volume: PersistentVolume) -> VolumeId | None:
    """The slot that a volume takes, if any.

    A claim without a PV takes a slot of its provisioner's under a made-up handle.
    """
    if volume.provisioner:
        return VolumeId(volume.provisioner, f"unbound claim {volume.claim}")
    return volume.id


def slots_needed(volumes: Iterable[PersistentVolume]) -> Counter[str]:
    """How many slots of each driver a pod with these volumes takes on an empty node."""
    return Counter(slot.driver for slot in set(map(slot_of, volumes)) if slot)


def count_slots(snapshot: Snapshot, attached: Iterable[VolumeId]) -> Slots:
    """The pod slots and the volume slots in use.

    `attached` has the volumes of this node's VolumeAttachments that name an existing CSI PV.
    Schedulers before 1.32 overlook those, but their disks take slots all the same.
    """
    pods = [pod for pod in snapshot.pods if not pod.finished]
    taken = frozenset(slot for pod in pods for v in pod.volumes if (slot := slot_of(v)))
    used = Counter(slot.driver for slot in taken.union(attached))
    return Slots(
        pods=Usage(len(pods), snapshot.node.pod_limit),
        volumes={
            driver: Usage(used[driver], snapshot.limits.get(driver))
            for driver in sorted({*used, *snapshot.limits})
        },
        taken=taken,
    )


def limit_setting(driver: str, own_driver: str | None) -> str:
    """What to raise for more of a driver's slots."""
    ours = "s3.maxVolumes (--max-volumes) or s3.mountBudget (--mount-budget)"
    return ours if driver == own_driver else "the driver's limit"


def too_many_volumes(count: int, driver: str, own_driver: str | None) -> str:
    """The end of a sentence about a pod that alone is over a limit, and the next step."""
    return (
        f"it has {count} volumes of driver {driver}. "
        f"Raise {limit_setting(driver, own_driver)}, or give the pod fewer volumes."
    )


def slot_findings(slots: Slots, own_driver: str | None) -> Iterator[Finding]:
    if not slots.pods.fits(1):
        yield Finding(
            "PodSlotsFull",
            "pods",
            f"The node has {slots.pods.used} pods and room for {slots.pods.limit}, so no other "
            "pod can be scheduled here, not even a storage driver's helper pod.",
            "If a pod must run here, move another away or raise kubelet's maxPods.",
            warning=False,
        )
    for driver, usage in slots.volumes.items():
        numbers = f"Driver {driver} has {usage.used} volumes here and a limit of {usage.limit}"
        setting = limit_setting(driver, own_driver)
        if not usage.fits(0):
            yield Finding(
                "VolumeLimitExceeded",
                driver,
                f"{numbers}. Pods were placed before the limit was known, or with spec.nodeName, "
                "or the limit has dropped; some may never get their volumes.",
                "Delete the pods that wait in ContainerCreating so that they are scheduled "
                "again, and have new nodes join with the agent's taint.",
                once=True,
            )
        elif not usage.fits(1):
            yield Finding(
                "VolumeLimitReached",
                driver,
                f"{numbers}, so no pod that needs another can be scheduled here.",
                f"If pods are Pending, add nodes or raise {setting}.",
                warning=False,
            )

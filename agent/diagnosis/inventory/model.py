"""The plain types that describe a node, and how to read them from API objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from agent.base.units import parse_quantity
from agent.kube.client import Json
from agent.kube.volumes import PersistentVolume, VolumeId
from agent.linux.holders import Subtree
from agent.report.events import PodRef

_UNIQUE_NAME_PREFIX = "kubernetes.io/csi/"


def timestamp(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


@dataclass(frozen=True)
class Pod:
    ref: PodRef
    phase: str = "Running"
    volumes: tuple[PersistentVolume, ...] = ()
    resolved: bool = True
    """False until its claims have been looked up, so `volumes` may be short."""
    deadline: float | None = None
    """For a terminating pod, when its grace period ends."""
    grace: float = 0
    finalizers: tuple[str, ...] = ()
    running: tuple[str, ...] = ()
    """The names of the containers that still run."""
    stays: bool = False
    """A DaemonSet or static pod, which `kubectl drain` does not evict."""
    waiting: bool = False
    """Some container waits to start, or to start again."""
    static: bool = False
    tolerations: tuple[Json, ...] = field(default=(), compare=False)

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def holds_volumes(self) -> bool:
        """Whether the pod still needs its volumes.

        kubelet and the attach-detach controller judge it the same way.
        """
        return not self.finished and (self.deadline is None or bool(self.running))

    @property
    def volume_ids(self) -> list[VolumeId]:
        return list(dict.fromkeys(volume.id for volume in self.volumes if volume.id))

    @classmethod
    def parse(cls, pod: Json, volumes: tuple[PersistentVolume, ...] | None) -> Self:
        metadata, status = pod["metadata"], pod.get("status") or {}
        owners = {owner["kind"] for owner in metadata.get("ownerReferences") or ()}
        containers = status.get("containerStatuses") or ()
        return cls(
            ref=PodRef(metadata["namespace"], metadata["name"], metadata["uid"]),
            phase=status.get("phase", "Pending"),
            volumes=volumes or (),
            resolved=volumes is not None,
            deadline=timestamp(metadata.get("deletionTimestamp")),
            grace=metadata.get("deletionGracePeriodSeconds") or 0,
            finalizers=tuple(metadata.get("finalizers") or ()),
            running=tuple(c["name"] for c in containers if "running" in c["state"]),
            waiting=any("waiting" in c["state"] for c in containers),
            stays=not owners.isdisjoint(("DaemonSet", "Node")),
            static="Node" in owners,
            tolerations=tuple((pod.get("spec") or {}).get("tolerations") or ()),
        )


@dataclass(frozen=True)
class KubeNode:
    name: str
    exists: bool = True
    deleting: bool = False
    ready: bool = True
    unschedulable: bool = False
    taint_keys: frozenset[str] = frozenset()
    pod_limit: int | None = None
    in_use: frozenset[VolumeId] = frozenset()
    """kubelet's word: wanted or still staged here. Only volumes that need attaching."""
    attached: frozenset[VolumeId] = frozenset()
    """The attach-detach controller's word."""
    shutting_down: bool = False
    """kubelet is ending every pod before the machine stops. It deletes none, and sets no taint."""

    @classmethod
    def parse(cls, name: str, node: Json | None) -> Self:
        if node is None:
            return cls(name, exists=False)
        spec, status = node.get("spec") or {}, node.get("status") or {}
        conditions = {c["type"]: c for c in status.get("conditions") or ()}
        ready = conditions.get("Ready", {})
        pods = (status.get("allocatable") or {}).get("pods")
        return cls(
            name=name,
            deleting="deletionTimestamp" in node["metadata"],
            ready=ready.get("status") == "True",
            shutting_down="node is shutting down" in ready.get("message", ""),
            unschedulable=bool(spec.get("unschedulable")),
            taint_keys=frozenset(taint["key"] for taint in spec.get("taints") or ()),
            pod_limit=None if pods is None else int(parse_quantity(pods)),
            in_use=_volume_ids(status.get("volumesInUse") or []),
            attached=_volume_ids([v["name"] for v in status.get("volumesAttached") or ()]),
        )


def _volume_ids(unique_names: list[str]) -> frozenset[VolumeId]:
    return frozenset(
        VolumeId(*name.removeprefix(_UNIQUE_NAME_PREFIX).split("^", 1))
        for name in unique_names
        if name.startswith(_UNIQUE_NAME_PREFIX) and "^" in name
    )


@dataclass(frozen=True)
class LocalVolume:
    """One place where kubelet keeps a volume on this node."""

    id: VolumeId
    kind: str
    """`staging`, `target`, `subpath` or `block`."""
    path: str
    source: Subtree | None
    """What is mounted at `path`, if anything."""
    pod_uid: str | None = None
    name: str | None = None
    """The PV's name, or the inline volume's."""
    inline: bool = False
    read_only: bool = False
    deleted: bool = False
    """The folder that is mounted here has been removed from its file system."""

    @property
    def mounted(self) -> bool:
        return self.source is not None


@dataclass(frozen=True)
class Snapshot:
    node: KubeNode
    pods: tuple[Pod, ...] = ()
    limits: Mapping[str, int | None] = field(default_factory=dict)
    """By registered driver. None is unlimited."""
    local: tuple[LocalVolume, ...] = ()
    unreadable: tuple[str, ...] = ()
    """Why `local` may be short."""

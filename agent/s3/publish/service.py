"""The CSI Identity and Node services: checks requests, and turns them into plain calls."""

import os
from collections.abc import Callable

from google.protobuf.wrappers_pb2 import BoolValue

from agent import __version__
from agent.csi.gen import csi_pb2 as pb
from agent.csi.plugin import Code, CsiError, Method
from agent.linux import mounts
from agent.report.events import PodRef
from agent.report.health import STARTING
from agent.report.metrics import INLINE
from agent.s3.capacity.budget import NodeBudget
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.pool import Pool
from agent.s3.layout import parse_target
from agent.s3.model import AccessMode, VolumeRequest
from agent.s3.observe.traffic.monitor import TrafficMonitor
from agent.s3.publish.targets import Publisher
from agent.s3.stored import Target
from agent.s3.volume.parse import is_inline

_RPC = pb.NodeServiceCapability.RPC
_CAPABILITIES = (
    _RPC.GET_VOLUME_STATS,
    _RPC.VOLUME_CONDITION,
    _RPC.SINGLE_NODE_MULTI_WRITER,
    _RPC.VOLUME_MOUNT_GROUP,
    _RPC.GET_VOLUME_HEALTH,
)
_PATH_LIMIT = 4000
_NOT_PUBLISHED = "no volume is published at that path"


class Service:
    def __init__(
        self,
        name: str,
        node_id: str,
        budget: NodeBudget,
        problem: Callable[[], str | None],
        publisher: Publisher,
        pool: Pool,
        traffic: TrafficMonitor,
    ) -> None:
        self._name = name
        self._node_id = node_id
        self._budget = budget
        self._problem = problem
        self._publisher = publisher
        self._pool = pool
        self._traffic = traffic

    def methods(self) -> dict[str, Method]:
        plugin = pb.GetPluginInfoResponse(name=self._name, vendor_version=__version__)
        capabilities = pb.NodeGetCapabilitiesResponse(
            capabilities=[pb.NodeServiceCapability(rpc=_RPC(type=kind)) for kind in _CAPABILITIES]
        )
        return {
            "GetPluginInfo": lambda _: plugin,
            "GetPluginCapabilities": lambda _: pb.GetPluginCapabilitiesResponse(),
            "Probe": self._probe,
            "NodeGetInfo": self._info,
            "NodeGetCapabilities": lambda _: capabilities,
            "NodePublishVolume": self._publish,
            "NodeUnpublishVolume": self._unpublish,
            "NodeGetVolumeStats": self._stats,
            "NodeGetVolumeHealth": self._health,
        }

    def _info(self, _: pb.NodeGetInfoRequest) -> pb.NodeGetInfoResponse:
        limit = self._budget.current.max_volumes
        return pb.NodeGetInfoResponse(node_id=self._node_id, max_volumes_per_node=limit)

    def _probe(self, _: pb.ProbeRequest) -> pb.ProbeResponse:
        problem = self._problem()
        if problem and problem != STARTING:
            raise CsiError(Code.FAILED_PRECONDITION, problem)
        return pb.ProbeResponse(ready=BoolValue(value=not problem))

    def _publish(self, request: pb.NodePublishVolumeRequest) -> pb.NodePublishVolumeResponse:
        path = _target_path(request.volume_id, request.target_path, "target_path")
        capability = request.volume_capability
        if not capability.HasField("mount"):
            message = "volume_capability must ask for a mount: a bucket is no block device"
            raise CsiError(Code.INVALID_ARGUMENT, message)
        if not 0 < capability.access_mode.mode <= max(AccessMode):
            raise CsiError(Code.INVALID_ARGUMENT, "the access mode is missing or unknown")
        context = dict(request.volume_context)
        uid, name = parse_target(path) or ("", request.volume_id)
        namespace, pod_name = (
            context.get(f"csi.storage.k8s.io/pod.{key}") for key in ("namespace", "name")
        )
        pod = PodRef(namespace, pod_name, uid) if namespace and pod_name and uid else None
        volume = VolumeRequest(
            volume_id=request.volume_id,
            name=name,
            context=context,
            secrets=dict(request.secrets),
            mount_flags=tuple(capability.mount.mount_flags),
            access_mode=AccessMode(capability.access_mode.mode),
            read_only=request.readonly,
            fs_group=capability.mount.volume_mount_group,
        )
        try:
            self._publisher.publish(volume, path, Target(uid, pod, request.readonly))
        except Exception:
            self._traffic.failed_publishes.add(INLINE if is_inline(volume) else name)
            raise
        self._traffic.published(path)
        return pb.NodePublishVolumeResponse()

    def _unpublish(self, request: pb.NodeUnpublishVolumeRequest) -> pb.NodeUnpublishVolumeResponse:
        path = _target_path(request.volume_id, request.target_path, "target_path")
        with self._traffic.leaving(path):
            self._publisher.unpublish(path, request.volume_id)
        return pb.NodeUnpublishVolumeResponse()

    def _stats(self, request: pb.NodeGetVolumeStatsRequest) -> pb.NodeGetVolumeStatsResponse:
        path = _asked_path(request.volume_id, request.volume_path, "volume_path")
        trouble = self._trouble(path)
        return pb.NodeGetVolumeStatsResponse(
            # kubelet needs a usage. A bucket has no size, and zeros set off no capacity alert.
            usage=[pb.VolumeUsage(unit=pb.VolumeUsage.BYTES)],
            volume_condition=pb.VolumeCondition(
                abnormal=trouble is not None,
                message=trouble.message if trouble else "no problem is known",
            ),
        )

    def _health(self, request: pb.NodeGetVolumeHealthRequest) -> pb.NodeGetVolumeHealthResponse:
        path = _asked_path(request.volume_id, request.volume_publish_path, "volume_publish_path")
        trouble = self._trouble(path)
        health = pb.VolumeHealth(
            volume_id=request.volume_id, health_statuses=[trouble] if trouble else []
        )
        return pb.NodeGetVolumeHealthResponse(volume_health=health)

    def _trouble(self, path: str) -> pb.VolumeHealth.VolumeHealthEntry | None:
        """What is wrong with a target, or None.

        It goes by what the supervisor knows, so that a hung mount cannot hang the call.
        """
        daemon, device = self._pool.owner_of(path), mounts.mounted_device(path)
        if daemon is None:
            if device is None or not parse_target(path):
                raise CsiError(Code.NOT_FOUND, _NOT_PUBLISHED)
            return None
        entry = pb.VolumeHealth.VolumeHealthEntry
        if not daemon.live_run() or not daemon.answers_on(device):
            message = daemon.detail or "the mount is dead or gone"
            return entry(status=pb.INACCESSIBLE, reason="MountDown", message=message)
        if why := daemon.unhealed.get(path):
            return entry(status=pb.INACCESSIBLE, reason="PodNeedsRestart", message=why)
        if daemon.state is State.UNRESPONSIVE:
            return entry(status=pb.DEGRADED, reason="MountUnresponsive", message=daemon.detail)
        watch = self._traffic.watch_of(daemon)
        for finding in watch.findings(None) if watch else ():
            return entry(status=pb.DEGRADED, reason=finding.reason, message=finding.evidence)
        return None


def _asked_path(volume_id: str, path: str, field: str) -> str:
    """The path of a question about a volume. One that cannot be a target is merely not found."""
    try:
        return _target_path(volume_id, path, field)
    except CsiError:
        if volume_id and path:
            raise CsiError(Code.NOT_FOUND, _NOT_PUBLISHED) from None
        raise


def _target_path(volume_id: str, path: str, field: str) -> str:
    """The checked path, as the mount table spells it.

    The last name is not resolved: it may be a hung mount.
    """
    if not volume_id:
        raise CsiError(Code.INVALID_ARGUMENT, "volume_id is missing")
    folder, name = os.path.split(path.rstrip("/"))
    if not folder.startswith("/") or name in (".", "..") or "\0" in path or len(path) > _PATH_LIMIT:
        message = f"{field} must be an absolute path of at most {_PATH_LIMIT} characters"
        raise CsiError(Code.INVALID_ARGUMENT, message)
    try:  # One system call, where realpath makes one for every name.
        with mounts.closing(os.open(folder, os.O_PATH | os.O_DIRECTORY)) as fd:
            return os.path.join(os.readlink(mounts.fd_path(fd)), name)
    except OSError:
        return os.path.join(os.path.realpath(folder), name)

"""The CSI Identity and Controller services: checks requests, and turns them into plain calls."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from google.protobuf.wrappers_pb2 import BoolValue

from agent import __version__
from agent.base.logs import Log
from agent.controller.handle import VolumeHandle, parse_handle
from agent.controller.provisioning import Provisioner
from agent.csi.gen import csi_pb2 as pb
from agent.csi.plugin import Code, CsiError, Method
from agent.s3.model import AccessMode, VolumeError
from agent.s3.volume.parse import KUBELET_PREFIX
from agent.s3.volume.storageclass import NAME, Claim

log = Log(__name__)

_RPC = pb.ControllerServiceCapability.RPC
_SERVICE = pb.PluginCapability.Service
_CAPABILITIES = (_RPC.CREATE_DELETE_VOLUME, _RPC.SINGLE_NODE_MULTI_WRITER)
_REMEMBERED = 4096
_MOST_DELETIONS = 8


class ControllerService:
    def __init__(
        self, name: str, provisioner: Provisioner, tell: Callable[[Claim, str], None] | None
    ) -> None:
        """`tell` is given each claim that gets a volume, and the volume's address."""
        self._tell = tell
        self._name = name
        self._provisioner = provisioner
        self._lock = threading.Lock()
        self._busy: set[str] = set()
        self._deletions = threading.Semaphore(_MOST_DELETIONS)
        # Only to refuse a repeat with other parameters, which may name another bucket.
        self._made: dict[str, tuple[VolumeHandle, Mapping[str, str]]] = {}

    def methods(self) -> dict[str, Method]:
        plugin = pb.GetPluginInfoResponse(name=self._name, vendor_version=__version__)
        services = pb.GetPluginCapabilitiesResponse(
            capabilities=[pb.PluginCapability(service=_SERVICE(type=_SERVICE.CONTROLLER_SERVICE))]
        )
        capabilities = pb.ControllerGetCapabilitiesResponse(
            capabilities=[pb.ControllerServiceCapability(rpc=_RPC(type=t)) for t in _CAPABILITIES]
        )
        return {
            "GetPluginInfo": lambda _: plugin,
            "GetPluginCapabilities": lambda _: services,
            "Probe": lambda _: pb.ProbeResponse(ready=BoolValue(value=True)),
            "ControllerGetCapabilities": lambda _: capabilities,
            "CreateVolume": self._create,
            "DeleteVolume": self._delete,
            "ValidateVolumeCapabilities": self._validate,
        }

    def _create(self, request: pb.CreateVolumeRequest) -> pb.CreateVolumeResponse:
        if problem := _unfit(request):
            raise CsiError(Code.INVALID_ARGUMENT, problem)
        parameters, secret = dict(request.parameters), dict(request.secrets)
        claim = Claim(
            namespace=parameters.get(f"{KUBELET_PREFIX}pvc/namespace", ""),
            name=parameters.get(f"{KUBELET_PREFIX}pvc/name", ""),
            volume=request.name,
        )
        # Each access mode comes with the class's options.
        flags = dict.fromkeys(f for c in request.volume_capabilities for f in c.mount.mount_flags)
        with self._alone(request.name, refusal=Code.INVALID_ARGUMENT):
            new = self._provisioner.plan(claim, parameters, list(flags), secret)
            handle, volume = new.handle, new.request
            planned = handle, volume.context
            if self._made.get(request.name, planned) != planned:
                raise CsiError(Code.ALREADY_EXISTS, "that name was made with other parameters")
            self._provisioner.create(new, secret)
            with self._lock:
                self._made[request.name] = planned
                if len(self._made) > _REMEMBERED:
                    del self._made[next(iter(self._made))]
        log.info("made a volume", volume=request.name, folder=volume.context["bucketName"])
        if self._tell and claim.name:
            self._tell(claim, volume.context["bucketName"])
        # No capacity means that it is unknown, and the PV gets the size that was asked for.
        made = pb.Volume(volume_id=str(handle), volume_context=volume.context)
        return pb.CreateVolumeResponse(volume=made)

    def _delete(self, request: pb.DeleteVolumeRequest) -> pb.DeleteVolumeResponse:
        if handle := _handle(request.volume_id):
            with (
                self._alone(handle.name, refusal=Code.FAILED_PRECONDITION),
                self._among_few() if handle.prefix else nullcontext(),
            ):
                self._provisioner.delete(handle, dict(request.secrets))
                with self._lock:
                    self._made.pop(handle.name, None)
        return pb.DeleteVolumeResponse()

    def _validate(
        self, request: pb.ValidateVolumeCapabilitiesRequest
    ) -> pb.ValidateVolumeCapabilitiesResponse:
        handle, answer = _handle(request.volume_id), pb.ValidateVolumeCapabilitiesResponse
        if not request.volume_capabilities:
            raise CsiError(Code.INVALID_ARGUMENT, "volume_capabilities is missing")
        if not handle:
            raise CsiError(Code.NOT_FOUND, "this driver did not make that volume")
        with self._alone(handle.name, refusal=Code.INVALID_ARGUMENT):
            if not self._provisioner.exists(handle, dict(request.secrets)):
                raise CsiError(Code.NOT_FOUND, "that volume is not in its bucket")
        if problem := _unsupported(request.volume_capabilities):
            return answer(message=problem)
        return answer(confirmed=answer.Confirmed(volume_capabilities=request.volume_capabilities))

    @contextmanager
    def _among_few(self) -> Iterator[None]:
        """Limit how many deletions run at once. A deletion goes on after its call has timed out."""
        if not self._deletions.acquire(blocking=False):
            message = f"{_MOST_DELETIONS} other folders are being deleted; this one's turn is later"
            raise CsiError(Code.ABORTED, message)
        try:
            yield
        finally:
            self._deletions.release()

    @contextmanager
    def _alone(self, name: str, *, refusal: Code) -> Iterator[None]:
        """Allow one call for a volume at a time.

        A failure is logged, since its caller may no longer hear it.
        """
        with self._lock:
            if name in self._busy:
                raise CsiError(Code.ABORTED, "an earlier call for this volume is still at work")
            self._busy.add(name)
        try:
            yield
        except (CsiError, VolumeError) as error:
            log.warning("a call for a volume failed", volume=name, reason=error)
            code = error.code if isinstance(error, CsiError) else refusal
            raise CsiError(code, str(error)) from None
        finally:
            with self._lock:
                self._busy.remove(name)


def _handle(volume_id: str) -> VolumeHandle | None:
    if not volume_id:
        raise CsiError(Code.INVALID_ARGUMENT, "volume_id is missing")
    try:
        return parse_handle(volume_id)
    except VolumeError as error:
        raise CsiError(Code.FAILED_PRECONDITION, str(error)) from None


def _unfit(request: pb.CreateVolumeRequest) -> str:
    """What is wrong with a request, whatever its class says."""
    size = request.capacity_range
    if not NAME.fullmatch(request.name):
        return "name must be 1 to 253 letters, digits, '.', '_' or '-'"
    if not request.volume_capabilities:
        return "volume_capabilities is missing"
    if min(size.required_bytes, size.limit_bytes) < 0 or 0 < size.limit_bytes < size.required_bytes:
        return "capacity_range is negative, or its limit is below what it requires"
    if request.HasField("volume_content_source"):
        return "a volume cannot start as a copy; remove the claim's dataSource"
    if request.mutable_parameters:
        return "a volume has no mutable parameters; remove volumeAttributesClassName"
    return _unsupported(request.volume_capabilities)


def _unsupported(capabilities: Sequence[pb.VolumeCapability]) -> str:
    for capability in capabilities:
        if not capability.HasField("mount"):
            return "a bucket cannot be a block device; remove volumeMode: Block"
        if not 0 < capability.access_mode.mode <= max(AccessMode):
            return "the access mode is missing or unknown"
    return ""

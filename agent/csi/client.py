"""The few calls that the agent makes to other plugins. Each has a deadline."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import grpc

from agent.base.sockets import short_address
from agent.csi.gen import csi_pb2, csi_pb2_grpc, registration_pb2, registration_pb2_grpc

_OPTIONS = (
    # The default is the encoded socket path, on which strict servers reset the stream.
    ("grpc.default_authority", "localhost"),
    # A shared pool would make a new channel sit out the backoff of the one that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    # Without these a probe costs twice the CPU, for as long as the node lives.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.max_receive_message_length", 1 << 20),
)
_DETAIL_LIMIT = 300


class CallError(Exception):
    """A call that failed, in words that stay the same for as long as the fault does."""


@dataclass(frozen=True)
class NodeInfo:
    node_id: str
    limit: int
    """Zero means that the plugin has none."""


@dataclass(frozen=True)
class Registration:
    kind: str
    name: str
    endpoint: str


class PluginClient:
    """One connection to one socket. Make a new one after a failure."""

    def __init__(self, socket: Path) -> None:
        self._cleanup = ExitStack()
        try:
            address = self._cleanup.enter_context(short_address(socket))
        except OSError as error:
            raise CallError(str(error.strerror)) from error
        channel = grpc.insecure_channel(f"unix:{quote(address)}", _OPTIONS)
        self._channel = self._cleanup.enter_context(channel)
        self._identity = csi_pb2_grpc.IdentityStub(self._channel)

    def name(self, timeout: float) -> str:
        return str(
            _call(self._identity.GetPluginInfo, csi_pb2.GetPluginInfoRequest(), timeout).name
        )

    def is_ready(self, timeout: float) -> bool:
        answer = _call(self._identity.Probe, csi_pb2.ProbeRequest(), timeout)
        return bool(answer.ready.value or not answer.HasField("ready"))

    def node_info(self, timeout: float) -> NodeInfo:
        stub = csi_pb2_grpc.NodeStub(self._channel)
        answer = _call(stub.NodeGetInfo, csi_pb2.NodeGetInfoRequest(), timeout)
        return NodeInfo(answer.node_id, answer.max_volumes_per_node)

    def registration(self, timeout: float) -> Registration:
        """What a registration socket tells kubelet."""
        stub = registration_pb2_grpc.RegistrationStub(self._channel)
        answer = _call(stub.GetInfo, registration_pb2.InfoRequest(), timeout)
        return Registration(answer.type, answer.name, answer.endpoint)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _call(method: Callable[..., Any], request: object, timeout: float) -> Any:
    try:
        return method(request, timeout=timeout)
    except grpc.RpcError as error:
        detail = " ".join((error.details() or "").split())
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise CallError(f"no answer within {timeout:g}s") from error
        if detail.startswith("failed to connect"):
            denied = "Permission denied" in detail
            raise CallError("permission denied" if denied else "connection refused") from error
        raise CallError(f"{error.code().name}: {detail[:_DETAIL_LIMIT]}") from error

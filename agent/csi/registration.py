"""The service through which kubelet learns of a CSI plugin."""

from pathlib import Path
from typing import Protocol

import grpc

from agent.csi.gen import registration_pb2, registration_pb2_grpc
from agent.csi.server import SocketServer

CSI_PLUGIN = "CSIPlugin"


class Registrant(Protocol):
    name: str

    def offer(self) -> Path | None:
        """The plugin's socket, or None to have kubelet ask again later. It waits only 1s."""

    def answered(self, error: str | None) -> None:
        """Take kubelet's answer: None if it has registered the plugin, or else why not."""


class _RegistrationService(registration_pb2_grpc.RegistrationServicer):
    def __init__(self, registrant: Registrant) -> None:
        self._registrant = registrant

    def GetInfo(
        self, request: registration_pb2.InfoRequest, context: grpc.ServicerContext
    ) -> registration_pb2.PluginInfo:
        endpoint = self._registrant.offer()
        if endpoint is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the plugin is not ready")
        return registration_pb2.PluginInfo(
            type=CSI_PLUGIN,
            name=self._registrant.name,
            endpoint=str(endpoint),
            supported_versions=["1.0.0"],
        )

    def NotifyRegistrationStatus(
        self, request: registration_pb2.RegistrationStatus, context: grpc.ServicerContext
    ) -> registration_pb2.RegistrationStatusResponse:
        error = None if request.plugin_registered else request.error or "no reason given"
        self._registrant.answered(error)
        return registration_pb2.RegistrationStatusResponse()


def serve_registration(path: Path, registrant: Registrant) -> SocketServer:
    def add(server: grpc.Server) -> None:
        registration_pb2_grpc.add_RegistrationServicer_to_server(
            _RegistrationService(registrant), server
        )

    return SocketServer(path, add, workers=2)

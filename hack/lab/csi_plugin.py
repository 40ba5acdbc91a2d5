"""A CSI node plugin on a real socket, with a registrar of its own and faults that can be set.

`Plugin` serves in the calling process. `PluginProcess` runs one on the lab's node, where kubelet
finds it. To do more than make folders, subclass `Plugin` and give `PluginProcess` the subclass.
"""

import argparse
import importlib
import json
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import agent.csi  # noqa: F401  It sets what grpcio reads on import.

# isort: split
import grpc

from agent.base.sockets import is_listening
from agent.csi.gen import csi_pb2, csi_pb2_grpc, registration_pb2, registration_pb2_grpc
from agent.csi.server import SocketServer
from hack.lab.waiting import wait_until
from hack.paths import REPO

KUBELET_DIR = "/var/lib/kubelet"


@dataclass(frozen=True)
class Behaviour:
    """Read anew on every call."""

    limit: int = 0
    node_id: str = "test-node"
    ready: bool | None = None
    """What Probe says. None leaves the field unset, which means ready."""
    answers_as: str = ""
    """Another name for GetPluginInfo to give."""
    hang: tuple[str, ...] = ()
    fail: tuple[str, ...] = ()
    """Names of calls that never answer, or answer FAILED_PRECONDITION."""


class Controls:
    """Steers a plugin and counts its calls through files, so it works from any process."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._behaviour, self._calls = folder / "behaviour.json", folder / "calls"
        self._calls.touch()

    @property
    def behaviour(self) -> Behaviour:
        if not self._behaviour.exists():
            return Behaviour()
        return Behaviour(**json.loads(self._behaviour.read_text()))

    def set(self, **changes) -> None:
        staged = self._behaviour.with_suffix(".new")
        staged.write_text(json.dumps(asdict(replace(self.behaviour, **changes))))
        staged.replace(self._behaviour)

    def calls(self, name: str) -> int:
        return self._calls.read_text().split().count(name)

    def record(self, name: str) -> None:
        with self._calls.open("a") as calls:
            calls.write(name + "\n")


class Plugin(
    Controls,
    csi_pb2_grpc.IdentityServicer,
    csi_pb2_grpc.NodeServicer,
    registration_pb2_grpc.RegistrationServicer,
):
    node_capabilities: tuple[int, ...] = ()

    def __init__(self, name: str, kubelet_dir: Path, folder: Path, socket: Path | None = None):
        super().__init__(folder)
        self.name = name
        self.socket = socket or kubelet_dir / "plugins" / name / "csi.sock"
        self.registration_socket = kubelet_dir / "plugins_registry" / f"{name}-reg.sock"
        self._server = self._registrar = None

    def start(self) -> None:
        def add(server):
            csi_pb2_grpc.add_IdentityServicer_to_server(self, server)
            csi_pb2_grpc.add_NodeServicer_to_server(self, server)

        self._server = SocketServer(self.socket, add, workers=16)

    def start_registrar(self) -> None:
        def add(server):
            registration_pb2_grpc.add_RegistrationServicer_to_server(self, server)

        self.registration_socket.unlink(missing_ok=True)
        self._registrar = SocketServer(self.registration_socket, add, workers=2)

    def stop(self) -> None:
        """Like the stock registrar, it takes its socket away. The CSI socket's file stays."""
        if self._registrar:
            self.registration_socket.unlink(missing_ok=True)
            self._registrar.stop()
        if self._server:
            self._server.stop()
        self._server = self._registrar = None

    def enter(self, call: str, context) -> Behaviour:
        """Every handler calls this first: it counts the call and plays the faults."""
        self.record(call)
        while call in self.behaviour.hang and context.is_active():
            time.sleep(0.05)
        if call in self.behaviour.fail:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{call} was told to fail")
        return self.behaviour

    def GetPluginInfo(self, request, context):
        name = self.enter("GetPluginInfo", context).answers_as or self.name
        return csi_pb2.GetPluginInfoResponse(name=name, vendor_version="test")

    def GetPluginCapabilities(self, request, context):
        return csi_pb2.GetPluginCapabilitiesResponse()

    def Probe(self, request, context):
        ready = self.enter("Probe", context).ready
        return csi_pb2.ProbeResponse(ready=None if ready is None else {"value": ready})

    def NodeGetInfo(self, request, context):
        now = self.enter("NodeGetInfo", context)
        return csi_pb2.NodeGetInfoResponse(node_id=now.node_id, max_volumes_per_node=now.limit)

    def NodeGetCapabilities(self, request, context):
        kinds = [{"rpc": {"type": kind}} for kind in self.node_capabilities]
        return csi_pb2.NodeGetCapabilitiesResponse(capabilities=kinds)

    def NodePublishVolume(self, request, context):
        self.enter("NodePublishVolume", context)
        Path(request.target_path).mkdir(exist_ok=True)
        return csi_pb2.NodePublishVolumeResponse()

    def NodeUnpublishVolume(self, request, context):
        self.enter("NodeUnpublishVolume", context)
        with suppress(FileNotFoundError):
            os.rmdir(request.target_path)
        return csi_pb2.NodeUnpublishVolumeResponse()

    def GetInfo(self, request, context):
        self.enter("GetInfo", context)
        return registration_pb2.PluginInfo(
            type="CSIPlugin",
            name=self.name,
            endpoint=str(self.socket),
            supported_versions=["1.0.0"],
        )

    def NotifyRegistrationStatus(self, request, context):
        self.record("Registered" if request.plugin_registered else "Refused")
        return registration_pb2.RegistrationStatusResponse()


class PluginProcess(Controls):
    """A plugin on the lab's node. `process.kill()` leaves its sockets behind, as a crash does."""

    def __init__(
        self,
        lab,
        name: str,
        *,
        registrar: bool = True,
        kubelet_dir: str | Path = KUBELET_DIR,
        socket: str = "",
        kind: type[Plugin] = Plugin,
        **behaviour,
    ) -> None:
        super().__init__(lab.machine.folder / f"plugin-{name}")
        self.name = name
        self.set(**asdict(Behaviour(**behaviour)))
        socket = socket or f"{kubelet_dir}/plugins/{name}/csi.sock"
        self._socket = lab.path(socket)
        arguments = [f"{kind.__module__}:{kind.__name__}", name, kubelet_dir, self.folder]
        arguments.append(f"--kubelet-registration-path={socket}")
        arguments += ["--registrar"] if registrar else []
        self.process = lab.spawn(
            *(sys.executable, "-m", __name__, *arguments), name=name, env={"PYTHONPATH": str(REPO)}
        )
        self.wait_listening()

    def wait_listening(self) -> None:
        def listening() -> bool:
            assert self.process.poll() is None, self.process.output()
            return is_listening(self._socket)

        wait_until(listening, f"the socket of {self.name}", interval=0.05)

    def restart(self) -> None:
        self.process.stop()
        self.process.start()
        self.wait_listening()

    def __enter__(self) -> "PluginProcess":
        return self

    def __exit__(self, *_) -> None:
        self.process.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", help="MODULE:CLASS")
    parser.add_argument("name")
    for path in ("kubelet_dir", "folder"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--kubelet-registration-path", dest="socket", type=Path, required=True)
    parser.add_argument("--registrar", action="store_true")
    given = parser.parse_args()
    module, _, kind = given.kind.partition(":")
    plugin = getattr(importlib.import_module(module), kind)(
        given.name, given.kubelet_dir, given.folder, given.socket
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        plugin.start()
        if given.registrar:
            plugin.start_registrar()
        while True:
            time.sleep(1)  # Not pause(): one of gRPC's threads may be the one to get the signal.
    finally:
        plugin.stop()


if __name__ == "__main__":
    main()

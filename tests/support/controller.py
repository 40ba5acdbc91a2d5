"""`csi-node-agent controller` as a process, and the calls that csi-provisioner makes to it."""

import sys
import uuid
from pathlib import Path

import agent.csi  # noqa: F401  It sets what grpcio reads on import.

# isort: split
import grpc

from agent.base.sockets import is_listening
from agent.csi.gen import csi_pb2 as pb
from agent.csi.gen import csi_pb2_grpc
from hack.lab.process import Process
from hack.lab.waiting import wait_until


def capability(*options, mode=pb.VolumeCapability.AccessMode.MULTI_NODE_MULTI_WRITER):
    return pb.VolumeCapability(mount={"mount_flags": options}, access_mode={"mode": mode})


def create_request(parameters, options=(), *, name="", namespace="team", claim="data", **fields):
    metadata = {"csi.storage.k8s.io/pvc/namespace": namespace, "csi.storage.k8s.io/pvc/name": claim}
    usual = {
        "name": name or f"pvc-{uuid.uuid4()}",
        "parameters": metadata | parameters,
        "volume_capabilities": [capability(*options)],
        "capacity_range": {"required_bytes": 2**30},
    }
    return pb.CreateVolumeRequest(**usual | fields)


class Controller:
    def __init__(self, folder: Path, *flags: str, env: dict[str, str]) -> None:
        self.socket = folder / "csi.sock"
        program = Path(sys.executable).with_name("csi-node-agent")
        command = [program, "controller", f"--endpoint=unix://{self.socket}", *flags]
        env = {"AWS_EC2_METADATA_DISABLED": "true", "HOME": str(folder)} | env
        self.process = Process(command, folder / "controller.log", env)
        wait_until(lambda: self.process.poll() is not None or is_listening(self.socket), "it")
        assert self.process.poll() is None, self.process.output()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert self.process.stop() == 0
        assert "Traceback" not in self.process.output()

    def call(self, method, request):
        """Raises grpc.RpcError, whose text has the code and the message."""
        with grpc.insecure_channel(f"unix:{self.socket}") as channel:
            stub = csi_pb2_grpc.ControllerStub(channel)
            return getattr(stub, method)(request, timeout=300, wait_for_ready=True)

    def create(self, *arguments, **options):
        return self.call("CreateVolume", create_request(*arguments, **options)).volume

    def delete(self, handle, secrets=None):
        self.call("DeleteVolume", pb.DeleteVolumeRequest(volume_id=handle, secrets=secrets))

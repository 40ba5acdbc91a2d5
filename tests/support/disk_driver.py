"""A CSI driver whose volumes are loop devices, which it really attaches, stages and publishes.

`Attacher` stands in for external-attacher and a cloud. It runs in the test's process, outside the
node's PID namespace, as a hypervisor is outside its guest.
"""

import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from agent.csi.gen import csi_pb2
from agent.kube.volumes import VolumeId
from agent.linux.disks import Disks
from hack.lab import objects
from hack.lab.api import Api, ApiError
from hack.lab.csi_plugin import Plugin, grpc
from hack.lab.network import NODE_NAME
from tests.support.loop_disk import LoopDisk, make_image

FINALIZER = "external-attacher/test"


class DiskPlugin(Plugin):
    node_capabilities = (csi_pb2.NodeServiceCapability.RPC.STAGE_UNSTAGE_VOLUME,)

    def NodeStageVolume(self, request, context):
        self.enter("NodeStageVolume", context)
        path = request.staging_target_path
        if request.volume_capability.HasField("mount") and not _is_mounted(path):
            _run(context, "mount", request.publish_context["devicePath"], path)
        return csi_pb2.NodeStageVolumeResponse()

    def NodeUnstageVolume(self, request, context):
        self.enter("NodeUnstageVolume", context)
        if _is_mounted(request.staging_target_path):
            _run(context, "umount", request.staging_target_path)
        return csi_pb2.NodeUnstageVolumeResponse()

    def NodePublishVolume(self, request, context):
        self.enter("NodePublishVolume", context)
        target = Path(request.target_path)
        if not _is_mounted(str(target)):
            block = request.volume_capability.HasField("block")
            target.touch() if block else target.mkdir(exist_ok=True)
            source = request.publish_context["devicePath"] if block else request.staging_target_path
            _run(context, "mount", "--bind", source, target)
        return csi_pb2.NodePublishVolumeResponse()

    def NodeUnpublishVolume(self, request, context):
        self.enter("NodeUnpublishVolume", context)
        target = request.target_path
        if _is_mounted(target):
            _run(context, "umount", target)
        with suppress(FileNotFoundError):
            os.rmdir(target) if os.path.isdir(target) else os.unlink(target)
        return csi_pb2.NodeUnpublishVolumeResponse()


def _is_mounted(path: str) -> bool:
    return f" {path} " in Path("/proc/self/mountinfo").read_text()


def _run(context, *command) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        context.abort(grpc.StatusCode.INTERNAL, done.stderr)


def handle_of(pv: str) -> str:
    """Every lab on the machine sees every loop device, so each test process has its own names."""
    return f"disk-of-{pv}-{os.getpid()}"


def disk_volume(name: str, driver: str, *, block: bool = False, handle: str = "") -> list[dict]:
    both = objects.volume(
        name, driver, access="ReadWriteOnce", volumeHandle=handle or handle_of(name)
    )
    both[0]["spec"]["claimRef"] = {"namespace": "default", "name": name}
    for item in both if block else ():
        item["spec"]["volumeMode"] = "Block"
    return both


def attachment(pv: str, driver: str, node: str = NODE_NAME) -> dict:
    """One that the attach-detach controller did not make, and so will never remove."""
    spec = {"attacher": driver, "nodeName": node, "source": {"persistentVolumeName": pv}}
    name = VolumeId(driver, handle_of(pv)).attachment_name(node)
    return objects.resource("VolumeAttachment", name, api="storage.k8s.io/v1", spec=spec)


class Attacher:
    """Attaches a disk to one node at a time. `faults` maps a PV to an error for its detach."""

    def __init__(self, lab) -> None:
        self._api = Api(lab.kubeconfig)
        self._folder = lab.machine.folder
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._nodes: dict[str, str] = {}
        self.disks: dict[str, LoopDisk] = {}
        self.faults: dict[str, str] = {}

    def __enter__(self) -> "Attacher":
        self._thread.start()
        return self

    def __exit__(self, *_) -> None:
        self._stop.set()
        self._thread.join()
        self.release_kubelets_loops()
        for disk in self.disks.values():
            disk.close()

    def release_kubelets_loops(self) -> None:
        """kubelet puts a loop device on each raw volume, and that one would outlive the lab."""
        host = Disks(dev="/dev")
        ours = {disk.name for disk in self.disks.copy().values()}
        for disk in host.all():
            for name in host.built_on(disk) if disk.name in ours else ():
                subprocess.run(["losetup", "--detach", f"/dev/{name}"], check=True)

    def _run(self) -> None:
        while not self._stop.wait(0.3):
            for item in self._api.items("VolumeAttachment"):
                with suppress(ApiError):  # It changed meanwhile; the next round sees how.
                    self._sync(item)

    def _sync(self, item: dict) -> None:
        name, node = item["metadata"]["name"], item["spec"]["nodeName"]
        pv = item["spec"]["source"]["persistentVolumeName"]
        if "deletionTimestamp" not in item["metadata"]:
            if not item["status"]["attached"]:
                self._api.patch("VolumeAttachment", name, {"metadata": {"finalizers": [FINALIZER]}})
                self._report(name, self._attach(pv, node))
        elif pv in self.faults:
            self._report(name, {"detachError": {"message": self.faults[pv]}})
        else:
            if self._nodes.get(pv) == node:
                del self._nodes[pv]
                self.disks.pop(pv).close()
            self._api.patch("VolumeAttachment", name, {"metadata": {"finalizers": None}})

    def _attach(self, pv: str, node: str) -> dict:
        found = self._api.get("PersistentVolume", pv)
        if found is None or "deletionTimestamp" in found["metadata"]:
            return {"attachError": {"message": f'PersistentVolume "{pv}" is marked for deletion'}}
        if self._nodes.setdefault(pv, node) != node:
            return {"attachError": {"message": "VolumeInUse: already attached to an instance"}}
        if pv not in self.disks:
            self.disks[pv] = LoopDisk(make_image(self._folder / f"{handle_of(pv)}.img"))
        metadata = {"devicePath": self.disks[pv].path}
        return {"attached": True, "attachError": None, "attachmentMetadata": metadata}

    def _report(self, name: str, status: dict) -> None:
        self._api.patch("VolumeAttachment", name, {"status": status}, subresource="status")

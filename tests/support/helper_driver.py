"""A CSI driver that, like AWS's for S3, serves its mounts from a helper pod on the same node."""

import shutil
from pathlib import Path

from hack.lab import objects
from hack.lab.csi_plugin import Plugin, grpc

NO_HELPER = "the helper pod is not running"
_FOLDER = "/run/helper"


class HelperPlugin(Plugin):
    def NodePublishVolume(self, request, context):
        if not Path(_FOLDER, "serving").exists():
            context.abort(grpc.StatusCode.INTERNAL, NO_HELPER)
        return super().NodePublishVolume(request, context)

    def NodeUnpublishVolume(self, request, context):
        shutil.rmtree(request.target_path, ignore_errors=True)  # It is a plain folder.
        return super().NodeUnpublishVolume(request, context)


def helper_pod(node: str) -> dict:
    """What the driver's controller makes once a pod with its volume is bound to the node."""
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}
    return objects.pod(
        f"helper-{node}",
        "touch /node/serving; trap exit TERM; sleep 3600 & wait",
        container={"volumeMounts": [{"name": "node", "mountPath": "/node"}]},
        volumes=[{"name": "node", "hostPath": {"path": _FOLDER, "type": "DirectoryOrCreate"}}],
        affinity={"nodeAffinity": required},
    )

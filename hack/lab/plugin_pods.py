"""A CSI plugin as a DaemonSet, which kubelet starts and stops as it does a real driver's."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hack.lab import objects
from hack.lab.api import Object
from hack.lab.csi_plugin import KUBELET_DIR, Controls, Plugin
from hack.paths import REPO


def plugin_daemonset(driver: str, commands: Sequence[Sequence[object]], **spec: Any) -> Object:
    """Each command gets a container. It runs in the node's root, so that it needs no image."""
    (busybox,) = objects.pod(driver)["spec"]["containers"]
    containers = [
        busybox
        | {
            "name": f"program-{number}",
            "command": ["chroot", "/node", *map(str, command)],
            "env": [{"name": "PYTHONPATH", "value": str(REPO)}],
            "volumeMounts": [{"name": "node", "mountPath": "/node"}],
        }
        for number, command in enumerate(commands)
    ]
    defaults = {
        "containers": containers,
        "volumes": [{"name": "node", "hostPath": {"path": "/"}}],
        "tolerations": [{"operator": "Exists"}],
        "hostNetwork": True,
        "terminationGracePeriodSeconds": 5,
        "automountServiceAccountToken": False,
    }
    return objects.daemonset(driver.replace(".", "-"), defaults | spec)


def plugin_command(driver: str, folder: Path, *, limit: int) -> list[object]:
    """The command of the lab's own plugin, with no registrar until `--registrar` is added."""
    Controls(folder).set(limit=limit)
    program = [sys.executable, "-m", Plugin.__module__, f"{Plugin.__module__}:{Plugin.__name__}"]
    socket = f"--kubelet-registration-path={KUBELET_DIR}/plugins/{driver}/csi.sock"
    return [*program, driver, KUBELET_DIR, folder, socket]

"""The stock CSI programs on the lab's node: the real ones if they are on PATH.

Run as a module, this stands in for node-driver-registrar.
"""

import json
import os
import shutil
import signal
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from agent.base.sockets import is_listening
from hack.lab.cluster import is_ready
from hack.lab.csi_plugin import KUBELET_DIR, Plugin, PluginProcess
from hack.lab.network import NODE_NAME
from hack.lab.plugin_pods import plugin_command, plugin_daemonset
from hack.lab.waiting import wait_until
from hack.paths import REPO

REGISTRAR, ATTACHER, HOSTPATH = "csi-node-driver-registrar", "csi-attacher", "hostpathplugin"
PROVISIONER = "csi-provisioner"


def describe():
    states = (
        f"{name} is "
        + (f"the real one at {found}" if (found := shutil.which(name)) else "a stand-in")
        for name in (REGISTRAR, ATTACHER, HOSTPATH, PROVISIONER)
    )
    return f"Of the stock CSI programs, {'; '.join(states)}."


def socket_of(driver):
    return f"{KUBELET_DIR}/plugins/{driver}/csi.sock"


@contextmanager
def _running(process):
    try:
        yield process
    finally:
        process.stop()


def plugin(lab, driver, *, limit, volumes=()):
    """A node plugin with no registrar. Only the real hostpath driver has `volumes` to attach."""
    if not (program := shutil.which(HOSTPATH)):
        return _running(PluginProcess(lab, driver, registrar=False, limit=limit).process)
    folder = f"{KUBELET_DIR}/plugins/{driver}"
    state = [{"VolName": name, "VolID": name, "VolPath": f"{folder}/{name}"} for name in volumes]
    lab.run("mkdir", "-p", folder, *(volume["VolPath"] for volume in state))
    lab.path(f"{folder}/state.json").write_text(json.dumps({"Volumes": state}))
    process = lab.spawn(*_hostpath_command(program, driver, limit))
    wait_until(lambda: is_listening(lab.path(socket_of(driver))), "the plugin's socket")
    return _running(process)


def _hostpath_command(program, driver, limit):
    return [
        *(program, f"--endpoint=unix://{socket_of(driver)}", f"--drivername={driver}"),
        *(f"--statedir={KUBELET_DIR}/plugins/{driver}", f"--nodeid={NODE_NAME}"),
        *(f"--maxvolumespernode={limit}", "--enable-attach", "--enable-topology=false"),
    ]


def _registrar_command(lab, driver):
    path = f"--kubelet-registration-path={socket_of(driver)}"
    if not (program := shutil.which(REGISTRAR)):
        return [sys.executable, "-m", __name__, driver, lab.machine.folder / "registrar", path]
    flags = [f"--csi-address={socket_of(driver)}", "--timeout=30s", path]
    return [program, *flags, f"--plugin-registration-path={KUBELET_DIR}/plugins_registry"]


def registrar(lab, driver):
    command = _registrar_command(lab, driver)
    return _running(lab.spawn(*command, name="registrar", env={"PYTHONPATH": str(REPO)}))


def daemonset(lab, driver, *, limit, **spec):
    """A DaemonSet whose pod has the plugin and its registrar."""
    if program := shutil.which(HOSTPATH):
        command = _hostpath_command(program, driver, limit)
    else:
        command = plugin_command(driver, lab.machine.folder / driver, limit=limit)
    return plugin_daemonset(driver, [command, _registrar_command(lab, driver)], **spec)


def roll_out(lab, daemonset, node=NODE_NAME):
    """Replace the DaemonSet's pod, and wait until the node has its new entry and no taint."""
    name, namespace = (daemonset["metadata"][key] for key in ("name", "namespace"))
    driver, mark = name.replace("-", "."), {"rollout": uuid.uuid4().hex}

    def is_replaced():
        pods = lab.items("Pod", namespace, labels=f"app={name},rollout={mark['rollout']}")
        return any(map(is_ready, pods))

    before = lab.get("CSINode", node)["metadata"]["resourceVersion"]

    def is_back():
        written = lab.get("CSINode", node)["metadata"]["resourceVersion"] != before
        return written and driver in lab.csi_drivers(node) and not lab.taints(node)

    lab.patch("DaemonSet", name, {"spec": {"template": {"metadata": {"labels": mark}}}}, namespace)
    wait_until(lambda: is_replaced() and is_back(), "the rollout", interval=0.1)


def attacher(lab, driver):
    flags = (f"--csi-address={socket_of(driver)}", f"--kubeconfig={lab.kubeconfig}")
    return _running(lab.spawn(shutil.which(ATTACHER), *flags, "--retry-interval-max=2s"))


class _Registrar(Plugin):
    def NotifyRegistrationStatus(self, request, context):
        if not request.plugin_registered:
            os._exit(1)  # As the real one does, leaving its socket.
        return super().NotifyRegistrationStatus(request, context)


if __name__ == "__main__":
    stand_in = _Registrar(sys.argv[1], Path(KUBELET_DIR), Path(sys.argv[2]))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        stand_in.start_registrar()
        while True:
            time.sleep(1)
    finally:
        stand_in.stop()

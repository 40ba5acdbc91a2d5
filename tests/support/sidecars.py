"""The stock CSI programs on the lab's node: the real ones if they are on PATH.

Run as a module, this stands in for node-driver-registrar.
"""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from agent.base.sockets import is_listening
from hack.lab.csi_plugin import KUBELET_DIR, Plugin, PluginProcess
from hack.lab.network import NODE_NAME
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
    process = lab.spawn(
        *(program, f"--endpoint=unix://{socket_of(driver)}", f"--drivername={driver}"),
        *(f"--statedir={folder}", f"--nodeid={NODE_NAME}", f"--maxvolumespernode={limit}"),
        *("--enable-attach", "--enable-topology=false"),
    )
    wait_until(lambda: is_listening(lab.path(socket_of(driver))), "the plugin's socket")
    return _running(process)


def registrar(lab, driver):
    if not (program := shutil.which(REGISTRAR)):
        command = (sys.executable, "-m", __name__, driver, lab.machine.folder / "registrar")
        return _running(lab.spawn(*command, name="registrar", env={"PYTHONPATH": str(REPO)}))
    flags = [f"--csi-address={socket_of(driver)}", "--timeout=30s"]
    flags += [f"--kubelet-registration-path={socket_of(driver)}"]
    flags += [f"--plugin-registration-path={KUBELET_DIR}/plugins_registry"]
    return _running(lab.spawn(program, *flags))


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

"""One release through its life: gate only, then with S3, a new limit, and uninstalling."""

import os
import sys

import pytest

from hack.lab import objects
from hack.lab.agent import CHART, AgentRelease
from hack.lab.cluster import is_ready
from hack.lab.csi_plugin import KUBELET_DIR, PluginProcess
from hack.lab.gated_node import taint
from hack.lab.network import NODE_NAME
from hack.lab.objects import S3_DRIVER
from hack.lab.options import STARTUP_TAINT, Options
from hack.lab.waiting import wait_until
from tests.support.node_history import history, limit, story

LAB = Options(taints=(STARTUP_TAINT,))
DISK = "disk.test"


@pytest.fixture(scope="module")
def release(lab):
    return AgentRelease(lab)


def conditions(lab):
    return {c["type"]: c["status"] for c in lab.get("Node", NODE_NAME)["status"]["conditions"]}


def test_with_s3_off_an_unprivileged_pod_gates_and_registers(lab, release):
    lab.apply(objects.csi_driver(DISK))
    with PluginProcess(lab, DISK, limit=3, registrar=False):
        # The next test needs the condition to stay true after this plugin has gone.
        values = {"s3": {"enabled": False}, "gate": {"register": [DISK]}}
        release.install(values | {"extraArgs": ["--gate-debounce=1h"]}, wait=False)
        wait_until(lambda: not lab.taints() and conditions(lab).get("StorageReady") == "True")
        assert limit(lab, DISK) == 3
    spec = release.pod()["spec"]
    context = spec["containers"][0]["securityContext"]
    assert not any((spec.get("hostPID"), spec.get("hostNetwork"), context.get("privileged")))
    assert context["capabilities"] == {"drop": ["ALL"]}

    refusal = release.cli("cleanup", check=False)
    assert (refusal.returncode, "an agent is running" in refusal.stderr) == (1, True)


def test_cleanup_refuses_while_another_plugin_is_registered_through_the_agent(lab, release):
    release.uninstall()
    flags = (f"--kubeconfig={lab.kubeconfig}", f"--node-name={NODE_NAME}")
    refusal = lab.run(sys.executable, "-m", "agent", "cleanup", *flags, check=False)
    assert (refusal.returncode, DISK in refusal.stderr) == (1, True)
    assert (limit(lab, DISK), conditions(lab)["StorageReady"]) == (3, "True")


def test_a_reinstall_adopts_mounts_and_takes_a_new_limit_under_the_taint(lab, release):
    with PluginProcess(lab, DISK, limit=3):  # With its sidecar again.
        release.install({"s3": {"maxVolumes": 5}}, wait=False)
        wait_until(lambda: "no longer registering" in release.logs(), ignore=Exception)
    wait_until(lambda: set(lab.csi_drivers()) == {S3_DRIVER}, "the other driver to be let go")
    release.restart()  # It would hold the taint for five minutes, in case that driver comes back.
    bucket = lab.minio.bucket()
    volume = objects.s3_volume("data", bucket, lab.minio.endpoint)
    lab.apply(*volume, objects.pod("writer", claims={"/data": "data"}))
    lab.wait_running("writer")
    [daemon] = release.daemons()

    with history(lab) as writes:
        release.uninstall()
        release.install({"s3": {"maxVolumes": 4}}, wait=False)
        wait_until(lambda: limit(lab, S3_DRIVER) == 4 and not lab.taints(), "the new limit")
    assert story(writes, S3_DRIVER) == ["taint", "gap", 4, "lift"]
    assert [each["pid"] for each in release.daemons()] == [daemon["pid"]]
    lab.exec("writer", "echo kept > /data/file")
    assert lab.minio.get(bucket, "file") == b"kept\n"


def test_the_documented_steps_wait_for_the_last_pod_and_then_leave_nothing(lab, release):
    [daemon] = release.daemons()
    cgroups = lab.run("cat", f"/proc/{daemon['pid']}/cgroup").stdout
    assert "csi-node-agent" in cgroups
    lab.helm(
        *("upgrade", release.name, CHART, "-n", release.namespace, "--reuse-values"),
        *("--set", "cleanup=true"),
        *("--set", "updateStrategy.maxUnavailable=100%"),
        *("--set", "gate.mode=observe"),  # So that only the cleanup can lift the taint below.
    )
    wait_until(lambda: "default/writer" in release.logs(), "the refusal", ignore=Exception)
    lab.patch("Node", NODE_NAME, {"spec": {"taints": [taint(), taint("example.com/foreign")]}})
    lab.exec("writer", "cat /data/file")
    assert not is_ready(release.pod())

    lab.delete("Pod", "writer")
    release.wait_ready()
    release.uninstall()
    assert lab.taints() == ["example.com/foreign:NoSchedule"]
    assert "StorageReady" not in conditions(lab)
    assert lab.csi_drivers() == {}
    assert os.listdir(lab.path(f"{KUBELET_DIR}/plugins_registry")) == []
    assert not lab.path(f"{KUBELET_DIR}/plugins/{S3_DRIVER}").exists()
    assert os.listdir(lab.path(f"{KUBELET_DIR}/plugins/{DISK}")) == ["csi.sock"]
    assert not [line for line in lab.mounts() if S3_DRIVER in line]
    assert not lab.path(f"/proc/{daemon['pid']}").exists()
    assert lab.run("find", "/sys/fs/cgroup", "-name", "csi-node-agent*").stdout == ""

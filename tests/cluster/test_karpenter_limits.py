"""The real Karpenter and volume limits, on nodes with 4 GiB of memory."""

import re
from pathlib import Path

import pytest

from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.gated_node import taint
from hack.lab.waiting import wait_until
from tests.support import real_karpenter, sidecars
from tests.support.fleet import wait_bound

pytestmark = real_karpenter.required

POOL = {"pool": "small"}


@pytest.fixture(scope="module")
def agent(lab):
    """Default values, but for a /proc/meminfo that makes the node small."""
    meminfo, real = lab.machine.folder / "meminfo", Path("/proc/meminfo").read_text()
    meminfo.write_text(re.sub(r"MemTotal: +\d+", f"MemTotal: {4 * 2**20}", real))
    values = {
        "extraVolumes": [{"name": "meminfo", "hostPath": {"path": str(meminfo)}}],
        "extraVolumeMounts": [{"name": "meminfo", "mountPath": "/proc/meminfo"}],
    }
    return AgentRelease(lab).install(values)


@pytest.fixture
def karpenter(lab, agent):
    with real_karpenter.RealKarpenter(lab) as karpenter:
        yield karpenter


def launch_for_pod(lab, karpenter, name, volumes):
    """A pod with that many volumes, and the node that Karpenter launches for it."""
    claims = {f"/data/{number}": f"{name}-{number}" for number in range(volumes)}
    for claim in claims.values():
        lab.apply(*objects.s3_volume(claim, lab.minio.bucket(), lab.minio.endpoint))
    wait_bound(lab, *claims.values())
    lab.apply(objects.pod(name, claims=claims, nodeSelector=POOL))
    karpenter.launch(name, [taint()], labels=POOL)
    karpenter.register(name)


@pytest.mark.parametrize("volumes", [5, 16])
def test_a_pod_within_the_default_limit_runs_on_the_first_node(lab, karpenter, volumes):
    launch_for_pod(lab, karpenter, name := f"with-{volumes}", volumes)
    lab.wait_running(name)
    lab.exec(name, "set -e; for folder in /data/*; do echo written >$folder/file; done")
    assert len(karpenter.claims()) == 1


def test_for_a_pod_past_the_default_limit_the_new_node_raises_its_own(lab, karpenter):
    launch_for_pod(lab, karpenter, name := "with-17", 17)
    lab.wait_running(name)
    lab.exec(name, "set -e; for folder in /data/*; do echo written >$folder/file; done")
    assert lab.csi_drivers(name)[objects.S3_DRIVER]["allocatable"]["count"] == 17
    assert len(karpenter.claims()) <= 2  # It may ask for one more before the limit has risen.


def test_the_taint_of_a_drivers_restart_launches_no_node(lab, karpenter):
    driver, name = "rolled.test", "steady"
    daemonset = sidecars.daemonset(lab, driver, limit=2, nodeSelector=POOL)
    lab.apply(objects.csi_driver(driver), daemonset)
    launch_for_pod(lab, karpenter, name, 1)
    lab.wait_running(name)
    assert driver in lab.wait_event(name, "TaintRemoved")
    wait_until(lambda: lab.get("Node", name)["metadata"]["labels"].get("karpenter.sh/initialized"))
    for _ in range(3):
        sidecars.roll_out(lab, daemonset, name)
    assert "restarting" in lab.wait_event(name, "TaintAdded")
    assert len(karpenter.claims()) == 1
    lab.delete("DaemonSet", daemonset["metadata"]["name"], namespace="kube-system")

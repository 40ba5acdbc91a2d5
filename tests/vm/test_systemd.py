"""systemd owns the cgroup tree, and daemons live in a part of it that no unit knows."""

import os
import subprocess
from pathlib import Path

import pytest

from hack.lab.bare_node import is_running, until
from hack.lab.process import run

UNIT = "agent-under-test.service"
TOP = Path("/sys/fs/cgroup/csi-node-agent")
CHUNK = 6 << 20  # More than one part of an upload.


@pytest.fixture
def start_unit(node):
    def start(*flags):
        wrapper = ["systemd-run", f"--unit={UNIT}", "--pipe", "--collect", "--same-dir", "--quiet"]
        wrapper += [f"--setenv={name}" for name in node.environment()]
        node.start(*flags, wrapper=wrapper)

    yield start
    run(["systemctl", "stop", UNIT], check=False)


def cgroup_of(pid):
    return Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::")


@pytest.mark.parametrize("how", [["kill", "--signal=KILL"], ["stop"]], ids=["killed", "stopped"])
def test_a_read_and_an_upload_outlive_the_agents_whole_unit(node, minio, start_unit, how):
    start_unit()
    pod = node.pod()
    minio.put(pod.bucket, "old", b"o" * 2 * CHUNK)
    data, before = pod.publish().container().root / "data", pod.daemon
    agent = int(run(["systemctl", "show", "--value", "--property=MainPID", UNIT]).stdout)
    assert cgroup_of(agent) == f"/system.slice/{UNIT}"
    assert cgroup_of(before["pid"]) == f"/csi-node-agent/{before['id']}"

    # Started now, because a child that closed its copy of the descriptor would end the upload.
    script = ["sh", "-c", 'read go && systemctl "$@"', "sh", *how, UNIT]
    ender = subprocess.Popen(script, stdin=subprocess.PIPE)
    with open(data / "old", "rb") as reader, open(data / "new", "wb") as upload:
        assert reader.read(CHUNK) == b"o" * CHUNK
        upload.write(b"a" * CHUNK)
        ender.communicate(b"go\n")
        until(lambda: node.process.poll() is not None, "the unit to end")
        until(lambda: not Path(f"/sys/fs/cgroup/system.slice/{UNIT}").exists(), "its cgroup to go")
        assert not is_running(agent)
        assert reader.read() == b"o" * CHUNK
        upload.write(b"b" * CHUNK)
    assert minio.get(pod.bucket, "new") == b"a" * CHUNK + b"b" * CHUNK

    start_unit()
    assert (pod.daemon["pid"], pod.daemon["restarts"]) == (before["pid"], 0)
    pod.unpublish()
    assert node.leftovers() == []
    assert not TOP.exists()


@pytest.mark.parametrize("command", ["daemon-reload", "daemon-reexec"])
def test_daemons_keep_their_cgroup_and_limits_when_systemd_reloads(node, start_unit, command):
    start_unit("--mount-budget=1Gi")
    pod = node.pod(
        mountpointContainerResourcesLimitsMemory="256Mi",
        mountpointContainerResourcesLimitsCpu="900m",
    ).publish()
    data, before = pod.container().root / "data", pod.daemon
    cgroup = TOP / before["id"]
    limits = {
        TOP / "memory.max": str(1 << 30),
        cgroup / "memory.max": str(256 << 20),
        cgroup / "cpu.max": "90000 100000",
    }
    assert {file: file.read_text().strip() for file in limits} == limits

    run(["systemctl", command])
    # A unit that comes and goes makes systemd work out the root's controllers again.
    run(["systemd-run", "--wait", "--property=CPUQuota=50%", "true"])
    assert {file: file.read_text().strip() for file in limits} == limits
    assert (cgroup / "cgroup.procs").read_text().split() == [str(before["pid"])]
    (data / "file").write_text("x")

    pod.kill_daemon()
    assert os.listdir(data) == ["file"]
    assert cgroup_of(pod.daemon["pid"]) == f"/csi-node-agent/{before['id']}"
    assert {file: file.read_text().strip() for file in limits} == limits

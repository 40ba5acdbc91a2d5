"""The node's budget, each daemon's ceiling, and the cap on daemons."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from agent.csi.gen import csi_pb2 as pb
from tests.support.bare_node import MEMORY, refusal, until

LIMIT_FILE = "memory.max" if MEMORY.v2 else "memory.limit_in_bytes"
TOP = MEMORY.path / "csi-node-agent"


def test_the_volume_limit_and_the_daemon_cap_follow_the_budget(node):
    node.start("--mount-budget=300Mi")
    assert node.call("NodeGetInfo", pb.NodeGetInfoRequest()).max_volumes_per_node == 1
    first = node.pod().publish()
    node.pod(first.bucket, read_only=True).publish()  # More daemons than handles.
    node.pod(first.bucket).publish()  # Sharing takes no place.
    third = node.pod(volume="third")
    code, message = refusal(third.publish)
    assert code == "RESOURCE_EXHAUSTED"
    assert "runs 2 S3 daemons and is allowed 2" in message
    assert "--max-daemons" in message
    assert len(node.daemons()) == 2

    assert int((TOP / LIMIT_FILE).read_text()) == 300 << 20
    assert int((TOP / first.daemon["id"] / LIMIT_FILE).read_text()) == 300 << 20
    node.restart("--mount-budget=1Gi")
    assert int((TOP / LIMIT_FILE).read_text()) == 1 << 30
    assert int((TOP / third.publish().daemon["id"] / LIMIT_FILE).read_text()) == 1 << 30


def test_a_cache_larger_than_the_disk_is_cut(node):
    node.start()
    pod = node.pod(read_only=True, cache="emptyDir", cacheEmptyDirSizeLimit="900Ti").publish()
    command = Path(f"/proc/{pod.daemon['pid']}/cmdline").read_text()
    mebibytes = int(re.search(r"max-size=(\d+)M", command)[1])
    assert 0 < mebibytes << 20 < shutil.disk_usage(node.kubelet).total


def test_a_budget_below_what_is_in_use_waits_and_kills_nothing(node):
    node.start("--mount-budget=1Gi")
    pod = node.pod().publish()
    daemon = pod.daemon
    joins = f"open('{TOP / daemon['id']}/cgroup.procs', 'w').write('0')"
    hog = f"{joins}; held = b'x' * (200 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hog], **pipes) as process:
        process.stdout.readline()
        node.restart("--mount-budget=150Mi")
        assert "the old budget stays" in node.logs()
        assert (process.poll(), pod.daemon["pid"]) == (None, daemon["pid"])
        process.communicate(b"\n")
    node.restart()
    assert int((TOP / LIMIT_FILE).read_text()) == 150 << 20


def test_a_daemon_that_runs_out_of_memory_dies_alone_and_is_healed(node):
    node.start()
    pod = node.pod(mountpointContainerResourcesLimitsMemory="128Mi").publish()
    other = node.pod(volume="other").publish()
    data, daemon, other_pid = pod.container().root / "data", pod.daemon, other.daemon["pid"]
    cgroup = TOP / daemon["id"]
    assert int((cgroup / LIMIT_FILE).read_text()) == 128 << 20
    own_view = f"/proc/{daemon['pid']}/root/sys/fs/cgroup/{'' if MEMORY.v2 else 'memory/'}"
    with open(own_view + LIMIT_FILE) as file:
        assert int(file.read()) == 128 << 20
    assert 0 < node.metric("s3_daemon_memory_bytes", daemon=daemon["id"]) < 256 << 20

    # rclone will not balloon on request, so a process beside it takes the memory for it.
    with open(f"/proc/{daemon['pid']}/oom_score_adj", "w") as file:
        file.write("1000")
    hog = f"open('{cgroup}/cgroup.procs', 'w').write('0'); b'x' * (200 << 20)"
    subprocess.run([sys.executable, "-c", hog], check=False)
    until(lambda: pod.daemon["restarts"] and os.listdir(data) == [], "the heal")
    assert "ran out of memory and was killed; its limit is 128Mi" in node.logs()
    assert node.metric("s3_daemon_deaths_total", cause="oom") == 1
    assert other.daemon["pid"] == other_pid

    pod.kill_daemon()  # The next death is not taken for another of the same.
    assert node.metric("s3_daemon_deaths_total", cause="oom") == 1


def test_daemon_output_is_tagged_redacted_and_bounded(node, minio):
    node.start("--mount-probe-interval=200ms")
    daemon = node.pod().publish().daemon
    node.stop()
    output = os.open(f"/proc/{daemon['pid']}/fd/2", os.O_WRONLY | os.O_APPEND)
    os.write(output, f"while no agent ran: {minio.keys.access_key}\n".encode())
    node.start()
    until(lambda: "while no agent ran" in node.logs())
    [line] = [line for line in node.logs().splitlines() if "while no agent ran" in line]
    assert f"volume=data daemon={daemon['id']}" in line

    node.stop()
    written = os.write(output, b"flood\n" * (1 << 20))
    assert written <= 1 << 20
    node.start()
    until(lambda: os.fstat(output).st_size == 0, "the log to be emptied")
    os.close(output)
    until(lambda: "daemon output dropped" in node.logs())
    assert node.logs().count("while no agent ran") == 1

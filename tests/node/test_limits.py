"""The node's budget, each daemon's ceiling, and the cap on daemons."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from agent.csi.gen import csi_pb2 as pb
from agent.linux import mounts
from agent.s3.uninstall import remove_everything
from hack.lab.bare_node import DRIVER, MEMORY, Pod, refusal, until
from tests.support.load import needs_mount_s3, read_at_once, swollen

LIMIT_FILE = "memory.max" if MEMORY.v2 else "memory.limit_in_bytes"
LIMIT = "mountpointContainerResourcesLimitsMemory"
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


def test_one_namespace_cannot_take_the_slots_of_placed_volumes(node):
    node.start("--mount-budget=512Mi")  # Two volumes, and two spare slots.
    bucket = node.minio.bucket()
    pods = [node.pod(bucket) for _ in range(4)]
    for group, pod in enumerate(pods, start=2000):
        pod.request.volume_capability.mount.volume_mount_group = str(group)
    for pod in pods[:3]:
        pod.publish()
    node.restart()
    code, message = refusal(pods[3].publish)
    assert (code, "another fsGroup" in message) == ("RESOURCE_EXHAUSTED", True)
    other = node.pod(volume="other").seed()
    other.request.volume_context["csi.storage.k8s.io/pod.namespace"] = "other"
    assert other.publish().reads_seed()


def test_with_no_volume_limit_every_volume_gets_a_daemon(node):
    node.start("--mount-budget=300Mi", "--max-volumes=none")
    assert node.call("NodeGetInfo", pb.NodeGetInfoRequest()).max_volumes_per_node == 0
    assert all(node.pod(volume=f"v{n}").seed().publish().reads_seed() for n in range(3))


def test_a_staged_daemon_counts_against_the_budget(node):
    node.start("--mount-budget=300Mi")
    daemon = node.pod(writeMode="staged").publish().daemon
    pids = (TOP / daemon["id"] / "cgroup.procs").read_text().split()
    assert pids == [str(daemon["pid"])]
    assert 0 < daemon["memoryBytes"] < daemon["memoryLimitBytes"] == 300 << 20


def cached(node, volume, size="400Mi"):
    attributes = {"cache": "emptyDir", "cacheEmptyDirSizeLimit": size}
    return node.pod(volume=volume, read_only=True, **attributes).seed()


def cache_mib(pod):
    command = Path(f"/proc/{pod.daemon['pid']}/cmdline").read_text()
    found = re.search(r"max-(?:cache-)?size=(\d+)", command)
    return int(found[1]) if found else 0


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    mounts.mount_tmpfs(str(tmp_path / "disk"), 574 << 20)
    yield tmp_path / "disk"
    mounts.detach(str(tmp_path / "disk"))


def test_caches_are_reserved_together(node, disk):
    node.start(f"--cache-dir={disk}")
    pods = [cached(node, f"v{n}") for n in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(Pod.publish, pods))
    assert sorted(map(cache_mib, pods)) == [0, 137, 380]  # 95% each, and 5% of the disk stays free.
    node.restart()
    fourth = cached(node, "fourth", "2Gi").publish()
    assert (cache_mib(fourth), fourth.reads_seed()) == (0, True)
    max(pods, key=cache_mib).unpublish()
    assert cache_mib(cached(node, "fifth", "300Mi").publish()) == 285


def test_a_lingering_daemon_gives_way_when_its_disk_slot_or_memory_is_needed(node, disk):
    limits = ("--max-volumes=2", "--max-daemons=2", "--mount-budget=400Mi")
    node.start(f"--cache-dir={disk}", "--mount-linger=1h", *limits)

    def volumes():
        return [daemon["volume"] for daemon in node.daemons()]

    node.pod(volume="plain").publish().unpublish()
    cached(node, "cached").publish().unpublish()
    wants_disk = cached(node, "disk").publish()
    assert (volumes(), cache_mib(wants_disk)) == (["disk", "plain"], 380)
    wants_slot = node.pod(volume="slot").publish()
    assert volumes() == ["disk", "slot"]
    wants_disk.unpublish()
    with swollen(wants_slot, 300):
        until(lambda: volumes() == ["slot"], "the idle daemon to go")


def test_a_cache_stays_where_it_is_and_goes_with_its_daemon(node, disk):
    (disk / "not-ours").touch()
    old = cached(node.start(), "old", "10Mi").publish()
    node.restart(f"--cache-dir={disk}")
    new = cached(node, "new", "10Mi").publish()
    old.kill_daemon()
    [ours] = disk.glob("csi-node-agent-*")
    for pod, root in ((old, node.layout.caches), (new, ours)):
        assert pod.reads_seed()
        assert os.listdir(root) == [pod.daemon["id"]]
        until(lambda root=root: any(path.is_file() for path in root.rglob("*")), "a cached block")
    old.unpublish()
    new.unpublish()
    assert os.listdir(ours) == node.leftovers() == []
    node.stop()
    remove_everything(node.kubelet, DRIVER, disk)
    assert os.listdir(disk) == ["not-ours"]


@needs_mount_s3
@pytest.mark.parametrize(("budget", "volumes"), [("512Mi", 2), ("1Gi", 16)])
def test_busy_volumes_fit_in_a_small_budget(node, minio, budget, volumes):
    """The second is what a node of 4 GiB has by default."""
    node.start(f"--mount-budget={budget}", f"--max-volumes={volumes}")
    bucket = minio.bucket()
    minio.put(bucket, "big", bytes(96 << 20))
    pods = [node.pod(bucket, volume=f"v{n}").publish() for n in range(volumes)]
    assert read_at_once([pod.target / "big" for pod in pods] * (16 // volumes)) == []
    assert [pod.daemon["restarts"] for pod in pods] == [0] * volumes


@needs_mount_s3
def test_mount_s3_keeps_to_the_target_that_it_was_planned_with(node):
    """It has a cache in memory and large parts, and 1.23 has no option for the target."""
    node.start("--mount-budget=4Gi")
    attributes = {"cache": "emptyDir", "cacheEmptyDirMedium": "Memory", LIMIT: "2Gi"}
    attributes["cacheEmptyDirSizeLimit"] = "1Gi"
    pod = node.pod(None, "debug", "write-part-size 268435456", **attributes).publish()
    daemon = pod.daemon
    assert daemon["memoryTargetBytes"] == 921 << 20
    if daemon["version"].startswith("1.23"):
        output = node.layout.daemon(daemon["id"]).log / "output"
        assert re.search(r"target memory usage is 921(\.00)? MiB", output.read_text())
        return
    with ExitStack() as files:
        for n in range(daemon["maxWriters"]):
            files.enter_context(open(pod.target / str(n), "wb"))
        with pytest.raises(OSError, match="Cannot allocate memory"):
            open(pod.target / "one-more", "wb").close()
    assert daemon["maxWriters"] == 3


def rank(pod):
    return int(Path(f"/proc/{pod.daemon['pid']}/oom_score_adj").read_text())


@needs_mount_s3
def test_a_reader_gives_way_unnoticed_and_an_upload_is_spared(node, minio):
    node.start("--mount-budget=1Gi")
    reader = node.pod(volume="reader", **{LIMIT: "1Gi"}).seed().publish()
    writer = node.pod(volume="writer").publish()
    before = reader.daemon["memoryTargetBytes"]
    with (
        open(reader.target / "seed", "rb", buffering=0) as reading,
        open(writer.target / "upload", "wb", buffering=0) as upload,
    ):
        upload.write(b"half ")
        with swollen(writer, 490), swollen(reader, 425):
            until(lambda: reader.daemon["restarts"], "the reader's restart")
        upload.write(b"done")
        assert reading.read() == reader.bucket.encode()
    until(lambda: minio.get(writer.bucket, "upload") == b"half done")
    assert reader.daemon["memoryTargetBytes"] < before
    assert node.metric("s3_daemon_deaths_total", cause="oom") == 0
    assert re.search(r"smaller buffers .*--mount-budget of 1Gi, .*writer \(", node.logs())


def test_when_the_budget_runs_out_the_greedy_daemon_goes_and_the_budget_is_named(node):
    node.start("--mount-budget=600Mi", "--mount-hold=0")
    greedy, modest = (node.pod(volume=name).seed().publish() for name in ("greedy", "modest"))
    with swollen(greedy, 470):
        until(lambda: rank(greedy) == 1000, "the ranking")
        assert rank(modest) == 0
        with swollen(modest, 150):
            until(lambda: greedy.daemon["restarts"] and greedy.reads_seed(), "the heal")
    assert modest.daemon["restarts"] == 0
    assert re.search(r"--mount-budget of 600Mi, used by volumes greedy \(.*modest \(", node.logs())
    assert "its limit is" not in node.logs()


def test_a_budget_below_what_is_in_use_waits_and_kills_nothing(node):
    node.start("--mount-budget=1Gi")
    pod = node.pod().publish()
    daemon = pod.daemon
    with swollen(pod, 200) as process:
        node.restart("--mount-budget=150Mi")
        assert "the old budget stays" in node.logs()
        assert (process.poll(), pod.daemon["pid"]) == (None, daemon["pid"])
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
    until(lambda: os.fstat(output).st_blocks * 512 <= 4096, "the log's room to be freed")
    os.write(output, b"\nafter the flood\n")
    until(lambda: "after the flood" in node.logs())
    os.close(output)
    until(lambda: "daemon output dropped" in node.logs())
    assert node.logs().count("while no agent ran") == 1

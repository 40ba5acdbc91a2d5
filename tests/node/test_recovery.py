"""Whatever happens to the agent, the next one carries on."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import pytest

from agent.linux import mounts
from agent.linux.cgroups import Cgroups
from agent.linux.processes import Process
from agent.report.control import ControlError, ask
from agent.s3 import uninstall
from hack.lab.bare_node import DRIVER, PROGRAM, is_running, other_build, refusal, until


class Countdown:
    def __init__(self, node):
        self.node, self.file = node, node.folder / "countdown"
        node.start(env={"FAULT_COUNTDOWN": str(self.file)})

    def killed_during(self, step, action):
        """Run `action` with the agent set to die at `step`; if it did, start the next agent."""
        self.file.write_text(str(step))
        with suppress(grpc.RpcError, OSError):
            action()
        self.file.unlink()
        try:
            self.node.status()
        except Exception:
            assert self.node.process.wait(60) == -signal.SIGKILL
            self.node.start()
            return True
        return False


def test_a_publish_killed_at_any_step_is_finished_or_undone(node):
    countdown, bucket = Countdown(node), node.minio.bucket()
    for step in itertools.count(1):
        pod = node.pod(bucket)
        killed = countdown.killed_during(step, pod.publish)
        if step % 2 or not killed:  # kubelet tries again, unless the pod has gone meanwhile.
            pod.publish()
            (pod.target / "file").write_text(str(step))
            assert len(node.daemons()) == 1
        pod.unpublish()
        node.wait_for_leftovers()
        if not killed:
            break
    assert step > 15


def test_an_unpublish_killed_at_any_step_is_finished(node):
    countdown, bucket = Countdown(node), node.minio.bucket()
    for step in itertools.count(1):
        pod = node.pod(bucket).publish()
        pid = pod.daemon["pid"]
        killed = countdown.killed_during(step, pod.unpublish)
        pod.unpublish()
        node.wait_for_leftovers()
        assert not is_running(pid)
        if not killed:
            break
    assert step > 10


def test_a_heal_killed_at_any_step_is_finished(node):
    countdown = Countdown(node)
    pod = node.pod().seed()
    node.minio.put(pod.bucket, "sub/file", "x")
    pod.publish()
    container = pod.container({}, {"path": "/sub", "source": pod.subpath("sub")})

    def kill_daemon():
        before = pod.daemon
        os.kill(before["pid"], signal.SIGKILL)

        def over():
            return node.process.poll() or pod.daemon["restarts"] > before["restarts"]

        until(over, ignore=Exception)

    for step in itertools.count(1):
        killed = countdown.killed_during(step, kill_daemon)
        until(lambda: (container.root / "sub/file").write_text("x"), f"a heal after step {step}")
        until(lambda: pod.daemon["state"] == "running" and pod.reads_seed(container.root / "data"))
        assert len(container.mounts()) == 2
        assert len(Cgroups(None).pids(pod.daemon["id"])) == 1
        if not killed:
            break
    assert step > 8
    pod.unpublish()
    assert node.leftovers() == []


def test_an_upload_outlives_the_agent_and_the_next_one_adopts_the_daemon(node, minio):
    node.start()
    pod = node.pod().publish()
    before = pod.daemon
    with open(pod.target / "big", "wb", buffering=0) as upload:
        upload.write(b"a" * (6 << 20))
        assert node.stop(signal.SIGTERM) == 0
        upload.write(b"b" * (6 << 20))
    node.start()
    assert minio.get(pod.bucket, "big") == b"a" * (6 << 20) + b"b" * (6 << 20)
    assert (pod.daemon["pid"], pod.daemon["restarts"]) == (before["pid"], 0)


@pytest.mark.parametrize("damage", ["torn", "missing", "newer"])
def test_an_unreadable_record_takes_no_live_mount_down(node, damage):
    node.start()
    pod = node.pod().publish()
    data, daemon = pod.container().root / "data", pod.daemon
    record = node.layout.daemon(daemon["id"]).record
    node.stop()
    text = record.read_text()
    record.unlink()
    if damage != "missing":
        record.write_text(text[:99] if damage == "torn" else json.dumps({"format": 99}))
    node.start()
    assert node.findings("MountUnmanaged")
    pod.publish()
    (data / "file").write_text("still here")
    assert is_running(daemon["pid"])
    if damage == "torn":  # Once it dies, kubelet's next republish heals it.
        os.kill(daemon["pid"], signal.SIGKILL)
        until(lambda: not is_running(daemon["pid"]))
        pod.publish()
        assert (data / "file").read_text() == "still here"
    pod.unpublish()
    until(lambda: not node.leftovers() and not node.findings("MountUnmanaged"), timeout=90)
    assert not is_running(daemon["pid"])


def test_a_daemon_whose_source_was_unmounted_is_left_serving_and_healed_when_it_dies(node):
    node.start()
    pod = node.pod().publish()
    data, daemon = pod.container().root / "data", pod.daemon
    node.stop()
    mounts.detach(node.layout.daemon(daemon["id"]).source(1))
    node.start()
    assert node.findings("MountUnmanaged")
    (data / "file").write_text("still here")
    os.kill(daemon["pid"], signal.SIGKILL)
    until(lambda: not is_running(daemon["pid"]))
    node.restart()  # This one adopts the record, but has no source with the target's device.
    until(lambda: pod.daemon["restarts"])
    pod.publish()
    assert (data / "file").read_text() == "still here"


def test_a_full_disk_stops_neither_adoption_nor_a_heal_nor_unpublish(node):
    node.kubelet.mkdir()
    mounts.linux.mount("tmpfs", str(node.kubelet), "tmpfs", 0, "size=400m")
    node.start()
    pod = node.pod().publish()
    data = pod.container().root / "data"
    with pytest.raises(OSError, match="No space"), open(node.kubelet / "filler", "wb", 0) as file:
        shutil.copyfileobj(open("/dev/zero", "rb", 0), file)  # noqa: SIM115
    node.restart()
    pod.kill_daemon()
    (data / "file").write_text("x")
    pod.publish()
    pod.unpublish()
    assert node.leftovers() == []


def test_a_daemon_that_was_still_starting_goes_at_once_with_the_next_agent(node):
    def daemon_processes():
        cgroups = Cgroups(None)
        pids = (pid for name in cgroups.names() for pid in cgroups.pids(name))
        return [pid for pid in pids if os.readlink(f"/proc/{pid}/exe").endswith(PROGRAM)]

    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as threads:
        pod = node.start().pod(None, f"endpoint-url=http://127.0.0.1:{silent.getsockname()[1]}")
        threads.submit(pod.publish)
        starting = until(daemon_processes, "the daemon to be started")
        node.restart()
        until(lambda: not any(map(is_running, starting)), "the daemon to end", timeout=15)
        node.wait_for_leftovers()
    assert not node.findings("MountUnmanaged")


def test_a_pid_that_now_belongs_to_someone_else_is_never_signalled(node):
    node.start()
    pod = node.pod().seed().publish()
    daemon = pod.daemon
    node.stop()
    os.kill(daemon["pid"], signal.SIGKILL)
    for mount in node.mounts():
        if mount.fstype == "fuse":
            mounts.detach(mount.path)
    with subprocess.Popen(["sleep", "600"]) as stranger:
        file = node.layout.daemon(daemon["id"]).record
        record = json.loads(file.read_text())
        record["process"]["pid"] = stranger.pid
        assert record["process"]["start_ticks"] != Process(stranger.pid).id.start_ticks
        file.write_text(json.dumps(record))
        node.start()
        until(lambda: pod.daemon["restarts"])
        assert pod.publish().reads_seed()
        pod.unpublish()
        assert stranger.poll() is None
        stranger.kill()
    assert node.leftovers() == []


def test_orphans_are_collected_but_never_through_a_mount(node):
    node.start()
    node.stop()
    layout, cgroups = node.layout, Cgroups(None)
    orphan, guarded = layout.new_daemon(), layout.new_daemon()
    for folder in (
        orphan.path,
        orphan.cache_of(orphan.id) / "deep",
        guarded.cache_of(guarded.id) / "mnt",
    ):
        folder.mkdir(parents=True)
    (layout.backends / "old/root").mkdir(parents=True)
    precious = node.folder / "precious"
    precious.mkdir()
    (precious / "file").write_text("keep")
    (orphan.cache_of(orphan.id) / "link").symlink_to(precious)
    mounts.bind(str(precious), str(guarded.cache_of(guarded.id) / "mnt"), read_only=False)
    with subprocess.Popen(["sleep", "600"]) as process:
        for folder in cgroups.create(orphan.id):
            Path(folder, "cgroup.procs").write_text(str(process.pid))
        node.start()
        assert process.wait(60) == -signal.SIGKILL
    node.wait_for_leftovers(str(guarded.cache_of(guarded.id) / "mnt"), guarded.id)
    mounts.detach(str(guarded.cache_of(guarded.id) / "mnt"))
    node.restart()
    node.wait_for_leftovers()
    until(lambda: len(os.listdir(layout.backends)) == 1, "the old backend copy to go")
    assert (precious / "file").read_text() == "keep"


def test_old_daemons_keep_their_backend_after_an_upgrade_removes_it(node):
    def program_of(pod):
        return Path(f"/proc/{pod.daemon['pid']}/exe").read_bytes()[-3:]

    node.start(env=other_build(node, "old"))
    old = node.pod().publish()
    node.stop()
    shutil.rmtree(node.folder / "old")
    node.start(env=other_build(node, "new"))
    new = node.pod(volume="new").publish()
    old.kill_daemon()
    assert (program_of(old), program_of(new)) == (b"old", b"new")
    assert old.daemon["version"].startswith("1.")
    old.unpublish()
    node.restart()
    until(lambda: len(os.listdir(node.layout.backends)) == 1, "the old copy to go")


def test_a_second_agent_waits_until_the_first_has_gone(node):
    node.start()
    pod = node.pod().publish()
    control = node.folder / "second.sock"
    command = node.command(f"--control-socket={control}")
    log = node.folder / "second.log"
    with log.open("w") as file:
        second = subprocess.Popen(command, env=node.environment(), stderr=file)
    try:
        until(lambda: "another agent holds this node" in log.read_text())
        checks = until(lambda: ask(control, "status"), ignore=ControlError)["checks"]
        assert "another agent holds this node" in checks["started"]
        with pytest.raises(ControlError, match="another agent holds this node"):
            ask(control, "explain")
        pod.kill_daemon()
        assert "daemon" not in log.read_text()
        node.stop()
        until(lambda: "daemon adopted" in log.read_text())
        assert node.http("/healthz")[0] == 200
    finally:
        second.kill()
        second.wait()


def test_uninstalling_refuses_while_a_pod_has_a_mount(node):
    node.start()
    pod = node.pod().seed().publish()
    pid = pod.daemon["pid"]
    node.stop()
    with pytest.raises(uninstall.InUse, match=f"default/{pod.name}"):
        uninstall.remove_everything(node.kubelet, DRIVER)
    assert pod.reads_seed()
    mounts.detach(str(pod.target))
    uninstall.remove_everything(node.kubelet, DRIVER)
    assert not node.layout.root.exists()
    assert node.leftovers() == []
    assert not is_running(pid)
    assert refusal(pod.publish)[0] == "UNAVAILABLE"

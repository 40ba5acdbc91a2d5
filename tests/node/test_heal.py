"""Dead and stopped daemons are replaced under running containers; slow ones are left alone."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent.host import mounts
from agent.host.cgroups import Cgroups
from agent.host.mountinfo import read_mountinfo
from hack.paths import REPO
from tests.support.bare_node import is_running, refusal, until

KERNELS = pytest.mark.parametrize(
    "env", [{}, {"FAULT_OLD_KERNEL": "1"}], ids=["this-kernel", "calls-of-linux-5.10"]
)


def shape(table):
    return sorted((m.path, m.root, m.read_only, m.shared, m.slave) for m in table)


def sources(node):
    return [mount for mount in node.mounts() if "/source-" in mount.path]


@KERNELS
def test_every_kind_of_mount_is_healed_with_its_subtree_and_flags(node, minio, env):
    node.start(env=env)
    pod = node.pod()
    minio.put(pod.bucket, "sub dir/file", "inside")
    pod.publish()
    (pod.target / "emptied").mkdir()
    first = pod.container(
        {},
        {"path": "/ro", "read_only": True},
        {"path": "/follows host", "propagation": "slave"},
        {"path": "/sub", "source": pod.subpath("sub dir"), "read_only": True},
        {"path": "/one-file", "source": pod.subpath("sub dir/file")},
        {"path": "/emptied", "source": pod.subpath("emptied")},
    )
    second = pod.container({"path": "/slave-ro", "propagation": "slave", "read_only": True})
    neighbour = node.pod(pod.bucket).publish().container()
    bystander = node.pod(volume="other").publish().container()
    containers = (first, second, neighbour)
    before = [shape(container.mounts()) for container in containers], bystander.mounts()
    on_host = shape(m for m in node.mounts() if "/pods/" in m.path)
    (pod.target / "emptied").rmdir()

    for round_ in range(2):
        pod.kill_daemon()
        for path in ("data/sub dir/file", "ro/sub dir/file", "sub/file", "one-file"):
            assert (first.root / path).read_text() == "inside"
        assert (first.root / "follows host/sub dir/file").read_text() == "inside"
        assert (neighbour.root / "data/sub dir/file").read_text() == "inside"
        for read_only in (first.root / "ro", first.root / "sub", second.root / "slave-ro"):
            with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
                (read_only / "new").write_text("no")
        (first.root / f"emptied/{round_}").write_text("again")
        assert minio.get(pod.bucket, f"emptied/{round_}") == b"again"
        assert ([shape(c.mounts()) for c in containers], bystander.mounts()) == before
        assert shape(m for m in node.mounts() if "/pods/" in m.path) == on_host
        assert not read_root(first).shared
    assert os.statvfs(first.root / "data").f_flag & (os.ST_NOSUID | os.ST_NODEV) == 6
    assert node.metric("s3_heal_duration_seconds_count") == 2
    assert node.metric("s3_daemon_restarts_total", volume="data") == 2
    assert not pod.condition().abnormal


def read_root(container):
    return next(m for m in read_mountinfo(container.process.pid) if m.path == "/")


@KERNELS
def test_through_twenty_crashes_no_write_lands_on_local_disk_and_mounts_stay_few(node, minio, env):
    node.start(env=env)
    pod = node.pod().publish()
    steady = pod.container()
    acknowledged, done = [], threading.Event()

    def write(folder, prefix):
        for number in range(10**9):
            if done.is_set():
                return
            try:
                (folder / f"{prefix}{number}").write_text("x")
                acknowledged.append(f"{prefix}{number}")
            except OSError:
                time.sleep(0.001)

    with ThreadPoolExecutor() as threads:
        writers = [
            threads.submit(write, steady.root / "data", "container-"),
            threads.submit(write, pod.target, "host-"),
        ]
        try:
            for _ in range(20):
                restarted = pod.container()
                pod.kill_daemon()
                assert (restarted.root / "data").is_dir()
                pod.containers.pop().stop()
        finally:
            done.set()
        for writer in writers:
            writer.result()
    assert acknowledged
    assert set(acknowledged) <= set(minio.objects(pod.bucket))
    assert len(steady.mounts()) == 1
    until(lambda: len(sources(node)) == 1, "dead sources to go")
    assert len(node.mounts()) == 4  # state, log, source, target
    pod.unpublish()  # It fails if a file is under the mount.
    assert node.leftovers() == []


def test_a_container_that_was_being_created_during_the_heal_is_healed_after_it(node):
    node.start()
    pod = node.pod().publish()
    late = pod.container({"read_only": True}, pause_before_pivot=True)
    pod.kill_daemon()
    late.resume()
    until(lambda: os.listdir(late.root / "data") == [], "the late container to read")
    assert [mount.read_only for mount in late.mounts()] == [True]


def test_a_mount_that_cannot_be_healed_names_its_pod_and_spoils_no_other(node):
    node.start()
    nested = node.pod().publish()
    plain = node.pod(nested.bucket).publish().container()
    stuck = nested.container({}, {"path": "/data/config", "source": str(node.kubelet / "plugins")})
    nested.kill_daemon()
    assert os.listdir(plain.root / "data") == ["config"]
    [finding] = until(lambda: node.findings("PodNeedsRestart"))
    assert finding["pod"]["name"] == nested.name
    assert "another mount is inside it" in finding["evidence"]
    assert len(stuck.mounts()) == 2
    assert nested.condition().abnormal
    nested.stop_containers()
    until(lambda: not node.findings("PodNeedsRestart") and len(sources(node)) == 1)


def test_a_container_that_the_healer_may_not_enter_needs_a_restart(node):
    node.start(env={"FAULT_DENY_CONTAINERS": "1"})
    pod = node.pod().publish()
    pod.container()
    pod.kill_daemon()
    [finding] = until(lambda: node.findings("PodNeedsRestart"))
    assert "/data: Permission denied" in finding["evidence"]
    assert os.listdir(pod.target) == []


def test_a_subpath_that_waits_for_the_store_holds_up_no_other_mount(node, minio):
    node.start()
    slow = node.pod().publish()
    (slow.target / "sub").mkdir()
    waiting = slow.container({"source": slow.subpath("sub")})
    plain = node.pod(slow.bucket).publish().container()
    dead = plain.mounts()[0].device
    minio.process.signal(signal.SIGSTOP)
    try:
        os.kill(slow.daemon["pid"], signal.SIGKILL)
        until(lambda: [m.device != dead for m in plain.mounts()] == [True], "the plain mount")
        # Holding a container's namespace would keep its disks mounted after it has gone.
        [healer] = Cgroups(None).pids(node.layout.helper_cgroup)
        own = os.readlink("/proc/self/ns/mnt")
        until(lambda: {name for name in descriptors(healer) if name.startswith("mnt:")} == {own})
        assert waiting.mounts()[0].device == dead
    finally:
        minio.process.signal(signal.SIGCONT)
    until(lambda: os.listdir(waiting.root / "data") == [], "the subPath")


def descriptors(pid):
    return [os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()]


def test_the_heal_follows_no_symlink_of_the_container(node):
    node.start()
    pod = node.pod().publish()
    container = pod.container({"path": "/a/data"})
    # The mount moves with its parent, and the old path now leads to the node's own target.
    (container.root / "a").rename(container.root / "b")
    (container.root / "a").symlink_to(pod.target.parent)
    pod.kill_daemon()
    assert [mount.path for mount in container.mounts()] == ["/b/data"]
    assert os.listdir(container.root / "b/data") == []


def test_a_swap_that_was_cut_short_is_finished(node):
    node.start()
    pod = node.pod().publish()
    container = pod.container()
    pid = pod.daemon["pid"]
    node.stop()
    os.kill(pid, signal.SIGKILL)
    # An earlier heal put a mount beneath the target, and its daemon has died since.
    script = f"""if True:
        import os
        from agent.host import mounts
        from agent.host.namespace import Namespace
        home, top = Namespace("self"), os.open({str(pod.target)!r}, os.O_PATH)
        table = {{mount.id: mount for mount in home.mounts()}}
        mount = table[mounts.mount_id(top)]
        tree = mounts.clone(top, read_only=False, propagation=mounts.PRIVATE)
        home.put_beneath(tree, top, mount, table[mount.parent])
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=REPO)
    assert [mount.path for mount in node.mounts()].count(str(pod.target)) == 2
    node.start()
    until(lambda: os.listdir(container.root / "data") == [], "the heal at start-up")
    assert [mount.path for mount in node.mounts()].count(str(pod.target)) == 1
    assert "while no agent was running" in node.logs()


def test_a_stopped_or_disconnected_daemon_is_replaced(node):
    node.start("--mount-probe-interval=300ms")
    pod = node.pod().publish()
    data, pid = pod.container().root / "data", pod.daemon["pid"]
    pod.kill_daemon(signal.SIGSTOP)
    assert os.listdir(data) == []
    assert not is_running(pid)
    assert "was stopped by a signal" in node.logs()

    # A forced unmount aborts the connection, even when it then fails.
    with pytest.raises(OSError, match="busy"), mounts.closing(os.open(pod.target, os.O_PATH)):
        mounts.linux.umount(str(pod.target), mounts.linux.MNT_FORCE)
    until(lambda: pod.daemon["restarts"] == 2 and os.listdir(data) == [])

    os.kill(pod.daemon["pid"], signal.SIGSTOP)
    pod.unpublish()
    assert node.leftovers() == []


def test_a_stalled_store_kills_nothing_and_its_uploads_finish(node, minio):
    node.start("--mount-probe-interval=200ms")
    pod = node.pod().publish()
    leaving = node.pod(pod.bucket).publish()
    pid = pod.daemon["pid"]
    with ThreadPoolExecutor(32) as threads:
        minio.process.signal(signal.SIGSTOP)
        try:
            writes = [threads.submit((pod.target / str(n)).write_text, "x") for n in range(32)]
            time.sleep(2)
            assert not any(write.done() for write in writes)
            assert node.http("/healthz")[0] == 200
            pod.publish()
            leaving.unpublish()
        finally:
            minio.process.signal(signal.SIGCONT)
        assert [write.result() for write in writes] == [1] * 32
    assert len(minio.objects(pod.bucket)) == 32
    assert pod.daemon["pid"] == pid


class Freezer:
    """A frozen daemon is not stopped but answers nothing, like mount-s3 with every thread busy."""

    def __init__(self, daemon_id):
        top = Path("/sys/fs/cgroup")
        v1 = top / "freezer/csi-node-agent" / daemon_id / "freezer.state"
        self.file = v1 if v1.exists() else top / "csi-node-agent" / daemon_id / "cgroup.freeze"
        self.states = ("FROZEN", "THAWED") if v1.exists() else ("1", "0")

    def __enter__(self):
        self.file.write_text(self.states[0])

    def __exit__(self, *_):
        if self.file.exists():
            self.file.write_text(self.states[1])


def test_a_daemon_that_does_not_answer_is_reported_and_replaced_only_on_request(node):
    node.start("--mount-probe-interval=200ms")
    pod, other = node.pod().publish(), node.pod(volume="other").publish()
    leaving = node.pod(pod.bucket).publish()
    daemon = pod.daemon
    tasks = Path(f"/proc/{node.process.pid}/task")
    with Freezer(daemon["id"]):
        until(lambda: pod.daemon["state"] == "unresponsive")
        threads = len(os.listdir(tasks))
        time.sleep(2)
        assert len(os.listdir(tasks)) <= threads + 4
        assert pod.condition().abnormal
        assert node.findings("MountUnresponsive")
        until(lambda: not other.condition().abnormal)
        leaving.unpublish()
    until(lambda: pod.daemon["state"] == "running" and not node.findings("MountUnresponsive"))
    assert pod.daemon["pid"] == daemon["pid"]

    other.unpublish()
    node.restart("--mount-probe-interval=200ms", "--mount-replace-after=2s")
    status = Path(f"/proc/{daemon['pid']}/status")
    with Freezer(daemon["id"]):  # On cgroup v1 the signal waits for the thaw.
        until(
            lambda: (
                not is_running(daemon["pid"]) or "ShdPnd:\t0000000000000100" in status.read_text()
            )
        )
    until(lambda: pod.daemon["restarts"] == 1 and os.listdir(pod.target) == [])
    assert "--mount-replace-after" in node.logs()


def test_a_crash_loop_backs_off_is_reported_and_still_unpublishes(node):
    node.start("--mount-max-backoff=1h")
    pod = node.pod().publish()
    [program] = node.layout.backends.glob("*/root/**/rclone")
    program.chmod(0o444)
    os.kill(pod.daemon["pid"], signal.SIGKILL)
    [finding] = until(lambda: node.findings("MountDown"))
    assert "Permission denied" in finding["evidence"]
    assert refusal(pod.publish)[0] == "UNAVAILABLE"
    assert pod.condition().abnormal
    started = time.monotonic()
    time.sleep(2)
    attempts = node.logs().count("daemon output")
    assert 2 ** (attempts - 3) <= 1 + time.monotonic() - started
    assert len(sources(node)) <= 2
    pod.unpublish()
    assert node.leftovers() == []
    assert not node.findings("MountDown")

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

from agent.linux import mounts
from agent.linux.cgroups import Cgroups
from agent.linux.mountinfo import read_mountinfo
from hack.lab.bare_node import PROGRAM, is_running, refusal, until
from hack.lab.front import Stall
from hack.paths import REPO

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
    pod = node.pod().seed().publish()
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
                assert pod.reads_seed(restarted.root / "data")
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
    pod = node.pod().seed().publish()
    late = pod.container({"read_only": True}, pause_before_pivot=True)
    pod.kill_daemon()
    late.resume()
    until(lambda: pod.reads_seed(late.root / "data"), "the late container to read")
    assert [mount.read_only for mount in late.mounts()] == [True]


def test_a_container_that_the_healer_may_not_enter_needs_a_restart(node):
    node.start(env={"FAULT_DENY_CONTAINERS": "1"})
    pod = node.pod().seed().publish()
    pod.container()
    pod.kill_daemon()
    [finding] = until(lambda: node.findings("PodNeedsRestart"))
    assert "/data: Permission denied" in finding["evidence"]
    assert pod.reads_seed()


def test_a_subpath_that_waits_for_the_store_holds_up_no_other_mount_and_no_unpublish(node, minio):
    node.start("--mount-timeout=10m")
    bucket = minio.bucket()
    minio.put(bucket, "sub/seed", bucket)
    # mount-s3 must be let through as it starts. rclone asks nothing then, and lists the root later.
    with Stall(minio, b"sub" if PROGRAM == "mount-s3" else b"") as store:
        slow, leaving, plain = (node.pod(bucket, store.option).publish() for _ in range(3))
        waiting = slow.container({"source": slow.subpath("sub")})
        leaving.container({"source": leaving.subpath("sub")})
        container = plain.container()
        dead = container.mounts()[0].device
        store.flowing.clear()
        os.kill(slow.daemon["pid"], signal.SIGKILL)
        until(lambda: [m.device != dead for m in container.mounts()] == [True], "the plain mount")
        # Holding a container's namespace would keep its disks mounted after it has gone.
        [healer] = healers(node)
        own = os.readlink("/proc/self/ns/mnt")
        until(lambda: {name for name in descriptors(healer) if name.startswith("mnt:")} == {own})
        leaving.unpublish()
        assert plain.daemon["restarts"] == 0
        node.restart("--mount-timeout=500ms")  # From now on, each pass runs out of time.
        until(lambda: node.findings("PodNeedsRestart") or set(healers(node)) - {healer})
        time.sleep(3)
        assert len(set(healers(node)) - {healer}) <= 1
        assert waiting.mounts()[0].device == dead
        store.flowing.set()
        node.restart("--mount-timeout=10m")
        until(lambda: slow.reads_seed(waiting.root / "data"), "the subPath")


def test_the_last_unpublish_does_not_wait_for_a_heal_that_waits_for_the_store(node, minio):
    node.start("--mount-timeout=10m")
    with Stall(minio, b"list-type") as store:
        pod = node.pod(None, store.option).publish()
        store.flowing.clear()
        os.kill(pod.daemon["pid"], signal.SIGKILL)
        # rclone starts without asking the store.
        until(lambda: store.held or pod.daemon["restarts"], "the new daemon's first request")
        pod.unpublish()
        assert node.leftovers() == []


def healers(node):
    def listed():
        pids = Cgroups(None).pids(node.layout.helper_cgroup)
        return [[pid for pid in pids if b"prober" not in Path(f"/proc/{pid}/cmdline").read_bytes()]]

    return until(listed)[0]  # Again, if one exits meanwhile.


@pytest.mark.parametrize(("fault", "words"), [("eio", "Input/output error"), ("dies", "helper")])
def test_a_probe_that_fails_is_not_counted_as_fine(node, fault, words):
    node.start("--mount-probe-interval=200ms", env={"FAULT_PROBE": fault})
    pod = node.pod().publish()
    [finding] = until(lambda: node.findings("MountNotChecked"))
    assert "could not check" in finding["evidence"]
    assert words in finding["evidence"]
    assert pod.daemon["restarts"] == 0


def test_a_heal_that_raises_after_the_swap_leaves_the_daemon_running(node):
    node.start(env={"FAULT_FINISH_RAISES": "1"})
    pod = node.pod().seed().publish()
    pod.kill_daemon()
    until(lambda: "an injected fault" in node.logs())
    assert pod.daemon["state"] == "running"
    assert pod.reads_seed()
    node.log.write_text("")  # The traceback was expected.


def descriptors(pid):
    return [os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()]


def test_the_heal_follows_no_symlink_of_the_container(node):
    node.start()
    pod = node.pod().seed().publish()
    container = pod.container({"path": "/a/data"})
    # The mount moves with its parent, and the old path now leads to the node's own target.
    (container.root / "a").rename(container.root / "b")
    (container.root / "a").symlink_to(pod.target.parent)
    pod.kill_daemon()
    assert [mount.path for mount in container.mounts()] == ["/b/data"]
    assert pod.reads_seed(container.root / "b/data")


def test_a_swap_that_was_cut_short_is_finished(node):
    node.start()
    pod = node.pod().seed().publish()
    container = pod.container()
    pid = pod.daemon["pid"]
    node.stop()
    os.kill(pid, signal.SIGKILL)
    # An earlier heal put a mount beneath the target, and its daemon has died since.
    script = f"""if True:
        import os
        from agent.linux import mounts
        from agent.helpers.healer.namespace import Namespace
        home, top = Namespace("self"), os.open({str(pod.target)!r}, os.O_PATH)
        table = {{mount.id: mount for mount in home.mounts()}}
        mount = table[mounts.mount_id(top)]
        tree = mounts.clone(top, read_only=False, propagation=mounts.PRIVATE)
        home.put_beneath(tree, top, mount, table[mount.parent])
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=REPO)
    assert [mount.path for mount in node.mounts()].count(str(pod.target)) == 2
    node.start()
    until(lambda: pod.reads_seed(container.root / "data"), "the heal at start-up")
    assert [mount.path for mount in node.mounts()].count(str(pod.target)) == 1
    assert "while no agent was running" in node.logs()


def test_a_stopped_or_disconnected_daemon_is_replaced(node):
    node.start("--mount-probe-interval=300ms")
    pod = node.pod(read_only=True).seed().publish()
    data, pid = pod.container().root / "data", pod.daemon["pid"]
    pod.kill_daemon(signal.SIGSTOP)
    assert pod.reads_seed(data)
    assert not is_running(pid)
    assert "was stopped by a signal" in node.logs()

    # A forced unmount aborts the connection, even when it then fails.
    with pytest.raises(OSError, match="busy"), mounts.closing(os.open(pod.target, os.O_PATH)):
        mounts.linux.umount(str(pod.target), mounts.linux.MNT_FORCE)
    until(lambda: pod.daemon["restarts"] == 2 and pod.reads_seed(data))

    os.kill(pod.daemon["pid"], signal.SIGSTOP)
    pod.unpublish()
    assert node.leftovers() == []


def test_a_stalled_store_kills_nothing_and_its_uploads_finish(node, minio):
    node.start("--mount-probe-interval=200ms")
    pod = node.pod().seed().publish()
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
    assert len(minio.objects(pod.bucket)) == 32 + 1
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
    pod, other = node.pod().seed().publish(), node.pod(volume="other").publish()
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
    until(lambda: pod.daemon["restarts"] == 1 and pod.reads_seed())
    assert "--mount-replace-after" in node.logs()


def test_a_crash_loop_backs_off_is_reported_and_still_unpublishes(node):
    node.start("--mount-max-backoff=1h")
    pod = node.pod().seed().publish()
    [program] = node.layout.backends.glob(f"*/root/**/{PROGRAM}")
    program.chmod(0o444)
    os.kill(pod.daemon["pid"], signal.SIGKILL)
    [finding] = until(lambda: node.findings("MountDown"))
    assert "Permission denied" in finding["evidence"]
    assert refusal(pod.publish)[0] == "UNAVAILABLE"
    assert pod.condition().abnormal
    started = time.monotonic()
    time.sleep(2)
    attempts = node.logs().count('line="Error: the launcher failed')
    assert 2**-2 <= 2 ** (attempts - 3) <= 1 + time.monotonic() - started
    assert len(sources(node)) <= 2
    pod.unpublish()
    assert node.leftovers() == []
    assert not node.findings("MountDown")

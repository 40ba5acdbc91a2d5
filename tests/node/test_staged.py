"""A staged volume's closed files reach the bucket, whatever happens to its daemon and its pod."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from agent.helpers.stagedfs import BARRIER
from agent.linux import mounts
from agent.linux.files import remove_tree
from agent.s3.uninstall import InUse, remove_everything
from hack.lab.bare_node import DRIVER, until, with_keys
from tests.support.loop_disk import make_image, mount_disk
from tests.support.staged import lose_all_but_the_disk, objects_in, staged, wait_for_uploads


class Outage:
    """A bucket, and an agent's keys that it takes no upload from until `end`."""

    def __init__(self, minio):
        self._minio, self.bucket = minio, minio.bucket()
        keys = minio.user(self.bucket, self.bucket, read_only=True)
        self.env = {"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key}

    def end(self):
        self._minio.policy(self.bucket, self.bucket)


@pytest.fixture
def outage(minio):
    return Outage(minio)


@pytest.fixture
def threads(node):
    threads = ThreadPoolExecutor()
    yield threads
    threads.shutdown(wait=False)


def cli(node, *arguments):
    command = [sys.executable, "-m", "agent", *arguments, f"--control-socket={node.control}"]
    return subprocess.run(command, capture_output=True, text=True)


def leave(pod):
    """Unpublish, and ask again as kubelet does."""
    until(lambda: pod.unpublish() is None, "the pod to go", ignore=grpc.RpcError, interval=0.2)


def pending(node):
    return node.status()["s3"]["staged"]


def test_closed_files_outlast_crashes_and_a_replacement_in_an_outage(node, minio, outage):
    bucket = outage.bucket
    minio.put(bucket, "old", "oooo")
    pod = staged(node.start(env=outage.env), bucket).publish()
    (pod.target / "folder").mkdir()
    folder = os.open(pod.target / "folder", os.O_RDONLY)
    os.symlink("../old", "link", dir_fd=folder)
    with open(pod.target / "old", "rb", buffering=0) as reader:
        (pod.target / "old").write_text("nnnn")
        assert os.fstat(reader.fileno()).st_size == 4
        unfinished = os.open(pod.target / "unfinished", os.O_RDWR | os.O_CREAT)
        os.write(unfinished, b"so far")
        assert "open for writing" in cli(node, "replace", "data").stdout
        pod.kill_daemon()
        assert reader.read() == b"nnnn"
    for call in (lambda: os.write(unfinished, b"more"), lambda: os.close(unfinished)):
        with pytest.raises(OSError, match="Stale"):
            call()

    with open(os.open("relayed", os.O_WRONLY | os.O_CREAT, dir_fd=folder), "w") as file:
        file.write(os.readlink("link", dir_fd=folder))
    os.utime("link", (1, 1), dir_fd=folder, follow_symlinks=False)  # As tar does.
    os.chown("link", 0, 0, dir_fd=folder, follow_symlinks=False)
    os.close(folder)
    pid = pod.daemon["pid"]
    node.stop()
    os.kill(pid, signal.SIGKILL)
    node.start()
    until(lambda: pod.daemon["restarts"] == 2)
    assert cli(node, "replace", "data").returncode == 0
    assert (pod.daemon["restarts"], pod.daemon["replacements"]) == (2, 1)
    assert objects_in(minio, bucket) == {"old": b"oooo"}

    outage.end()
    leave(pod)
    assert objects_in(minio, bucket) == {
        "old": b"nnnn",
        "folder/relayed": b"../old",
        "folder/link.rclonelink": b"../old",
    }
    node.wait_for_leftovers()


def test_a_relay_follows_no_symlink_that_has_taken_a_folders_place(node):
    pod = staged(node.start()).publish()
    for name in ("held", "other"):
        (pod.target / name).mkdir()
    (pod.target / "other/file").touch()
    with mounts.closing(os.open(pod.target / "held", os.O_RDONLY)) as folder:
        pod.kill_daemon()
        (pod.target / "held").rmdir()
        (pod.target / "held").symlink_to("other")
        with pytest.raises(OSError, match="symbolic links"):
            os.stat("file", dir_fd=folder)


def test_a_relay_lets_only_those_write_whom_the_daemon_would(node):
    pod = staged(node.start())
    pod.request.volume_capability.mount.volume_mount_group = "2000"
    (pod.publish().target / "file").touch()
    with mounts.closing(os.open(pod.target, os.O_RDONLY)) as folder:
        pod.kill_daemon()

        def works(script, groups):
            shell = ["sh", "-ec", script.replace("/data", f"/proc/self/fd/{folder}")]
            who = {"user": 4321, "group": 4321, "extra_groups": groups}
            return subprocess.run(shell, pass_fds=[folder], **who).returncode == 0

        for script in ("cat /data/file", "echo >/data/file", "mkdir /data/new", "rm /data/file"):
            assert (works(script, []), works(script, [2000])) == (False, True), script


def test_a_pod_stays_for_its_files_and_an_operator_can_give_them_up(node, minio, threads):
    bucket = minio.bucket()
    keys = minio.user(f"reader-{bucket}", bucket, read_only=True)
    pod, other = (with_keys(staged(node, bucket), keys) for _ in "12")
    node.start()
    (pod.publish().target / "result").write_text("12345")
    held = os.open(other.publish().target / "log", os.O_WRONLY | os.O_CREAT)
    waiting = subprocess.Popen(["cat", other.target / BARRIER])
    with pytest.raises(grpc.RpcError, match=r"'result'.*AccessDenied"):
        threads.submit(pod.unpublish).result(60)  # Or kubelet would mount it for no other pod.
    leaving = threads.submit(leave, pod)

    finding = until(lambda: node.findings("UploadsPending"))[0]
    assert "'result'" in finding["evidence"]
    assert "AccessDenied" in until(lambda: pending(node)[0]["problem"])
    assert "AccessDenied" in cli(node, "status").stdout
    assert node.metric("s3_pending_bytes", volume="data") == 5
    assert waiting.poll() is None
    waiting.terminate()
    assert waiting.wait(60) == -signal.SIGTERM

    asked = cli(node, "discard", "data")
    assert (asked.returncode, asked.stdout.split()[1::2]) == (1, ["result"])
    assert not leaving.done()
    assert "Discarded 1 file " in cli(node, "discard", "data", "--yes").stdout
    leaving.result()
    assert "Discarded 1 file " in cli(node, "discard", "data", "--yes").stdout
    for call in (lambda: os.write(held, b"1"), lambda: os.close(held)):
        with pytest.raises(OSError, match="Stale"):
            call()
    assert list(other.target.iterdir()) == []
    until(lambda: not node.findings("UploadsPending"))


def test_new_keys_are_used_under_an_open_file_which_holds_up_no_other_pod(node, minio, threads):
    bucket = minio.bucket()
    old, new = (minio.user(f"{name}-{bucket}", bucket) for name in ("old", "new"))
    node.start()
    stays, leaves = (with_keys(staged(node, bucket), old).publish() for _ in "12")
    pid = stays.daemon["pid"]
    with open(stays.target / "log", "w", buffering=1) as log:
        print("before", file=log)
        minio.mc("admin", "user", "remove", "lab", old.key_id)
        (leaves.target / "result").write_text("1")
        until(lambda: pending(node)[0]["problem"], "the store to refuse the old keys")
        leaving = threads.submit(leave, leaves)  # It has ended, and brings no new keys.
        with_keys(stays, new).publish()
        leaving.result(60)
        late = with_keys(staged(node, bucket), new).publish()
        assert (late.target / "log").read_text() == "before\n"
        assert objects_in(minio, bucket) == {"result": b"1"}
        print("after", file=log)
    wait_for_uploads(late.target)
    assert minio.get(bucket, "log") == b"before\nafter\n"
    assert [(daemon["pid"], daemon["outdated"]) for daemon in node.daemons()] == [(pid, "")]


def test_after_a_power_cut_files_go_on_with_their_own_identity_only(node, minio, outage, threads):
    buckets = [outage.bucket, minio.bucket()]
    own = minio.user(buckets[1], buckets[1], read_only=True)
    mount_disk(make_image(node.folder / "disk"), node.layout.staged.parent)
    node.start(env=outage.env)
    pods = [staged(node, buckets[0]), with_keys(staged(node, buckets[1], volume="own"), own)]
    for pod in pods:
        (pod.publish().target / "result").write_text(pod.name)
    written_so_far = shutil.copy(node.folder / "disk", node.folder / "disk-after-the-cut")
    with pytest.raises(OSError, match="No space left"):  # Its stagingSize is far more.
        (pods[0].target / "large").write_bytes(bytes(8 << 20))
    assert shutil.disk_usage(node.layout.staged).free > 0
    lose_all_but_the_disk(node)
    mount_disk(written_so_far, node.layout.staged.parent)
    stored = [file for file in node.layout.staged.rglob("*") if file.is_file()]
    assert not any(own.access_key.encode() in file.read_bytes() for file in stored)
    with pytest.raises(InUse, match="staged files are not in their bucket"):
        remove_everything(node.kubelet, DRIVER)
    remove_tree(node.kubelet / "plugins")

    node.start(env={})  # Now the driver's own keys could write to both buckets.
    leaving = [threads.submit(leave, pod) for pod in pods]
    leaving[0].result()
    assert minio.get(buckets[0], "result") == pods[0].name.encode()
    assert "only a pod brings" in until(lambda: node.findings("UploadsPending"))[0]["evidence"]
    assert not leaving[1].done()
    assert minio.objects(buckets[1]) == []

    helper = with_keys(staged(node, buckets[1], volume="own"), minio.keys).publish()
    leaving[1].result()
    assert minio.get(buckets[1], "result") == pods[1].name.encode()
    leave(helper)
    node.wait_for_leftovers(str(node.layout.staged.parent))
    mounts.detach(str(node.layout.staged.parent))

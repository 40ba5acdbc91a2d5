"""Publish and unpublish against real FUSE, daemons and MinIO."""

import errno
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent.csi.gen import csi_pb2 as pb
from agent.linux import mounts
from agent.linux.mountinfo import read_mountinfo
from hack.lab.bare_node import HIERARCHIES, is_running, refusal, until


def test_pods_with_one_key_share_a_daemon_and_the_last_leaves_nothing(node, minio):
    node.start()
    first = node.pod().publish()
    second = node.pod(first.bucket).publish()
    reader = node.pod(first.bucket, read_only=True).publish()
    (first.target / "a").write_text("hello")
    assert minio.get(first.bucket, "a") == b"hello"
    assert (second.target / "a").read_text() == (reader.target / "a").read_text() == "hello"
    with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
        (reader.target / "b").write_text("no")
    pid = first.daemon["pid"]
    assert second.daemon["pid"] == pid != reader.daemon["pid"]

    first.publish()
    assert [m.path for m in node.mounts()].count(str(first.target)) == 1
    first.unpublish()
    first.unpublish()
    assert not first.target.exists()
    assert (second.target / "a").read_text() == "hello"
    second.unpublish()
    reader.unpublish()
    assert not is_running(pid)
    assert node.leftovers() == []
    assert node.metric("csi_calls_total", method="NodeUnpublishVolume", code="OK") == 4


def test_a_daemon_has_no_privilege_and_sees_nothing_of_the_node(node, minio):
    node.kubelet.mkdir()
    mounts.mount_tmpfs(str(node.kubelet), 512 << 20)  # It is noexec, as on hardened nodes.
    node.start(env={"SOME_SECRET": "not-for-daemons"})
    one, other = node.pod().publish(), node.pod(volume="other").publish()
    proc = Path(f"/proc/{one.daemon['pid']}")
    status = dict(line.split(":\t") for line in (proc / "status").read_text().splitlines())
    assert set(status["Uid"].split()) == {"1000"}
    assert status["Groups"].strip() == ""
    assert f"Gid:\t{status['Gid']}" not in Path(f"/proc/{other.daemon['pid']}/status").read_text()
    assert {int(status[f"Cap{kind}"], 16) for kind in ("Eff", "Prm", "Bnd", "Amb")} == {0}
    assert status["NoNewPrivs"] == "1"
    assert (proc / "cgroup").read_text().count(":/csi-node-agent/") == len(HIERARCHIES)
    table = read_mountinfo(one.daemon["pid"])
    assert not [mount for mount in table if mount.fstype.startswith("fuse")]
    writable = {m.path for m in table if not m.read_only}
    assert writable <= {"/tmp", "/dev", "/sys/fs/cgroup", "/unstored"}
    visible = (proc / "environ").read_text() + (proc / "cmdline").read_text()
    assert minio.keys.access_key not in visible
    assert "not-for-daemons" not in visible
    # mount-s3 tells a writer from its children by their PIDs, so it must share their namespace.
    assert os.readlink(proc / "ns/pid") == os.readlink("/proc/1/ns/pid")
    held = [os.readlink(fd) for fd in Path(f"/proc/{node.process.pid}/fd").iterdir() if fd.exists()]
    assert held.count("/dev/fuse") == 2  # One for each daemon, so that a crash fails no call.


def test_a_failed_mount_gives_the_daemons_reason_and_leaves_nothing(node, minio):
    node.start()
    wrong_keys = node.pod()
    wrong_keys.request.secrets.update(key_id=minio.keys.key_id, access_key="very-wrong-secret")
    for pod, code, words in [
        (node.pod("no-such-bucket"), "FAILED_PRECONDITION", "does not exist"),
        (wrong_keys, "FAILED_PRECONDITION", "signature we calculated"),
        (node.pod(None, "alow-delete"), "INVALID_ARGUMENT", "allow-delete"),
    ]:
        got, message = refusal(pod.publish)
        assert (got, words in message) == (code, True), message
        assert "very-wrong-secret" not in message + node.logs()
        assert not pod.target.exists()
        assert node.leftovers() == []


def test_a_target_that_kubelet_already_knows_never_gets_a_final_code(node):
    node.start()
    pod = node.pod().seed().publish()
    pod.request.volume_capability.mount.mount_flags.append("no-such-option")
    pod.publish()  # The mount works, so a republish is OK.
    mounts.detach(str(pod.target))
    assert refusal(pod.publish)[0] == "UNAVAILABLE"
    assert pod.target.is_dir()
    del pod.request.volume_capability.mount.mount_flags[-1]
    pod.publish()
    assert pod.reads_seed()
    pod.unpublish()
    assert node.leftovers() == []


@pytest.mark.parametrize("edit", ["alow-delete", "no-sign-request"])
def test_an_edit_of_the_pv_does_not_stop_a_mounted_pods_credentials(node, minio, edit):
    node.start()
    pod = node.pod()
    pod.request.secrets.update(key_id=minio.keys.key_id, access_key=minio.keys.access_key)
    pod.publish()
    pod.request.volume_capability.mount.mount_flags.append(edit)
    pod.request.secrets["access_key"] = "the-next-key"
    pod.publish()
    keys = Path(f"/proc/{pod.daemon['pid']}/root/credentials/credentials")
    assert "the-next-key" in keys.read_text()


def test_a_copy_of_the_target_in_another_namespace_does_not_keep_the_daemon(node):
    """As a pod with a hostPath of / has."""
    node.start()
    pod = node.pod().publish()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-m", "sh", "-c", "echo; read _"], **pipes) as holder:
        holder.stdout.readline()
        pod.unpublish()
    assert "did not exit" not in node.logs()
    assert node.leftovers() == []


def test_bad_requests_are_refused_by_name(node):
    node.start()
    pod = node.pod().publish()

    def publish(**changes):
        request = pb.NodePublishVolumeRequest()
        request.CopyFrom(pod.request)
        for name in changes:
            request.ClearField(name)
        request.MergeFrom(pb.NodePublishVolumeRequest(**changes))
        return refusal(lambda: node.call("NodePublishVolume", request))

    assert publish(volume_id="") == ("INVALID_ARGUMENT", "volume_id is missing")
    for path in ("", "relative/mount", "/", f"{pod.target}/..", "/a\0b", "/a" * 3000):
        assert "target_path" in publish(target_path=path)[1]
    assert "block" in publish(volume_capability={"block": {}, "access_mode": {"mode": 5}})[1]
    assert "access mode" in publish(volume_capability={"mount": {}})[1]
    assert publish(readonly=True)[0] == publish(volume_id="another")[0] == "ALREADY_EXISTS"
    assert refusal(node.pod().condition)[0] == "NOT_FOUND"

    def stats(path):
        request = pb.NodeGetVolumeStatsRequest(volume_id="any", volume_path=path)
        return refusal(lambda: node.call("NodeGetVolumeStats", request))[0]

    assert {stats(path) for path in ("some/path", "/", "/proc", "/a" * 3000)} == {"NOT_FOUND"}
    assert stats("") == "INVALID_ARGUMENT"

    exclusive = node.pod(pod.bucket)
    exclusive.request.volume_capability.access_mode.mode = 6
    assert refusal(exclusive.publish)[0] == "FAILED_PRECONDITION"


def test_unpublish_removes_neither_local_files_nor_a_foreign_mount(node):
    node.start()
    pod = node.pod()
    pod.target.mkdir()
    (pod.target / "precious").write_text("local")
    pod.publish()
    assert "local files" in refusal(pod.unpublish)[1]
    assert (pod.target / "precious").read_text() == "local"
    assert node.leftovers() == []
    mounts.mount_tmpfs(str(pod.target), 4096)
    assert "tmpfs" in refusal(pod.unpublish)[1]
    assert mounts.mounted_device(str(pod.target))


def test_parallel_calls_start_one_daemon_and_a_slow_volume_delays_no_other(node):
    node.start()
    bucket = node.minio.bucket()
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(80) as threads:
        endpoint = f"endpoint-url=http://127.0.0.1:{silent.getsockname()[1]}"
        stuck = [node.pod(bucket, endpoint, volume="slow") for _ in range(30)]
        waiting = [threads.submit(refusal, pod.publish) for pod in stuck]
        until(node.daemons, "the slow volume's daemon")

        pods = list(threads.map(lambda pod: pod.publish(), [node.pod(bucket) for _ in range(50)]))
        assert len({pod.daemon["pid"] for pod in pods}) == 1
        list(threads.map(lambda pod: pod.unpublish(), pods))
        assert not any(call.done() for call in waiting)
        assert refusal(stuck[0].unpublish)[0] == "ABORTED"
        silent.close()
        assert {call.result()[0] for call in waiting} == {"FAILED_PRECONDITION"}
    assert node.leftovers() == []


@pytest.mark.parametrize("kind", ["symlink", "long"])
def test_an_awkward_kubelet_folder_gives_one_mount_and_leaves_none(node, kind):
    if kind == "symlink":
        (node.folder / "real place").mkdir()
        node.kubelet.symlink_to(node.folder / "real place")
    else:
        node.kubelet = node.folder / ("k" * 120)
    node.start()
    pod = node.pod().seed().publish().publish()
    assert len([mount for mount in node.mounts() if mount.path.endswith("/mount")]) == 1
    data = pod.container().root / "data"
    node.restart()
    pod.kill_daemon()
    assert pod.reads_seed(data)
    pod.unpublish()
    assert node.leftovers() == []


def test_a_subpath_bind_keeps_the_daemon_even_when_its_folder_is_deleted(node):
    node.start()
    pod = node.pod().publish()
    (pod.target / "a b").mkdir()
    pod.subpath("a b")
    (pod.target / "a b").rmdir()
    assert any(mount.deleted and mount.root == "/a b" for mount in node.mounts())
    pid = pod.daemon["pid"]
    pod.unpublish_target()
    node.restart()
    assert is_running(pid)
    pod.remove_subpaths()
    node.restart()
    node.wait_for_leftovers()
    assert not is_running(pid)

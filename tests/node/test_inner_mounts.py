"""A new mount never redirects a write or widens a right: inner mounts, and tenants' namespaces."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from agent.linux.mounts import closing
from agent.report.control import ask
from hack.lab.bare_node import BACKEND, is_running, until

# rclone forgets an idle folder, and the kernel then drops the mounts on it with no crash at all.
STEADY = ["metadata-ttl=indefinite"] if BACKEND == "rclone" else []
KERNELS = pytest.mark.parametrize(
    "env", [{}, {"FAULT_OLD_KERNEL": "1"}], ids=["this-kernel", "calls-of-linux-5.10"]
)


def shape(container, with_set_aside=False):
    table = [m for m in container.mounts() if with_set_aside or "-replaced-" not in m.path]
    return sorted((m.path, m.root, m.flags, m.shared, m.slave) for m in table)


def local(node, name):
    folder = node.folder / name
    folder.mkdir()
    (folder / "local").write_text(name)
    return folder


def replace(node):
    [result] = ask(node.control, "replace", volumes=["data"])["daemons"]
    assert (result["replaced"], result["podsLeft"]) == (True, {})


@KERNELS
@pytest.mark.parametrize("spec", [True, False], ids=["by-the-runtimes-spec", "by-the-table"])
def test_inner_mounts_are_carried_over_with_their_flags_and_no_write_strays(node, minio, env, spec):
    node.start(env=env)
    pod = node.pod(None, *STEADY).seed()
    minio.put(pod.bucket, "sub/file", "inside")
    minio.put(pod.bucket, "one-file", "")
    pod.publish()
    other = node.pod(volume="other").seed().publish()
    scratch, config = local(node, "scratch"), local(node, "config")
    container = pod.container(
        {},
        {"path": "/data/in", "source": str(scratch)},
        {"path": "/data/in/deeper", "source": str(config), "propagation": "slave"},
        {"path": "/data/etc/config", "source": str(config), "read_only": True},
        {"path": "/data/one-file", "source": str(config / "local"), "read_only": True},
        {"path": "/data/claim", "source": str(other.target)},
        {"path": "/data/itself", "source": pod.subpath("sub"), "read_only": True},
        with_spec=spec,
    )
    data, before, done = container.root / "data", shape(container), threading.Event()

    def write():
        count = 0
        while not done.wait(0.002):
            (data / f"in/{count}").write_text("private")
            count += 1
        return count

    with ThreadPoolExecutor() as threads, closing(os.open(data, os.O_PATH)) as working_directory:
        writer = threads.submit(write)
        try:
            replace(node)
            os.close(os.open("in/relative", os.O_CREAT | os.O_WRONLY, dir_fd=working_directory))
            for change in (pod.kill_daemon, lambda: replace(node), other.kill_daemon):
                change()
                assert pod.reads_seed(data)
                assert other.reads_seed(data / "claim")
                for path in ("in/deeper/local", "etc/config/local", "one-file"):
                    assert (data / path).read_text() == "config"
                assert (data / "itself/file").read_text() == "inside"
                assert shape(container) == before
        finally:
            done.set()
        assert writer.result() + len(("local", "relative", "deeper")) == len(os.listdir(scratch))
    assert [
        key for key in minio.objects(pod.bucket) if key.startswith("in/") and key[-1] != "/"
    ] == []
    assert not node.findings("PodNeedsRestart")
    pod.unpublish()
    other.unpublish()
    assert node.leftovers() == []


UNMOUNT = """
import os, sys
from agent.linux import syscalls as linux
linux.setns(os.open(f"/proc/{sys.argv[1]}/ns/mnt", os.O_RDONLY))
linux.umount("/data/in", linux.MNT_DETACH)
"""


def crash_with_no_agent(node, pod, container):
    pid = pod.daemon["pid"]
    node.stop()
    if BACKEND == "rclone":  # On its dead mount, a call fails before the kernel looks the name up.
        subprocess.run([sys.executable, "-c", UNMOUNT, str(container.process.pid)], check=True)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_running(pid))

    def inner_mount_has_vanished():
        with suppress(OSError):
            (container.root / "data/in/local").read_text()
        return "/data/in" not in {mount.path for mount in container.mounts()}

    until(inner_mount_has_vanished)
    node.start()


def test_an_inner_mount_that_vanished_while_no_agent_ran_comes_back(node, minio):
    node.start()
    pod, scratch = node.pod(None, *STEADY).seed().publish(), local(node, "scratch")
    # The runtime was asked for a path that a symlink in the image leads elsewhere.
    mounts = (
        {"asked": "/var/data"},
        {"path": "/data/in", "asked": "/var/data/in", "source": str(scratch)},
    )
    container = pod.container(*mounts, with_spec=True)
    crash_with_no_agent(node, pod, container)
    until(lambda: pod.reads_seed(container.root / "data"))
    (container.root / "data/in/new").write_text("private")
    assert (scratch / "new").read_text() == "private"


def test_one_that_cannot_come_back_keeps_the_outer_mount_failing(node, minio):
    node.start()
    pod, scratch = node.pod(None, *STEADY).seed().publish(), local(node, "scratch")
    plain = node.pod(pod.bucket, *STEADY).publish().container()
    container = pod.container({}, {"path": "/data/in", "source": str(scratch)})
    pod.kill_daemon()  # With no spec to read, the agent knows only what it has seen.
    crash_with_no_agent(node, pod, container)
    [finding] = until(lambda: node.findings("PodNeedsRestart"))
    assert finding["pod"]["name"] == pod.name
    assert "another mount is inside it, /data/in, which has vanished" in finding["evidence"]
    with pytest.raises(OSError, match=os.strerror(errno.ENOTCONN)):
        (container.root / "data/in/new").write_text("private")
    assert pod.condition().abnormal
    assert pod.reads_seed(plain.root / "data")
    pod.stop_containers()
    until(lambda: not node.findings("PodNeedsRestart"))


def test_a_relay_leads_to_an_inner_mount_and_never_writes_beneath_it(node, minio):
    node.start()
    pod, scratch = node.pod(None, *STEADY).seed().publish(), local(node, "scratch")
    container = pod.container({}, {"path": "/data/in", "source": str(scratch)})
    before = shape(container)
    with (
        closing(os.open(container.root / "data", os.O_PATH)) as working_directory,
        closing(os.open(pod.target, os.O_PATH)) as without_the_inner_mount,
    ):
        pod.kill_daemon()
        time.sleep(1.2)  # The kernel asks about the name again.
        os.close(os.open("in/new", os.O_CREAT | os.O_WRONLY, dir_fd=working_directory))
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            os.open("in/new", os.O_CREAT | os.O_WRONLY, dir_fd=without_the_inner_mount)
    assert (scratch / "new").exists()
    assert "in/new" not in minio.objects(pod.bucket)
    until(lambda: shape(container, with_set_aside=True) == before, "the old mount to go")
    assert os.listdir(container.root) == ["data"]


TENANT = """
    mount --bind $1 $2; echo ready; read _
    mount -o remount,bind,rw $2; echo x >$2/written; rm $2/seed; cat $2/seed
"""


@pytest.mark.parametrize(("hold", "replaced"), [("1m", False), ("1m", True), ("0", False)])
def test_a_namespace_that_a_tenant_made_never_gains_a_right(node, minio, hold, replaced):
    node.start(f"--mount-hold={hold}", "--mount-drain=0")
    pod = node.pod(None, "allow-other", "dir-mode=777", "file-mode=666").seed().publish()
    pod.container()
    container = f"""
        echo 0 >{pod.cgroup}/cgroup.procs
        mount -t tmpfs tmpfs /mnt; cd /mnt; mkdir data own old
        for name in usr bin sbin lib lib64 proc; do
            if [ -e /$name ]; then mkdir $name; mount --rbind /$name $name; fi
        done
        mount --bind {pod.target} data; mount -o remount,bind,ro data
        pivot_root . old; umount -l /old
        exec setpriv --reuid=65534 --regid=65534 --clear-groups unshare -Urm sh -c "$0" - /data /own
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "-m", "sh", "-ec", container, TENANT], **pipes) as tenant:
        assert tenant.stdout.readline() == b"ready\n", tenant.stderr.read()
        old = pod.daemon["pid"]
        replace(node) if replaced else pod.kill_daemon()
        until(lambda: not is_running(old), "a relay to take over")
        if hold == "0":
            assert (
                "user namespace" in until(lambda: node.findings("PodNeedsRestart"))[0]["evidence"]
            )
        read, _ = tenant.communicate(b"\n")
    assert minio.objects(pod.bucket) == ["seed"]
    assert read.decode() == ("" if hold == "0" else pod.bucket)

"""The agent itself never destroys what a program has written, or is writing."""

import json
import mmap
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from agent.linux import mounts, writes
from agent.report.control import ask
from hack.lab import released
from hack.lab.bare_node import BACKEND, MEMORY, is_running, until, with_keys
from hack.lab.certificates import issue
from hack.lab.front import Stall
from hack.lab.readers import content
from tests.support.load import needs_mount_s3, swollen

LIMIT = "mountpointContainerResourcesLimitsMemory"


def source_of(node):
    [source] = [mount.path for mount in node.mounts() if "/source-" in mount.path]
    return source


@pytest.mark.parametrize("history", ["started", "healed", "adopted"])
def test_resetting_the_node_leaves_the_bucket_alone(node, minio, history):
    node.start(wrapper=released.wrapper("0.2.0") if history == "adopted" else ())
    pod = node.pod().seed().publish()
    if history == "healed":
        pod.kill_daemon()
    elif history == "adopted":
        node.restart()
    (pod.target / "written").write_text("by the pod")
    node.stop()
    mounts.detach(str(pod.target))
    subprocess.run(["rm", "-rf", node.kubelet / "plugins"], capture_output=True)
    assert minio.objects(pod.bucket) == ["seed", "written"]


def test_the_kernel_knows_of_every_writer_and_asking_changes_nothing(node):
    pod = node.start().pod().publish()
    source = source_of(node)
    with open(pod.target / "file", "wb"):
        assert writes.may_be_writing(source)
    until(lambda: not writes.may_be_writing(source))
    assert writes.may_be_writing(f"{source}-cannot-be-looked-at")

    assert not writes.has_writers(source, seal=True)  # As if the agent died half way through.
    node.restart()
    (pod.target / "next").write_text("writable again")


@contextmanager
def upload_after_close(pod, store):
    """A shell's redirection has been closed, and the store has not yet taken the file."""
    store.flowing.clear()
    shell = subprocess.Popen(["sh", "-c", "cat >out"], stdin=subprocess.PIPE, cwd=pod.target)
    shell.stdin.write(b"saved")
    shell.stdin.close()
    until(lambda: store.held, "the upload")
    try:
        yield
    finally:
        store.flowing.set()
    assert shell.wait() == 0
    until(lambda: pod.node.minio.get(pod.bucket, "out") == b"saved", "the object")


# mount-s3 has begun its upload by the time that it ends it, and rclone sends it in one request.
LAST_REQUEST = b"uploadId" if BACKEND == "mountpoint" else b"PUT "


@needs_mount_s3
def test_a_full_budget_kills_no_daemon_whose_upload_is_under_way(node, minio):
    node.start("--mount-budget=1Gi")
    with Stall(minio, LAST_REQUEST) as store:
        pod = node.pod(None, store.option, **{LIMIT: "1Gi"}).publish()
        pid = pod.daemon["pid"]
        with upload_after_close(pod, store), swollen(pod, 920):
            until(lambda: int(open(f"/proc/{pid}/oom_score_adj").read()), "the ranking")  # noqa: SIM115
            time.sleep(1)
            assert is_running(pid)
        with swollen(pod, 920):
            until(lambda: pod.daemon["restarts"], "the restart, now that nothing is written")


def test_a_stopped_daemon_that_has_a_writer_is_resumed(node, minio):
    pod = node.start("--mount-probe-interval=300ms").pod().publish()
    pid = pod.daemon["pid"]
    with open(pod.target / "upload", "wb", buffering=0) as upload:
        upload.write(b"half ")
        os.kill(pid, signal.SIGSTOP)
        upload.write(b"done")
    assert (minio.get(pod.bucket, "upload"), pod.daemon["pid"]) == (b"half done", pid)


def test_the_last_unpublish_lets_an_upload_end(node, minio):
    """Its writer is none of the volume's pods, as with a hostPath."""
    pod = node.start().pod().publish()
    with ThreadPoolExecutor() as threads:
        with open(pod.target / "upload", "wb", buffering=0) as upload:
            upload.write(b"half ")
            leaving = threads.submit(pod.unpublish)
            until(lambda: node.daemons()[0]["state"] == "stopping")
            upload.write(b"done")
        leaving.result()
    assert minio.get(pod.bucket, "upload") == b"half done"
    assert node.leftovers() == []


WRITER = """
import ctypes, os, sys, threading
open(sys.argv[1] + "/cgroup.procs", "w").write("0")
upload = open(sys.argv[2], "wb", buffering=0)
upload.write(b"half ")

def finish():
    print(flush=True)
    sys.stdin.read()
    upload.write(b"done")
    upload.close()
    os._exit(0)

threading.Thread(target=finish).start()
if sys.argv[3] == "main-thread-gone":
    ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.mark.parametrize("writer", ["another-pod", "main-thread-gone"])
def test_no_relay_takes_over_from_a_writer_that_descriptor_tables_hide(node, minio, writer):
    pod = node.start("--mount-drain=0").pod().seed().publish()
    home = node.pod(volume="unused") if writer == "another-pod" else pod
    home.cgroup.mkdir()
    old = pod.daemon["pid"]
    command = [sys.executable, "-c", WRITER, home.cgroup, pod.target / "upload", writer]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with open(pod.target / "seed", "rb") as reader, subprocess.Popen(command, **pipes) as process:
        process.stdout.readline()
        ask(node.control, "replace", volumes=["data"])
        time.sleep(5)  # The swap has settled, and the agent has looked at the old daemon.
        assert is_running(old)
        process.stdin.close()
        assert process.wait() == 0
        until(lambda: not is_running(old), "a relay to take over")
        assert reader.read() == pod.bucket.encode()
    assert minio.get(pod.bucket, "upload") == b"half done"


def test_a_frozen_relay_frees_its_reader(node):
    pod = node.start("--mount-probe-interval=300ms").pod(read_only=True).seed().publish()
    with mounts.closing(os.open(pod.target, os.O_PATH)) as folder, ThreadPoolExecutor() as threads:
        pod.kill_daemon()
        [relay] = pod.daemon["earlier"]
        unit = f"csi-node-agent/{pod.daemon['id']}.relay-1"
        v1 = MEMORY.path.parent / "freezer" / unit / "freezer.state"
        v1.write_text("FROZEN") if v1.exists() else (
            MEMORY.path / unit / "cgroup.freeze"
        ).write_text("1")
        threads.submit(os.listdir, f"/proc/self/fd/{folder}").exception(60)
        until(lambda: not is_running(relay["pid"]))


def test_keys_are_rotated_as_documented_under_a_mapping_and_an_upload(node, minio):
    node.start("--mount-drain=1s")
    bucket, size = minio.bucket(), 3 << 20
    old, new = (minio.user(f"{name}-{bucket}", bucket) for name in ("old", "new"))
    minio.put(bucket, "model", content("model", size))
    pod = with_keys(node.pod(bucket), old).publish()
    (pod.target / "empty").mkdir()
    assert node.metric("s3_daemons_with_old_keys") == 0
    with open(pod.target / "model", "rb") as model, mmap.mmap(model.fileno(), 0, prot=1) as mapped:
        with open(pod.target / "upload", "wb", buffering=0) as upload:
            upload.write(b"half ")
            with_keys(pod, new).publish()
            assert node.metric("s3_daemons_with_old_keys") == 1
            if BACKEND == "mountpoint":  # By itself it takes 15 minutes.
                until(lambda: pod.daemon["outdated"])
                assert pod.daemon["oldKeys"] == "it takes the new keys within 16 min"
                assert (pod.target / "empty").is_dir()
                ask(node.control, "replace", outdated=True)
            until(lambda: pod.daemon["oldKeys"] == "a replaced daemon still serves open files")
            upload.write(b"done")
        until(lambda: node.metric("s3_daemons_with_old_keys") == 0, "the old keys to be unused")
        minio.mc("admin", "user", "remove", "lab", old.key_id)
        assert os.pread(model.fileno(), size, 0) == content("model", size)  # First: no SIGBUS.
        assert mapped[:] == content("model", size)
    assert minio.get(bucket, "upload") == b"half done"
    (pod.target / "after").write_text("the new keys work")


def test_a_ca_that_leaves_a_secret_is_trusted_no_more(node, minio):
    ca = issue(node.folder / "server.crt", node.folder / "server.key", ["store"])
    pod = with_keys(node.start().pod(), minio.keys).seed()
    pod.request.secrets["ca.crt"] = ca.read_text()
    pod.publish()
    del pod.request.secrets["ca.crt"]
    pod.publish()
    until(lambda: pod.daemon["replacements"] and not pod.daemon["outdated"])
    assert "ca.crt" not in os.listdir(f"/proc/{pod.daemon['pid']}/root/credentials")
    assert pod.reads_seed()


def test_an_absurd_record_leaves_only_its_own_daemon_unmanaged(node):
    pod, other = (node.start().pod().seed().publish(), node.pod(volume="other").seed().publish())
    file = node.layout.daemon(pod.daemon["id"]).record
    node.stop()
    record = json.loads(file.read_text())
    record["recipe"]["gid"] = 2**70
    file.write_text(json.dumps(record))
    node.start()
    assert len(node.findings("MountUnmanaged")) == 1
    other.kill_daemon()
    assert (pod.reads_seed(), other.reads_seed()) == (True, True)


@pytest.mark.parametrize("log", ["flooded", "off"])
def test_an_upload_that_the_store_refuses_at_a_programs_exit_is_told(node, minio, log):
    if log == "off" and BACKEND != "mountpoint":
        pytest.skip("NOT TESTED: only mount-s3 reports its errors without a log")
    bucket = minio.bucket()
    keys = minio.user(f"user-{bucket}", bucket)
    node.start(*["--mount-probe-interval=2s"] * (log == "off"))
    pod = with_keys(node.pod(bucket, *["no-log"] * (log == "off")), keys).publish()
    shell = subprocess.Popen(
        ["sh", "-c", "exec 3>'a \"b\"'; echo; read _"],
        cwd=pod.target,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    shell.stdout.readline()
    minio.mc("admin", "user", "remove", "lab", keys.key_id)
    node.process.send_signal(signal.SIGSTOP)
    shell.communicate(b"\n")
    assert shell.returncode == 0
    if log == "flooded":
        output = node.layout.daemons.glob("*/log/output")
        with next(output).open("r+") as file:
            until(lambda: re.search("(flush|release) failed|(Flush|Release) error", file.read()))
        with open(file.name, "a") as file:
            file.write("flood\n" * 20000)
    node.process.send_signal(signal.SIGCONT)
    [finding, *_] = until(lambda: node.findings("OpenFilesLost"))
    assert (r'"a \"b\""' if log == "flooded" else "may be lost") in finding["evidence"]
    assert minio.objects(bucket) == []


def test_an_upload_that_fails_while_no_agent_runs_is_told(node, minio):
    keys = minio.user(f"user-{(bucket := minio.bucket())}", bucket)
    pod = with_keys(node.start().pod(bucket), keys).publish()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    shell = subprocess.Popen(["sh", "-c", "exec 3>out; echo; read _"], cwd=pod.target, **pipes)
    shell.stdout.readline()
    minio.mc("admin", "user", "remove", "lab", keys.key_id)
    node.stop()
    shell.communicate(b"\n")
    output = next(node.layout.daemons.glob("*/log/output"))
    failed = "(flush|release) failed|(Flush|Release) error"
    until(lambda: re.search(failed, output.read_text()), "the upload to fail")
    node.start()
    assert '"out"' in until(lambda: node.findings("OpenFilesLost"))[0]["evidence"]

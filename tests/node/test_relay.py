"""A daemon's death is invisible to readers, and never silent for a writer."""

import ctypes
import errno
import itertools
import mmap
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from agent.linux.mountinfo import read_mountinfo
from agent.linux.mounts import closing
from agent.report.control import ask
from agent.s3.recovery.remount import SETTLE_SECONDS
from hack.lab import readers
from hack.lab.bare_node import BACKEND, HIERARCHIES, is_running, until
from hack.lab.readers import Readers, content

SIZE = 3 << 20
STALE = os.strerror(errno.ESTALE)
GONE = "not connected|connection abort"


def earlier(pod, role):
    return [run["pid"] for run in pod.daemon["earlier"] if run["role"] == role]


def big(minio, pod, name="big"):
    minio.put(pod.bucket, name, content(name, SIZE))
    return content(name, SIZE)


def open_folder(path):
    return closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def opener(folder):
    return lambda name, flags: os.open(name, flags, 0o644, dir_fd=folder)


@pytest.mark.parametrize("read_only", [True, False], ids=["read-only", "writable"])
def test_six_kinds_of_reader_see_no_crash_and_the_relays_leave_nothing(node, minio, read_only):
    node.start()
    pod = node.pod(read_only=read_only)
    readers.seed(minio, pod.bucket, "sub/")
    pod.publish()
    container = pod.container({}, {"path": "/sub", "source": pod.subpath("sub")})
    pid = container.process.pid
    with Readers(pid, "/data/sub") as whole, Readers(pid, "/sub") as part:
        for crash in range(4):
            if crash == 2:
                node.restart()
            pod.kill_daemon()
            whole.wait_for_calls()
            part.wait_for_calls()
        assert whole.problems() + part.problems() == []
        until(lambda: len(earlier(pod, "relay")) == 1, "only the first relay to be needed")
        assert node.metric("s3_earlier_processes", role="relay") == 1
    until(lambda: not pod.daemon["earlier"], "the last relay to end")
    pod.unpublish()
    assert node.leftovers() == []


def test_a_relay_that_ends_with_its_daemon_is_reaped(node):
    node.start()
    pod = node.pod().publish()
    with open_folder(pod.target):
        pod.kill_daemon()
        [relay] = earlier(pod, "relay")
    pod.unpublish()
    assert not os.path.exists(f"/proc/{relay}")


def test_a_relay_has_no_more_rights_than_its_daemon(node, minio):
    node.start()
    pod = node.pod().seed().publish()
    with open_folder(pod.target) as folder:
        pod.kill_daemon()
        assert os.listdir(folder) == ["seed"]
        [pid] = earlier(pod, "relay")
        proc = Path(f"/proc/{pid}")
        status = dict(line.split(":\t") for line in (proc / "status").read_text().splitlines())
        assert set(status["Uid"].split()) == {"1000"}
        assert {int(status[f"Cap{kind}"], 16) for kind in ("Eff", "Prm", "Bnd", "Amb")} == {0}
        assert {mount.path for mount in read_mountinfo(pid)} == {"/", "/proc"}
        assert os.readlink(proc / "ns/net") != os.readlink("/proc/1/ns/net")
        assert (proc / "cgroup").read_text().count(":/csi-node-agent/") == len(HIERARCHIES)
        # Without allow-other, only root and the daemon's user may enter.
        stranger = ["cat", f"/proc/self/fd/{folder}/seed"]
        done = subprocess.run(stranger, user=2000, pass_fds=[folder], capture_output=True)
        assert b"Permission denied" in done.stderr


@pytest.mark.parametrize("entry", ["allow-other", "allow-root"])
def test_a_mapping_whose_descriptor_was_closed_lives_through_a_crash(node, minio, entry):
    node.start()
    owner = "uid=1000" if (BACKEND, entry) == ("rclone", "allow-root") else "uid=2000"
    pod = node.pod(None, entry, owner, "file-mode=600", "dir-mode=700")
    expected = big(minio, pod)
    pod.publish()
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    with closing(os.open(pod.target / "big", os.O_RDONLY)) as fd:
        address = libc.mmap(None, SIZE, mmap.PROT_READ, mmap.MAP_PRIVATE, fd, ctypes.c_long(0))
    try:
        pod.kill_daemon()
        with closing(os.open("/proc/self/mem", os.O_RDONLY)) as memory:  # EIO in place of SIGBUS.
            assert os.pread(memory, SIZE, address) == expected
    finally:
        libc.munmap(ctypes.c_void_p(address), SIZE)


@pytest.mark.parametrize("change", ["size", "time", "deleted"])
def test_an_object_that_has_changed_is_stale_and_never_mixed(node, minio, change):
    node.start()
    pod = node.pod(read_only=True)
    expected = big(minio, pod)
    pod.publish()
    with open(pod.target / "big", "rb", buffering=0) as file:
        assert file.read(10) == expected[:10]
        if change == "deleted":
            minio.s3.delete_object(Bucket=pod.bucket, Key="big")
        else:
            time.sleep(1.1 if change == "time" else 0)
            minio.put(pod.bucket, "big", b"x" * (SIZE + (change == "size")))
        pod.kill_daemon()
        with pytest.raises(OSError, match=STALE):
            os.pread(file.fileno(), 10, SIZE - 10)


@pytest.mark.parametrize("opened", ["before-the-crash", "through-the-relay"])
def test_an_overwrite_of_the_same_size_in_the_same_second_is_never_mixed(node, minio, opened):
    pod = node.start().pod(read_only=True).publish()

    def put(name, byte):
        """Returns the object's time. rclone takes that from the metadata."""
        body, metadata = byte * SIZE, {"mtime": "1700000000"}
        minio.s3.put_object(Bucket=pod.bucket, Key=name, Body=body, Metadata=metadata)
        return minio.s3.head_object(Bucket=pod.bucket, Key=name)["LastModified"]

    def read_and_overwrite():
        """An open file that has given its old bytes, or None if a second has ended meanwhile."""
        name = next(names)
        before = put(name, b"o")
        fd = os.open(name, os.O_RDONLY, dir_fd=folder)
        opened_files.callback(os.close, fd)
        assert os.read(fd, 10) == b"o" * 10
        return fd if put(name, b"n") == before else None

    names = map(str, itertools.count())
    with open_folder(pod.target) as folder, ExitStack() as opened_files:
        if opened == "through-the-relay":
            pod.kill_daemon()
        fd = until(read_and_overwrite, "two uploads within one second")
        pod.kill_daemon()
        with pytest.raises(OSError, match=STALE):
            os.pread(fd, 10, SIZE - 10)


def test_what_the_dead_daemon_took_from_a_writer_is_never_confirmed(node, minio):
    node.start()
    pod = node.pod()
    expected = big(minio, pod)
    pod.publish()
    with open(pod.target / "big", "rb", buffering=0) as reader:
        fd = os.open(pod.target / "upload", os.O_WRONLY | os.O_CREAT)
        os.write(fd, b"lost")
        pod.kill_daemon()
        for call in (lambda: os.write(fd, b"more"), lambda: os.fsync(fd), lambda: os.close(fd)):
            with pytest.raises(OSError, match=STALE):
                call()
        assert reader.read() == expected
    assert minio.get(pod.bucket, "upload") is None


def test_a_close_that_was_under_way_fails(node, minio):
    """Its descriptor has left the process's table, and a reader has the same node open."""
    node.start()
    pod = node.pod().seed().publish()
    with closing(os.open(pod.target / "seed", os.O_PATH)), ThreadPoolExecutor() as threads:
        fd = os.open(pod.target / "seed", os.O_WRONLY | os.O_TRUNC)
        os.write(fd, b"x" * len(pod.bucket))
        pid = pod.daemon["pid"]
        os.kill(pid, signal.SIGSTOP)
        until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
        close = threads.submit(os.close, fd)
        until(lambda: not os.path.lexists(f"/proc/self/fd/{fd}"))
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(OSError, match=STALE):
            close.result()
    assert minio.get(pod.bucket, "seed") == pod.bucket.encode()


def test_a_working_directory_goes_on_listing_reading_and_writing(node, minio):
    node.start()
    pod = node.pod()
    names = {f"{number:04}-{'n' * 200}" for number in range(200)}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: minio.put(pod.bucket, f"a/b/{name}", "x"), names))
    minio.put(pod.bucket, "a/above", "above")
    pod.publish()
    (pod.target / "empty").mkdir()
    with (
        open_folder(pod.target / "a/b") as folder,
        open_folder(pod.target / "empty") as empty,
    ):
        pod.kill_daemon()
        assert sorted(os.listdir(folder)) == sorted(names)
        with open("../above", opener=opener(folder)) as file:
            assert file.read() == "above"
        for text in ("first", "the second"):
            with open("new", "w", opener=opener(folder)) as file:
                file.write(text)
            assert minio.get(pod.bucket, "a/b/new") == text.encode()
            with open("new", opener=opener(folder)) as file:
                assert file.read() == text
        os.mkdir("made", dir_fd=empty)
        with open("made/file", "wb", buffering=0, opener=opener(empty)) as file:
            file.write(b"a" * SIZE)
            file.write(b"b")
        assert minio.get(pod.bucket, "empty/made/file") == b"a" * SIZE + b"b"
        os.unlink("new", dir_fd=folder)
        assert minio.get(pod.bucket, "a/b/new") is None
        with pytest.raises(FileNotFoundError):
            os.stat("new", dir_fd=folder)


def test_a_listing_that_is_under_way_never_skips_a_name(node, minio):
    pod = node.start("--mount-drain=100ms").pod()
    names = [f"{number:04}-{'n' * 200}" for number in range(400)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: minio.put(pod.bucket, name, "x"), names))
    pod.publish()

    def begin(listing):
        """As a program does that deletes each file once it has dealt with it."""
        os.unlink(next(listing).path)

    with os.scandir(pod.target) as listing:
        begin(listing)
        ask(node.control, "replace", all=True)
        time.sleep(SETTLE_SECONDS + 2)  # By then a relay would have taken over.
        assert [entry.name for entry in listing] == names[1:]
    with os.scandir(pod.target) as listing:
        begin(listing)
        pod.kill_daemon()
        with pytest.raises(OSError, match=STALE):
            list(listing)


def test_callers_fail_once_a_heal_has_taken_longer_than_the_hold(node, minio):
    node.start("--mount-hold=1s", "--mount-max-backoff=200ms")
    pod = node.pod()
    big(minio, pod)
    pod.publish()
    [program] = node.layout.backends.glob(f"*/root/**/{os.path.basename(program_of(pod))}")
    with closing(os.open(pod.target / "big", os.O_PATH)):
        program.chmod(0o444)
        os.kill(pod.daemon["pid"], signal.SIGKILL)
        until(lambda: pod.daemon["state"] == "down")
        with pytest.raises(OSError, match=GONE):
            (pod.target / "big").read_bytes()
        program.chmod(0o555)
        until(lambda: len((pod.target / "big").read_bytes()) == SIZE)
        assert pod.daemon["earlier"] == []


def program_of(pod):
    return os.readlink(f"/proc/{pod.daemon['pid']}/exe")


def test_the_death_of_a_frozen_agent_or_of_a_relay_frees_its_callers(node, minio):
    node.start()
    pod = node.pod(read_only=True)
    big(minio, pod)
    pod.publish()
    fd = os.open(pod.target / "big", os.O_RDONLY)
    pod.kill_daemon()
    [relay] = earlier(pod, "relay")
    with ThreadPoolExecutor() as threads:
        os.kill(relay, signal.SIGSTOP)  # The agent kills a stopped one.
        with pytest.raises(OSError, match=GONE):
            threads.submit(os.read, fd, 10).result(60)
        with suppress(OSError):
            os.close(fd)

        pid = pod.daemon["pid"]
        node.process.send_signal(signal.SIGSTOP)
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_running(pid))
        waiting = threads.submit((pod.target / "big").read_bytes)
        time.sleep(0.3)
        assert not waiting.done()
        node.stop()  # As kubelet does when the liveness probe fails.
        with pytest.raises(OSError, match=GONE):
            waiting.result(60)


def test_a_relay_waits_out_a_crash_between_two_agents(node, minio):
    node.start("--mount-hold=5m")
    pod = node.pod(read_only=True)
    expected = big(minio, pod)
    pod.publish()
    with open(pod.target / "big", "rb", buffering=0) as file, ThreadPoolExecutor() as threads:
        pod.kill_daemon()
        pid = pod.daemon["pid"]
        node.stop()
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_running(pid))
        reading = threads.submit(file.read)
        node.start()
        assert reading.result(60) == expected


def test_before_linux_6_9_a_taken_request_fails_or_is_retried_and_the_rest_go_on(node, minio):
    node.start(env={"FAULT_OLD_KERNEL": "1"})
    pod = node.pod(read_only=True).seed()
    expected = big(minio, pod)
    minio.put(pod.bucket, "folder/file", "found")
    pod.publish()
    with open(pod.target / "big", "rb", buffering=0) as file, ThreadPoolExecutor() as threads:
        pid = pod.daemon["pid"]
        minio.process.signal(signal.SIGSTOP)
        try:
            taken = threads.submit((pod.target / "folder/file").read_text)
            time.sleep(0.5)
            os.kill(pid, signal.SIGKILL)
            until(lambda: not is_running(pid))
        finally:
            minio.process.signal(signal.SIGCONT)
        assert taken.result(60) == "found"
        assert file.read() == expected

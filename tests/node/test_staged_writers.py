"""A program that writes to a staged volume goes on through a crash of its daemon."""

import os
import random
import signal
import subprocess
import threading
import time

import pytest

from agent.base.units import MIB
from hack.lab.bare_node import until
from hack.lab.event_sink import EventSink
from hack.lab.front import Front
from tests.support.staged import objects_in, staged, wait_for_uploads

LARGE = random.Random(0).randbytes(3 * MIB)


def relays(pod):
    return [each["pid"] for each in pod.daemon["earlier"] if each["role"] == "relay"]


def test_each_kind_of_writer_goes_on_through_two_crashes(node, minio):
    bucket = minio.bucket()
    for name in ("replaced", "appended", "extended"):
        minio.put(bucket, name, "old")
    with EventSink(node) as sink:
        pod = staged(node.start(), bucket).publish()
        modes = {"new": "wb", "exclusive": "xb", "large": "w+b", "replaced": "wb", "synced": "wb"}
        modes |= {"appended": "ab", "temporary": "wb", "empty": "wb"}
        files = {name: open(pod.target / name, mode, 0) for name, mode in modes.items()}  # noqa: SIM115
        empty, second = files.pop("empty"), open(pod.target / "appended", "ab", 0)  # noqa: SIM115
        files["large"].write(LARGE)
        files["synced"].write(b"0")
        os.fsync(files["synced"].fileno())
        os.chmod(files["new"].fileno(), 0o750)
        (pod.target / "temporary").rename(pod.target / "extended")
        for step in (b"1", b"2"):
            for file in files.values():
                file.write(step)
            pod.kill_daemon()
            assert (pod.target / "new").read_bytes().endswith(step)
            assert minio.get(bucket, "replaced") == b"old"
        second.write(b"+")
        assert os.pread(files["large"].fileno(), 4, len(LARGE) - 2) == LARGE[-2:] + b"12"
        for file in files.values():
            file.write(b"3")
            assert os.fstat(file.fileno()).st_size >= 3
            file.close()
        for file in (empty, second):
            file.close()
        until(lambda: not relays(pod), "the relays to end")
        wait_for_uploads(pod.target)
        wanted = dict.fromkeys(("new", "exclusive", "replaced", "extended"), b"123")
        wanted |= {"large": LARGE + b"123", "synced": b"0123", "appended": b"old12+3", "empty": b""}
        assert objects_in(minio, bucket) == wanted
        assert (pod.target / "new").stat().st_mode & 0o777 == 0o750
        until(lambda: any(event["reason"] == "MountHealed" for event in sink.events))
        assert "OpenFilesLost" not in {event["reason"] for event in sink.events}


def test_busy_writers_lose_and_repeat_no_byte_wherever_the_crash_comes(node, minio):
    pod = staged(node.start()).publish()
    done, written, failed = threading.Event(), {}, {}

    def write(name, mode):
        chance, written[name] = random.Random(name), bytearray()
        try:
            with open(pod.target / name, mode, 0) as file:
                while not done.is_set():
                    file.write(data := chance.randbytes(chance.randrange(1, 300)))
                    written[name] += data
                    if "synced" in name and not chance.randrange(200):
                        os.fsync(file.fileno())
        except OSError as error:
            failed[name] = error

    kinds = [("log", "ab"), ("file", "wb"), ("synced log", "ab"), ("synced file", "wb")]
    threads = [threading.Thread(target=write, args=kind) for kind in kinds]
    for thread in threads:
        thread.start()
    for _ in range(3):
        sizes = {name: len(data) for name, data in written.items()}
        until(lambda: all(n in failed or len(written[n]) > sizes.get(n, 0) + 2000 for n in written))  # noqa: B023
        pod.kill_daemon()
    done.set()
    for thread in threads:
        thread.join()
    wait_for_uploads(pod.target)
    found = objects_in(minio, pod.bucket)
    assert all("synced" in name for name in failed), "only a crash within an fsync may fail"
    for name, data in written.items():
        assert data.startswith(found.get(name, b"")) if name in failed else found[name] == data


def test_a_close_that_waits_for_its_upload_still_waits_after_a_crash(node, minio):
    with Front(minio) as store:
        pod = staged(node.start(), None, store.option, sandbox=False).publish()
        with store.refuse(503, "SlowDown", kind="PUT") as refusal:
            writer = subprocess.Popen(["dd", "if=/dev/zero", f"of={pod.target}/file", "count=1"])
            until(lambda: refusal.caught)
            pod.kill_daemon()
            time.sleep(1)
            assert writer.poll() is None
        assert writer.wait(60) == 0
        assert minio.get(pod.bucket, "file") == bytes(512)


@pytest.mark.parametrize("crashes", [1, 2])
def test_a_killed_relay_leaves_no_half_of_a_file(node, minio, crashes):
    minio.put(bucket := minio.bucket(), "model", "whole")
    pod = staged(node.start(), bucket).publish()
    time_before = (pod.target / "model").stat().st_mtime
    fds = [os.open(pod.target / n, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) for n in ("model", "new")]
    for _ in range(crashes):
        pod.kill_daemon()
        for fd in fds:
            os.write(fd, b"half")
    os.kill(relays(pod)[0], signal.SIGKILL)
    for fd in fds:
        with pytest.raises(OSError, match=r"not connected|abort"):
            os.close(fd)
    until(lambda: os.listdir(pod.target) == ["model"])
    wait_for_uploads(pod.target)
    assert objects_in(minio, bucket) == {"model": b"whole"}
    until(lambda: (pod.target / "model").read_bytes() == b"whole")
    assert int((pod.target / "model").stat().st_mtime) == int(time_before)


def test_a_writer_does_not_go_on_in_another_version_or_in_a_deleted_file(node, minio):
    pod = staged(node.start(), None, "metadata-ttl=600").publish()
    fds = [os.open(pod.target / n, os.O_WRONLY | os.O_CREAT) for n in ("edited", "deleted")]
    for fd in fds:
        os.write(fd, b"ours")
        os.fsync(fd)
        os.write(fd, b"+")
    (pod.target / "deleted").unlink()
    wait_for_uploads(pod.target)
    minio.put(pod.bucket, "edited", "else")
    pod.kill_daemon()
    for fd in fds:
        for call in (lambda: os.write(fd, b"+"), lambda: os.close(fd)):  # noqa: B023
            with pytest.raises(OSError, match="Stale"):
                call()
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == {"edited": b"else"}

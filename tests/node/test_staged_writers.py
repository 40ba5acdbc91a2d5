"""A program that writes to a staged volume goes on through a crash of its daemon."""

import os
import random
import shlex
import signal
import subprocess
import sys
import threading
import time

import pytest

from agent.base.units import MIB
from agent.linux import mounts
from hack.lab.bare_node import until
from hack.lab.event_sink import EventSink
from hack.lab.front import Front
from tests.support.loop_disk import make_image, mount_disk
from tests.support.staged import objects_in, staged, wait_for_uploads

LARGE = random.Random(0).randbytes(3 * MIB)
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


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
        # The kernel answers EIO if the relay dies as it takes the request.
        with pytest.raises(OSError, match=r"not connected|abort|Input/output"):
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


def test_a_program_that_exits_during_the_heal_keeps_all_its_files(node, minio):
    pod = staged(node.start()).publish()
    code = """
import os
for name in ("first", "second", "empty"):
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(fd, b"" if name == "empty" else b"1")
print(flush=True)
os.read(0, 1)
"""
    with pod.run(shlex.join(["exec", sys.executable, "-S", "-c", code]), **PIPES) as program:
        program.stdout.readline()
        os.kill(pod.daemon["pid"], signal.SIGSTOP)
        program.stdin.close()
        until(lambda: not os.listdir(f"/proc/{program.pid}/fd"), "its exit to begin")
        pod.kill_daemon()
    until(lambda: not relays(pod), "the relay to end")
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == {"first": b"1", "second": b"1", "empty": b""}


def test_a_synced_file_goes_on_without_allow_overwrite(node, minio):
    pod = staged(node.start())
    pod.request.volume_capability.mount.mount_flags.remove("allow-overwrite")
    pod.publish()
    with open(pod.target / "file", "wb", 0) as file, open(pod.target / "log", "ab", 0) as log:
        for each in (file, log):
            each.write(b"1")
            os.fsync(each.fileno())
        log.write(b"+")
        pod.kill_daemon()
        for each in (file, log):
            each.write(b"2")
    with pytest.raises(PermissionError):
        os.open(pod.target / "log", os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == {"file": b"12", "log": b"1+2"}


def test_what_is_made_through_a_relay_has_the_mode_that_was_asked_for(node):
    pod = staged(node.start()).publish()
    with pod.run("umask 022; echo; read go; echo >file; mkdir folder", **PIPES) as shell:
        shell.stdout.readline()
        pod.kill_daemon()
    assert [(pod.target / n).stat().st_mode & 0o777 for n in ("file", "folder")] == [0o644, 0o755]


def test_a_writer_goes_on_in_a_folder_that_has_no_object(node, minio):
    minio.put(bucket := minio.bucket(), "run/saved/old", "old")
    pod = staged(node.start(), bucket).publish()
    with open(pod.target / "run/saved/new", "wb", 0) as file:
        file.write(b"1")
        (pod.target / "run/saved/old").unlink()
        wait_for_uploads(pod.target)
        pod.kill_daemon()
        file.write(b"2")
    wait_for_uploads(pod.target)
    assert objects_in(minio, bucket) == {"run/saved/new": b"12"}


def test_a_log_can_be_rotated_while_another_file_is_written_again(node, minio):
    with Front(minio) as store:
        pod = staged(node.start(), None, store.option).publish()
        with open(pod.target / "slow", "wb", 0) as slow, open(pod.target / "log", "ab", 0) as log:
            slow.write(LARGE)
            os.fsync(slow.fileno())
            wait_for_uploads(pod.target)
            for file in (slow, log):
                file.write(b"1")
            with store.silence(when=lambda it: b"bytes=131072-" in it.head) as download:
                pod.kill_daemon()
                until(lambda: download.caught)
                (pod.target / "log").rename(pod.target / "log.1")
            log.write(b"2")
        wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == {"slow": LARGE + b"1", "log.1": b"12"}


def test_a_file_goes_on_although_the_disk_has_no_room_for_a_second_copy(node, minio):
    disk = node.layout.staged.parent
    mount_disk(make_image(node.folder / "disk"), disk)
    pod = staged(node.start()).publish()
    with open(pod.target / "file", "wb", 0) as file:
        file.write(LARGE)
        subprocess.run(["sync", "--file-system", disk], check=True)
        pod.kill_daemon()
        file.write(b"1")
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == {"file": LARGE + b"1"}
    pod.unpublish()
    node.wait_for_leftovers(str(disk))
    mounts.detach(str(disk))


def test_an_appender_goes_on_after_its_bytes_have_moved_behind_another_nodes(node, minio):
    minio.put(bucket := minio.bucket(), "log", "a")
    pod = staged(node.start(), bucket).publish()
    with open(pod.target / "log", "ab", 0) as log:
        minio.put(bucket, "log", "a+")
        log.write(b"b")
        os.fsync(log.fileno())
        log.write(LARGE)
        wait_for_uploads(pod.target)
        pod.kill_daemon()
        log.write(b"c")
    wait_for_uploads(pod.target)
    assert objects_in(minio, bucket) == {"log": b"a+b" + LARGE + b"c"}


def test_a_writer_goes_on_at_the_end_of_a_stored_file_that_has_its_own_time(node, minio):
    pod = staged(node.start()).publish()
    (pod.target / "file").write_bytes(b"1")
    os.utime(pod.target / "file", (5, 5))
    wait_for_uploads(pod.target)
    pod.kill_daemon()  # The next one knows the file only from a listing.
    with open(os.open(pod.target / "file", os.O_WRONLY), "wb", 0) as file:
        file.seek(0, os.SEEK_END)
        file.write(b"2")
        pod.kill_daemon()
        file.write(b"3")
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == {"file": b"123"}


def test_a_writer_goes_on_through_a_crash_in_a_short_outage(node, minio):
    with Front(minio) as store:
        pod = staged(node.start(), None, store.option, "aws-max-attempts=1").publish()
        with open(pod.target / "file", "wb", 0) as file:
            file.write(b"1")
            with store.refuse(503, "SlowDown") as refusal:
                pod.kill_daemon()
                until(lambda: len(refusal.caught) > 3)
            file.write(b"2")
        wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == {"file": b"12"}

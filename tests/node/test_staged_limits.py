"""A staged volume stays within its memory and its disk, and ends no call in a wrong result."""

import errno
import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from agent.base.units import MIB
from agent.linux import mounts
from hack.lab.bare_node import until
from hack.lab.event_sink import EventSink
from hack.lab.front import Front
from hack.lab.made_up_store import MadeUpStore
from hack.lab.waiting import SLOWDOWN
from tests.support.loop_disk import make_image, mount_disk
from tests.support.staged import objects_in, staged, wait_for_uploads

FOLDERS = int(os.environ.get("STAGED_FOLDERS", "100"))
"""Each has 1,300 names. 800 make a million."""


@pytest.fixture
def store(minio):
    with Front(minio) as store:
        yield store


def test_memory_stays_flat_while_many_names_are_listed_and_read(node):
    keys = [f"{folder:03}/{file:04}" for folder in range(FOLDERS) for file in range(1300)]
    with MadeUpStore(keys) as store:
        pod = staged(node.start(), "bucket", store.option).publish()
        daemon = psutil.Process(pod.daemon["pid"])
        first = os.open(pod.target / keys[0], os.O_PATH)
        assert sum(len(os.listdir(folder)) for folder in pod.target.iterdir()) == len(keys)
        with ThreadPoolExecutor(4) as workers:
            chosen = random.Random(0).sample(keys, 400)
            assert list(workers.map(lambda key: (pod.target / key).read_text(), chosen)) == chosen
        with open(
            f"/proc/self/fd/{first}"
        ) as file:  # As for a subPath, it is never looked up again.
            assert file.read() == keys[0]
        os.close(first)
        assert sum(each.memory_info().rss for each in (daemon, *daemon.children())) < 150 * MIB


def test_one_name_in_a_large_folder_costs_a_few_requests(node):
    with MadeUpStore([f"large/{number:06}" for number in range(200_000)]) as store:
        pod = staged(node.start(), "bucket", store.option).publish()
        before = store.requests
        assert (pod.target / "large/123456").read_text() == "large/123456"
        assert not (pod.target / "large/absent").exists()
        assert store.requests - before < 10


def test_the_kernel_reads_a_staged_volume_in_large_pieces(node, minio):
    pod = staged(node.start(), minio.bucket()).publish()
    device = pod.target.stat().st_dev
    setting = Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")
    assert int(setting.read_text()) == 1024


def test_a_folder_with_keys_that_are_no_paths_is_neither_moved_nor_removed_in_part(node):
    with MadeUpStore(["d/../escape", "d/a//b", "d/plain"]) as store:
        pod = staged(node.start(), "bucket", store.option).publish()
        assert pod.run("mv d moved").wait(60) == 1
        assert store.changes == []
        assert pod.run("rm -r d").wait(60) == 1
        assert (pod.target / "d").is_dir()


@pytest.mark.parametrize("ending", ["crash", "replacement"])
def test_a_lock_outlasts_its_daemon(node, ending):
    pod = staged(node.start()).publish()
    (path := pod.target / "lock").touch()
    with open(path, "w" if ending == "crash" else "r") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        rival = pod.run(f"until flock -n {path} true; do sleep 0.01; done")
        if ending == "crash":
            pod.kill_daemon()
        else:
            replace = [sys.executable, "-m", "agent", "replace", "data"]
            subprocess.run([*replace, f"--control-socket={node.control}"], check=True)
        assert pod.run("flock -n lock true").wait(60) == 1
        assert rival.poll() is None
        with suppress(OSError):
            held.close()
    assert rival.wait(60) == 0


def test_a_silent_store_keeps_no_killed_program_and_no_pending_file_waiting(node, minio, store):
    bucket = minio.bucket()
    for number in range(70):
        minio.put(bucket, str(number), "1")
    pod = staged(node.start(), bucket, store.option, stagingSize="4Mi").publish()
    (pod.target / "uploaded").write_text("1")
    wait_for_uploads(pod.target)
    assert len(os.listdir(pod.target)) == 71
    with store.silence() as silence:
        readers = [subprocess.Popen(["cat", pod.target / str(number)]) for number in range(70)]
        until(lambda: len(silence.caught) >= 64)
        script = "echo 2 >>uploaded && echo 3 >new && cat uploaded new && head -c 3M /dev/zero >a"
        writer = pod.run(script, stdout=subprocess.PIPE)
        assert writer.communicate(timeout=30 * SLOWDOWN)[0] == b"12\n3\n"
        for reader in readers:
            reader.kill()
        assert {reader.wait(10 * SLOWDOWN) for reader in readers} == {-signal.SIGKILL}
        full = pod.run("head -c 3M /dev/zero >b", stderr=subprocess.PIPE)
        assert b"No space left" in full.communicate(timeout=30 * SLOWDOWN)[1]
    wait_for_uploads(pod.target)
    assert minio.get(bucket, "uploaded") == b"12\n"


def test_on_a_full_disk_a_daemon_starts_and_uploads_and_the_reserve_holds(node, minio, store):
    disk = node.layout.staged.parent
    mount_disk(make_image(node.folder / "disk"), disk)
    pod = staged(node.start(), None, store.option).publish()
    with open(pod.target / "sparse", "wb", buffering=0) as file:
        with pytest.raises(OSError, match="No space left"):
            fill_after_growing(file)
        assert shutil.disk_usage(disk).free >= shutil.disk_usage(disk).total * 0.14
        (pod.target / "sparse").unlink()
    files = {f"file{number}": bytes([number]) * number * 10_000 for number in range(12)}
    with store.refuse(503, "SlowDown", method="PUT"):
        for name, data in files.items():
            (pod.target / name).write_bytes(data)
        with suppress(OSError), open(disk / "others", "wb", buffering=0) as others:
            while True:
                others.write(bytes(1024))
        pod.kill_daemon()
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == files
    (disk / "others").unlink()
    pod.unpublish()
    node.wait_for_leftovers(str(disk))
    mounts.detach(str(disk))


def fill_after_growing(file):
    for size in range(MIB, 9 * MIB, MIB):
        file.truncate(size)
    for _ in range(32):
        file.write(b"1" * (MIB // 4))


def test_a_pod_is_told_why_the_store_refuses_to_read(node, minio, store):
    with EventSink(node) as sink:
        pod = staged(node.start(), None, store.option).seed().publish()
        store.refuse(403, "InvalidObjectState", kind="GET")
        with pytest.raises(OSError, match=os.strerror(errno.EACCES)):
            pod.reads_seed()
        (told,) = until(
            lambda: [each for each in sink.events if "InvalidObjectState" in each["message"]]
        )
        assert (told["involvedObject"]["name"], "'seed'" in told["message"]) == (pod.name, True)

"""A staged volume does what a disk does, and its bucket ends up with the same."""

import errno
import json
import mmap
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from agent.base.units import MIB
from agent.helpers.stagedfs import BARRIER
from hack.lab.bare_node import until
from hack.lab.front import Stall
from hack.lab.waiting import SLOWDOWN
from tests.support.staged import objects_for, objects_in, staged, wait_for_uploads

SEEDS = int(os.environ.get("STAGED_SEEDS", "0")), int(os.environ.get("STAGED_CALLS", "120"))


class Program:
    """Makes each call on a few names, and keeps some files open in between."""

    def __init__(self, folder):
        self.folder, self.open = folder, {}
        folder.mkdir()

    def call(self, name, *arguments):
        try:
            return getattr(self, name)(*arguments)
        except OSError as error:
            return errno.errorcode[error.errno]

    def write(self, path, _, data):
        (self.folder / path).write_bytes(data)

    def append(self, path, _, data):
        with open(self.folder / path, "ab") as file:
            file.write(data)

    def patch(self, path, _, data):
        with open(self.folder / path, "r+b") as file:
            file.seek(len(data) // 2)
            file.write(data[:100])

    def truncate(self, path, _, data):
        os.truncate(self.folder / path, len(data))

    def read(self, path, *_):
        return (self.folder / path).read_bytes()

    def rename(self, path, other, _):
        os.rename(self.folder / path, self.folder / other)

    def unlink(self, path, *_):
        os.unlink(self.folder / path)

    def mkdir(self, path, *_):
        os.mkdir(self.folder / path)

    def rmdir(self, path, *_):
        os.rmdir(self.folder / path)

    def symlink(self, path, *_):
        os.symlink("/proc/absent/file", self.folder / path)

    def list(self, path, *_):
        return sorted(os.listdir((self.folder / path).parent))

    def hold(self, path, _, data):
        fd = self.open[len(self.open)] = os.open(self.folder / path, os.O_RDWR | os.O_CREAT)
        os.write(fd, data or b"1")  # Only on the disk does an open file outlast its name.

    def use_held(self, _, __, data):
        for fd in self.open.values():
            os.pwrite(fd, data, os.fstat(fd).st_size // 2)
        return [os.pread(fd, MIB, 0) for fd in self.open.values()]

    def close_held(self, *_):
        while self.open:
            os.close(self.open.popitem()[1])


CALLS = {"write": 6, "rename": 8, "mkdir": 4, "read": 3, "append": 2, "unlink": 2, "close_held": 2}
CALLS |= dict.fromkeys(("patch", "truncate", "rmdir", "symlink", "list", "hold", "use_held"), 1)


def compare(seed, volume, disk):
    chance, programs = random.Random(seed), [Program(top / str(seed)) for top in (volume, disk)]

    def path():
        return "/".join(chance.choices("abc", k=chance.choice((1, 1, 2, 2, 3))))

    made = []
    for name in (*chance.choices(list(CALLS), CALLS.values(), k=SEEDS[1]), "close_held"):
        arguments = path(), path(), chance.randbytes(chance.choice((0, 10, 5000, 200_000)))
        made.append((name, *arguments[:2]))
        got, wanted = (program.call(name, *arguments) for program in programs)
        assert got == wanted, f"seed {seed}, after {made}"
        time.sleep(chance.random() * 0.08)  # So that uploads fall before, among and after them.


def test_random_calls_do_what_they_do_on_a_disk_while_their_files_upload(node, minio, tmp_path):
    pod = staged(node.start()).publish()
    (disk := tmp_path / "disk").mkdir()
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda seed: compare(SEEDS[0] + seed, pod.target, disk), range(12)))
    assert objects_for(pod.target) == objects_for(disk)
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == objects_for(disk)
    assert pod.daemon["restarts"] == 0
    pod.unpublish()
    until(lambda: not list(node.layout.staged.iterdir()), "the empty folder to go")


def test_nothing_stays_under_the_old_name_of_what_is_renamed_in_mid_upload(node, minio):
    with Stall(minio, b"/slow") as store:
        pod = staged(node.start(), None, store.option).publish()
        (pod.target / "tmp/empty").mkdir(parents=True)
        (pod.target / "tmp/early").write_text("1")
        wait_for_uploads(pod.target)
        store.flowing.clear()
        with open(pod.target / "tmp/open", "w") as still_open:
            (pod.target / "tmp/slow").write_text("2")
            until(lambda: store.held)
            with open(pod.target / "tmp/slow", "a") as file:
                file.write("3")
            os.rename(pod.target / "tmp", pod.target / "done")
            store.flowing.set()
            still_open.write("4")
        wait_for_uploads(pod.target)
    wanted = {"done/empty/": b"", "done/early": b"1", "done/slow": b"23", "done/open": b"4"}
    assert objects_in(minio, pod.bucket) == objects_for(pod.target) == wanted


def test_a_folder_whose_old_objects_cannot_all_be_deleted_is_whole_under_its_new_name(node, minio):
    keys = minio.user(bucket := minio.bucket(), bucket)
    rules = [
        {"Effect": "Allow", "Action": "s3:*", "Resource": f"arn:aws:s3:::{bucket}*"},
        {"Effect": "Deny", "Action": "s3:DeleteObject", "Resource": f"arn:aws:s3:::{bucket}/tmp/b"},
    ]
    policy = node.folder / "policy.json"
    policy.write_text(json.dumps({"Version": "2012-10-17", "Statement": rules}))
    minio.mc("admin", "policy", "create", "lab", bucket, str(policy))
    for name in "ab":
        minio.put(bucket, f"tmp/{name}", name)
    pod = staged(node.start(), bucket)
    pod.request.secrets.update(key_id=keys.key_id, access_key=keys.access_key)
    with open(pod.publish().target / "tmp/pending", "w") as file:
        file.write("c")
        os.rename(pod.target / "tmp", pod.target / "done")
    wanted = {"done/a": b"a", "done/b": b"b", "done/pending": b"c", "tmp/b": b"b"}
    until(lambda: objects_in(minio, bucket) == wanted, ignore=TypeError)
    assert "AccessDenied" in until(lambda: node.status()["s3"]["staged"][0]["problem"])


def test_a_closed_file_reaches_the_bucket_whoever_else_has_it_open(node, minio):
    minio.put(bucket := minio.bucket(), "db", "old")
    stays, leaves = (staged(node, bucket) for _ in "12")
    node.start()
    path = leaves.publish().target / "db"
    with open(stays.publish().target / "db", "r+b", buffering=0) as other:
        path.write_text("1")
        wait_for_uploads(leaves.target)
        assert minio.get(bucket, "db") == b"1"
        path.write_text("2")
        until(lambda: minio.get(bucket, "db") == b"2", "an upload that nobody waits for")

        other.write(b"3")
        with open(path, "a") as file:
            file.write("4")
        leaves.unpublish()
        assert minio.get(bucket, "db") == b"34"

        (stays.target / "db").write_text("superseded")
        other.truncate(0)
        os.pwrite(other.fileno(), b"half", 0)
        wait_for_uploads(stays.target)
        assert minio.get(bucket, "db") != b"half"
    wait_for_uploads(stays.target)
    assert minio.get(bucket, "db") == b"half"


def test_any_number_of_programs_can_wait_for_uploads(node, minio):
    def is_waiting(process):
        return psutil.Process(process.pid).status() != psutil.STATUS_RUNNING

    with Stall(minio, b"/slow") as store:
        pod = staged(node.start(), None, store.option).publish()
        store.flowing.clear()
        (pod.target / "slow").write_text("1")
        killed, *others = (subprocess.Popen(["cat", pod.target / BARRIER]) for _ in range(100))
        until(lambda: all(map(is_waiting, (killed, *others))), "all to wait")
        assert subprocess.Popen(["touch", pod.target / "other"]).wait(60 * SLOWDOWN) == 0
        killed.terminate()
        assert killed.wait(60 * SLOWDOWN) == -signal.SIGTERM
        assert {each.poll() for each in others} == {None}
        store.flowing.set()
        assert {each.wait(60 * SLOWDOWN) for each in others} == {0}
    assert minio.get(pod.bucket, "slow") == b"1"


def replace_from_another_node(minio, bucket, *keys):
    """With the same size, and perhaps in the same second."""
    for key in keys:
        minio.put(bucket, key, minio.get(bucket, key).upper())


def test_a_cached_copy_serves_its_readers_but_never_stands_for_a_newer_object(node, minio):
    pod = staged(node.start()).publish()
    names, held = ("read", "appended", "patched", "renamed"), {}
    with ExitStack() as files:
        for name in names:
            (pod.target / name).write_text("old")
            mode = "r+b" if name == "patched" else "rb"
            held[name] = files.enter_context(open(pod.target / name, mode, buffering=0))
        wait_for_uploads(pod.target)
        replace_from_another_node(minio, pod.bucket, *names)
        with open(pod.target / "appended", "a") as file:
            file.write("+")
        (pod.target / "renamed").rename(pod.target / "moved")
        until(lambda: (pod.target / "read").read_text() == "OLD")
        assert held["read"].read() == b"old"
        until(lambda: (pod.target / "patched").read_text() == "OLD")
        with pytest.raises(OSError, match="Stale"):
            held["patched"].write(b"+")
    wait_for_uploads(pod.target)
    wanted = {"read": b"OLD", "appended": b"OLD+", "patched": b"OLD", "moved": b"OLD"}
    assert objects_in(minio, pod.bucket) == objects_for(pod.target) == wanted


def test_readers_of_uploaded_files_go_on_with_each_next_daemon(node, minio):
    pod = staged(node.start()).publish()
    (folder := pod.target / "tmp").mkdir()
    early, late, touched, replaced = paths = [pod.target / name for name in "abcd"]
    for path in (*paths, folder / "moved"):
        path.write_text("old")
    with ExitStack() as files:
        held = [files.enter_context(early.open("rb"))]
        wait_for_uploads(pod.target)
        held += (files.enter_context(p.open("rb")) for p in (late, touched, folder / "moved"))
        outdated = files.enter_context(replaced.open("rb"))
        os.utime(touched, (5, 5))
        replace_from_another_node(minio, pod.bucket, replaced.name)
        folder.rename(pod.target / "done")

        replace = [sys.executable, "-m", "agent", "replace", "data"]
        subprocess.run([*replace, f"--control-socket={node.control}"], check=True)
        assert late.read_text() == "old"
        pod.kill_daemon()
        assert [file.read() for file in held] == [b"old"] * 4
        with pytest.raises(OSError, match="Stale"):
            outdated.read()


@pytest.mark.parametrize("prefix", ["team/", "team/[a]/b/"])
def test_names_reach_the_bucket_as_they_are_or_are_refused(node, minio, prefix):
    pod = staged(node.start(), None, f"prefix={prefix}").publish()
    names = ["a b+c%20?#", " é ", "e\u0301", "a\tb", "\uff0f", "\u201bx", "[x]", "a\\b", "x" * 255]
    names += ["a\nb", "\n\u240a\u201b\uff0f\u2421\t", "\u240a", "a\rb", "\x01\x7f", "\uff0e"]
    for name in names:
        (pod.target / name).mkdir()
        (pod.target / name / name).write_text(name)
    wait_for_uploads(pod.target)
    wanted = {f"{prefix}{name}/{name}": name.encode() for name in names}
    assert objects_in(minio, pod.bucket) == wanted
    pod.kill_daemon()
    assert {prefix + key: data for key, data in objects_for(pod.target).items()} == wanted

    (deep := pod.target.joinpath(*["d" * 250] * 4)).mkdir(parents=True)
    for path, code in (
        (pod.target / os.fsdecode(b"\xff"), errno.EILSEQ),
        (pod.target / "a.rclonelink", errno.EINVAL),
        (deep / ("f" * 20), errno.ENAMETOOLONG),
    ):
        with pytest.raises(OSError, match=os.strerror(code)):
            path.touch()


def test_what_works_while_the_store_fails_every_request(node, minio):
    keys = minio.user(bucket := minio.bucket(), bucket)
    for key in ("stored", "overwritten", "moved"):
        minio.put(bucket, key, "old")
    pod = staged(node, bucket)
    node.start(env={"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key})
    top = pod.publish().target
    assert len(os.listdir(top)) == 3
    (top / "stored").stat()  # Only the store knows its mode, and an error is better than a guess.
    minio.mc("admin", "user", "disable", "lab", keys.key_id)

    (top / "new").write_text("1")
    until(lambda: any(each["problem"] for each in node.status()["s3"]["staged"]), "a failed upload")
    (top / "overwritten").write_text("2")
    (top / "folder").mkdir()
    (top / "folder/file").write_text("3")
    assert (top / "new").read_text() == "1"
    (top / "new").rename(top / "renamed")
    (top / "moved").rename(top / "folder/moved")
    with open(top / "stored", "a") as file:
        file.write("+")
    with pytest.raises(OSError, match="Input/output"):
        (top / "stored").read_text()

    minio.mc("admin", "user", "enable", "lab", keys.key_id)
    wait_for_uploads(top)
    wanted = {"renamed": b"1", "overwritten": b"2", "folder/file": b"3"}
    assert objects_in(minio, bucket) == wanted | {"folder/moved": b"old", "stored": b"old+"}


def test_past_its_size_a_write_waits_for_uploads_or_gets_enospc(node, minio):
    pod = staged(node.start(), stagingSize="4Mi").publish()
    for number in range(3):
        (pod.target / str(number)).write_bytes(bytes(3 * MIB))
    with open(pod.target / "large", "wb", buffering=0) as file:
        with pytest.raises(OSError, match="No space left"):
            file.writelines([bytes(MIB)] * 5)
        with pytest.raises(OSError, match="No space left"):
            file.truncate(1 << 40)
        on_disk = sum(f.stat().st_blocks * 512 for f in node.layout.staged.glob("*/work/data/*"))
        assert 3 * MIB <= on_disk <= 4 * MIB
    (pod.target / "large").unlink()
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == dict.fromkeys("012", bytes(3 * MIB))
    assert os.statvfs(pod.target).f_bavail * 4096 == 4 * MIB


def test_only_root_and_the_pods_group_may_enter(node):
    def works(pod, script, **who):
        fd = os.open(pod.target, os.O_PATH)
        shell = ["sh", "-ec", script.replace("/data", f"/proc/self/fd/{fd}")]
        done = subprocess.run(shell, user=4321, group=4321, pass_fds=[fd], **who)
        os.close(fd)
        return done.returncode == 0

    private, shared = staged(node.start()).publish(), staged(node, volume="shared")
    shared.request.volume_capability.mount.volume_mount_group = "2000"
    shared.publish()
    own = "echo 1 >/data/f; chmod 600 /data/f; touch -d @5 /data/f; test -O /data/f"
    assert works(shared, own, extra_groups=[2000])
    assert (shared.target / "f").stat().st_mtime == 5
    (private.target / "f").touch()
    for script in ("cat /data/f", "ls /data/", "echo >/data/f", "rm /data/f", "mkdir /data/d"):
        assert not works(shared, script, extra_groups=[])
        assert not works(private, script, extra_groups=[2000])


def test_a_closed_mapping_reaches_the_bucket_while_another_program_maps_the_file(node, minio):
    """The kernel writes a mapping's pages back through the handle that was mapped last."""
    minio.put(bucket := minio.bucket(), "shared", "old")
    pod = staged(node.start(), bucket).publish()
    with open(pod.target / "shared", "r+b") as first, open(pod.target / "shared", "r+b") as last:
        with mmap.mmap(first.fileno(), 0) as writing:
            idle = mmap.mmap(last.fileno(), 0)
            writing[:] = b"new"
        first.close()
        wait_for_uploads(pod.target)
        stored = minio.get(bucket, "shared")
        idle.close()
    assert stored == b"new"

"""Through a relay, a call succeeds or fails as it would on a live mount."""

import errno
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from agent.linux import syscalls as linux
from agent.linux.mounts import closing
from agent.linux.writes import requests_under_way
from hack.lab.bare_node import BACKEND, until
from hack.lab.readers import content

SIZE = 4 << 20
NAMES = ("a", "b", "sub/a", "new/a")
SEEDS = int(os.environ.get("RELAY_SEEDS", 4))


def open_folder(path):
    return closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def put(folder, name, data, flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
    with closing(os.open(name, flags, 0o644, dir_fd=folder)) as fd:
        os.write(fd, data)


def get(folder, name):
    with open(os.open(name, os.O_RDONLY, dir_fd=folder), "rb") as file:
        return file.read()


def shell(folder, script):
    return ["sh", "-c", f"cd -P /proc/self/fd/{folder} 2>&-; {script}"]


class Caller:
    """Makes calls in one folder. Up to one file stays open between them."""

    def __init__(self, folder):
        self.folder, self.fd, self.name = folder, None, None

    def outcome(self, call, *arguments):
        try:
            return getattr(self, call)(*arguments)
        except OSError as error:
            return errno.errorcode[error.errno]

    def write(self, name, _, data):
        put(self.folder, name, data)

    def create(self, name, _, data):
        put(self.folder, name, data, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def append(self, name, _, data):
        put(self.folder, name, data, os.O_WRONLY | os.O_APPEND)

    def update(self, name, _, data):
        put(self.folder, name, data, os.O_RDWR)

    def redirect(self, name, _, data):
        command = shell(self.folder, f"cat >{name} && cat {name}")
        done = subprocess.run(command, input=data, pass_fds=[self.folder], capture_output=True)
        return done.returncode, done.stdout

    def read(self, name, *_):
        return get(self.folder, name)

    def size(self, name, *_):
        return os.stat(name, dir_fd=self.folder).st_size

    def list(self, name, *_):
        path = os.path.dirname(name) or "."
        with closing(os.open(path, os.O_RDONLY, dir_fd=self.folder)) as fd:
            return sorted(os.listdir(fd))

    def unlink(self, name, *_):
        os.unlink(name, dir_fd=self.folder)

    def mkdir(self, *_):
        os.mkdir("new", dir_fd=self.folder)

    def rmdir(self, *_):
        os.rmdir("new", dir_fd=self.folder)

    def rename(self, name, other, _):
        linux.rename(self.folder, name, other, 0)

    def rename_to_new(self, name, other, _):
        linux.rename(self.folder, name, other, 1)

    def link(self, name, *_):
        os.link(name, "link", src_dir_fd=self.folder, dst_dir_fd=self.folder)

    def symlink(self, name, *_):
        os.symlink(name, "link", dir_fd=self.folder)

    def chmod(self, name, *_):
        os.chmod(name, 0o600, dir_fd=self.folder)

    def chown(self, name, *_):
        os.chown(name, 5, 5, dir_fd=self.folder)

    def truncate(self, name, *_):
        os.truncate(f"/proc/self/fd/{self.folder}/{name}", 0)

    def begin_reading(self, name, *_):
        self.close()
        self.fd = os.open(name, os.O_RDONLY, dir_fd=self.folder)
        self.name = name

    def begin_writing(self, name, _, data):
        self.close()
        self.fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=self.folder)
        self.name = name
        os.write(self.fd, data)

    def write_more(self, _, __, data):
        return self.fd and os.write(self.fd, data)

    def fsync(self, *_):
        return self.fd and os.fsync(self.fd)

    def close(self, *_):
        fd, self.fd, self.name = self.fd, None, None
        return fd and os.close(fd)


CALLS = [name for name in vars(Caller) if not name.startswith("_") and name != "outcome"]


def test_random_calls_end_the_same_through_a_relay_and_on_a_live_mount(node, minio):
    node.start()
    pods = [node.pod(volume=name) for name in ("live", "relayed")]
    for pod in pods:
        for key in (f"{seed}/{name}" for seed in range(SEEDS) for name in ("a", "sub/a", "sub/z")):
            minio.put(pod.bucket, key, key)
        pod.publish()
    with ExitStack() as stack:
        pairs = [
            [Caller(stack.enter_context(open_folder(pod.target / str(seed)))) for pod in pods]
            for seed in range(SEEDS)
        ]
        pods[1].kill_daemon()
        devices = [os.stat(pod.target).st_dev for pod in pods]
        devices.append(os.fstat(pairs[0][1].folder).st_dev)
        assert len(set(devices)) == 3
        for seed, pair in enumerate(pairs):
            chance, history = random.Random(seed), []
            for caller in pair:
                stack.callback(caller.outcome, "close")
            for step in range(41):
                call = chance.choice(CALLS) if step < 40 else "close"
                name, other = chance.sample(NAMES, 2)
                data = bytes([65 + step]) * chance.choice((1, 7, 5000))
                if BACKEND == "rclone" and pair[0].name in (name, other):
                    call = "close"  # rclone makes a second user of a file wait, or races with it.
                live, relayed = (caller.outcome(call, name, other, data) for caller in pair)
                history.append((call, name, other, len(data), str(live)[:20]))
                assert relayed == live, f"seed {seed}: " + "\n".join(map(str, history))
                # A release comes after its `close` has returned, on either mount.
                until(lambda: not any(map(requests_under_way, devices[::-1])), interval=0.002)
    live, relayed = (
        {entry["Key"]: minio.get(pod.bucket, entry["Key"]) for entry in listing["Contents"]}
        for pod in pods
        for listing in [minio.s3.list_objects_v2(Bucket=pod.bucket)]
    )
    assert relayed == live


@pytest.mark.parametrize("how", ["same size", "shorter", "in the store"])
def test_a_reader_never_gets_two_versions(node, minio, how):
    node.start()
    pod = node.pod(None, *["metadata-ttl=300"] * (how == "in the store"))
    old, new = content("old", SIZE), content("new", 100 if how == "shorter" else SIZE)
    minio.put(pod.bucket, "big", old)
    pod.publish()
    with open_folder(pod.target) as folder, open(pod.target / "big", "rb", buffering=0) as reader:
        got = reader.read(4096)
        if how == "in the store":
            time.sleep(1.1)
            minio.put(pod.bucket, "big", new)
        pod.kill_daemon()
        if how == "in the store":
            fd = os.open("big", os.O_RDWR, dir_fd=folder)
            with suppress(PermissionError), closing(fd):  # rclone reads no file that is so opened.
                assert os.read(fd, SIZE) == new
        else:
            put(folder, "big", new)
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):  # noqa: PT012
            while part := reader.read(4096):
                got += part
        assert old.startswith(got)
        assert get(folder, "big") == new


def test_only_a_deleted_file_is_taken_for_deleted(node, minio):
    node.start()
    pod = node.pod()
    for name in ("notes (deleted)", "twin (deleted)", "twin"):
        minio.put(pod.bucket, name, name[::-1].ljust(20))
    pod.publish()
    with open(pod.target / "notes (deleted)") as notes, open(pod.target / "twin") as twin:
        minio.s3.delete_object(Bucket=pod.bucket, Key="twin")
        until(lambda: not (pod.target / "twin").exists())
        pod.kill_daemon()
        assert notes.read().strip() == "notes (deleted)"[::-1]
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            twin.read()


@pytest.mark.parametrize("modes", ["file-mode=444", "dir-mode=555"])
def test_root_writes_whatever_the_modes(node, minio, modes):
    node.start()
    pod = node.pod(None, "allow-other", modes).seed().publish()
    with open_folder(pod.target) as folder:
        pod.kill_daemon()
        for name in ("seed", "new"):
            put(folder, name, b"written")
            assert minio.get(pod.bucket, name) == b"written"


def test_an_empty_working_directory_lists_as_empty(node):
    node.start()
    pod = node.pod().publish()
    (pod.target / "empty").mkdir()
    with open_folder(pod.target / "empty") as folder:
        pod.kill_daemon()
        assert os.listdir(folder) == []


def test_sigterm_does_not_make_a_relay_store_part_of_a_file(node, minio):
    node.start()
    pod = node.pod().seed().publish()
    with open_folder(pod.target) as folder:
        pod.kill_daemon()
        with closing(os.open("seed", os.O_WRONLY | os.O_TRUNC, dir_fd=folder)) as fd:
            os.write(fd, b"first ")
            os.kill(pod.daemon["earlier"][0]["pid"], signal.SIGTERM)
            os.write(fd, b"second")
    assert minio.get(pod.bucket, "seed") == b"first second"


def test_the_agents_soft_limit_on_files_binds_no_relay_and_no_daemon(node):
    node.start(wrapper=("prlimit", "--nofile=100:"))
    pod = node.pod().seed().publish()
    with open_folder(pod.target) as folder, ExitStack() as stack:
        pod.kill_daemon()
        for _ in range(120):
            stack.enter_context(closing(os.open("seed", os.O_RDONLY, dir_fd=folder)))
        with open(f"/proc/{pod.daemon['pid']}/limits") as limits:
            [soft] = (line.split()[3] for line in limits if "open files" in line)
        assert int(soft) >= resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 1


@contextmanager
def process_in(pod, script, *arguments):
    """Runs Python in the pod's cgroup until it has printed a line."""
    pod.cgroup.mkdir(exist_ok=True)
    join = f"import ctypes, os, sys, threading; open('{pod.cgroup}/cgroup.procs', 'w').write('0')\n"
    command = [sys.executable, "-S", "-u", "-c", join + script, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


READ_LATER = """
fd = os.open(sys.argv[1], os.O_RDONLY)
def read():
    print()
    sys.stdin.read()
    try:
        print(os.read(fd, 100).decode())
    finally:
        os._exit(0)
"""
HOARD = """
fd = os.open(sys.argv[1], os.O_PATH)
for _ in range(5000):
    os.dup(fd)
for _ in range(31):
    if not os.fork():
        break
else:
    print()
sys.stdin.read()
"""


def test_a_holder_may_be_in_any_pod_and_may_have_lost_its_main_thread(node, minio):
    node.start()
    pod, stranger = node.pod().seed(), node.pod()
    minio.put(pod.bucket, "other", "other")
    pod.publish()
    headless = "threading.Thread(target=read).start(); ctypes.CDLL(None).pthread_exit(0)"
    with (
        process_in(stranger, READ_LATER + "read()", pod.target / "other") as by_host_path,
        process_in(pod, READ_LATER + headless, pod.target / "seed") as by_thread,
    ):
        until(lambda: not os.listdir(f"/proc/{by_thread.pid}/fd"))
        pod.kill_daemon()
        assert by_host_path.communicate()[0].strip() == b"other"
        assert by_thread.communicate()[0].strip() == pod.bucket.encode()


def test_one_pods_160000_descriptors_do_not_break_anothers_file(node, minio):
    node.start("--mount-hold=5s")
    hoarder = node.pod().seed()
    minio.put(hoarder.bucket, "other", "other")
    modest = node.pod(hoarder.publish().bucket).publish()
    with (
        process_in(hoarder, HOARD, hoarder.target / "seed"),
        process_in(modest, READ_LATER + "read()", modest.target / "other") as reader,
    ):
        modest.kill_daemon()
        assert reader.communicate()[0].strip() == b"other"

"""Keys and roles under real daemons."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from agent.linux.mountinfo import mount_holding, read_mountinfo
from hack.lab import released
from hack.lab.bare_node import BACKEND, MEMORY, refusal, until
from tests.support.load import needs_mount_s3

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


def test_keys_that_the_driver_loses_leave_the_daemon_and_nothing_takes_their_place(node):
    node.start(wrapper=released.wrapper("0.1.0"))
    pod = node.pod()
    pod.seed()
    pod.publish()
    node.restart()
    if BACKEND == "mountpoint":  # It has no rename guard, so it is replaced unasked.
        until(lambda: pod.daemon["replacements"])
    pod.kill_daemon()
    until(pod.reads_seed)

    node.restart("--mount-hold=1s", env=NO_KEYS)

    pid = pod.daemon["pid"]
    files = Path(f"/proc/{pid}/root/credentials").iterdir()
    assert [f.name for f in files if node.minio.keys.access_key in f.read_text()] == []
    assert pod.reads_seed()  # It has the keys in memory for now.
    os.kill(pid, signal.SIGKILL)

    def is_refused():
        with suppress(OSError):
            assert not pod.reads_seed()
        return "Access Key Id you provided does not exist" in node.logs()

    until(is_refused, "the store to refuse the new daemon, which must not look for other keys")


def test_a_secret_key_that_starts_like_a_comment_works(node):
    node.start()
    for name, key in {"hash": "#key-0123456789", "semicolon": ";key-0123456789"}.items():
        pod = node.pod(volume=name).seed()
        node.minio.user(name, pod.bucket)
        node.minio.mc("admin", "user", "add", "lab", name, key)
        pod.request.secrets.update({"key_id": name, "access_key": key})
        assert pod.publish().reads_seed()


@needs_mount_s3
def test_a_role_behind_a_proxy_is_told_that_sts_needs_a_direct_route(node):
    node.start(env={"AWS_ENDPOINT_URL_STS": "https://localhost"})  # Nothing listens there.
    proxy = {"mountpointEnv.HTTPS_PROXY": "http://127.0.0.1:1"}
    pod = node.pod(None, "aws-max-attempts=1", roleArn="arn:aws:iam::111122223333:role/a", **proxy)
    assert "STS needs a direct route" in refusal(pod.publish)[1]


def test_a_daemon_and_its_keys_stay_out_of_swap(node):
    node.start()
    daemon = node.pod().publish().daemon
    top = MEMORY.path / "csi-node-agent"
    group = next(path for path in top.iterdir() if path.is_dir())
    setting = top / "memory.swap.max" if MEMORY.v2 else group / "memory.swappiness"
    assert setting.read_text() == "0\n"
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 4):
        pytest.skip("a tmpfs can be kept out of swap only from Linux 6.4")
    keys = mount_holding(read_mountinfo(daemon["pid"]), "/credentials")
    assert "noswap" in keys.super_options.split(",")

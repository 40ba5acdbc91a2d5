"""What the node lacks makes the S3 driver not ready, with the reason, and stops nothing else."""

import os
import shutil
import socket

import pytest

from agent.base.sockets import is_listening, short_address
from agent.csi.gen import csi_pb2 as pb
from hack.lab.bare_node import PROGRAM, is_running, refusal, until

OWN_PIDS = ["unshare", "-pf", "--mount-proc", "--kill-child", "--propagation=unchanged"]
HIDE_FUSE = 'mount -t tmpfs none /dev; mknod /dev/null c 1 3; mknod /dev/urandom c 1 9; exec "$@"'


def assert_not_ready(node, words):
    code, body = node.http("/readyz?verbose")
    assert code == 503
    assert any(line.startswith("[-]s3-driver") and words in line for line in body.splitlines()), (
        body
    )
    assert node.http("/healthz") == node.http("/livez") == (200, "ok\n")
    assert node.metric("ready", check="s3-driver") == 0
    assert node.findings("S3DriverNotReady")


def test_without_a_backend_old_mounts_are_still_healed_and_it_recovers_unaided(node):
    node.start()
    old = node.pod().seed().publish()
    (node.folder / "bin").mkdir()
    node.restart(env={"PATH": f"{node.folder}/bin"}, ready=False)
    assert_not_ready(node, f"{PROGRAM} is not on PATH")
    assert refusal(lambda: node.call("Probe", pb.ProbeRequest()))[0] == "FAILED_PRECONDITION"
    new = node.pod(volume="new")
    assert f"{PROGRAM} is not on PATH" in refusal(new.publish)[1]
    old.kill_daemon()
    assert old.reads_seed()

    for program in ("ldd", PROGRAM):
        (node.folder / "bin" / program).symlink_to(shutil.which(program))
    until(lambda: "[+]s3-driver ok" in node.http("/readyz?verbose")[1])
    new.publish()


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        pytest.param(
            [
                "unshare",
                "-m",
                "sh",
                "-c",
                HIDE_FUSE,
                "-",
            ],
            "/dev/fuse cannot be opened",
            id="no-fuse",
        ),
        pytest.param(["unshare", "-m"], "mountPropagation: Bidirectional", id="private-mounts"),
        pytest.param(
            ["unshare", "-m", "--propagation=slave", "unshare", "-m", "--propagation=shared"],
            "a mount namespace of its own",
            id="kubelet-in-its-own-namespace",
        ),
        pytest.param(
            OWN_PIDS,
            "hostPID",
            id="own-pid-namespace",
        ),
        pytest.param(
            [*OWN_PIDS, "sh", "-c", '"$@"; :', "-"], "hostPID", id="own-pid-namespace-under-an-init"
        ),
    ],
)
def test_a_missing_prerequisite_is_named_and_live_mounts_are_left_alone(node, wrapper, words):
    node.start()
    pod = node.pod().publish()
    pid, device = pod.daemon["pid"], os.stat(pod.target).st_dev
    node.restart(wrapper=wrapper, ready=False)
    assert_not_ready(node, words)
    pod.publish()
    assert (is_running(pid), os.stat(pod.target).st_dev, node.daemons()) == (True, device, [])
    node.stop()
    until(lambda: not is_listening(node.layout.socket))


@pytest.mark.parametrize("place", ["plugins/{}/csi.sock", "plugins_registry/{}-reg.sock"])
def test_a_name_that_a_live_plugin_holds_is_not_taken(node, place):
    path = node.kubelet / place.format("s3.csi-node-agent")
    path.parent.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as rival:
        with short_address(path) as address:
            rival.bind(address)
        rival.listen()
        inode = path.stat().st_ino
        node.start(ready=False)
        assert_not_ready(node, "another live plugin holds the name")
        assert path.stat().st_ino == inode
    until(lambda: node.status()["s3"]["problem"] is None)

"""Mounts as the AWS driver leaves them: a source under mnt/, and a daemon that is not ours."""

import os
import subprocess

import pytest

from agent.linux import mounts
from agent.s3.model import AWS_DRIVER
from hack.lab import bare_node, readers
from hack.lab.bare_node import PROGRAM, until


@pytest.fixture(autouse=True)
def under_its_name(monkeypatch):
    monkeypatch.setattr(bare_node, "DRIVER", AWS_DRIVER)


@pytest.fixture
def mount_before(node, minio):
    """Mounts a pod's volume behind the agent's back, and returns the daemon."""
    node.start(f"--s3-driver-name={AWS_DRIVER}")
    daemons = []

    def mount(pod):
        if PROGRAM == "mount-s3":
            store = [f"--endpoint-url={minio.endpoint}", "--force-path-style", "--region=us-east-1"]
            command = [PROGRAM, "--foreground", *store, pod.bucket]
        else:
            store = ["--config=", "--s3-env-auth", f"--s3-endpoint={minio.endpoint}"]
            command = [PROGRAM, "mount2", "--allow-non-empty", *store, f":s3:{pod.bucket}"]
        source = node.layout.inherited / pod.name
        source.mkdir(parents=True)
        pod.target.mkdir()
        with mounts.closing(os.open("/dev/fuse", os.O_RDWR)) as fuse:
            mounts.mount_fuse(fuse, str(source), "mountpoint-s3", read_only=False)
            mounts.bind(str(source), str(pod.target), read_only=False)
            command.append(f"/dev/fd/{fuse}")
            daemons.append(subprocess.Popen(command, pass_fds=[fuse], env=node.environment()))
        assert pod.reads_seed()
        return daemons[-1]

    yield mount
    for daemon in daemons:
        daemon.kill()
        daemon.wait()


def remaining(node):
    return sorted(mount["volume"] for mount in node.status()["previousDriver"]["mounts"])


def test_a_live_mount_is_replaced_with_no_failed_read_and_its_daemon_ends(node, mount_before):
    pod = node.pod().seed()
    readers.seed(node.minio, pod.bucket)
    old = mount_before(pod)
    container = pod.container()
    assert remaining(node) == ["data"]
    with readers.Readers(container.process.pid, hold=0.3) as running:
        with open(container.root / "data/seed") as held:
            pod.publish()
            assert (remaining(node), pod.daemon["state"]) == ([], "running")
            running.wait_for_calls()
            assert held.read() == pod.bucket
        until(lambda: old.poll() is not None, "the old daemon to exit")
        running.wait_for_calls()
        assert running.problems() == []


def test_a_dead_mount_is_healed_and_one_that_is_refused_stays_listed(node, mount_before):
    refused, dead = node.pod(None, "no-such-option").seed(), node.pod(volume="dead").seed()
    kept, killed = mount_before(refused), mount_before(dead)
    data = dead.container().root / "data"
    killed.kill()
    killed.wait()
    for pod in (refused, dead):
        pod.publish()
    assert refused.reads_seed()
    assert dead.reads_seed(data)
    assert remaining(node) == ["data"]

    for pod in (refused, dead):
        pod.unpublish()
    node.wait_for_leftovers()
    assert until(lambda: kept.poll() is not None, "the old daemon to exit")

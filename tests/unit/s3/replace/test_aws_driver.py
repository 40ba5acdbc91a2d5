"""The AWS driver's Mountpoint pods are let go, and what remains of that driver is listed."""

import re
import shutil
import socket
import subprocess

import pytest

from agent.base.sockets import short_address
from agent.cli.status import as_tables
from agent.kube.trim import trim_pod
from agent.linux.mountinfo import parse_mountinfo
from agent.s3.replace.aws_driver import AwsDriver
from hack.paths import REPO


def pod(name, container="mountpoint", phase="Running", namespace="mount-s3"):
    metadata = {"name": name, "namespace": namespace, "uid": f"uid-{name}"}
    status = {"phase": phase, "containerStatuses": [{"name": container}]}
    return trim_pod({"metadata": metadata, "spec": {}, "status": status})


@pytest.fixture
def comm(tmp_path):
    def make(name):
        folder = tmp_path / f"pods/uid-{name}/volumes/kubernetes.io~empty-dir/comm"
        folder.mkdir(parents=True)
        return folder

    return make


@pytest.fixture
def listener():
    with socket.socket(socket.AF_UNIX) as server:

        def listen(path):
            with short_address(path) as address:
                server.bind(address)
            server.listen()
            server.setblocking(False)
            return server

        yield listen


def test_only_mountpoint_pods_are_told_to_end_and_only_once_the_driver_is_ours(tmp_path, comm):
    pods = [pod("mp-a"), pod("mp-b", container="app"), pod("web"), pod("mp-not-started")]
    folders, problem = [comm(name) for name in ("mp-a", "mp-b", "web")], "another plugin is live"
    predecessor = AwsDriver(tmp_path, lambda: pods, lambda: problem)
    predecessor.step()
    assert not any((folder / "mount.exit").exists() for folder in folders)
    problem = None
    predecessor.step()
    assert [(folder / "mount.exit").exists() for folder in folders] == [True, False, False]


def test_a_pod_that_starts_to_wait_for_its_mount_later_gets_an_empty_call(tmp_path, comm, listener):
    pods, folder = [pod("mp-a")], comm("mp-a")
    predecessor = AwsDriver(tmp_path, lambda: pods, lambda: None)
    soon = predecessor.step()
    server = listener(folder / "mount.sock")
    predecessor.step()
    with server.accept()[0] as call:
        assert call.recv(1) == b""
    pods[0] = pod("mp-a", phase="Succeeded")
    assert soon < 10 < predecessor.step()


def test_links_in_the_pods_folder_are_not_followed(tmp_path, comm, listener):
    folder, server = comm("mp-a"), listener(tmp_path / "other.sock")
    (folder / "mount.exit").symlink_to(tmp_path / "other-file")
    (folder / "mount.sock").symlink_to(tmp_path / "other.sock")
    AwsDriver(tmp_path, lambda: [pod("mp-a")], lambda: None).step()
    assert not (tmp_path / "other-file").exists()
    with pytest.raises(BlockingIOError):
        server.accept()


def test_status_lists_the_mounts_and_pods_that_remain(tmp_path):
    root = tmp_path / "plugins/s3.csi.aws.com"
    target = f"{tmp_path}/pods/uid-{{}}/volumes/kubernetes.io~csi/{{}}/mount"
    paths = [
        (1, f"{root}/mnt/mp-a"),
        (1, f"{root}/daemons/abc/source-1"),  # A replacement that has begun.
        (1, target.format("web", "old-volume")),
        (2, f"{root}/daemons/abc/source-0"),
        (2, target.format("web", "moved-volume")),
        (3, target.format("gone", "from-systemd")),
    ]
    lines = (f"9 1 0:{device} / {path} rw - fuse mountpoint-s3 rw" for device, path in paths)
    pods = [pod("web", "app", namespace="team"), pod("mp-a"), pod("mp-done", phase="Succeeded")]
    predecessor = AwsDriver(tmp_path, lambda: pods, lambda: None)
    remains = predecessor.remains(parse_mountinfo("\n".join(lines).encode()))

    status = {"node": "n", "version": "1", "checks": {}, "findings": [], "previousDriver": remains}
    listed = as_tables(status).partition("LEFT BY THE PREVIOUS DRIVER")[2].split("\n\n")[0]
    assert [line.split(None, 2) for line in listed.splitlines()[1:]] == [
        ["mount", "from-systemd", "(deleted pod)"],
        ["mount", "old-volume", "team/web"],
        ["pod", "mount-s3/mp-a", "-"],
    ]
    status["previousDriver"] = {"mounts": [], "mountpointPods": []}
    assert "PREVIOUS" not in as_tables(status)


PAGES = [REPO / "docs/migration.md", REPO / "docs/reference/migration-back.md"]
STEPS = [step for page in PAGES for step in re.findall(r"(?s)```sh\n(.*?)```", page.read_text())]


@pytest.mark.parametrize("step", STEPS, ids=range(len(STEPS)))
def test_a_pasted_step_of_the_migration_stops_at_its_first_failure(step, tmp_path):
    for program in ("kubectl", "helm", "aws", "csi-node-agent"):
        (tmp_path / program).write_text(f"#!/bin/sh\necho {program} >>calls\nexit 7\n")
        (tmp_path / program).chmod(0o755)
    env = dict.fromkeys(("NODE", "IMAGE", "CLUSTER", "AWS_CHART"), "x") | {"PATH": str(tmp_path)}
    pasted = f"{step}echo the shell lives, and saw $?\n"
    shell = subprocess.run(
        [shutil.which("bash")], input=pasted, text=True, env=env, cwd=tmp_path, capture_output=True
    )
    assert shell.stdout == "the shell lives, and saw 7\n"
    first_command = step.removeprefix("( set -euo pipefail\n").partition("\n")[0]
    assert len((tmp_path / "calls").read_text().split()) == 1 + first_command.count("|")

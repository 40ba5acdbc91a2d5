"""Upgrades from the real 0.3.0 with staged files pending, and a rollback to it."""

import os
from contextlib import suppress

import grpc
import pytest

from agent import __version__
from hack.lab import released
from hack.lab.bare_node import is_running, until
from tests.support.staged import lose_all_but_the_disk, staged

PENDING = {"result": b"closed\n", "deep/er/naïve name.csv": b"a,b\n", "nothing": b""}


@pytest.fixture
def bucket(node, minio):
    """A bucket that refuses the agent's uploads until `allow_uploads`."""
    bucket = minio.bucket()
    keys = minio.user(bucket, bucket, read_only=True)
    node.env = {"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key}
    return bucket


def allow_uploads(minio, bucket):
    minio.policy(bucket, bucket)


def write(pod, files):
    for name, content in files.items():
        (pod.target / name).parent.mkdir(parents=True, exist_ok=True)
        (pod.target / name).write_bytes(content)


def leave(pod):
    until(lambda: pod.unpublish() is None, "the pod to go", ignore=grpc.RpcError, interval=0.2)


def wait_until_stored(minio, bucket, files):
    def is_stored():
        return {name: minio.get(bucket, name) for name in files} == files

    until(is_stored, "the pending files to be in the bucket", interval=0.2)


@pytest.mark.parametrize("daemon", ["lives", "is-gone"])
def test_files_that_are_pending_in_0_3_0_reach_the_bucket(node, minio, bucket, daemon):
    pod = staged(node.start(wrapper=released.wrapper("0.3.0")), bucket).publish()
    write(pod, PENDING)
    (pod.target / "link").symlink_to("result")
    if daemon == "lives":
        node.restart()
        assert pod.publish().daemon["state"] == "running"
        assert (pod.target / "result").read_bytes() == b"closed\n"
    else:
        lose_all_but_the_disk(node)
        node.start()
    assert minio.objects(bucket) == []
    allow_uploads(minio, bucket)
    wait_until_stored(minio, bucket, PENDING)
    leave(pod)

    later = staged(node, bucket).publish()
    assert os.readlink(later.target / "link") == "result"
    leave(later)
    node.wait_for_leftovers()


def test_a_rollback_harms_no_staged_mount_and_no_pending_file(node, minio, bucket):
    pod = staged(node.start(), bucket).publish()
    write(pod, {"before": b"1"})
    pid = pod.daemon["pid"]
    node.restart(wrapper=released.wrapper())
    with suppress(PermissionError):  # If nothing holds the pod now, `close` tells of the refusal.
        write(pod.publish(), {"after": b"2"})
    assert is_running(pid)

    lose_all_but_the_disk(node)
    node.start(wrapper=released.wrapper()).restart()
    allow_uploads(minio, bucket)
    wait_until_stored(minio, bucket, {"before": b"1", "after": b"2"})


def test_a_staging_folder_that_cannot_be_read_is_reported_and_kept(node, minio, bucket):
    write(staged(node.start(), bucket).publish(), PENDING)
    lose_all_but_the_disk(node)
    (about,) = node.layout.staged.glob("*/about.json")
    about.write_text("{")
    node.start()
    (finding,) = until(lambda: node.findings("StoredFileUnreadable"))
    assert f"{about}: it is damaged" in finding["evidence"]

    allow_uploads(minio, bucket)
    staged(node, bucket).publish()
    wait_until_stored(minio, bucket, PENDING)


def test_a_dead_daemon_of_0_3_0_is_healed_by_the_new_one_and_a_rollback_keeps_its_files(
    node, minio, bucket
):
    pod = staged(node.start(wrapper=released.wrapper("0.3.0")), bucket, "prefix=team/").publish()
    write(pod, PENDING)
    node.restart()
    pod.kill_daemon()
    assert (pod.daemon["version"], (pod.target / "result").read_bytes()) == (
        __version__,
        b"closed\n",
    )

    lose_all_but_the_disk(node)
    allow_uploads(minio, bucket)
    node.start(wrapper=released.wrapper("0.3.0"))
    until(lambda: "cannot start" in node.status()["s3"]["staged"][0]["problem"])
    assert minio.objects(bucket) == []
    node.restart()
    wait_until_stored(minio, bucket, {f"team/{name}": data for name, data in PENDING.items()})

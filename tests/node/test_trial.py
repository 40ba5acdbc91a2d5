"""What a store is declared to support is tried before a pod's file depends on it."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.report.control import ask
from hack.lab import released
from hack.lab.bare_node import BACKEND, Pod, refusal, until
from hack.lab.event_sink import EventSink
from hack.lab.front import closed_port
from tests.support.capable_store import CapableStore

pytestmark = pytest.mark.skipif(BACKEND != "mountpoint", reason="only mount-s3 sends such requests")

BOTH = "rename,append"


def append(file, text):
    with open(file, "a") as stream:
        stream.write(text)


@pytest.mark.parametrize("declared_by", ["the volume", "the cluster"])
def test_a_false_declaration_destroys_nothing(node, minio, declared_by):
    is_own = declared_by == "the volume"
    with EventSink(node) as sink:
        node.start(*([] if is_own else [f"--store-supports={BOTH}"]))
        attributes = {"storeSupports": BOTH} if is_own else {}
        pod = node.pod(None, "incremental-upload", "prefix=team/", **attributes).publish()
        (pod.target / "old").write_text("kept")
        for step in (pod.publish, pod.kill_daemon, lambda: ask(node.control, "replace", all=True)):
            step()
            with pytest.raises(OSError, match="cross-device"):
                os.rename(pod.target / "old", pod.target / "new")
            with pytest.raises(PermissionError):
                append(pod.target / "old", "more")
        assert minio.objects(pod.bucket) == ["team/old"]
        assert minio.get(pod.bucket, "team/old") == b"kept"
        assert not pod.daemon["outdated"]
        until(lambda: sum("destroys the file" in event["message"] for event in sink.events) == 2)


def test_a_true_declaration_is_trusted_and_a_heal_does_not_try_it_again(node, minio):
    with CapableStore(minio) as store:
        pod = node.start().pod(None, store.option, "incremental-upload", storeSupports=BOTH)
        pod.publish()
        assert minio.objects(pod.bucket) == []
        tried = len(store.requests)
        pod.kill_daemon()
        (pod.target / "old").write_text("one")
        append(pod.target / "old", ", two")
        os.rename(pod.target / "old", pod.target / "new")
        assert (minio.objects(pod.bucket), minio.get(pod.bucket, "new")) == (["new"], b"one, two")
        assert not [request for request in store.requests[tried:] if "trial" in request.key]


def test_trials_of_one_folder_at_the_same_time_do_not_disturb_each_other(node, minio):
    bucket = minio.bucket()
    node.start()
    with CapableStore(minio) as store, ThreadPoolExecutor() as threads:
        options = (store.option, "incremental-upload")
        pods = [node.pod(bucket, *options, volume=name, storeSupports=BOTH) for name in "abcd"]
        for pod in list(threads.map(Pod.publish, pods)):
            append(pod.target / pod.name, "one")
            append(pod.target / pod.name, ", two")
            os.rename(pod.target / pod.name, pod.target / pod.uid)
        assert sorted(minio.objects(bucket)) == sorted(pod.uid for pod in pods)


def test_an_identity_that_may_not_delete_can_append_and_leaves_one_file_in_all(node, minio):
    bucket = minio.bucket()
    node.start()
    with CapableStore(minio) as store, store.refuse(kind="DELETE"):
        for volume in ("one", "two"):
            options = (store.option, "incremental-upload")
            pod = node.pod(bucket, *options, volume=volume, storeSupports="append").publish()
            append(pod.target / "log", volume)
        assert minio.get(bucket, "log") == b"onetwo"
        assert minio.objects(bucket) == [".csi-node-agent-trial/file", "log"]


def test_an_earlier_releases_daemon_with_a_false_declaration_gets_the_guard_unasked(node, minio):
    pod = node.start(wrapper=released.wrapper("0.3.0")).pod(storeSupports="rename").publish()
    (pod.target / "old").write_text("kept")
    node.restart()
    pod.publish()
    until(lambda: pod.daemon["replacements"])
    with pytest.raises(OSError, match="cross-device"):
        os.rename(pod.target / "old", pod.target / "new")
    assert minio.objects(pod.bucket) == ["old"]


def test_a_store_that_cannot_be_reached_for_the_trial_is_named(node):
    with closed_port() as port:
        pod = node.start().pod(None, f"endpoint-url=http://127.0.0.1:{port}", storeSupports=BOTH)
        assert "connection refused" in refusal(pod.publish)[1]
    node.wait_for_leftovers()

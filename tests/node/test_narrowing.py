"""A volume that would show more than it asks for gets no new pod, and its old ones lose nothing.

An attribute is added to a request after its mount, which is how an upgraded agent finds it.
"""

from agent.report.control import ask
from hack.lab.bare_node import refusal, until, with_keys
from hack.lab.event_sink import EventSink
from tests.support.staged import lose_all_but_the_disk, staged


def test_new_pods_are_refused_while_a_running_one_is_healed_and_replaced(node, minio):
    with EventSink(node) as sink:
        running = node.start().pod().seed().publish()
        running.request.volume_context["prefix"] = "team"
        running.publish()
        new = node.pod(running.bucket, prefix="team")
        code, message = refusal(new.publish)
        assert (code, "put 'prefix=team/' in mountOptions" in message) == ("INVALID_ARGUMENT", True)
        assert not new.target.exists()
        until(lambda: any("new pods are refused" in event["message"] for event in sink.events))

        running.kill_daemon()
        ask(node.control, "replace", all=True)
        assert (running.reads_seed(), running.daemon["replacements"]) == (True, 1)

        minio.put(running.bucket, "team/own", "")
        cured = node.pod(running.bucket, "prefix=team/", prefix="team").publish()
        assert [file.name for file in cured.target.iterdir()] == ["own"]


def test_a_refused_pod_still_brings_the_keys_for_files_that_a_reboot_left(node, minio):
    bucket = minio.bucket()
    cannot_write = minio.user(bucket, bucket, read_only=True)
    writer = with_keys(staged(node.start(), bucket), cannot_write).publish()
    (writer.target / "result").write_text("kept")
    lose_all_but_the_disk(node)
    helper = with_keys(staged(node.start(), bucket, prefix="team"), minio.keys)
    assert "prefix=team/" in refusal(helper.publish)[1]
    until(lambda: minio.get(bucket, "result") == b"kept")
    writer.unpublish()
    node.wait_for_leftovers()


def test_a_volume_that_may_name_an_empty_secret_waits_for_the_api_server(node):
    pod = node.start().pod(authenticationSource="")
    code, message = refusal(pod.publish)
    assert (code, "the mount waits" in message, node.daemons()) == ("UNAVAILABLE", True, [])

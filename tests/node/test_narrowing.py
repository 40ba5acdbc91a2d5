"""A volume that would show more than it asks for gets no new pod, and its old ones lose nothing.

Release 0.3.0 mounted such volumes, so it makes the running mounts and the pending files here.
"""

from agent.report.control import ask
from hack.lab import released
from hack.lab.bare_node import refusal, until, with_keys
from hack.lab.event_sink import EventSink
from tests.support.staged import lose_all_but_the_disk, staged


def test_new_pods_are_refused_while_a_running_one_is_healed_and_replaced(node, minio):
    with EventSink(node) as sink:
        node.start(wrapper=released.wrapper("0.3.0"))
        running = node.pod(prefix="team").seed().publish()
        node.restart()
        running.publish()
        new = node.pod(running.bucket, prefix="team")
        code, message = refusal(new.publish)
        assert (code, "put 'prefix=team/' in mountOptions" in message) == ("INVALID_ARGUMENT", True)
        assert not new.target.exists()
        until(lambda: any("new pods are refused" in event["message"] for event in sink.events))

        running.kill_daemon()
        ask(node.control, "replace", all=True)
        assert (running.reads_seed(), running.daemon["replacements"] > 0) == (True, True)

        minio.put(running.bucket, "team/own", "")
        cured = node.pod(running.bucket, "prefix=team/", prefix="team").publish()
        assert [file.name for file in cured.target.iterdir()] == ["own"]


def test_files_that_a_reboot_left_are_uploaded_although_their_volume_is_refused(node, minio):
    bucket = minio.bucket()
    cannot_write = minio.user(bucket, bucket, read_only=True)
    env = {"AWS_ACCESS_KEY_ID": bucket, "AWS_SECRET_ACCESS_KEY": cannot_write.access_key}
    node.start(env=env, wrapper=released.wrapper("0.3.0"))

    def pod(volume):
        return staged(node, bucket, volume=volume, prefix="team", sandbox=False)

    writers = {"drivers": pod("drivers"), "own": with_keys(pod("own"), cannot_write)}
    for name, writer in writers.items():
        (writer.publish().target / name).write_text("kept")
    lose_all_but_the_disk(node)

    node.start(env={})
    until(lambda: minio.get(bucket, "drivers") == b"kept")
    assert "prefix=team/" in refusal(with_keys(pod("own"), minio.keys).publish)[1]
    until(lambda: minio.get(bucket, "own") == b"kept", "the refused pod's keys to be used")
    for writer in writers.values():
        writer.unpublish()
    node.wait_for_leftovers()


def test_a_volume_that_may_name_an_empty_secret_waits_for_the_api_server(node):
    pod = node.start().pod(authenticationSource="")
    code, message = refusal(pod.publish)
    assert (code, "the mount waits" in message, node.daemons()) == ("UNAVAILABLE", True, [])

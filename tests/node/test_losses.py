"""A pod hears which files a death has cost it, and then never that all is well."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from agent.linux.mounts import closing
from agent.report.control import ask
from hack.lab.bare_node import is_running, until
from hack.lab.event_sink import EventSink
from hack.lab.front import Stall


@pytest.fixture
def told(node):
    """Starts the agent. `told` waits for an Event, and gives the good news and the bad."""

    def messages(pod, reason):
        mine = (event for event in sink.events if event["involvedObject"]["name"] == pod.name)
        return [event["message"] for event in mine if event["reason"] == reason]

    def told(pod, words, reason="OpenFilesLost"):
        until(lambda: any(words in message for message in messages(pod, reason)), words)
        return messages(pod, "MountHealed"), messages(pod, "OpenFilesLost")

    with EventSink(node) as sink:
        node.start()
        yield told


@contextmanager
def writing(name, **options):
    fd = os.open(name, os.O_WRONLY | os.O_CREAT, **options)
    os.write(fd, b"part")
    try:
        yield fd
    finally:
        with suppress(OSError):
            os.close(fd)


def open_folder(pod):
    return closing(os.open(pod.target, os.O_RDONLY | os.O_DIRECTORY))


def redirect(pod, folder):
    """`cat >out` in the pod. The shell opens the file, and only `cat` checks its `close`."""
    pod.cgroup.mkdir(exist_ok=True)
    script = f"echo 0 >{pod.cgroup}/cgroup.procs; cat >/proc/self/fd/{folder}/out; exit $?"
    command = ["sh", "-c", script]
    return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[folder], bufsize=0)


def test_the_writers_pod_hears_the_name_and_the_other_that_all_is_well(node, told):
    writer = node.pod().publish()
    other = node.pod(writer.bucket).publish()
    assert node.metric("s3_uploads_lost_total") == 0
    with open_folder(writer) as folder, redirect(writer, folder) as cat:
        cat.stdin.write(b"part")
        until(lambda: (writer.target / "out").stat().st_size)
        writer.kill_daemon()
    assert cat.returncode
    assert told(other, "works again", "MountHealed")[1] == []
    assert told(writer, '"out"')[0] == []
    assert node.metric("s3_uploads_lost_total") == 1
    [finding] = until(lambda: node.findings("OpenFilesLost"))
    assert (finding["pod"]["name"], '"out"' in finding["evidence"]) == (writer.name, True)
    assert f'pod=default/{writer.name} paths="[\\"out\\"]"' in node.logs()


def test_a_writer_inside_close_is_named(node, minio, told):
    with Stall(minio, b"PUT ") as store, ThreadPoolExecutor() as threads:
        pod = node.pod(None, store.option).publish()
        fd = os.open(pod.target / "out", os.O_WRONLY | os.O_CREAT)
        store.flowing.clear()
        os.write(fd, b"whole")
        close = threads.submit(os.close, fd)
        until(lambda: store.held and not os.path.lexists(f"/proc/self/fd/{fd}"))
        pod.kill_daemon()
        assert close.exception(60)
        assert told(pod, '"out"')[0] == []


@pytest.mark.parametrize("leaves", [False, True], ids=["stays", "leaves"])
def test_an_upload_that_goes_on_after_close_is_named(node, minio, told, leaves):
    """Both backends send an empty file only when it is released."""
    with Stall(minio, b"/out") as store:
        pod = node.pod(None, store.option).publish()
        other = node.pod(pod.bucket, store.option).publish()
        fd = os.open(pod.target / "out", os.O_WRONLY | os.O_CREAT)
        store.flowing.clear()
        os.close(fd)
        until(lambda: store.held)
        if leaves:
            pod.unpublish()
        other.kill_daemon()
        assert told(pod, '"out"')[0] == []


def test_a_write_through_a_relay_fails_and_is_named_when_the_next_daemon_dies(node, minio, told):
    pod = node.pod().publish()
    other = node.pod(pod.bucket).publish()
    with open_folder(pod) as folder:
        pod.kill_daemon()
        told(other, "works again", "MountHealed")  # Until then, an `open` passes for a writer.
        with redirect(pod, folder) as cat:
            cat.stdin.write(b"part")
            until(lambda: (pod.target / "out").stat().st_size)
            pod.kill_daemon()
            told(pod, '"out"')
    assert cat.returncode
    assert minio.get(pod.bucket, "out") is None
    assert told(other, "works again", "MountHealed")[1] == []


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "with no agent"])
def test_a_killed_relay_names_what_it_was_writing(node, told, watched):
    pod = node.pod().publish()
    with open_folder(pod) as folder:
        pod.kill_daemon()
        with writing("out", dir_fd=folder):
            [relay] = pod.daemon["earlier"]
            watched or node.stop()
            os.kill(relay["pid"], signal.SIGKILL)
            until(lambda: not is_running(relay["pid"]))
    watched or node.start()
    told(pod, '"out"')


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "with no agent"])
def test_a_killed_replaced_daemon_names_what_it_was_writing(node, told, watched):
    pod = node.pod().publish()
    pid = pod.daemon["pid"]
    with writing(pod.target / "out"):
        ask(node.control, "replace", volumes=["data"])
        until(lambda: pod.daemon["earlier"])
        watched or node.stop()
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_running(pid))
        watched or node.start()
        told(pod, 'out"')


def test_a_death_that_no_agent_saw_may_have_cost_files(node, told):
    pod, reader = node.pod().publish(), node.pod(volume="other", read_only=True).publish()
    pids = [pod.daemon["pid"], reader.daemon["pid"]]
    node.stop()
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, pids)))
    node.start()
    assert told(reader, "works again", "MountHealed")[1] == []
    assert told(pod, "may be lost")[0] == []
    assert node.metric("s3_uploads_lost_total") == 0


@pytest.mark.parametrize("adopted", [False, True], ids=["own", "adopted"])
def test_a_pod_that_leaves_before_the_heal_is_told(node, told, adopted):
    pod = node.pod().publish()
    pid = pod.daemon["pid"]
    if adopted:
        node.restart()
    program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    next(node.layout.backends.glob(f"*/root/**/{program}")).chmod(0o444)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not pod.daemon["pid"])
    pod.unpublish()
    assert told(pod, "may be lost")[0] == []

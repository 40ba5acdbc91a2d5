"""A pod's sandbox stops only when the bucket has the pod's files."""

import os
import signal
import subprocess
import time

import pytest

from agent.linux.cgroups import Cgroups
from agent.report.control import ask
from hack.lab import released
from hack.lab.bare_container import Sandbox
from hack.lab.bare_node import BACKEND, until
from hack.lab.front import Front
from tests.support.staged import staged

needs_a_witness = pytest.mark.skipif(BACKEND != "mountpoint", reason="needs mount-s3 on PATH")
# Neither checks the call in which its file is uploaded.
UNCHECKED = ["touch {}", "(echo one; /bin/echo two; true) >{}"]


@pytest.fixture
def store(minio):
    with Front(minio) as front:
        yield front


def finish(pod, script="true"):
    """Run the pod's last command, and ask its sandbox to stop."""
    pod.run(f"{script}; true", stderr=subprocess.DEVNULL).wait(60)
    pod.sandbox.stop()


def stays(pod):
    until(lambda: pod.hold == "waiting" or pod.sandbox.has_stopped(), "the agent to see the end")
    time.sleep(0.5)
    return not pod.sandbox.has_stopped()


def ends(pod):
    return until(pod.sandbox.has_stopped, "the sandbox to stop")


def direct(node, store, bucket=None):
    return node.pod(bucket, store.option, sandbox=True).publish()


def uploads(store, effect, name=""):
    """A fault for each request that would store a file."""

    def is_upload(request):
        return request.method in ("PUT", "POST") and name in request.key

    return getattr(store, effect)(when=is_upload)


def test_a_staged_pod_ends_once_its_file_is_stored_through_an_agents_restart(node, store, minio):
    pod = staged(node.start(), None, store.option).publish()
    idle = staged(node, None, store.option, volume="other").publish()
    with uploads(store, "silence"):
        finish(pod, "echo today >result")
        finish(idle)
        assert ends(idle)
        assert stays(pod)
        assert node.metric("s3_held_pods") == 1
        node.restart()
        assert stays(pod)
        [finding] = until(lambda: node.findings("UploadsPending"))
        assert (finding["pod"]["name"], "result" in finding["evidence"]) == (pod.name, True)
    assert ends(pod)
    assert minio.get(pod.bucket, "result") == b"today\n"
    pod.unpublish()
    idle.unpublish()
    node.wait_for_leftovers()


def test_discard_releases_a_held_pod(node, store):
    pod = staged(node.start(), None, store.option).publish()
    with uploads(store, "refuse"):
        finish(pod, "echo today >result")
        assert stays(pod)
        ask(node.control, "discard", volume="data", confirmed=True)
        assert ends(pod)


def test_a_pod_is_held_again_after_the_holder_dies_and_in_its_next_sandbox(node, store):
    pod = staged(node.start(), None, store.option).publish()

    def holders():
        return Cgroups(None).pids(node.layout.holder_cgroup)

    [first] = holders()
    os.kill(first, signal.SIGKILL)
    until(lambda: holders() - {first} and pod.hold == "ready", "another holder")
    finish(pod)
    assert ends(pod)
    pod.sandbox = Sandbox(pod)
    until(lambda: pod.hold == "ready", "the next sandbox to be held")
    with uploads(store, "silence"):
        finish(pod, "echo today >result")
        assert stays(pod)
    assert ends(pod)


def test_the_last_release_ends_the_holds_that_it_cannot_keep(node, store):
    pod = direct(node.start(), store)
    node.restart(wrapper=("env", f"--chdir={released.source()}"))
    finish(pod)
    assert ends(pod)


@pytest.mark.parametrize("script", UNCHECKED)
def test_a_direct_pod_waits_for_an_upload_that_goes_on_after_close(node, store, minio, script):
    pod = direct(node.start(), store)
    with uploads(store, "silence"):
        writer = pod.run(script.format("out"))
        if BACKEND == "mountpoint" and "touch" in script:
            assert writer.wait(60) == 0
        until(lambda: any(request.method in ("PUT", "POST") for request in store.requests))
        pod.sandbox.stop()
        assert stays(pod)
    assert ends(pod)
    assert minio.get(pod.bucket, "out") is not None
    writer.wait(60)


@pytest.mark.parametrize("script", UNCHECKED)
def test_a_direct_pod_that_lost_a_file_does_not_end(node, store, minio, script):
    pod = direct(node.start(), store)
    with uploads(store, "refuse"):
        finish(pod, script.format("out"))
        assert stays(pod)
        node.restart()
        assert stays(pod)
    assert minio.get(pod.bucket, "out") is None
    [finding] = until(lambda: node.findings("PodHeld"))
    assert finding["pod"]["name"] == pod.name
    assert not pod.sandbox.has_stopped()


def test_a_direct_pod_whose_daemon_crashed_under_a_file_does_not_end(node, store):
    pod = direct(node.start(), store)
    other = direct(node, store, pod.bucket)
    with pod.run("cat >out; true", stdin=subprocess.PIPE, bufsize=0) as writer:
        writer.stdin.write(b"part")
        until(lambda: (pod.target / "out").stat().st_size)
        pod.kill_daemon()
    finish(pod)
    finish(other, "echo fine >other")
    assert ends(other)
    assert stays(pod)


@needs_a_witness
@pytest.mark.parametrize(("again", "is_held"), [("a/out", False), ("b/out", True)])
def test_only_the_same_path_makes_up_for_a_lost_file(node, store, minio, again, is_held):
    pod = direct(node.start(), store)
    for folder in "ab":
        minio.put(pod.bucket, f"{folder}/seed", "")
    with uploads(store, "refuse"):
        pod.run("echo 1 | cat >a/out", stderr=subprocess.DEVNULL).wait(60)
        until(lambda: node.findings("OpenFilesLost"))
    until(lambda: pod.run(f"echo 2 | cat >{again}").wait(60) == 0)
    finish(pod)
    assert stays(pod) if is_held else ends(pod)
    assert minio.get(pod.bucket, again) == b"2\n"


@needs_a_witness
def test_a_pod_that_lost_nothing_ends_beside_a_loser_and_a_stalled_upload(node, store):
    loser = direct(node.start(), store)
    slow, other = direct(node, store, loser.bucket), direct(node, store, loser.bucket)
    with uploads(store, "refuse", "lost"), uploads(store, "silence", "slow"):
        finish(loser, "touch lost")
        finish(slow, "touch slow")
        finish(other, "touch fine")
        assert ends(other)
        assert (stays(loser), stays(slow)) == (True, True)
    assert ends(slow)
    [told] = until(lambda: node.findings("OpenFilesLost"))
    assert told["pod"]["name"] == loser.name


@needs_a_witness
def test_a_crash_that_no_agent_saw_holds_only_the_pod_that_was_writing(node, store):
    pod = direct(node.start(), store)
    other, pid = direct(node, store, pod.bucket), pod.daemon["pid"]
    assert other.run("echo fine | cat >other").wait(60) == 0
    with uploads(store, "silence"):
        assert pod.run("touch out").wait(60) == 0
        node.stop()
        os.kill(pid, signal.SIGKILL)
        pod.sandbox.stop()
        other.sandbox.stop()
        node.start()
        assert ends(other)
        assert stays(pod)

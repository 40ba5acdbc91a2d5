"""A pod's sandbox stops only when the bucket has the pod's files."""

import copy
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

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
OPEN = "out = os.open('out', os.O_WRONLY | os.O_CREAT | os.O_TRUNC)"
SYNCED = f"{OPEN}; os.write(out, b'first'); os.fsync(out)"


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


def direct(node, store, bucket=None, *options):
    return node.pod(bucket, store.option, *options, sandbox=True).publish()


def python(code):
    return shlex.join([sys.executable, "-S", "-c", code])


def notes_of(pod):
    return pod.node.layout.daemon(pod.daemon["id"]).unstored


def lose(pod, store, script):
    with uploads(store, "refuse"):
        pod.run(script, stderr=subprocess.DEVNULL).wait(60)
        until(lambda: list(notes_of(pod).glob("*/0.*")), "the loss to be noted")


@contextmanager
def kept_open(pod, code):
    """Runs the code, and leaves its files open during the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with pod.run(python(f"import os; {code}; print(flush=True); os.read(0, 1)"), **pipes) as writer:
        assert writer.stdout.readline()
        yield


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


def test_a_pod_with_two_volumes_waits_for_the_slower(node, store, minio):
    pod = direct(node.start(), store)
    second = copy.copy(pod)
    second.target = pod.target.parent.with_name("second") / "mount"
    second.target.parent.mkdir()
    second.request = copy.deepcopy(pod.request)
    second.request.target_path, second.request.volume_id = str(second.target), "second"
    second.request.volume_context["bucketName"] = bucket = minio.bucket()
    second.publish()
    until(lambda: [hold["state"] for hold in node.status()["s3"]["holds"]] == ["ready"] * 2)
    with uploads(store, "silence"):
        writer = second.run("touch out")
        until(lambda: any(request.method in ("PUT", "POST") for request in store.requests))
        pod.sandbox.stop()
        until(lambda: {h["state"] for h in node.status()["s3"]["holds"]} == {"none", "waiting"})
        time.sleep(0.5)
        assert (pod.sandbox.has_stopped(), node.findings("PodNotHeld")) == (False, [])
    assert ends(pod)
    assert minio.get(bucket, "out") == b""
    writer.wait(60)


@needs_a_witness
def test_a_crash_costs_a_pod_that_wrote_nothing_no_more_for_a_restart_of_the_agent(node, store):
    pod = direct(node.start(), store)
    before = pod.daemon
    node.stop()
    os.kill(before["pid"], signal.SIGKILL)
    node.start()
    until(lambda: pod.daemon["restarts"] > before["restarts"], "the heal")
    node.restart()
    finish(pod)
    assert ends(pod)


@needs_a_witness
def test_an_upload_that_fails_within_the_next_open_is_a_loss(node, store, minio):
    pod = direct(node.start(), store)
    # The socket delays the file's release, as a busy daemon does.
    delay = "ends = socket.socketpair(); socket.send_fds(ends[0], [b'-'], [out]); os.close(out)"
    with uploads(store, "refuse"):
        finish(pod, python(f"import os, socket; {OPEN}; {delay}; open('out')"))
        assert stays(pod)
    assert minio.get(pod.bucket, "out") is None


@needs_a_witness
def test_an_earlier_writers_close_does_not_make_up_for_a_later_loss(node, store, minio):
    first = direct(node.start(), store)
    second = direct(node, store, first.bucket)
    with kept_open(first, SYNCED):
        lose(second, store, "echo second | cat >out")
    finish(first)
    assert ends(first)
    finish(second)
    assert stays(second)
    assert minio.get(first.bucket, "out") == b"first"


@needs_a_witness
def test_a_pod_does_not_wait_for_the_next_writer_of_its_file(node, store):
    first = direct(node.start(), store)
    second = direct(node, store, first.bucket)
    with ExitStack() as later:
        with kept_open(first, f"{OPEN}; os.write(out, b'first'); os.close(os.dup(out))"):
            later.enter_context(kept_open(second, OPEN))
        finish(first)
        assert ends(first)


@needs_a_witness
def test_a_file_that_was_synced_is_not_lost_with_its_daemon(node, store, minio):
    pod = direct(node.start(), store)
    with kept_open(pod, SYNCED):
        pod.kill_daemon()
    finish(pod)
    assert ends(pod)
    assert minio.get(pod.bucket, "out") == b"first"


@needs_a_witness
def test_opening_the_old_object_to_append_does_not_make_up_for_a_loss(node, store, minio):
    pod = direct(node.start(), store)
    minio.put(pod.bucket, "out", "yesterday")
    lose(pod, store, "echo today | cat >out")
    until(lambda: pod.run(python("open('out', 'a+').close()")).wait(60) == 0)
    finish(pod)
    assert stays(pod)
    assert minio.get(pod.bucket, "out") == b"yesterday"


@needs_a_witness
def test_a_loss_in_a_folder_that_only_a_listing_named_can_be_made_up_for(node, store, minio):
    bucket = minio.bucket()
    minio.put(bucket, "a/seed", "")
    pod = direct(node.start(), store, bucket, "metadata-ttl=60")
    lose(pod, store, "ls >/dev/null; echo 1 | cat >a/out")
    pod.kill_daemon()
    finish(pod, "echo 2 | cat >a/out")
    assert ends(pod)
    assert minio.get(bucket, "a/out") == b"2\n"


@needs_a_witness
def test_the_notes_of_losses_do_not_pile_up(node, store):
    pod = direct(node.start(), store)
    notes = notes_of(direct(node, store, pod.bucket))
    earlier = [notes / f"{number}" for number in range(4096)]
    for place in earlier:
        (place / f"0.{pod.uid}").mkdir(parents=True)
    before = len(os.listdir(notes))
    with uploads(store, "refuse"):
        finish(pod, "for n in 1 2 3 4; do echo $n | cat >$n; done")
        assert stays(pod)
    assert len(os.listdir(notes)) == before + 1
    pod.unpublish()
    until(lambda: len(os.listdir(notes)) == before - len(earlier), "the notes to go with the pod")

"""On a store that is not AWS's, no rename or append destroys data.

Where the program matters less than the guard, a daemon that believes every rename stands in for
mount-s3. The kernel, the launcher and the guard are real.
"""

import ctypes
import errno
import os
import shutil
import subprocess

import pytest

from agent.report.control import ask
from hack.lab import released
from hack.lab.bare_node import BACKEND, refusal, until
from hack.lab.event_sink import EventSink
from hack.paths import REPO
from hatch_build import GUARD

AT_FDCWD, RENAME_NOREPLACE = -100, 1


@pytest.fixture
def sink(node):
    with EventSink(node) as sink:
        yield sink


def warnings(sink, pod):
    ours = (event for event in sink.events if event["involvedObject"]["name"] == pod.name)
    return [event["message"] for event in ours if event["reason"] == "WritesUnguarded"]


def start_credulous(node, *flags, defines=(), **options):
    folder = node.folder / "credulous"
    folder.mkdir()
    source = REPO / "tests/support/credulous_daemon.c"
    subprocess.run(["cc", *defines, "-o", folder / "mount-s3", source], check=True)
    env = {"PATH": f"{folder}:{os.environ['PATH']}"}
    node.start("--s3-backend=mountpoint", *flags, env=env, **options)


def is_guarded(pod):
    (pod.target / "old").mkdir(exist_ok=True)
    try:
        os.rename(pod.target / "old", pod.target / "new")
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return True
    return False


def test_a_file_that_is_renamed_over_another_is_never_lost(node, minio):
    pod = node.start().pod().publish()
    new, old = pod.target / "model.tmp", pod.target / "model"
    old.write_text("old")
    new.write_text("new")
    assert not node.findings("RenameGuardFailed")
    if BACKEND == "mountpoint":  # rclone renames by a copy of its own.
        with pytest.raises(OSError, match="cross-device"):
            os.replace(new, old)
        assert [minio.get(pod.bucket, path.name) for path in (old, new)] == [b"old", b"new"]
    subprocess.run(["mv", new, old], check=True)
    assert [minio.get(pod.bucket, path.name) for path in (old, new)] == [b"new", None]


def test_every_rename_is_refused_even_if_a_store_that_fails_its_trial_is_declared_to_rename(node):
    start_credulous(node)
    assert not node.findings("RenameGuardFailed")
    pod, declared = node.pod().publish(), node.pod(volume="b", storeSupports="rename").publish()
    assert (is_guarded(pod), is_guarded(declared)) == (True, True)
    old, new = (bytes(pod.target / name) for name in ("old", "new"))
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.renameat2(AT_FDCWD, old, AT_FDCWD, new, RENAME_NOREPLACE) == -1
    assert ctypes.get_errno() == errno.EXDEV
    pod.kill_daemon()
    assert is_guarded(pod)

    node.restart(*node.flags, "--store-supports=rename")
    assert "declared" in until(lambda: pod.daemon["outdated"])
    ask(node.control, "replace", outdated=True)
    assert (is_guarded(pod), declared.daemon["replacements"]) == (True, 0)
    assert not pod.daemon["outdated"]


def test_an_earlier_releases_unguarded_daemon_is_replaced_unasked(node, sink):
    start_credulous(node, wrapper=released.wrapper("0.2.0"))
    pod = node.pod(None, "incremental-upload").publish()
    node.restart(*node.flags, "--replace-outdated=never")
    until(lambda: pod.daemon["replacements"], "the replacement", timeout=20)
    assert is_guarded(pod.publish())
    with open(f"/proc/{pod.daemon['pid']}/cmdline") as arguments:
        assert "incremental-upload" not in arguments.read()
    assert not [event for event in sink.events if event["reason"] == "VolumeNotRefreshed"]
    code, message = refusal(node.pod(pod.bucket, "incremental-upload").publish)
    assert (code, "storeSupports: append" in message) == ("INVALID_ARGUMENT", True)


def assert_that_only_writers_are_refused(node):
    code, message = refusal(node.pod().publish)
    assert (code, "no working rename guard" in message) == ("FAILED_PRECONDITION", True)
    assert node.leftovers() == []
    node.pod(read_only=True).publish()


def test_a_guard_that_does_not_work_with_the_program_refuses_writable_volumes(node):
    start_credulous(node, defines=["-DRAW"])
    (finding,) = node.findings("RenameGuardFailed")
    assert "the rename went through" in finding["evidence"]
    assert_that_only_writers_are_refused(node)


def without_the_guard(node):
    ignored = shutil.ignore_patterns(os.path.basename(GUARD))
    shutil.copytree(REPO / "agent", node.folder / "built/agent", ignore=ignored)
    return "env", f"--chdir={node.folder / 'built'}"


def test_an_agent_that_was_built_without_the_guard_refuses_writable_volumes(node):
    start_credulous(node, wrapper=without_the_guard(node))
    assert_that_only_writers_are_refused(node)
    assert "no working rename guard" in refusal(node.pod(storeSupports="rename").publish)[1]


def test_an_agent_without_the_guard_keeps_running_mounts_as_they_are(node, sink):
    start_credulous(node, wrapper=released.wrapper("0.2.0"))
    unguarded = node.pod(volume="unguarded").publish()
    node.restart(wrapper=released.wrapper("0.3.0"))
    guarded = node.pod().publish()
    node.restart(wrapper=without_the_guard(node))
    (result,) = ask(node.control, "replace", volumes=[guarded.publish().daemon["volume"]])[
        "daemons"
    ]
    assert "no working rename guard" in result["problem"]
    assert is_guarded(guarded)
    unguarded.publish().kill_daemon()
    assert "no working rename guard" in until(lambda: warnings(sink, unguarded))[0]

"""A live daemon is replaced under its pods: on request, after an upgrade, and for new keys."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agent.linux.mounts import closing
from agent.report.control import ControlError, ask
from agent.s3.recovery.remount import SETTLE_SECONDS
from hack.lab import readers, released
from hack.lab.bare_node import BACKEND, PROGRAM, is_running, other_build, until, with_keys
from hack.lab.certificates import issue
from hack.lab.readers import Readers, content


def replace(node, *volumes, **flags):
    return ask(node.control, "replace", volumes=list(volumes), **flags)["daemons"]


def cli(node, *arguments):
    command = [sys.executable, "-m", "agent", *arguments, f"--control-socket={node.control}"]
    return subprocess.run(command, capture_output=True, text=True)


def roles(pod):
    return [run["role"] for run in pod.daemon["earlier"]]


def build_of(pod):
    with open(f"/proc/{pod.daemon['pid']}/exe", "rb") as program:
        program.seek(-3, os.SEEK_END)
        return program.read()


def test_readers_see_no_replacement_and_a_relay_lets_the_old_daemon_go(node, minio):
    node.start("--mount-drain=1s")
    pod = node.pod(read_only=True)
    readers.seed(minio, pod.bucket, "sub/")
    pod.publish()
    container = pod.container({}, {"path": "/sub", "source": pod.subpath("sub")})
    first, pid = pod.daemon["pid"], container.process.pid
    with Readers(pid, "/data/sub") as whole, Readers(pid, "/sub") as part:
        for turn in range(3):
            if turn == 1:
                node.restart()
            [result] = replace(node, "data")
            assert (result["replaced"], result["pid"]) == (True, pod.daemon["pid"])
            whole.wait_for_calls()
        until(lambda: roles(pod) == ["relay"], "a relay to take over")
        assert not is_running(first)
        replace(node, all=True)
        until(lambda: roles(pod) == ["relay"], "the relay to let go of the replaced daemon")
        whole.wait_for_calls()
        part.wait_for_calls()
        assert whole.problems() + part.problems() == []
    assert (pod.daemon["replacements"], pod.daemon["restarts"]) == (4, 0)
    pod.unpublish()
    assert node.leftovers() == []


def test_an_upload_finishes_on_the_old_daemon_which_then_goes(node, minio):
    node.start("--mount-drain=0")
    pod = node.pod().seed().publish()
    data, old = pod.container().root / "data", pod.daemon["pid"]
    with open(data / "big", "wb", buffering=0) as upload:
        upload.write(b"a" * (6 << 20))
        [result] = replace(node, "data")
        assert result["pid"] != old
        assert pod.daemon["earlier"][0] | {"memoryBytes": 0} == {
            "role": "draining",
            "pid": old,
            "version": result["version"],
            "memoryBytes": 0,
        }
        (data / "next").write_text("on the new one")
        upload.write(b"b" * (6 << 20))
    assert minio.get(pod.bucket, "big") == b"a" * (6 << 20) + b"b" * (6 << 20)
    until(lambda: not is_running(old) and not roles(pod))
    assert pod.reads_seed(data)
    assert minio.get(pod.bucket, "next") == b"on the new one"


def test_a_draining_daemon_has_its_own_cache_and_its_crash_is_invisible_too(node, minio):
    node.start()
    pod = node.pod(read_only=True, cache="emptyDir", cacheEmptyDirSizeLimit="64Mi")
    minio.put(pod.bucket, "big", content("big", 3 << 20))
    old = pod.publish().daemon["pid"]
    with open(pod.target / "big", "rb", buffering=0) as file:
        replace(node, "data")
        assert len(os.listdir(node.layout.caches)) == 2
        time.sleep(4)  # By now the swap has settled, and only the open file is left.
        os.kill(old, signal.SIGKILL)
        assert file.read() == content("big", 3 << 20)
        until(lambda: len(os.listdir(node.layout.caches)) == 1)
    until(lambda: not roles(pod), "the relay to end with its last file")
    pod.unpublish()
    assert node.leftovers() == []


def test_a_draining_daemon_that_dies_as_its_mount_is_let_go_still_gets_its_relay(node, minio):
    pod = node.start().pod(read_only=True)
    minio.put(pod.bucket, "file", "whole")
    old = pod.publish().daemon["pid"]
    with (pod.target / "file").open() as file:
        replace(node, all=True)
        node.process.send_signal(signal.SIGSTOP)
        os.kill(old, signal.SIGKILL)
        time.sleep(SETTLE_SECONDS)  # The agent's next look is then the last for that mount.
        node.process.send_signal(signal.SIGCONT)
        assert file.read() == "whole"


def test_if_the_new_daemon_does_not_start_nothing_changes(node):
    node.start()
    pod = node.pod().seed().publish()
    before = pod.daemon["pid"], node.leftovers()
    [program] = node.layout.backends.glob(f"*/root/**/{PROGRAM}")
    program.chmod(0o444)
    failed = cli(node, "replace", "pv/data")
    assert failed.returncode == 1
    assert "data: not replaced" in failed.stdout
    assert "Permission denied" in " ".join(failed.stdout.split())
    assert (pod.daemon["pid"], node.leftovers()) == before
    assert pod.reads_seed()
    with pytest.raises(
        ControlError, match="volume dada has no daemon on this node, which has data"
    ):
        replace(node, "data", "dada")
    program.chmod(0o555)
    assert replace(node, outdated=True) == []
    assert "data: replaced" in cli(node, "replace", "--all").stdout


def test_an_edited_pv_never_moves_a_running_pod_to_other_data(node, minio):
    node.start()
    pod = node.pod().seed().publish()
    pod.request.volume_capability.mount.mount_flags.append("prefix=elsewhere/")
    pod.publish()
    assert replace(node, "data")[0]["replaced"]
    assert pod.reads_seed()


def test_an_upgrade_moves_read_only_volumes_and_no_new_pod_joins_an_old_daemon(node):
    node.start(env=other_build(node, "old"))
    reading = node.pod(volume="reading", read_only=True).seed().publish()
    writing = node.pod().seed().publish()
    node.restart(env=other_build(node, "new"))
    late = node.pod(writing.bucket).publish()
    reading.publish()
    writing.publish()
    until(lambda: reading.daemon["replacements"] and not reading.daemon["outdated"])
    assert [build_of(pod) for pod in (reading, writing, late)] == [b"new", b"old", b"new"]
    assert node.metric("s3_daemon_versions", outdated="true") == 1
    assert "data: outdated, as the agent has another build" in cli(node, "status").stdout
    assert [result["volume"] for result in replace(node, outdated=True)] == ["data"]
    assert build_of(writing) == b"new"
    assert reading.reads_seed()
    assert writing.reads_seed()


def test_the_last_releases_live_daemons_are_adopted_healed_and_replaced(node, minio):
    node.start(wrapper=released.wrapper("0.1.0"))
    pod = node.pod(read_only=True)
    with_secret = with_keys(node.pod(volume="secret"), minio.keys).seed().publish()
    readers.seed(minio, pod.bucket)
    pid = pod.publish().daemon["pid"]
    assert "earlier" not in pod.daemon
    is_unguarded = BACKEND == "mountpoint"  # Otherwise a writable volume keeps its daemon.
    with Readers(pod.container().process.pid) as running:
        node.restart()
        assert pod.daemon["pid"] == pid
        pod.kill_daemon()
        if is_unguarded:  # It is replaced unasked, and a kill meanwhile would need no heal.
            until(lambda: with_secret.daemon["replacements"])
        with_secret.kill_daemon()
        running.wait_for_calls()
        assert "release 0.1.0" in until(lambda: pod.daemon["outdated"])
        with_secret.publish()
        pod.publish()
        until(lambda: pod.daemon["replacements"] and not pod.daemon["outdated"])
        running.wait_for_calls()
        assert running.problems() == []
    assert with_secret.reads_seed()
    assert with_secret.daemon["replacements"] == is_unguarded
    pod.unpublish()
    with_secret.unpublish()
    assert node.leftovers() == []


def test_a_secrets_new_keys_are_used_at_once_by_readers_and_on_refusal_by_writers(node, minio):
    node.start()
    bucket = minio.bucket()
    old, new = (minio.user(f"{name}-{bucket}", bucket) for name in ("old", "new"))
    reading = with_keys(node.pod(bucket, volume="reading", read_only=True), old).seed().publish()
    writing = with_keys(node.pod(bucket), old).publish()
    idle = with_keys(node.pod(bucket, volume="idle"), old).publish()
    with_keys(reading, new).publish()
    with_keys(writing, new).publish()
    until(lambda: reading.daemon["replacements"])
    if PROGRAM == "mount-s3":  # rclone keeps its empty folders, and is replaced at once.
        until(lambda: writing.daemon["outdated"] == "its keys have changed")
        assert writing.daemon["replacements"] == 0

    minio.mc("admin", "user", "remove", "lab", old.key_id)
    assert reading.reads_seed()
    until(lambda: (writing.target / "file").write_text("x"), "the writer's new keys", interval=0.3)
    with_keys(idle, new).publish()
    until(lambda: idle.daemon["replacements"], "the idle volume's new keys")
    assert idle.reads_seed()
    assert with_keys(node.pod(bucket), new).publish().daemon["id"] == writing.daemon["id"]
    assert new.access_key not in node.logs()


def test_the_drivers_new_keys_and_ca_reach_running_pods_and_bad_keys_change_nothing(node, minio):
    def keys(user):
        return {"AWS_ACCESS_KEY_ID": user.key_id, "AWS_SECRET_ACCESS_KEY": user.access_key}

    pod = node.start().pod(read_only=True).seed()
    old, new = (minio.user(f"{name}-{pod.bucket}", pod.bucket) for name in ("old", "new"))
    node.restart(env=keys(old))
    pid = pod.publish().daemon["pid"]
    node.restart(env=keys(old) | {"AWS_SECRET_ACCESS_KEY": "mistyped-secret-key"})
    [finding] = until(lambda: node.findings("ReplacementFailed"))
    assert "its keys have changed" in finding["evidence"]
    assert pod.daemon["pid"] == pid
    assert pod.reads_seed()

    minio.mc("admin", "user", "remove", "lab", old.key_id)
    node.restart(env=keys(new))
    until(lambda: pod.daemon["replacements"] == 1)
    assert pod.publish().reads_seed()
    until(lambda: node.pod(pod.bucket, read_only=True).publish().daemon["id"] == pod.daemon["id"])

    ca = issue(node.folder / "server.crt", node.folder / "server.key", ["store"])
    node.restart(f"--s3-ca-bundle={ca}", "--replace-outdated=never")
    until(lambda: pod.daemon["replacements"] == 2)
    trusted = Path(f"/proc/{pod.daemon['pid']}/root/run/etc/ca-certificates.crt")
    assert ca.read_text() in trusted.read_text()
    assert "driver is not ready" not in node.logs()  # A start is no failed replacement.


def test_a_running_pod_is_never_moved_to_the_nodes_role(node):
    node.start()
    pod = node.pod(read_only=True).publish()
    pid = pod.daemon["pid"]
    node.restart(env={"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""})
    pod.publish()
    [finding] = until(lambda: node.findings("ReplacementFailed"))
    assert "never moved to the node's role" in finding["evidence"]
    assert pod.daemon["pid"] == pid


def test_a_lingering_daemon_serves_the_next_pod_with_its_key_and_then_goes(node, minio):
    node.start("--mount-linger=1h")
    first = with_keys(node.pod(), minio.keys).seed().publish()
    pid = first.daemon["pid"]
    first.unpublish()
    node.restart()
    stranger = with_keys(node.pod(first.bucket), minio.user(first.bucket, first.bucket)).publish()
    second = with_keys(node.pod(first.bucket), minio.keys).publish()
    assert stranger.daemon["pid"] != pid == second.daemon["pid"]
    assert second.reads_seed()
    node.restart("--mount-linger=1s")
    stranger.unpublish()
    second.unpublish()
    assert is_running(pid)
    node.wait_for_leftovers()


def test_the_last_releases_daemons_and_relays_live_through_an_upgrade_and_a_rollback(node, minio):
    last = released.wrapper()
    node.start(wrapper=last)
    pod = node.pod()
    readers.seed(minio, pod.bucket)
    pod.publish()
    container = pod.container()
    with Readers(container.process.pid) as reading, closing(os.open(pod.target, os.O_PATH)) as cwd:

        def writes(name):
            with open(f"/proc/self/fd/{cwd}/{name}", "w") as file:
                file.write(name)
            (container.root / f"data/{name}-by-path").write_text(name)
            stored = [minio.get(pod.bucket, key) for key in (name, f"{name}-by-path")]
            return stored == [name.encode()] * 2

        pod.kill_daemon()
        before = pod.daemon["pid"], pod.daemon["earlier"][0]["pid"]
        node.restart()
        assert (pod.daemon["pid"], pod.daemon["earlier"][0]["pid"]) == before
        assert writes("upgraded")
        [source] = [m for m in node.mounts() if m.path.endswith("/source-2")]
        assert source.read_only

        node.restart(wrapper=last)
        late = node.pod(pod.bucket).publish()
        (late.target / "late").write_text("a new pod can write")
        late.unpublish()

        node.restart()
        pod.publish()
        assert replace(node, "data")[0]["replaced"]
        until(lambda: roles(pod) == ["relay"], "the last release's relay alone to be left")
        pod.kill_daemon()
        assert writes("replaced")

        node.restart(wrapper=last)
        assert writes("rolled-back")
        pod.kill_daemon()
        assert writes("healed-by-the-last-release")
        reading.wait_for_calls()
        assert reading.problems() == []

"""The bucket behind a staged volume is always a state that the program could have left."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from agent.base.units import MIB
from agent.helpers.stagedfs import BARRIER
from agent.s3.staged.folder import folders_in
from hack.lab.bare_node import until, with_keys
from hack.lab.event_sink import EventSink
from hack.lab.front import Front
from tests.support.staged import objects_in, staged, wait_for_uploads

A_WHILE = 1.5
"""In this time, a request that nothing holds back is sent."""


@pytest.fixture
def store(minio):
    with Front(minio) as store:
        yield store


def on_two_nodes(node, minio, *options):
    """Two identities have two daemons, which know as little of each other as two nodes' do."""
    bucket = minio.bucket()
    pods = [staged(node, bucket, *options, volume=name) for name in ("one", "two")]
    return [with_keys(pod, minio.user(pod.name, bucket)).publish() for pod in pods]


def rows_in(minio, bucket, folder):
    """What a pod on another node would find in the database."""
    for name in ("db", "db-wal", "db-journal", "db-shm"):
        (folder / name).unlink(missing_ok=True)
        if name != "db-shm" and (data := minio.get(bucket, name)) is not None:
            (folder / name).write_bytes(data)
    with closing(sqlite3.connect(folder / "db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        has_table = db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
        return db.execute("SELECT count(*) FROM t").fetchone()[0] if has_table else 0


def test_nothing_is_deleted_and_no_marker_is_stored_before_what_came_earlier(node, minio, store):
    bucket = minio.bucket()
    for key in ("ckpt1", "log"):
        minio.put(bucket, key, "old\n")
    pod = staged(node.start(), bucket, store.option).publish()
    with store.silence(method="PUT", key="new") as slow:
        script = "echo 2 >new-ckpt; sync new-ckpt; rm ckpt1; echo more >>log; mv log new-log"
        assert pod.run(f"{script}; touch _SUCCESS").wait(60) == 0
        until(lambda: slow.caught)
        time.sleep(A_WHILE)
        assert objects_in(minio, bucket) == {"ckpt1": b"old\n", "log": b"old\n"}
    wait_for_uploads(pod.target)
    wanted = {"new-ckpt": b"2\n", "new-log": b"old\nmore\n", "_SUCCESS": b""}
    assert objects_in(minio, bucket) == wanted


def test_a_file_that_is_saved_often_or_that_a_child_still_has_is_stored(node, minio):
    pod = staged(node.start()).publish()
    saver = pod.run("while echo state >state.tmp && mv state.tmp state; do sleep 0.2; done")
    with open(pod.target / "inherited", "w") as file:
        child = subprocess.Popen(["sleep", "600"], pass_fds=[file.fileno()])
        file.write("closed")
    try:
        wait_for_uploads(pod.target)
        assert minio.get(pod.bucket, "inherited") == b"closed"
        until(lambda: minio.get(pod.bucket, "state") == b"state\n", timeout=20)
    finally:
        for process in (saver, child):
            process.kill()
            process.wait()


def test_the_close_of_a_copy_of_a_descriptor_stores_no_half_file(node, minio):
    minio.put(bucket := minio.bucket(), "out", "old")
    pod = staged(node.start(), bucket).publish()
    writer = pod.run("(/bin/echo first; read go; echo last) >out", stdin=subprocess.PIPE)
    until(lambda: (pod.target / "out").read_text() == "first\n")
    wait_for_uploads(pod.target)
    assert minio.get(bucket, "out") == b"old"
    writer.communicate(b"\n")
    wait_for_uploads(pod.target)
    assert minio.get(bucket, "out") == b"first\nlast\n"


def test_what_is_synced_in_an_open_database_or_log_reaches_the_bucket(node, minio, tmp_path):
    pod = staged(node.start()).publish()
    with (
        closing(sqlite3.connect(pod.target / "db", isolation_level=None)) as db,
        open(pod.target / "log", "wb", buffering=0) as log,
        open(pod.target / "never-synced", "wb", buffering=0) as unsynced,
    ):
        unsynced.write(b"1")
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x)")
        for _ in range(20):
            db.execute("INSERT INTO t VALUES (randomblob(3000))")
        log.write(b"synced\n")
        os.fsync(log.fileno())
        log.write(b"not yet")
        until(lambda: minio.get(pod.bucket, "log") == b"synced\n", interval=0.5)
        until(lambda: minio.get(pod.bucket, "db-wal"), interval=0.2)
        assert rows_in(minio, pod.bucket, tmp_path) == 20
        until(lambda: node.metric("s3_pending_seconds", volume="data") > 11, "the alert's figure")


def test_a_crash_under_an_update_in_place_leaves_the_last_whole_version(node, minio, tmp_path):
    minio.put(bucket := minio.bucket(), "model", "whole")
    pod = staged(node.start(), bucket).publish()
    db = sqlite3.connect(pod.target / "db", isolation_level=None)
    db.executescript("PRAGMA cache_size = 1; CREATE TABLE t (x); INSERT INTO t VALUES (1); BEGIN")
    db.executemany("INSERT INTO t VALUES (randomblob(3000))", [()] * 50)
    model = os.open(pod.target / "model", os.O_RDWR)
    os.write(model, b"ha")
    pod.kill_daemon()
    for call in (lambda: os.write(model, b"lf"), lambda: os.close(model)):
        with pytest.raises(OSError, match="Stale"):
            call()
    with pytest.raises(sqlite3.OperationalError):
        db.execute("COMMIT")
    db.close()
    wait_for_uploads(pod.target)
    assert minio.get(bucket, "model") == (pod.target / "model").read_bytes() == b"whole"
    assert rows_in(minio, bucket, tmp_path) == 1


def test_a_rename_that_a_crash_cuts_short_is_finished(node, minio, store):
    bucket, names = minio.bucket(), [f"{number:02}" for number in range(40)]
    for name in names:
        minio.put(bucket, f"tmp/{name}", name)
    pod = staged(node.start(), bucket, store.option).publish()
    with store.refuse(503, "SlowDown", kind="COPY", key="ckpt/2") as halfway:
        mover = pod.run("mv tmp ckpt")
        until(lambda: halfway.caught)
        pod.kill_daemon()
    assert mover.wait(60) == 0
    wait_for_uploads(pod.target)
    assert objects_in(minio, bucket) == {f"ckpt/{name}": name.encode() for name in names}


def test_a_request_that_is_carried_out_late_undoes_no_later_change(node, minio, store):
    pod = staged(node.start(), None, store.option).publish()
    with store.carry_out_late(kind="PUT", key="rewritten", times=1) as one:
        (pod.target / "rewritten").write_text("old")
        until(lambda: one.caught)
        with store.carry_out_late(kind="PUT", key="deleted", times=1) as two:
            (pod.target / "deleted").write_text("old")
            until(lambda: two.caught)
            pod.kill_daemon()
            (pod.target / "rewritten").write_text("new")
            (pod.target / "deleted").unlink()
            time.sleep(3)
    until(lambda: all(request.ended for request in one.caught + two.caught))
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == {"rewritten": b"new"}


def test_two_writers_lose_nothing_and_hear_of_a_conflict(node, minio):
    with EventSink(node) as sink:
        pods = on_two_nodes(node.start(), minio, "metadata-ttl=600")
        bucket = pods[0].bucket
        minio.put(bucket, "edited", "....")
        for pod in pods:
            assert (pod.target / "edited").read_text() == "...."
        for number, pod in enumerate(pods):
            script = f"""set -C; echo {number} >lock; set +C
                printf {number} | dd of=edited bs=1 seek={number} conv=notrunc status=none
                for line in $(seq 10); do echo {number}-$line >>log; done"""
            assert pod.run(script).wait(60) == 0
            wait_for_uploads(pod.target)
        found = objects_in(minio, bucket)
        lines = [f"{number}-{line}" for number in "01" for line in range(1, 11)]
        assert found.pop("log").decode().split() == lines
        assert (pods[1].target / "log").read_text().split() == lines
        assert (found.pop("edited"), found.pop("lock")) == (b"0...", b"0\n")
        beside = {key.partition("-node1-")[0]: data for key, data in found.items()}
        assert beside == {"edited.conflict": b".1..", "lock.conflict": b"1\n"}

        def told():
            conflicts = (each for each in sink.events if each["reason"] == "WriteConflict")
            return [each["involvedObject"]["name"] for each in conflicts]

        until(lambda: told() == [pods[1].name] * 2, "the second pod to be told")


def test_a_log_that_stays_open_hides_no_change_from_another_node(node, minio):
    one, two = on_two_nodes(node.start(), minio)
    here, there = one.target / "log", two.target / "log"
    with open(here, "ab", buffering=0) as log:

        def add(line):
            log.write(line)
            os.fsync(log.fileno())
            wait_for_uploads(one.target)

        add(b"1")
        with open(there, "ab") as other:
            other.write(b"2")
        until(lambda: here.read_bytes() == b"12")
        add(b"3")
        assert minio.get(one.bucket, "log") == b"123"
        there.unlink()
        until(lambda: not here.exists() and not os.listdir(one.target))
        add(b"4")
    assert objects_in(minio, one.bucket) == {"log": b"4"}


def test_a_new_pod_sees_what_was_stored_before_it_came(node, minio):
    first = staged(node.start(), None, "metadata-ttl=600").publish()
    assert os.listdir(first.target) == []
    minio.put(first.bucket, "result", "1")
    second = staged(node, first.bucket, "metadata-ttl=600").publish()
    assert second.daemon["pid"] == first.daemon["pid"]
    assert (second.target / "result").read_text() == "1"


def test_a_reader_gets_one_version_of_an_object_that_is_replaced_in_the_same_second(node, minio):
    pod = staged(node.start(), None, "metadata-ttl=600").publish()
    time.sleep(1 - time.time() % 1)
    minio.put(pod.bucket, "model", b"1" * 3 * MIB)
    with open(pod.target / "model", "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 1, 3 * MIB - 1) == b"1"
        minio.put(pod.bucket, "model", b"2" * 3 * MIB)
        with pytest.raises(OSError, match="Stale"):
            os.pread(file.fileno(), 1, MIB)
    assert (pod.target / "model").read_bytes() == b"2" * 3 * MIB


def test_a_folder_is_never_older_than_what_is_in_it(node, minio):
    minio.put(bucket := minio.bucket(), "backups/today/deep/dump", "1")
    pod = staged(node.start(), bucket).publish()
    assert pod.run("find backups -type d -mtime +7 -prune -exec rm -r {} +").wait(60) == 0
    dump = pod.target / "backups/today/deep/dump"
    assert all(folder.stat().st_mtime >= dump.stat().st_mtime for folder in dump.parents[:4])


def test_modes_owners_and_times_are_kept_for_the_next_node(node, minio):
    one, two = on_two_nodes(node.start(), minio)
    minio.put(one.bucket, "stored", "#!/bin/sh\n")
    script = """echo 1 >key; chmod 600 key; chown 12:34 key; touch -d @1234567890.5 key
        mkdir -m 700 private; chmod +x stored; cat .wait-for-uploads"""
    assert one.run(script).wait(60) == 0
    key = (two.target / "key").stat()
    assert (key.st_mode, key.st_uid, key.st_gid, key.st_mtime) == (0o100600, 12, 34, 1234567890.5)
    assert (two.target / "private").stat().st_mode == 0o40700
    assert (two.run("./stored").wait(60), two.run("./key").wait(60)) == (0, 126)
    kept = minio.s3.head_object(Bucket=one.bucket, Key="key")["Metadata"]
    kept = {name.lower(): value for name, value in kept.items()}
    assert kept.items() >= {"mode": "33152", "uid": "12", "mtime": "1234567890.500000000"}.items()


@pytest.mark.parametrize("size", [10, 20 * MIB], ids=["small", "in-parts"])
def test_an_edit_keeps_headers_and_tags_and_a_type_follows_the_name(node, minio, size):
    kept = {"CacheControl": "max-age=5", "StorageClass": "REDUCED_REDUNDANCY"}
    kept |= {"ContentType": "text/x-ours"}
    where = {"Bucket": minio.bucket(), "Key": "log"}
    minio.s3.put_object(
        **where, **kept, Body=bytes(size), Metadata={"team": "a"}, Tagging="t=a%20b"
    )
    pod = staged(node.start(), where["Bucket"]).publish()
    script = (
        f"echo >>log; echo >a.tmp; mv a.tmp a.html; echo >b.tmp; cat {BARRIER}; mv b.tmp b.html"
    )
    assert pod.run(f"{script}; cat {BARRIER}").wait(60) == 0
    found = minio.s3.head_object(**where)
    assert {name: found.get(name) for name in kept} == kept
    assert {name.lower(): value for name, value in found["Metadata"].items()}["team"] == "a"
    assert minio.s3.get_object_tagging(**where)["TagSet"] == [{"Key": "t", "Value": "a b"}]
    assert minio.get(pod.bucket, "log") == bytes(size) + b"\n"
    for key in ("a.html", "b.html"):
        assert minio.s3.head_object(Bucket=pod.bucket, Key=key)["ContentType"] == "text/html"


def test_a_refused_file_holds_only_its_own_pod_and_only_it_is_discarded(node, minio, store):
    bucket = minio.bucket()
    refused, other = (staged(node, bucket, store.option) for _ in "12")
    node.start()
    store.refuse(method="PUT", key="bad")
    assert refused.publish().run("echo 1 >bad; echo 2 >good; touch _SUCCESS").wait(60) == 0
    script = f"echo 3 >theirs; touch theirs.done; cat {BARRIER}"
    assert other.publish().run(script).wait(30) == 0
    other.unpublish()
    assert sorted(objects_in(minio, bucket)) == ["good", "theirs", "theirs.done"]

    discard = [sys.executable, "-m", "agent", "discard", "data", "--yes"]
    said = subprocess.check_output([*discard, f"--control-socket={node.control}"], text=True)
    assert said.split()[1:4:2] == ["_SUCCESS", "bad"]
    assert sorted(os.listdir(refused.target)) == ["good", "theirs", "theirs.done"]
    refused.unpublish()


def test_the_close_of_a_pod_that_cannot_be_held_waits_for_its_upload(node, minio, store):
    pod = staged(node.start(), None, store.option, sandbox=False).publish()
    store.refuse(method="PUT", key="bad")
    with store.silence(method="PUT", key="slow") as slow:
        writer = pod.run("exec cp /etc/passwd slow")
        until(lambda: slow.caught)
        for number in (signal.SIGSTOP, signal.SIGCONT):
            writer.send_signal(number)
            time.sleep(0.6)
        assert writer.poll() is None
    assert writer.wait(60) == 0
    assert minio.get(pod.bucket, "slow")
    assert pod.run("echo 1 >tmp && mv tmp final && rm slow").wait(60) == 0
    assert objects_in(minio, pod.bucket) == {"final": b"1\n"}
    assert pod.run("cp /etc/passwd bad").wait(60) == 1


def test_pods_share_one_queue_whatever_their_pv_and_group(node, minio, store):
    bucket = minio.bucket()
    first = staged(node.start(), bucket, store.option, stagingSize="2Mi").publish()
    with store.refuse(503, "SlowDown", method="PUT"):
        (first.target / "log").write_text("1")
        again = staged(node, bucket, store.option, "metadata-ttl=5", volume="made-again")
        again.request.volume_capability.mount.volume_mount_group = "2000"
        again.request.volume_capability.mount.mount_flags.remove("allow-delete")
        script = "echo 2 >>log && head -c 3000000 /dev/zero >large && ! rm log && stat -c %g log"
        done = again.publish().publish().run(script, stdout=subprocess.PIPE)
        assert done.communicate(timeout=60)[0] == b"2000\n"
        assert first.run("rm large").wait(60) == 0
        assert len(node.daemons()) == 1
    wait_for_uploads(again.target)
    assert objects_in(minio, bucket) == {"log": b"12\n"}


def test_a_relay_gives_a_pod_no_right_that_only_another_pod_has(node, minio):
    bucket = minio.bucket()
    for key in ("kept", "other", "spare"):
        minio.put(bucket, key, "old")
    free = staged(node.start(), bucket).publish()
    limited = staged(node, bucket, volume="limited")
    for option in ("allow-delete", "allow-overwrite"):
        limited.request.volume_capability.mount.mount_flags.remove(option)
    tries = "rm -f kept; mv kept moved; echo >other; echo >>other; echo new >made"
    scripts = (limited.publish(), tries), (free, "rm spare")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    shells = [pod.run(f"echo; read go; {script}", **pipes) for pod, script in scripts]
    for shell in shells:
        shell.stdout.readline()
    free.kill_daemon()  # Their working directories stay on the dead mount.
    for shell in shells:
        shell.communicate(b"\n", timeout=60)
    wait_for_uploads(free.target)
    assert objects_in(minio, bucket) == {"kept": b"old", "other": b"old", "made": b"new\n"}


def test_a_pod_with_two_pvs_on_one_daemon_has_only_the_rights_that_both_give(node, minio):
    minio.put(bucket := minio.bucket(), "kept", "old")
    free, limited = staged(node.start(), bucket), staged(node, bucket, volume="limited")
    limited.request.volume_capability.mount.mount_flags.remove("allow-delete")
    limited.publish()
    (folder,) = folders_in(node.layout.staged)
    (terms,) = folder.target_terms()
    second = replace(terms, staging=replace(terms.staging, allow_delete=True))
    folder.set_terms("a second target of the same pod", second, ())
    assert limited.run("rm -f kept").wait(60) != 0
    assert free.publish().run("rm kept").wait(60) == 0
    folder.remove_target("a second target of the same pod")


def test_a_pv_with_a_secret_finds_the_pending_files_of_its_earlier_name(node, minio, store):
    bucket = minio.bucket()
    keys, others = (minio.user(f"{name}-{bucket}", bucket) for name in "ab")
    old, new, foreign = (staged(node, bucket, store.option, volume=name) for name in "xyz")
    node.start()
    with store.refuse(503, "SlowDown", method="PUT"):
        (with_keys(old, keys).publish().target / "pending").write_text("1")
        assert os.listdir(with_keys(new, keys).publish().target) == ["pending"]
        assert os.listdir(with_keys(foreign, others).publish().target) == []
    wait_for_uploads(new.target)


def test_keys_that_a_secret_no_longer_has_do_not_find_its_pending_files(node, minio, store):
    bucket = minio.bucket()
    old_keys, new_keys = (minio.user(f"{name}-{bucket}", bucket) for name in "ab")
    ours, foreign = (staged(node, bucket, store.option, volume=name) for name in "xy")
    node.start()
    with store.refuse(503, "SlowDown", method="PUT"):
        (with_keys(ours, old_keys).publish().target / "pending").write_text("1")
        with_keys(ours, new_keys).publish()
        assert os.listdir(with_keys(foreign, old_keys).publish().target) == []
    wait_for_uploads(ours.target)


def test_without_the_options_nothing_is_deleted_or_overwritten(node, minio):
    keys = minio.user(bucket := minio.bucket(), bucket)
    rules = [{"Effect": "Allow", "Action": ["s3:PutObject", "s3:ListBucket", "s3:GetObject"]}]
    rules[0]["Resource"] = f"arn:aws:s3:::{bucket}*"
    (policy := node.folder / "policy.json").write_text(
        json.dumps({"Version": "2012-10-17", "Statement": rules})
    )
    minio.mc("admin", "policy", "create", "lab", bucket, str(policy))
    minio.put(bucket, "kept", "old")
    pod = with_keys(staged(node.start(), bucket), keys)
    for option in ("allow-delete", "allow-overwrite"):
        pod.request.volume_capability.mount.mount_flags.remove(option)
    pod.publish()
    for script in ("echo >kept", "echo >>kept", "rm -f kept", "mv kept other", "truncate -s1 kept"):
        assert pod.run(script).wait(60) != 0, script
    assert pod.run(f"mkdir new && echo 1 >new/file && cat {BARRIER}").wait(60) == 0
    assert objects_in(minio, bucket) == {"kept": b"old", "new/file": b"1\n"}

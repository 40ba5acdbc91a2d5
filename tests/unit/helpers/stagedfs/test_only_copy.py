"""Where two features meet, no byte is lost and no pod ends before its bytes are stored."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from agent.helpers.stagedfs import UPLOADS
from agent.helpers.stagedfs.control import Control
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.waiting import now


def test_a_chown_of_a_stored_database_keeps_its_log(world):
    world.store.put("db", b"tables")
    world.store.put("db-wal", b"commits")
    fs = world.daemon()

    async def program():
        await fs.stat("db")
        await fs.stat("db-wal")
        for name in ("db", "db-wal"):
            await fs.set(name, Metadata(uid=7))

    fs.run(program())
    world.settle()
    assert world.store.objects == {"db": b"tables", "db-wal": b"commits"}


def test_a_log_that_is_moved_away_from_its_changed_database_arrives(world):
    world.store.put("db", b"tables")
    world.store.put("db-wal", b"commits")
    fs = world.daemon()

    async def program():
        await fs.list("")
        await fs.stat("db-wal")
        await fs.write("db", b"restored")
        await fs.rename("db-wal", "kept")

    fs.run(program())
    world.settle()
    assert world.store.objects == {"db": b"restored", "kept": b"commits"}


@pytest.mark.parametrize("then", ["rename", "chown of the log", "write to the database"])
def test_a_moved_log_is_stored_before_its_old_object_goes(world, then):
    world.store.put("a/db", b"tables")
    world.store.put("a/db-wal", b"commits")
    fs = world.daemon()

    def has_the_log():
        assert b"commits" in world.store.objects.values()

    async def program():
        await fs.rename("a", "b")
        if then == "rename":
            await fs.rename("b", "c")
        elif then == "chown of the log":
            await fs.set("b/db-wal", Metadata(uid=7))
        else:
            await fs.write("b/db", b"tables")

    world.store.on_change = has_the_log
    world.store.refuses = lambda kind, key: kind == "COPY"
    fs.run(program())
    world.store.refuses = lambda kind, key: False
    world.settle()
    folder = "c" if then == "rename" else "b"
    assert world.store.objects == {f"{folder}/db": b"tables", f"{folder}/db-wal": b"commits"}


def test_one_refused_look_does_not_undo_another_writer(world):
    """An answer to HEAD has no body, so an expired token looks like a missing right."""
    fs = world.daemon()
    fs.run(fs.write("log", b"1\n", os.O_APPEND))
    world.settle()
    fs.run(fs.write("log", b"ours\n", os.O_APPEND))
    world.store.put("log", b"1\ntheirs\n")
    refusals = iter([True])
    world.store.refuses = lambda kind, key: kind == "HEAD" and next(refusals, False)
    world.settle()
    assert world.store.objects == {"log": b"1\ntheirs\nours\n"}


def test_an_identity_that_may_not_read_still_appends_to_its_own_file(world):
    """On Amazon S3, a write with If-Match needs the right to read."""
    fs = world.daemon()
    fs.run(fs.write("log", b"1\n", os.O_APPEND))
    world.settle()
    put = fs.bucket.put

    async def put_without_reading(key, data, headers, condition):
        if condition and condition.etag:
            await fs.bucket.head(key)
        return await put(key, data, headers, condition)

    fs.bucket.put = put_without_reading
    world.store.refuses = lambda kind, key: kind in ("HEAD", "GET")
    fs.run(fs.write("log", b"2\n", os.O_APPEND))
    world.settle()
    assert world.store.objects == {"log": b"1\n2\n"}


def test_the_close_of_an_unheld_pod_waits_for_the_copy_of_a_conflict(world):
    world.store.put("file", b"first")
    fs = world.daemon()
    fs.is_held = False

    async def program():
        async with await fs.open("file", os.O_RDWR) as file:
            await file.write(0, b"F")
            world.store.put("file", b"theirs")
        return sorted(world.store.objects.values())

    assert fs.run(program()) == [b"First", b"theirs"]


def test_the_last_file_of_a_burst_is_never_stored_before_the_others(world):
    fs, objects = world.daemon(), world.store.objects

    def judge():
        assert "manifest" not in objects or len(objects) == 21

    async def program():
        await fs.list("")
        for name in (*range(20), "manifest"):
            await fs.write(str(name), b"bytes")

    world.store.on_change = judge
    fs.run(program())
    world.settle()
    assert len(objects) == 21


def test_an_outdated_manifest_is_not_stored_without_the_file_that_it_names(world):
    fs, objects = world.daemon(), world.store.objects

    def judge():
        assert "manifest" not in objects or objects["manifest"].decode() in objects

    async def program():
        await fs.list("")
        for name in ("first", "second"):
            await fs.write(name, b"bytes")
            await fs.write("manifest", name.encode())
        await fs.remove("first")

    world.store.on_change = judge
    fs.run(program())
    world.settle()
    assert objects == {"manifest": b"second", "second": b"bytes"}


def test_a_late_delete_spares_what_another_writer_has_stored_since(world):
    world.store.put("file", b"old")
    fs = world.daemon()
    world.store.refuses = lambda kind, key: kind == "DELETE"
    fs.run(fs.remove("file"))
    world.pass_time(15)
    world.store.put("file", b"theirs")
    world.pass_time(1)
    world.store.refuses = lambda kind, key: False
    world.settle()
    assert world.store.objects == {"file": b"theirs"}


def test_a_folder_is_marked_for_as_long_as_the_bucket_lacks_a_file(world):
    fs = world.daemon()
    fs.run(fs.list(""))
    world.store.is_silent = True
    fs.run(fs.write("file", b"bytes"))
    assert os.listdir(fs.folder / UPLOADS)
    world.store.is_silent = False
    world.settle()
    world.until(lambda: not os.listdir(fs.folder / UPLOADS), 1)


@pytest.fixture
def ask(monkeypatch, tmp_path):
    """Put one of the agent's questions to a daemon."""
    monkeypatch.chdir(tmp_path)

    def ask(fs, **question):
        control = Control(fs.volume, SimpleNamespace(has_unconfirmed_changes=lambda: False))
        with control._listener:
            return control._answer(question)

    return ask


def test_a_pod_is_held_for_its_lines_that_another_pod_has_synced(world, ask):
    fs = world.daemon()

    async def program():
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        async with await fs.open("log", flags, pod=2) as stays:
            async with await fs.open("log", flags, pod=1) as ends:
                await ends.write(0, b"a line\n")
                await stays.sync()
            return ask(fs, command="describe", before=now(), pod="pod-a")

    assert fs.run(program())["holding_up"] == 1


def test_a_pod_is_held_for_a_file_whose_release_comes_after_its_end(world, ask):
    fs = world.daemon()

    async def program():
        file = await fs.open("out", os.O_WRONLY | os.O_CREAT, pod=1)
        ended = now()
        await asyncio.sleep(0.01)
        await file.close()
        return [ask(fs, command="describe", before=ended, pod=pod) for pod in ("pod-a", "pod-b")]

    assert [answer["holding_up"] for answer in fs.run(program())] == [1, 0]


def test_a_discard_leaves_no_earlier_version_to_be_stored_without_its_bytes(world, ask):
    fs = world.daemon()
    world.store.refuses = lambda kind, key: key == "bad" and kind == "PUT"
    fs.run(fs.write("bad", b"refused"))
    world.until(lambda: fs.volume.queue.aside)

    async def program():
        await fs.write("new", b"whole")
        await fs.write("_SUCCESS", b"")
        await fs.rename("new", "bad")
        return ask(fs, command="discard")

    discarded = fs.run(program())["files"]
    world.settle()
    assert world.store.objects.get("new") == (None if "new" in discarded else b"whole")


def test_a_discard_of_a_renamed_file_leaves_its_stored_object(world, ask):
    world.store.put("stored", b"whole")
    fs = world.daemon()
    world.store.refuses = lambda kind, key: key == "bad" and kind == "PUT"
    fs.run(fs.write("bad", b"refused", pod=1))
    world.until(lambda: fs.volume.queue.aside)

    async def program():
        await fs.stat("stored")
        await fs.list("")
        await fs.rename("stored", "moved", pod=2)
        await fs.rename("moved", "bad", pod=2)
        ask(fs, command="discard")

    fs.run(program())
    world.settle()
    assert world.store.objects == {"stored": b"whole"}

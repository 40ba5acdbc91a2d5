"""What a staged daemon asks of the store, and what it keeps through a power cut."""

import asyncio
import os
import stat

from agent.helpers.stagedfs import PENDING_MARK
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.upload import pace, schedule
from agent.helpers.stagedfs.view import downloads
from agent.helpers.stagedfs.view.walks import Walk
from agent.s3.staged.unserved import journal_files
from tests.support.staged import released_folder
from tests.support.staged_world import TERMS


def test_a_delete_and_a_rename_onto_its_name_outlast_a_power_cut(world):
    world.store.put("d/precious", b"precious")
    fs = world.daemon()
    fs.run(fs.write("d/f", b"deleted"))
    world.store.refuses = lambda kind, _: kind in ("PUT", "COPY")
    fs.run(fs.remove("d/f"))
    fs.run(fs.rename("d/precious", "d/f"))
    fs.run(fs.sync())
    fs.crash(power_cut=True)
    world.store.refuses = lambda *_: False
    world.settle()
    assert world.store.objects == {"d/f": b"precious"}


def test_an_empty_folder_is_stored_once_the_store_takes_it(world):
    fs = world.daemon()
    world.store.refuses = lambda kind, _: kind == "PUT"
    fs.run(fs.mkdir("empty"))
    world.pass_time(30)
    assert list(journal_files(fs.folder)) == ["empty/"]
    world.store.refuses = lambda *_: False
    world.until(lambda: not os.path.lexists(fs.folder / PENDING_MARK))
    assert world.store.objects == {"empty/": b""}


def test_what_was_just_uploaded_or_read_needs_no_download(world):
    world.store.put("read", b"1")
    fs = world.daemon()
    fs.run(fs.write("uploaded", b"2"))
    fs.run(fs.read("read"))
    world.settle()
    world.pass_time(60)
    world.store.requests.clear()
    fs.run(fs.write("uploaded", b"3", os.O_APPEND))
    world.settle()
    assert [fs.run(fs.read(name)) for name in ("read", "uploaded")] == [b"1", b"23"]
    assert world.store.requests["GET"] == 0


def test_fetching_ahead_is_earned(world):
    for folder in "abcdef":
        for file in range(50):
            world.store.put(f"{folder}/{file:02}", b"1")
    fs = world.daemon(TERMS._replace(ttl=600))
    volume, fetch = fs.volume, lambda node: volume.downloads.fetch_small(node.content)
    walk = Walk(volume.tree, volume.listings, stat.S_IFREG, 1, fetch)

    def downloads_for(paths):
        world.store.requests.clear()
        for path in paths:
            fs.run(
                fs.call(
                    lambda _, path=path: walk.step(
                        node := fs.node(path), had_to_fetch=bool(fetch(node))
                    )
                )
            )
            fs.run(fs.read(path))
        world.pass_time(5)
        return world.store.requests["GET"]

    assert downloads_for(f"{folder}/00" for folder in "abcde") == 5
    assert 10 < downloads_for(f"f/{file:02}" for file in range(10)) <= 30


def test_writers_are_slowed_to_what_a_slow_store_takes_in_a_minute(world, monkeypatch):
    monkeypatch.setattr(schedule, "_AT_ONCE", 1)
    monkeypatch.setattr(pace, "_LEAST_FILES", 10)
    monkeypatch.setattr(pace, "_BACKLOG_SECONDS", 5)
    fs = world.daemon()
    for number in range(150):
        fs.run(fs.write(str(number), b"1"))
    ended = world.now
    world.settle()
    assert len(world.store.objects) == 150
    assert world.now - ended < 10


def test_the_plain_files_of_0_3_0_are_taken_over_also_after_a_crash(world):
    folder = released_folder(world.new_folder())
    top = folder.work / "files"
    wanted = {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*") if p.is_file()}
    world.store.is_silent = True
    world.daemon(folder=folder.work).crash(power_cut=True)
    world.store.is_silent = False
    world.settle()
    files = {key: data for key, data in world.store.objects.items() if not key.endswith("/")}
    assert (files, len(world.store.objects)) == (wanted, 5)


def test_names_all_over_a_tree_are_soon_listed_together(world):
    keys = [f"set/{folder:03}/{file}" for folder in range(150) for file in range(10)]
    for key in keys:
        world.store.put(key, b"1")
    fs = world.daemon()

    async def look_up_some():
        for key in world.chance.sample(keys, 600):
            await fs.call(lambda _, key=key: fs.node(key))
            await asyncio.sleep(0.005)

    fs.run(look_up_some())
    assert world.store.requests["LIST"] < 150


def test_a_removed_folder_stays_away_while_its_files_deletes_are_held_back(world):
    world.store.put("folder/file", b"1")
    fs = world.daemon()
    world.store.refuses = lambda kind, _: kind == "PUT"
    fs.run(fs.write("refused", b"1"))
    fs.run(fs.remove("folder/file"))
    fs.run(fs.remove("folder", is_folder=True))
    world.pass_time(10)
    assert list(fs.run(fs.list(""))) == ["refused"]


def test_a_file_that_is_read_all_over_soon_comes_in_blocks(world, monkeypatch):
    monkeypatch.setattr(downloads, "_LEAST", 1 << 10)
    monkeypatch.setattr(downloads, "_LARGEST_REQUEST", 256 << 10)
    world.store.put("file", body := world.chance.randbytes(4 << 20))
    fs = world.daemon(TERMS._replace(size=100 << 20))

    async def requests_for(count):
        world.store.requests.clear()
        for at in world.chance.sample(range(200 << 10, len(body), 1 << 10), count):
            async with await fs.open("file", os.O_RDONLY) as file:
                assert await file.read(at, 10) == body[at : at + 10]
        return world.store.requests["GET"]

    assert fs.run(requests_for(3)) <= 4
    assert fs.run(requests_for(200)) < 50


def test_a_new_folder_and_its_later_mode_are_one_upload(world):
    fs = world.daemon()

    async def unpack():
        await fs.mkdir("folder")
        await fs.write("folder/file", b"1")
        await fs.set("folder", Metadata(mode=0o40750))

    fs.run(unpack())
    fs.crash()
    world.settle()
    assert world.store.requests["PUT"] == 2
    fs = world.daemon()
    assert fs.run(fs.stat("folder")).mode == 0o40750


def test_the_kernel_may_not_keep_an_owner_that_users_see_differently(world):
    fs = world.daemon()

    async def look_as(*uids):
        return [fs.volume.callers.is_only_viewer(uid) for uid in uids]

    assert fs.run(look_as(1, 1, 2, 2, 1)) == [True, True, False, False, False]

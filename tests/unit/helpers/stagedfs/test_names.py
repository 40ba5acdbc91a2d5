"""The names that programs see, when the store's listings or the names themselves are unusual."""

import asyncio
import errno
import os

import pytest

from agent.helpers.stagedfs.calls.folders import FolderCursor
from agent.helpers.stagedfs.store.bucket import Page
from tests.support.staged_world import TERMS


def list_through(daemon, answer):
    """Let `answer` stand between the daemon and the store's listings."""
    plain = daemon.bucket.list
    daemon.bucket.list = lambda prefix, **how: answer(plain, prefix, **how)


def read_folder(daemon, path):
    """Each name as often as the kernel would be given it."""

    async def read():
        volume, names = daemon.volume, []
        node = await daemon.call(lambda _: daemon.node(path))
        folder = FolderCursor(node, volume.tree, volume.listings, volume.queue)
        while more := await daemon.call(lambda _: list(folder.read(len(names)))):
            names.extend(name for _, name, _, _ in more)
        return names[2:]

    return daemon.run(read())


@pytest.mark.parametrize("length", [4, 100])
def test_a_name_that_is_not_utf8_is_absent_and_cannot_be_made(world, length):
    daemon, name = world.daemon(), os.fsdecode(b"\xe9" * length)

    async def as_in_a_url(plain, prefix, **how):
        return await plain(prefix.encode().decode(), **how)

    list_through(daemon, as_in_a_url)
    assert read_folder(daemon, "") == []
    world.pass_time(2)
    with pytest.raises(FileNotFoundError):
        daemon.run(daemon.stat(name))
    with pytest.raises(OSError, match=os.strerror(errno.EILSEQ)):
        daemon.run(daemon.mkdir(name))


def test_an_empty_page_does_not_mean_that_a_name_is_absent(world):
    """Amazon S3 gives such pages where a bucket has many delete markers."""
    world.store.put("folder/file", b"data")
    daemon = world.daemon()

    async def first_an_empty_page(plain, prefix, token="", **how):
        return await plain(prefix, token=token, **how) if token else Page([], [], " ")

    list_through(daemon, first_an_empty_page)
    assert daemon.run(daemon.read("folder/file")) == b"data"


def test_a_listing_that_takes_long_is_awaited_while_the_store_answers(world):
    names = [f"{number:02}" for number in range(10)]
    for name in names:
        world.store.put(name, b"")
    daemon = world.daemon()

    async def slow_pages(plain, prefix, **how):
        await asyncio.sleep(0.5)
        return await plain(prefix, **how | {"most": 1})

    list_through(daemon, slow_pages)
    assert read_folder(daemon, "") == names
    world.store.put("new", b"")
    world.pass_time(100)
    assert read_folder(daemon, "") == [*names, "new"]

    world.store.is_silent = True
    world.pass_time(100)
    assert read_folder(daemon, "") == [*names, "new"]


def test_a_folder_that_is_read_page_by_page_has_each_name_once(world):
    names = [f"{number:02}" for number in range(30)]
    for name in names:
        world.store.put(name, b"")
    daemon = world.daemon()
    list_through(daemon, lambda plain, prefix, **how: plain(prefix, **how | {"most": 1}))
    assert read_folder(daemon, "") == names
    assert read_folder(daemon, "") == names


def test_the_deepest_folders_that_a_key_allows_can_be_used(world):
    world.store.put(prefix := "a/" * 510, b"")
    daemon = world.daemon()
    assert daemon.volume.tree.folder_at(prefix).key == prefix
    assert read_folder(daemon, "") == ["a"]


def test_one_failed_listing_does_not_keep_a_replaced_file_stale(world):
    world.store.put("file", b"old")
    daemon = world.daemon(TERMS._replace(ttl=3600))
    assert read_folder(daemon, "") == ["file"]
    world.store.put("file", b"new")
    world.store.refuses = lambda kind, _: kind == "LIST"
    with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
        daemon.run(daemon.read("file"))
    world.store.refuses = lambda *_: False
    world.pass_time(60)
    assert daemon.run(daemon.read("file")) == b"new"

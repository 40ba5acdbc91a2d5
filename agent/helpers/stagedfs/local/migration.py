"""Takes over a folder from before the journal, which has each pending file under its own path."""

import os
import shutil
import stat
import time
from collections.abc import Iterator

from agent.helpers.stagedfs import BARRIER, UPLOADS
from agent.helpers.stagedfs.local.changes import Change, ChangeQueue
from agent.helpers.stagedfs.local.content import Content, Edit, Layer
from agent.helpers.stagedfs.local.disk import Disk
from agent.helpers.stagedfs.local.journal import Journal
from agent.helpers.stagedfs.local.layer_files import sync_path
from agent.helpers.stagedfs.local.ranges import Ranges
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.waiting import now

_LEFT_OVER = ("incoming", "times")


async def take_over_plain_files(
    folder: str, disk: Disk, queue: ChangeQueue, journal: Journal, numbers: Iterator[int]
) -> None:
    """Queue them in the order in which they were last changed. Only small files are copied.

    They leave their old places only once the journal has them durably, and nothing is uploaded
    before that. So after a crash this is simply done again.
    """
    top = f"{folder}/{UPLOADS}"
    names = [name for name in os.listdir(top) if name != BARRIER]
    if not names:
        return
    for key, about in sorted(_pending_in(top), key=lambda found: found[1].st_ctime_ns):
        content = Content(next(numbers), metadata=Metadata(mtime_ns=about.st_mtime_ns))
        if not key.endswith("/"):
            size, file = about.st_size, next(numbers)
            os.link(f"{top}/{key}", disk.files.path(file))
            disk.files.adopt(file)
            layer = Layer(file, next(numbers), size, 0, Edit.REPLACE, Ranges([(0, size)]))
            content.layers.append(layer)
        since = now() - max(0, time.time() - about.st_ctime)
        change = Change(key, content, {""}, content.metadata, replaces=True, since=since)
        queue.add(change, 0, stored=True)
    await journal.reach(journal.write())
    for name in names:
        (shutil.rmtree if os.path.isdir(f"{top}/{name}") else os.unlink)(f"{top}/{name}")
    sync_path(top)
    for name in _LEFT_OVER:
        shutil.rmtree(f"{folder}/{name}", ignore_errors=True)


def _pending_in(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each file and each empty folder, by its key."""
    for path, folders, files in os.walk(top):
        prefix = f"{path.removeprefix(top)}/".lstrip("/")
        if prefix and not folders and not files:
            yield prefix, os.lstat(path)
        for name in files:
            if name != BARRIER and stat.S_ISREG((about := os.lstat(f"{path}/{name}")).st_mode):
                yield prefix + name, about

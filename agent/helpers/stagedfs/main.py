"""Becomes the daemon of a staged volume, confined like any other.

Its root has no program or library, and it outlives the agent's image. So it loads all that it will
ever need here, even what the standard library would load late.
"""

import ast  # noqa: F401  For a traceback.
import asyncio
import concurrent.futures.thread  # noqa: F401
import fcntl
import gc
import os
import sqlite3
import sys
import time
import traceback
from typing import Any, NoReturn

from agent.helpers import read_job
from agent.helpers.jobs import StagedJob
from agent.helpers.launcher import enter, place_descriptors
from agent.helpers.stagedfs.calls.holds import HeldPods
from agent.helpers.stagedfs.control import Control
from agent.helpers.stagedfs.kernel.operations import Operations
from agent.helpers.stagedfs.kernel.serving import Calls
from agent.helpers.stagedfs.store.s3 import ABSENT_FOLDER, S3Bucket
from agent.helpers.stagedfs.terms import Terms
from agent.helpers.stagedfs.volume import Place, StagedVolume
from agent.helpers.stagedfs.waiting import start
from agent.linux import memory

_LONGEST_KEY = 1024
_IDLE_SECONDS, _IDLE_SHARE = 3.0, 0.01


def main() -> None:
    job: StagedJob = read_job()
    try:
        enter(job["confinement"])
        place_descriptors(job["descriptors"])
        os.chdir(job["folder"])
        fcntl.flock(
            os.open(".", os.O_RDONLY), fcntl.LOCK_EX
        )  # Its last daemon may still be ending.
        os.environ.update(job["environment"])
        memory.share_one_heap()
        memory.reuse_large_buffers()
        gc.freeze()
        gc.set_threshold(20_000)  # Its many nodes make each full collection a long pause.
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(_end_on_fault)
        loop.run_until_complete(_serve(job))
    except (OSError, sqlite3.Error) as error:
        journal = "its journal cannot be used: " if isinstance(error, sqlite3.Error) else ""
        print(f"Error: {journal}{getattr(error, 'reason', error)}", file=sys.stderr, flush=True)
        os._exit(1)


async def _serve(job: StagedJob) -> NoReturn:
    options, held, (fuse,) = job["options"], HeldPods(), job["descriptors"]
    bucket = S3Bucket(job["bucket"], options)
    if job["checks_store"]:
        await bucket.list(ABSENT_FOLDER, most=1)
    longest_key = _LONGEST_KEY - len(options.get("prefix", "").encode())
    place = Place(
        ".",
        job["node_name"],
        job["keep_free"],
        job["memory"],
        longest_key,
        held.pod_of,
        held.is_held,
    )
    volume = StagedVolume(bucket, place, [Terms.of(fields) for fields in job["terms"]])
    await volume.recover()

    async def end_once_stored() -> None:
        while volume.queue:
            volume.queue.hurry()
            await volume.queue.progress.next()
        await volume.journal.reach(volume.journal.write())
        os._exit(0)

    os.set_blocking(fuse, False)
    calls = Calls(
        fuse, Operations(volume, awaits_relay=job["awaits_relay"]), lambda: start(end_once_stored())
    )
    await asyncio.gather(volume.uploads.run(), Control(volume, calls).run(), _shrink_when_idle())
    raise AssertionError


async def _shrink_when_idle() -> NoReturn:
    was_busy = False
    while True:
        before = time.process_time()
        await asyncio.sleep(_IDLE_SECONDS)
        is_busy = time.process_time() - before > _IDLE_SECONDS * _IDLE_SHARE
        if was_busy and not is_busy:
            memory.return_free_memory()
        was_busy = is_busy


def _end_on_fault(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A fault ends the daemon, since its state may then be wrong. The next reads the journal."""
    error = context.get("exception")
    if isinstance(error, OSError) and "never retrieved" in context["message"]:
        return  # Its caller has gone.
    try:
        traceback.print_exception(error or RuntimeError(context["message"]))
        sys.stderr.flush()
    finally:
        os._exit(1)

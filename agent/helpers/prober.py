"""Pings FUSE mounts, a thread each, and prints `INDEX ERRNO` as each one answers.

It runs every minute on every node, so it does without `threading` and its imports.
"""

import _thread
import errno
import os

from agent.helpers import join_cgroups, read_job
from agent.linux.syscalls import ping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.helpers.jobs import ProbeJob

_PROMPT_SECONDS = 0.5


def main() -> None:
    job: ProbeJob = read_job()
    waiting = []
    for index, path in enumerate(job["paths"]):
        waiting.append(unanswered := _thread.allocate_lock())
        unanswered.acquire()
        _thread.start_new_thread(_probe, (index, path, unanswered))
    while waiting and waiting[-1].acquire(timeout=_PROMPT_SECONDS):
        waiting.pop()
    if waiting:  # Stuck in the pod's cgroup, this would hold up the pod's deletion.
        try:
            join_cgroups(job["cgroups"])
        finally:
            for unanswered in waiting:
                unanswered.acquire()
    os._exit(0)


def _list(folder: str) -> int:
    try:
        with os.scandir(folder) as entries:
            return 0 if next(entries, None) else errno.ENODATA
    except OSError as error:
        return error.errno or errno.EIO


def _probe(index: int, path: str, unanswered: _thread.LockType) -> None:
    try:
        os.write(1, b"%d %d\n" % (index, _list(path) if path.endswith("/") else ping(path)))
    finally:
        unanswered.release()

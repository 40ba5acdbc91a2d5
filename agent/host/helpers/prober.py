"""Pings FUSE mounts, a thread each, and prints `INDEX ERRNO` as each one answers."""

import os
import threading
from contextlib import suppress

from agent.host.helpers import join_cgroups, read_job
from agent.host.mounts import ping


def main() -> None:
    job = read_job()
    with suppress(OSError):  # Stuck in the pod's cgroup, this would hold up the pod's deletion.
        join_cgroups(job["cgroups"])

    def probe(index: int, path: str) -> None:
        with suppress(BrokenPipeError):
            os.write(1, b"%d %d\n" % (index, ping(path)))

    for arguments in enumerate(job["paths"]):
        threading.Thread(target=probe, args=arguments).start()

"""Child processes, for work that may hang or that changes a process for good.

Each has a `main` that gets its job, which `jobs.py` describes, from its standard input. They run
under `python -I -S` and their start-up is on the path of every mount, so they import little.
"""

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def read_job() -> "Any":
    """The job that the agent sends on stdin.

    Exits quietly if the agent died, or changed its mind, before it sent one.
    """
    try:
        return marshal.load(sys.stdin.buffer)
    except EOFError:
        sys.exit(0)


def enter_host_namespace(kind: str) -> None:
    from agent.linux.syscalls import setns

    if os.readlink(f"/proc/1/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
        fd = os.open(f"/proc/1/ns/{kind}", os.O_RDONLY)
        setns(fd)
        os.close(fd)


def join_cgroups(folders: list[str]) -> None:
    """Leave the pod's cgroups. On cgroup v2 the move is allowed only from the host's namespace."""
    enter_host_namespace("cgroup")
    for folder in folders:
        with open(f"{folder}/cgroup.procs", "wb", buffering=0) as file:
            file.write(b"0")

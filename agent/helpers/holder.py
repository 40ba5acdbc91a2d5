"""Becomes the holder, which keeps pods' sandboxes from stopping until the agent lets them go.

kubelet reports a pod's end only once its sandbox has stopped. A PID namespace cannot end while a
process in it has not been reaped. So each hold is a child of ours in the namespace of a pod's pause
container, which exits at once and which we do not reap. If the holder dies, every hold ends.

It outlives the agent's image, so it imports nothing after this point. A later release's agent
speaks to it too, so requests may only gain keys. Each is one message of JSON:

    {"hold": NAME, "note": TEXT}   with the namespace's descriptor, and any others to keep open
    {"release": NAME}
    {}                             is answered with each hold's note, by name
"""

import json
import os
import socket
from contextlib import suppress
from typing import Any, NamedTuple

from agent.helpers import join_cgroups, read_job
from agent.helpers.jobs import HolderJob
from agent.linux import confine
from agent.linux import syscalls as linux

_CAP_SYS_ADMIN = 21
_PR_SET_DUMPABLE = 4
_LONGEST_REQUEST = 1 << 14


class _Child(NamedTuple):
    pid: int
    note: str
    descriptors: list[int]


def main() -> None:
    job: HolderJob = read_job()
    join_cgroups(job["cgroups"])
    confine.isolate(with_proc=False)
    linux.set_capabilities(1 << _CAP_SYS_ADMIN)
    linux.prctl(_PR_SET_DUMPABLE, 0)
    listener = socket.socket(fileno=job["socket"])
    children: dict[str, _Child] = {}
    while True:
        agent, _ = listener.accept()
        with agent, suppress(OSError, ValueError):  # An agent can die in the midst of a request.
            data, descriptors, _, _ = socket.recv_fds(agent, _LONGEST_REQUEST, 8)
            agent.sendall(json.dumps(_answer(json.loads(data), descriptors, children)).encode())


def _answer(request: Any, descriptors: list[int], children: dict[str, _Child]) -> object:
    if "hold" in request:
        namespace, *kept = descriptors
        try:
            linux.setns(namespace)
            if not (pid := os.fork()):
                os._exit(0)
        except OSError as error:
            _close(kept)
            return {"errno": error.errno}
        finally:
            os.close(namespace)
        _release(children.get(request["hold"]))
        children[request["hold"]] = _Child(pid, request["note"], kept)
        return {}
    if "release" in request:
        _release(children.pop(request["release"], None))
        return {}
    return {"notes": {name: child.note for name, child in children.items()}}


def _release(child: _Child | None) -> None:
    """The descriptors close first, so that nobody takes the pod for held when it is not."""
    if child:
        _close(child.descriptors)
        os.waitpid(child.pid, 0)


def _close(descriptors: list[int]) -> None:
    for fd in descriptors:
        os.close(fd)

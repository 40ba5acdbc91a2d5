"""Becomes the daemon of a staged volume, confined like any other, with rclone as its child.

It outlives the agent's image, so it imports nothing after this point.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from agent.helpers import read_job
from agent.helpers.fuse.access import Owner
from agent.helpers.fuse.requests import Request
from agent.helpers.fuse.serving import Server, respond
from agent.helpers.jobs import LaunchJob
from agent.helpers.launcher import enter, place_descriptors
from agent.helpers.stagedfs import CONTROL, UPLOADS
from agent.helpers.stagedfs.content import INCOMING
from agent.helpers.stagedfs.disk import Disk
from agent.helpers.stagedfs.names import Names
from agent.helpers.stagedfs.operations import LARGEST_WRITE, Operations
from agent.helpers.stagedfs.store import Store
from agent.helpers.stagedfs.tree import Tree
from agent.helpers.stagedfs.uploads import Uploads
from agent.linux import syscalls as linux

_MOST_THREADS = 64
_RCLONE = "rclone.sock"
_PR_SET_PDEATHSIG = 1
# rclone takes it for an error if a file is not read to its end, or was never uploaded.
_ROUTINE = (b"write: broken pipe", b"context canceled", b"object not found")


def main() -> None:
    job: LaunchJob = read_job()
    try:
        enter(job["confinement"])
        place_descriptors(job["descriptors"])
        (fuse,), staging = job["descriptors"], job["staging"]
        os.chdir(staging["folder"])
        store = _start_rclone(job["argv"], job["environment"], staging)
        daemon = _Daemon(fuse, store, staging)
    except OSError as error:
        print(f"Error: the staged daemon cannot start: {error}", file=sys.stderr)
        sys.exit(125)
    daemon.serve_agent()


def _start_rclone(argv: list[str], environment: dict[str, str], staging: dict[str, Any]) -> Store:
    """Take the folder, once its last daemon and that one's rclone have gone, and start rclone."""
    lock = os.open(".", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    for name in (CONTROL, _RCLONE):
        with suppress(FileNotFoundError):
            os.unlink(name)
    shutil.rmtree(INCOMING, ignore_errors=True)
    os.mkdir(INCOMING)
    rclone = subprocess.Popen(
        [*argv, f"--rc-addr=unix://{os.path.abspath(_RCLONE)}"],
        env=environment,
        stderr=subprocess.PIPE,
        pass_fds=[lock],
        preexec_fn=lambda: linux.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    _in_a_thread(lambda: _follow(rclone))
    store = Store(_RCLONE, staging["remote"], os.path.abspath(UPLOADS), staging["keys_file"])
    while not store.is_up():
        time.sleep(0.01)
    return store


def _follow(rclone: "subprocess.Popen[bytes]") -> NoReturn:
    """Pass on rclone's log, and exit when it does: the agent heals the two as one."""
    for line in rclone.stderr or ():
        if not line.rstrip().endswith(_ROUTINE):
            with suppress(OSError):  # The log is full.
                os.write(2, line)
    os._exit(abs(rclone.wait()) or 1)


def _in_a_thread(work: Callable[[], object]) -> None:
    """A fault ends the daemon, since its state may then be wrong. The next reads the disk."""

    def run() -> None:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


class _Daemon:
    def __init__(self, fuse: int, store: Store, staging: dict[str, Any]) -> None:
        self._fuse = fuse
        self._tree = tree = Tree(store, staging["ttl"])
        self._disk = disk = Disk(tree, staging["size"], staging["keep_free"])
        self._uploads = uploads = Uploads(tree, disk)
        names = Names(tree, disk, staging["longest_key"])
        owner = Owner(*(staging[name] for name in Owner._fields))
        self._operations = Operations(fuse, tree, disk, names, uploads, owner)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(CONTROL)
        self._listener.listen()
        disk.recover()
        for loop in uploads.loops():
            _in_a_thread(loop)
        Server(
            fuse,
            self._serve_kernel,
            self._end,
            largest_write=LARGEST_WRITE,
            most_threads=_MOST_THREADS,
        ).start()

    def serve_agent(self) -> NoReturn:
        while True:
            agent, _ = self._listener.accept()
            with suppress(OSError, ValueError), agent:
                question = json.loads(agent.recv(4096))
                with self._tree.lock:
                    answer = self._answer(question["command"], question["before"])
                agent.sendall(json.dumps(answer).encode())

    def _answer(self, command: str, before: float) -> object:
        if command == "discard":
            return self._uploads.discard()
        if command == "stop" and not self._operations.has_writers() and not self._tree.changing:
            os._exit(0)  # With the lock held, so no writer can come in between.
        return self._uploads.describe(before)

    def _serve_kernel(self, request: Request) -> None:
        with self._tree.lock:
            respond(self._fuse, request, self._operations.answer)

    def _end(self) -> NoReturn:
        with self._tree.lock:
            self._tree.changed.wait_for(lambda: all(e.writers for e in self._disk.pending))
            os._exit(0)

"""Becomes a relay: takes over a dead daemon's FUSE connection, and serves it until it is unused.

Its first message comes at the death, so that it gets ready while the new daemon starts. The second
comes once pods have the new mount; by then the connection and that mount wait on its socket. Later
mounts arrive there too. It outlives the agent's image, so it imports nothing after this point.
"""

import _socket
import errno
import marshal
import mmap
import os
import select
import signal
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agent.helpers import join_cgroups, read_job
from agent.helpers.fuse import wire
from agent.helpers.fuse.access import Owner
from agent.helpers.relay import report
from agent.helpers.relay.files import Node, Nodes
from agent.helpers.relay.operations import Operations
from agent.helpers.relay.report import Loss
from agent.helpers.relay.survey import cached_attributes, survey
from agent.helpers.relay.toll import Toll
from agent.helpers.relay.upstream import Upstream
from agent.linux import confine, mounts
from agent.linux import syscalls as linux
from agent.linux.openfiles import Search

_MOST_THREADS = 16
_IDS_TO_ANSWER = 50_000
_EMPTY_ROOT = "/sys"  # Any folder that every system has.


def main() -> None:
    # An exit would close its upstream files, which stores as much of each as has been written.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    job = read_job()
    join_cgroups(job["cgroups"])
    with mounts.closing(os.open(job["source"], os.O_PATH)) as source:
        root = cached_attributes(source)
    surveyor = _Surveyor(job)
    listener = _socket.socket(fileno=job["socket"])
    fuse = os.open("/dev/fuse", os.O_RDWR)
    lost, writing = (report.create(job["source"] + end) for end in (report.LOST, report.WRITING))
    pod_of = Search(0, job["pods"]).pod_of
    # The new mount checks its caller too, so the relay is the user who owns the files. Where that
    # user may not enter or write, root still may, and the relay must ignore their modes.
    uid = root.uid if root.uid and not job["users"] else job["uid"]
    owner_may = uid == root.uid and ~root.mode & 0o700 == 0 and not job.get("strict_modes")
    _isolate()
    confine.drop_privileges(uid, job["gid"], ignore_file_modes=not owner_may)

    covered = read_job()["covered"]
    signal.setitimer(signal.ITIMER_REAL, job["patience"])  # Its death frees whoever waits.
    sender, (mount, inherited) = _receive(listener)
    sender.close()
    wire.clone(fuse, inherited)
    resent = wire.resend(inherited)
    found, early, first_id = surveyor.finish(fuse, root, covered)
    signal.setitimer(signal.ITIMER_REAL, 0)

    def note_writers(writers: list[tuple[str, str]]) -> None:
        with suppress(OSError):
            report.write(writing, (Loss(pod_of(pid), path[1:]) for pid, path in writers))

    note_writers([])
    known = [Node(n, g, path, wire.Attributes(*rest)) for n, g, path, rest in found["nodes"]]
    nodes = Nodes([Node(wire.ROOT, 0, "/", root), *known], covered)
    upstream = Upstream(mount, job["patience"])
    owner = Owner(*job["owner"]) if job["owner"] else None
    operations = Operations(upstream, nodes, job["users"], found["writers"], note_writers, owner)
    toll = Toll(found, early, nodes)
    _Server(fuse, operations, toll.see, lambda: os.ftruncate(writing, 0)).start(early)
    unread = False
    if not resent:
        # Before Linux 6.9, what the daemon had taken can only be failed. IDs count up in twos.
        for unique in range(first_id - 2, max(0, first_id - 2 * _IDS_TO_ANSWER), -2):
            unread |= wire.reply(inherited, unique, error=errno.ESTALE)
    os.close(inherited)  # This fails any that is older still.
    unsure = [Loss()] if unread and not job["read_only"] else []  # One may have been an upload.
    threading.Thread(target=lambda: report.write(lost, toll.losses() + unsure)).start()
    while True:
        sender, received = _receive(listener)
        switched = [upstream.switch(fd) for fd in received]
        sender.close()  # The agent waits for this. Closing files may wait for the agent.
        if any(switched):
            threading.Thread(target=operations.let_go_of_upstream).start()


def _isolate() -> None:
    """Move to an empty root with only /proc, and no network."""
    confine.give_up_oom_protection()
    confine.raise_file_limit()
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWIPC | linux.CLONE_NEWNET)
    linux.mount(None, "/", None, linux.MS_REC | linux.MS_PRIVATE)
    flags = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
    linux.mount("tmpfs", _EMPTY_ROOT, "tmpfs", flags, "size=4k,mode=555")
    os.mkdir(f"{_EMPTY_ROOT}/proc")
    linux.mount("proc", f"{_EMPTY_ROOT}/proc", "proc", flags | linux.MS_RDONLY)
    confine.pivot(_EMPTY_ROOT)


def _receive(listener: _socket.socket) -> tuple[_socket.socket, list[int]]:
    """Accept a connection, and return it with the descriptors that it sent.

    The `socket` module would do, but importing it would lengthen every crash.
    """
    sender = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
    _, messages, _, _ = sender.recvmsg(1, _socket.CMSG_SPACE(8))
    return sender, [fd for _, _, data in messages for (fd,) in struct.iter_unpack("i", data)]


class _Surveyor:
    """The child that runs `survey`. It is forked before the relay has the FUSE descriptor."""

    def __init__(self, job: dict[str, Any]) -> None:
        (go, self._go), (self._result, result) = os.pipe(), os.pipe()
        self._pid = os.fork()
        for fd in (go, result) if self._pid else (self._go, self._result, job["socket"], 0):
            os.close(fd)
        if self._pid:
            return

        closed: list[tuple[int, int]] = []

        def wait_for_relay() -> list[str]:
            with open(go, "rb") as file:
                covered, closed[:] = marshal.load(file)  # EOFError, if the relay is called off.
            return list(covered)

        try:
            found = survey(
                job["source"],
                job["pods"],
                job["read_only"],
                wait_for_relay,
                closed,
                job["patience"],
            )
            with open(result, "wb") as file:
                marshal.dump(found, file)
        except OSError as error:
            print(f"Error: the relay's survey failed: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(0)

    def finish(
        self, fuse: int, folder: wire.Attributes, covered: list[str]
    ) -> tuple[Any, list[wire.Request], int]:
        """Returns the survey, the requests that came meanwhile, and the lowest request ID seen.

        The child only asks whether it may enter folders, and those all have the root's mode.
        """
        os.set_blocking(fuse, False)
        with mmap.mmap(-1, wire.BUFFER_BYTES) as buffer:
            early = list(iter(lambda: _read(fuse, buffer, early=True), None))
            closed = [(r.node, r.pid) for r in early if r.opcode in (wire.FLUSH, wire.RELEASE)]
            with open(self._go, "wb") as file:
                marshal.dump((covered, closed), file)
            ids, data, done = [request.unique for request in early], b"", False
            while not done:
                if self._result in select.select([fuse, self._result], [], [])[0]:
                    part = os.read(self._result, 1 << 20)
                    data, done = data + part, not part
                while request := _read(fuse, buffer, early=True):
                    ids.append(request.unique)
                    if request.pid != self._pid:
                        early.append(request)
                    elif request.opcode == wire.GETATTR:
                        wire.reply(fuse, request.unique, wire.attr_out(folder, seconds=0))
                    else:
                        wire.reply(fuse, request.unique, error=errno.ENOSYS)
        os.set_blocking(fuse, True)
        os.waitpid(self._pid, 0)
        failed = {"nodes": [], "writers": True, "losses": [("", "", False)], "closed": {}}
        found = marshal.loads(data) if data else failed
        return found, early, min((n for n in ids if n and n % 2 == 0), default=0)


def _read(
    fuse: int, buffer: mmap.mmap, *, early: bool = False, on_end: Callable[[], None] = lambda: None
) -> wire.Request | None:
    """The next request, or None if none waits. The process ends with the mount's last user."""
    try:
        return wire.parse(buffer[: os.readv(fuse, [buffer])], early=early)
    except OSError as error:
        if error.errno in (errno.ENODEV, errno.ECONNABORTED):
            on_end()
            os._exit(0)
        if error.errno not in (errno.EAGAIN, errno.ENOENT):
            print(f"Error: the relay cannot read its connection: {error}", file=sys.stderr)
            os._exit(1)
        return None


class _Server:
    """Answers FUSE requests.

    Threads start as they are needed, so that a slow file holds up no other.
    """

    def __init__(
        self,
        fuse: int,
        operations: Operations,
        on_request: Callable[[wire.Request], None],
        on_end: Callable[[], None],
    ) -> None:
        self._on_request = on_request
        self._on_end = on_end
        self._fuse = fuse
        self._operations = operations
        self._lock = threading.Lock()
        self._threads = self._busy = 0
        self._early: list[wire.Request] = []

    def start(self, early: list[wire.Request]) -> None:
        self._early = early[::-1]
        self._add_thread()

    def _add_thread(self) -> None:
        self._threads += 1
        threading.Thread(target=self._work).start()

    def _work(self) -> None:
        buffer = mmap.mmap(-1, wire.BUFFER_BYTES)
        while True:
            with self._lock:
                request = self._early.pop() if self._early else None
            if request := request or _read(self._fuse, buffer, on_end=self._on_end):
                with self._lock:
                    self._busy += 1
                    if self._busy == self._threads < _MOST_THREADS:
                        self._add_thread()
                self._serve(request)
                with self._lock:
                    self._busy -= 1

    def _serve(self, request: wire.Request) -> None:
        try:
            self._on_request(request)
            if (body := self._operations.answer(request)) is not None:
                wire.reply(self._fuse, request.unique, body)
        except OSError as error:
            wire.reply(self._fuse, request.unique, error=error.errno or errno.EIO)
        except Exception as error:  # Unanswered, its caller would wait for ever.
            print(f"Error: the relay failed request {request.opcode}: {error!r}", file=sys.stderr)
            wire.reply(self._fuse, request.unique, error=errno.EIO)

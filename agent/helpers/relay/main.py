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
from contextlib import suppress
from functools import partial
from typing import NoReturn

from agent.helpers import join_cgroups, read_job
from agent.helpers.fuse import wire
from agent.helpers.fuse.access import RELAY_IS_READY, Owner
from agent.helpers.fuse.requests import Flush, GetAttributes, Open, Release, Request
from agent.helpers.fuse.serving import Disconnected, RequestReader, Server, respond
from agent.helpers.jobs import RelayJob, RelayStart
from agent.helpers.relay import report
from agent.helpers.relay.files import FIRST_OWN, RelayedNode, RelayedNodes
from agent.helpers.relay.locks import CarriedLocks
from agent.helpers.relay.losses import LossFinder
from agent.helpers.relay.operations import RelayOperations
from agent.helpers.relay.report import Loss
from agent.helpers.relay.rights import PodRights
from agent.helpers.relay.samples import Sample
from agent.helpers.relay.survey import HeldFiles, cached_attributes, survey
from agent.helpers.relay.upstream import Descriptor, Upstream
from agent.helpers.relay.writers import CarriedWriters
from agent.linux import confine, mounts
from agent.linux.openfiles import Search

_MOST_THREADS = 16
_LARGEST_WRITE = 16 << 20  # The most that any daemon allows.
_IDS_TO_ANSWER = 50_000


def main() -> None:
    # An exit would close its upstream files, and mount-s3 would store each as far as it had got.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    job: RelayJob = read_job()
    join_cgroups(job["cgroups"])
    with mounts.closing(os.open(job["source"], os.O_PATH)) as source:
        root, device = cached_attributes(source), mounts.device_of(source)
    surveyor = _Surveyor(job, root)
    listener = _socket.socket(fileno=job["socket"])
    fuse = os.open("/dev/fuse", os.O_RDWR)
    lost, writing = (report.create(job["source"] + end) for end in (report.LOST, report.WRITING))
    pod_of = Search(0, job["pods"]).pod_of
    # The new mount checks its caller too, so the relay is the user who owns the files. Where that
    # user may not enter or write, root still may, and the relay must ignore their modes.
    uid = root.uid if root.uid and not job["users"] else job["uid"]
    owner_may = uid == root.uid and ~root.mode & 0o700 == 0 and not job["strict_modes"]
    confine.give_up_oom_protection()
    confine.isolate(with_proc=True)
    confine.drop_privileges(uid, job["gid"], ignore_file_modes=not owner_may)
    os.umask(0)  # The kernel has applied each caller's own.

    open_writers: dict[str, list[Loss]] = {"opened": [], "carried": []}

    def note_writers(kind: str, writers: list[tuple[str, str]]) -> None:
        open_writers[kind] = [Loss(pod_of(pid), path[1:]) for pid, path in writers]
        with suppress(OSError):
            report.write(writing, open_writers["opened"] + open_writers["carried"])

    carried = CarriedWriters(job["barrier"], partial(note_writers, "carried"))
    if job["unsaved"]:
        read_job()
        agent, (mount,) = _receive(listener)
        carried.take_over(Descriptor(mount), job["unsaved"], agent.close)
    try:
        start: RelayStart = read_job()
        covered = start["covered"]
        # If the relay is not ready in time, this alarm kills it, which frees the callers.
        signal.setitimer(signal.ITIMER_REAL, job["patience"])
        sender, (mount, inherited) = _receive(listener)
        sender.close()
        wire.clone(fuse, inherited)
        resent = wire.resend(inherited)
        found, early, first_id = surveyor.finish(fuse, covered)
    except (Disconnected, SystemExit):
        if job["unsaved"]:  # Only a kill keeps the daemon from storing them unfinished.
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(0)
    signal.setitimer(signal.ITIMER_REAL, 0)

    note_writers("opened", [])
    known = [RelayedNode(n, g, path, wire.Attributes(*rest)) for n, g, path, rest in found["nodes"]]
    for node in known:
        node.samples = [Sample(*each) for each in found["samples"].get(node.number, ())]
    nodes = RelayedNodes([RelayedNode(wire.ROOT, 0, "/", root), *known], covered)
    upstream = Upstream(mount, job["patience"])
    owners = [Owner(*fields) for fields in job["owners"]]
    operations = RelayOperations(
        upstream, nodes, job["users"], found["writers"], partial(note_writers, "opened"), owners
    )
    loss_finder = LossFinder(found, early, nodes)

    def path_of(node: int) -> str:
        written = found["closed"].get(node)
        return f"/{Loss(*written).path}" if written else nodes.get(node).path

    locks = CarriedLocks(device, upstream, path_of)
    rights = PodRights(pod_of, job["may_not_delete"], job["may_not_overwrite"])

    def answer(request: Request) -> bytes | None:
        rights.limit(request)
        body = carried.answer(request, upstream)
        return operations.answer(request) if body is None else body

    def serve(request: Request) -> None:
        try:
            loss_finder.see(request)
            respond(fuse, request, answer)
        # The relay's death would cost every file that is open through it.
        except Exception as error:
            print(f"Error: the relay failed request {request.opcode}: {error!r}", file=sys.stderr)
            wire.reply(fuse, request.unique, error=errno.EIO)

    def end() -> NoReturn:
        carried.wait()
        os.ftruncate(writing, 0)
        os._exit(0)

    Server(fuse, serve, end, largest_write=_LARGEST_WRITE, most_threads=_MOST_THREADS).start(early)
    unread = False
    if not resent:
        # Before Linux 6.9, what the daemon had taken can only be failed. IDs count up in twos.
        for unique in range(first_id - 2, max(0, first_id - 2 * _IDS_TO_ANSWER), -2):
            unread |= wire.reply(inherited, unique, error=errno.ESTALE)
    # Closing the dead daemon's descriptor fails any request that is older still.
    os.close(inherited)
    # One of the failed requests may have been an upload.
    unsure = [Loss()] if unread and not job["read_only"] else []

    def take_over() -> None:
        if owners:
            locks.follow()
            threading.Thread(target=locks.keep_following, daemon=True).start()
        saved = carried.confirm(found["closed"], early if resent else None)
        if owners:
            with suppress(OSError):
                upstream.once(lambda root: os.lstat(RELAY_IS_READY, dir_fd=root.fd))
        report.write(lost, loss_finder.losses(saved) + unsure)

    threading.Thread(target=take_over).start()
    while True:
        sender, received = _receive(listener)
        switched = [upstream.switch(fd) for fd in received]
        # The agent waits for this close, so it comes before closing files, which may wait for the
        # agent.
        sender.close()
        if any(switched):
            threading.Thread(target=operations.let_go_of_upstream).start()


def _receive(listener: _socket.socket) -> tuple[_socket.socket, list[int]]:
    """Accept a connection, and return it with the descriptors that it sent.

    The `socket` module would do, but importing it would lengthen every crash.
    """
    sender = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
    _, messages, _, _ = sender.recvmsg(1, _socket.CMSG_SPACE(8))
    return sender, [fd for _, _, data in messages for (fd,) in struct.iter_unpack("i", data)]


class _Surveyor:
    """The child that runs `survey`. It is forked before the relay has the FUSE descriptor."""

    def __init__(self, job: RelayJob, root: wire.Attributes) -> None:
        answer = wire.attr_out(root, seconds=0)
        self._attributes = mmap.mmap(-1, len(answer))
        """The answer to the child's GETATTR, in memory that both share.

        It first asks only whether it may enter folders, and those all have the root's mode.
        """
        self._attributes[:] = answer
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

        def announce(attributes: wire.Attributes) -> None:
            self._attributes[:] = wire.attr_out(attributes, seconds=0)

        try:
            found = survey(
                job["source"],
                job["pods"],
                job["read_only"],
                wait_for_relay,
                closed,
                job["patience"],
                announce,
            )
            with open(result, "wb") as file:
                marshal.dump(dict(found), file)
        except OSError as error:
            print(f"Error: the relay's survey failed: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(0)

    def finish(self, fuse: int, covered: list[str]) -> tuple[HeldFiles, list[Request], int]:
        """Returns the survey, the requests that came meanwhile, and the lowest request ID seen."""
        os.set_blocking(fuse, False)
        reader = RequestReader(fuse, _LARGEST_WRITE)
        early = list(iter(lambda: reader.read(copy=True), None))
        closed = [(each.node, each.pid) for each in early if isinstance(each, Flush | Release)]
        with open(self._go, "wb") as file:
            marshal.dump((covered, closed), file)
        ids, data, done = [request.unique for request in early], b"", False
        while not done:
            if self._result in select.select([fuse, self._result], [], [])[0]:
                part = os.read(self._result, 1 << 20)
                data, done = data + part, not part
            while request := reader.read(copy=True):
                ids.append(request.unique)
                if request.pid != self._pid:
                    early.append(request)
                elif isinstance(request, GetAttributes):
                    wire.reply(fuse, request.unique, self._attributes[:])
                elif isinstance(request, Open):  # To sample the cached pages, which must stay.
                    wire.reply(fuse, request.unique, wire.open_out(FIRST_OWN - 1, keep_pages=True))
                elif isinstance(request, Flush | Release):  # ENOSYS would end all callers' flushes.
                    wire.reply(fuse, request.unique)
                else:
                    wire.reply(fuse, request.unique, error=errno.ENOSYS)
        for request in early:
            request.early = True
        os.set_blocking(fuse, True)
        os.waitpid(self._pid, 0)
        failed = HeldFiles(nodes=[], samples={}, writers=True, losses=[("", "", False)], closed={})
        found = marshal.loads(data) if data else failed
        return found, early, min((n for n in ids if n and n % 2 == 0), default=0)

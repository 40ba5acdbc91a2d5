"""Brings the driver up, says why it is not ready, and keeps the node tidy."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.base.sockets import is_listening
from agent.csi.plugin import Code, CsiError, Method, Observer, serve_plugin
from agent.csi.server import SocketServer
from agent.linux.access import host_access_problem
from agent.linux.cgroups import Cgroups
from agent.linux.mountinfo import mount_holding, read_mountinfo
from agent.report.findings import Finding, Findings
from agent.report.health import STARTING
from agent.s3.credentials import Identities
from agent.s3.daemons.collector import Collector
from agent.s3.daemons.copies import BackendUnusable, Copy
from agent.s3.daemons.pool import Pool
from agent.s3.layout import Layout
from agent.s3.publish.joining import refresh_driver_credentials
from agent.s3.publish.targets import Publisher

log = Log(__name__)

_TIDY_EVERY = 60.0
_RETRY_EVERY = 3.0
_LONGEST_TIDY = 1800.0


class Readiness:
    """Whether new daemons can start."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._problem: str | None = STARTING
        self._listeners: list[Callable[[], None]] = []
        self.copy: Copy | None = None

    def problem(self) -> str | None:
        return self._problem

    def subscribe(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def backend(self) -> Copy:
        if self._problem or not self.copy:
            raise CsiError(Code.UNAVAILABLE, f"the S3 driver is not ready: {self._problem}")
        return self.copy

    def report(self, problem: str | None) -> None:
        if problem == self._problem:
            return
        self._problem = problem
        finding = Finding(
            "S3DriverNotReady", problem or "", "The S3 driver is not ready:", problem or ""
        )
        self._findings.set("s3/driver", [finding] if problem else [])
        if not problem and self.copy:
            log.info("S3 driver ready", backend=self.copy.backend, version=self.copy.version)
        for listener in self._listeners:
            listener()


class Driver:
    def __init__(
        self,
        socket: Path,
        readiness: Readiness,
        methods: Mapping[str, Method],
        observe: Observer,
        *,
        rival: Callable[[], str | None],
        check_host: Callable[[], str | None],
        install: Callable[[], Copy],
        recover: Callable[[], None],
        tidy: Callable[[], None],
        self_test: Callable[[Copy], str | None],
    ) -> None:
        self._socket = socket
        self._readiness = readiness
        self._methods = methods
        self._observe = observe
        self._rival = rival
        self._check_host = check_host
        self._install = install
        self._recover = recover
        self._tidy = tidy
        self._self_test = self_test
        self._server: SocketServer | None = None
        self._inode: int | None = None
        self.has_adopted = False
        self.loop = Loop(
            "s3-driver", self._step, stuck_after=_LONGEST_TIDY, on_failing=readiness.report
        )

    def stop(self) -> None:
        """Stop serving.

        Calls under way get a moment. The next agent finishes or undoes the rest.
        """
        if self._server:
            self._server.stop(1)

    def _step(self) -> float:
        try:
            problem = self._bring_up()
        except (OSError, BackendUnusable) as error:
            problem = str(error)
        self._readiness.report(problem)
        if self.has_adopted:
            self._tidy()
        return _RETRY_EVERY if problem else _TIDY_EVERY

    def _bring_up(self) -> str | None:
        has_socket = self._server is not None and _inode(self._socket) == self._inode
        if not has_socket:
            rival = str(self._socket) if is_listening(self._socket) else self._rival()
            if rival:
                return (
                    f"another live plugin holds the name {self._socket.parent.name} (at {rival}). "
                    "Remove it from this node, or choose another --s3-driver-name."
                )
        # An agent that cannot see the node would take live daemons for dead, so it adopts none.
        problem = None if self.has_adopted else self._check_host()
        if not problem and not self.has_adopted:
            self._recover()
            self.has_adopted = True
        if not has_socket:
            self.stop()
            self._server = serve_plugin(self._socket, self._methods, self._observe)
            self._inode = _inode(self._socket)
        if problem:
            return problem
        self._readiness.copy = self._readiness.copy or self._install()
        return self._self_test(self._readiness.copy)


def _inode(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


def host_problem(layout: Layout, cgroups: Cgroups) -> str | None:
    """What the node does not give the driver and how to give it, or None."""
    if os.geteuid() != 0:
        return "mounting needs root. Run as root, or pass --no-s3."
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        return (
            f"/dev/fuse cannot be opened ({error.strerror}). Load the fuse module on the node, "
            "and run the pod privileged."
        )
    mount = mount_holding(read_mountinfo(), str(layout.root))
    if not mount or not mount.shared:
        return (
            f"{layout.root} is not on a mount with shared propagation, so pods would not see our "
            "mounts. Mount the kubelet folder with mountPropagation: Bidirectional."
        )
    if problem := host_access_problem():
        return f"{problem}. Run the pod privileged, with hostPID: true."
    on_node = [entry for entry in read_mountinfo(1) if entry.device == mount.device]
    if not on_node:
        return f"{layout.root} is not the node's folder. Mount the kubelet folder as a hostPath."
    if mount.peers not in {entry.peers for entry in on_node}:
        return (
            f"mounts under {layout.root} do not reach the node's first process, so they could not "
            "be healed. kubelet or the runtime has a mount namespace of its own, as with "
            "OpenShift's kubens.service: turn that off."
        )
    if not cgroups.can_limit_memory:
        return "the node has no memory cgroup controller, so daemons could not be limited."
    return None


@dataclass(frozen=True)
class Upkeep:
    """What the driver does to the node before it serves, and then about once a minute."""

    pool: Pool
    cgroups: Cgroups
    collector: Collector
    publisher: Publisher
    identities: Identities
    readiness: Readiness
    on_refreshed: Callable[[], None]
    """Called when daemons may have got new keys."""

    def recover(self) -> None:
        """Adopt what the last agent left."""
        self.pool.end_helpers()  # The last agent's healer must not act beside ours.
        self.cgroups.apply_budget()
        self.collector.collect(remove=False)
        self._refresh_credentials()

    def tidy(self) -> None:
        self._refresh_credentials()
        self.cgroups.apply_budget()
        self.publisher.forget_vanished()
        self.collector.collect()
        # While this driver is not ready, the one that made those mounts may be back.
        if not self.readiness.problem():
            self.collector.remove_inherited_sources()
        if self.readiness.copy:
            self.collector.remove_old_copies(self.readiness.copy.digest)

    def _refresh_credentials(self) -> None:
        refresh_driver_credentials(self.pool, self.identities)
        self.on_refreshed()

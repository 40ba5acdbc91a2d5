"""Brings the driver up, keeps it tidy, and says why it is not ready."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.base.sockets import is_listening
from agent.csi.plugin import Code, CsiError, Method, Observer, serve_plugin
from agent.csi.server import SocketServer
from agent.report.findings import Finding, Findings
from agent.report.health import STARTING
from agent.s3.daemons.copies import BackendUnusable, Copy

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
        self._server: SocketServer | None = None
        self._inode: int | None = None
        self._recovered = False
        self.loop = Loop("s3-driver", self._step, stuck_after=_LONGEST_TIDY)

    def stop(self) -> None:
        """Calls under way get a moment. The next agent finishes or undoes the rest."""
        if self._server:
            self._server.stop(1)

    def _step(self) -> float:
        try:
            problem = self._bring_up()
        except (OSError, BackendUnusable) as error:
            problem = str(error)
        self._readiness.report(problem)
        if self._recovered:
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
        problem = None if self._recovered else self._check_host()
        if not problem and not self._recovered:
            self._recover()
            self._recovered = True
        if not has_socket:
            self.stop()
            self._server = serve_plugin(self._socket, self._methods, self._observe)
            self._inode = _inode(self._socket)
        if not problem and not self._readiness.copy:
            self._readiness.copy = self._install()
        return problem


def _inode(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None

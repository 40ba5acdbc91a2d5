"""Brings the driver up and keeps it tidy."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from agent.base.loop import Loop
from agent.base.sockets import is_listening
from agent.csi.plugin import Method, Observer, serve_plugin
from agent.csi.server import SocketServer
from agent.s3.daemons.copies import BackendUnusable, Copy
from agent.s3.readiness import Readiness

# kubelet sends this before each other call, so it is two in three of all.
_INSTANT = ("NodeGetCapabilities",)
_TIDY_EVERY = 60.0
_RETRY_EVERY = 3.0
_LONGEST_TIDY = 1800.0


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
        self_test: Callable[[Copy], str | None] = lambda _: None,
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
        self._recovered = False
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
            self._server = serve_plugin(
                self._socket, self._methods, self._observe, instant=_INSTANT
            )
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

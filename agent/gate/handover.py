"""Gives a driver that has left --register back to its own registrar.

kubelet refuses that registrar while our link stays, but without either the driver mounts
nothing. So the link goes when the registrar shows up, or when the driver itself has gone.
"""

import time
from pathlib import Path

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.base.sockets import is_listening
from agent.csi.registration import serve_registration
from agent.csi.server import SocketServer
from agent.gate.registry import Registry, socket_id
from agent.report.findings import Finding, Findings

log = Log(__name__)

_POLL_SECONDS = 0.5


class Handover:
    def __init__(
        self, name: str, registry: Registry, findings: Findings, *, gone_after: float
    ) -> None:
        self.name = name
        self._registry = registry
        self._findings = findings
        self._gone_after = gone_after
        self._files = registry.our_files(name)
        self._endpoint = self._files.endpoint() or registry.default_socket(name)
        self._alive_at = time.monotonic()
        self._server: SocketServer | None = None
        self.loop = Loop(f"handover-{name}", self.step)

    def offer(self) -> Path | None:
        return self._endpoint if is_listening(self._endpoint) else None

    def answered(self, error: str | None) -> None:
        log.info("kubelet asked for a driver that awaits its registrar", driver=self.name)

    def step(self) -> float:
        try:
            if self._is_due():
                self._withdraw()
                return 0
            self._server = self._server or serve_registration(self._files.socket, self)
            reason, next_step = "RegistrarAwaited", "Add the sidecar back to the driver's pod."
            evidence = (
                f"CSI driver {self.name} is no longer in --register, but has no registrar of its "
                "own yet, so the agent still registers it."
            )
        except OSError as error:
            reason, next_step = "RegistrationLeftBehind", f"Remove {self._files.link} by hand."
            evidence = f"The agent cannot hand CSI driver {self.name} back: {error}."
        self._findings.set(self.loop.name, [Finding(reason, self.name, evidence, next_step)])
        return _POLL_SECONDS

    def _is_due(self) -> bool:
        """A dead sidecar counts: the stock one exits as soon as kubelet refuses it."""
        sidecar = socket_id(self._registry.sidecar_socket(self.name))
        if sidecar or self._registry.live_registrar(self.name):
            return True
        if self.offer():
            self._alive_at = time.monotonic()
            return False
        return time.monotonic() - self._alive_at >= self._gone_after

    def _withdraw(self) -> None:
        self._files.remove()
        if self._server:
            self._server.stop()
        log.info("no longer registering the driver", driver=self.name)
        self._findings.set(self.loop.name, [])
        self.loop.stop()

"""Gives a driver that has left --register back to its own registrar.

kubelet refuses that registrar while our link stays, but without either the driver mounts
nothing. So the link goes when the registrar shows up, or when the driver itself has gone.
The driver then has no CSINode entry until its registrar has started again, so the taint leads.
"""

import time
from pathlib import Path

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.base.sockets import is_listening
from agent.csi.registration import serve_registration
from agent.csi.server import SocketServer
from agent.gate.gate import Gate
from agent.gate.registry import Registry, SocketId, socket_id
from agent.report.findings import Finding, Findings

log = Log(__name__)

_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 3.0
_LONGEST_HOLD = 300.0


class Handover:
    def __init__(
        self,
        name: str,
        registry: Registry,
        findings: Findings,
        *,
        gone_after: float,
        gate: Gate,
    ) -> None:
        self.name = name
        self._registry = registry
        self._findings = findings
        self._gone_after = gone_after
        self._gate = gate
        self._withdrawn_at: float | None = None
        self._steady: tuple[SocketId | None, float] = None, 0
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
        if self._withdrawn_at is not None:
            return self._await_registration(self._withdrawn_at)
        try:
            if self._has_sidecar():
                if self._gate.hold(self.name):
                    self._withdraw()
                return _POLL_SECONDS
            if self._has_gone():
                self._withdraw()
                self._finish()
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
        self._gate.release(self.name)
        self._findings.set(self.loop.name, [Finding(reason, self.name, evidence, next_step)])
        return _POLL_SECONDS

    def _has_sidecar(self) -> bool:
        """Whether the driver has a registrar of its own.

        A dead registrar counts, since the stock one exits as soon as kubelet refuses it.
        """
        sidecar = socket_id(self._registry.sidecar_socket(self.name))
        return bool(sidecar or self._registry.live_registrar(self.name))

    def _has_gone(self) -> bool:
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
        self._withdrawn_at = time.monotonic()

    def _await_registration(self, since: float) -> float:
        """Wait until one run of the registrar has kept its entry for a few seconds.

        Each start of the registrar makes kubelet drop the entry of the run before.
        """
        now, registrar = time.monotonic(), self._registry.live_registrar(self.name)
        listed = self.name in self._gate.entries()
        run = socket_id(registrar[0]) if registrar and listed else None
        if run != self._steady[0]:
            self._steady = run, now
        if (run and now - self._steady[1] >= _SETTLE_SECONDS) or now - since >= _LONGEST_HOLD:
            self._finish()
        return _POLL_SECONDS

    def _finish(self) -> None:
        self._gate.release(self.name)
        self.loop.stop()

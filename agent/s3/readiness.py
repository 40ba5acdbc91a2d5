"""Why the driver is not ready, for kubelet, the gate and people."""

from collections.abc import Callable

from agent.base.logs import Log
from agent.csi.plugin import Code, CsiError
from agent.report.findings import Finding, Findings
from agent.report.health import STARTING
from agent.s3.daemons.copies import Copy

log = Log(__name__)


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

"""What is wrong right now, for the log, Events, metrics and `explain` to show."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric

from agent.base.logs import Log
from agent.report.events import Events, PodRef

log = Log(__name__)


@dataclass(frozen=True)
class Finding:
    reason: str
    """Stable and CamelCase: it is the Event's reason and the metric's label."""
    subject: str
    """What it is about, such as a driver or a volume. With reason and pod, its identity."""
    evidence: str
    next_step: str
    pod: PodRef | None = None
    """Where the Event goes; None is the Node."""
    warning: bool = True

    @property
    def message(self) -> str:
        return f"{self.evidence} {self.next_step}".strip()


class Findings:
    """A finding is logged and posted once, when it appears, however its evidence changes later."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._lock = threading.Lock()
        self._by_source: dict[str, dict[tuple[str, str, PodRef | None], Finding]] = {}
        self._reasons_seen: set[str] = set()

    def set(self, source: str, findings: Iterable[Finding]) -> None:
        """Replace all that `source` posted before."""
        current = {(f.reason, f.subject, f.pod): f for f in findings}
        with self._lock:
            before = self._by_source.pop(source, {})
            if current:
                self._by_source[source] = current
            self._reasons_seen.update(f.reason for f in current.values())
        for key, finding in current.items():
            if key not in before:
                self._announce(finding)
        for key, finding in before.items():
            if key not in current:
                log.info("finding cleared", reason=finding.reason, subject=finding.subject)

    def all(self) -> list[Finding]:
        with self._lock:
            return [f for posted in self._by_source.values() for f in posted.values()]

    def collect(self) -> Iterator[Metric]:
        counts = Counter(finding.reason for finding in self.all())
        family = GaugeMetricFamily(
            "csi_node_agent_findings", "Open findings, by reason.", labels=["reason"]
        )
        for reason in sorted(self._reasons_seen.copy()):
            family.add_metric([reason], counts[reason])
        yield family

    def _announce(self, finding: Finding) -> None:
        write = log.warning if finding.warning else log.info
        post = self._events.warning if finding.warning else self._events.normal
        where = {"pod": finding.pod} if finding.pod else {}
        write("finding", reason=finding.reason, **where, detail=finding.message)
        post(finding.reason, finding.message, finding.pod)

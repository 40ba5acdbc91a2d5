"""What is wrong right now, for the log, Events, metrics and `explain` to show."""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from prometheus_client.core import GaugeMetricFamily, Metric

from agent.base.logs import Log
from agent.kube.client import Json
from agent.report.events import Events, PodRef

log = Log(__name__)

_REMIND_AFTER = (40 * 60, 55 * 60)  # The API server keeps an Event for an hour by default.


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
    once: bool = False
    """A warning's Event is otherwise posted again for as long as it lasts."""
    event: bool = True
    """False where kubelet posts an Event with the same words."""
    inline: bool = False
    """The subject is an inline volume, whose name means nothing outside its pod."""

    @property
    def message(self) -> str:
        return f"{self.evidence} {self.next_step}".strip()

    def as_json(self) -> Json:
        """The finding as `status` and `explain` give it."""
        return {k: value for k, value in asdict(self).items() if k not in ("event", "inline")}


_Key = tuple[str, str, PodRef | None]


class Findings:
    """The open findings, by source.

    A finding is logged and posted when it appears, and not again when its evidence changes.
    """

    def __init__(self, events: Events) -> None:
        self._events = events
        self._lock = threading.Lock()
        self._by_source: dict[str, dict[_Key, Finding]] = {}
        self._remind_at: dict[_Key, float] = {}
        self._reasons_seen: set[str] = set()

    def set(self, source: str, findings: Iterable[Finding]) -> None:
        """Replace all that `source` posted before."""
        current = {_key(finding): finding for finding in findings}
        with self._lock:
            before = self._by_source.pop(source, {})
            if current:
                self._by_source[source] = current
            self._reasons_seen.update(f.reason for f in current.values())
        for key, finding in current.items():
            if key not in before and finding.event:
                self._announce(finding)
        for key, finding in before.items():
            if key not in current and finding.event:
                log.info("finding cleared", reason=finding.reason, subject=finding.subject)

    def all(self) -> list[Finding]:
        with self._lock:
            return [f for posted in self._by_source.values() for f in posted.values()]

    def remind(self) -> None:
        """Post the Events of lasting warnings again, when that is due.

        Call this about once a minute, from one thread.
        """
        now, due = time.monotonic(), {}
        for finding in (f for f in self.all() if f.warning and f.event and not f.once):
            at = self._remind_at.get(_key(finding))
            if at is not None and at <= now:
                self._events.warning(finding.reason, finding.message, finding.pod)
            due[_key(finding)] = at if at and at > now else now + random.uniform(*_REMIND_AFTER)
        self._remind_at = due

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


def _key(finding: Finding) -> _Key:
    return finding.reason, finding.subject, finding.pod

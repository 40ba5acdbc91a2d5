"""What is wrong right now, for the log, Events, metrics and `explain` to show."""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from agent.base.logs import Log
from agent.kube.client import Json
from agent.report.events import Events, PodRef

log = Log(__name__)

_REMIND_AFTER = (40 * 60, 55 * 60)  # The API server keeps an Event for an hour by default.
_RETELL_AFTER = 5.0  # It doubles each time, so that a cause which keeps changing floods nothing.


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
    cause: str = ""
    """The part of the evidence that is worth another Event when it changes."""

    @property
    def message(self) -> str:
        return f"{self.evidence} {self.next_step}".strip()

    def as_json(self) -> Json:
        """The finding as `status` and `explain` give it."""
        hidden = ("event", "inline", "cause")
        return {key: value for key, value in asdict(self).items() if key not in hidden}


_Key = tuple[str, str, PodRef | None]


class _Told(NamedTuple):
    cause: str
    at: float
    pause: float


class Findings:
    """The open findings, by source.

    A finding is logged and posted when it appears, and again only when its `cause` changes.
    """

    def __init__(self, events: Events) -> None:
        self._events = events
        self._lock = threading.Lock()
        self._by_source: dict[str, dict[_Key, Finding]] = {}
        self._remind_at: dict[_Key, float] = {}
        self._told: dict[_Key, _Told] = {}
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
            if finding.event and self._is_news(finding, is_new=key not in before):
                self._announce(finding)
        for key, finding in before.items():
            if key not in current and finding.event:
                self._told.pop(key, None)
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

    def _is_news(self, finding: Finding, *, is_new: bool) -> bool:
        key, now = _key(finding), time.monotonic()
        if is_new:
            self._told[key] = _Told(finding.cause, now, _RETELL_AFTER)
            return True
        told = self._told.get(key)
        if not told or finding.cause in ("", told.cause) or now < told.at + told.pause:
            return False
        self._told[key] = _Told(finding.cause, now, 2 * told.pause)
        return True

    def _announce(self, finding: Finding) -> None:
        write = log.warning if finding.warning else log.info
        post = self._events.warning if finding.warning else self._events.normal
        where = {"pod": finding.pod} if finding.pod else {}
        write("finding", reason=finding.reason, **where, detail=finding.message)
        post(finding.reason, finding.message, finding.pod)


def _key(finding: Finding) -> _Key:
    return finding.reason, finding.subject, finding.pod

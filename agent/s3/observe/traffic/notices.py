"""Findings about what a pod's own calls met. They outlast the pod and its daemon."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress

from agent.linux.proc import pods_of
from agent.report.events import PodRef
from agent.report.findings import Finding, Findings
from agent.s3.observe.traffic.refusals import Refusal

_KEPT_SECONDS = 1800.0
_MOST = 2000


class RecentFindings:
    """Keeps the latest finding for each reason, subject and pod, so repeats cost nothing."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._lock = threading.Lock()
        self._kept: dict[tuple[str, str, PodRef | None], tuple[Finding, float]] = {}
        """With the time at which each ends, earliest first."""

    def add(self, finding: Finding) -> None:
        key = finding.reason, finding.subject, finding.pod
        with self._lock:
            self._kept.pop(key, None)
            self._kept[key] = finding, time.monotonic() + _KEPT_SECONDS
            if len(self._kept) > _MOST:
                del self._kept[next(iter(self._kept))]

    def post(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._kept = {key: kept for key, kept in self._kept.items() if kept[1] > now}
            self._findings.set("s3/notices", [finding for finding, _ in self._kept.values()])


def refusal_findings(
    refusal: Refusal, volume: str, pods: Collection[PodRef | None], *, one_namespace: bool
) -> list[Finding]:
    """`WriteRefused` for the pod that made the call, or for all `pods` if that is not known.

    All of them get the path only if the daemon has served just `one_namespace`.
    """
    uids: set[str] = set()
    if refusal.pid.isdecimal():
        with suppress(OSError):  # A short command has ended before its line is read.
            uids = pods_of(refusal.pid) - pods_of("1")
    told = [pod for pod in pods if not uids or (pod and pod.uid in uids)]
    is_own = bool(uids) or (one_namespace and len(pods) == 1)
    path = f" on {refusal.path}" if refusal.path and (uids or one_namespace) else ""
    whose = "" if is_own else " The caller may be another pod that has this volume."
    cause = refusal.cause
    evidence = f"Volume {volume} refused {refusal.call}{path}: {cause.why}.{whose}"
    subject = f"{volume}/{cause.name}"
    return [Finding("WriteRefused", subject, evidence, cause.cure, pod) for pod in told]

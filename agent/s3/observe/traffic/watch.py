"""What is known of one daemon's I/O."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from agent.report.events import PodRef
from agent.report.findings import Finding
from agent.s3.observe.traffic import failures, stalls
from agent.s3.observe.traffic.report import Report

LONGEST_INTERVAL = 30
"""The most seconds between a daemon's reports."""

_RATE_INTERVALS = 2
_MOST_RECENT = 64
_LAST_UPLOADS_SECONDS = 45.0


class Watch:
    """One daemon's counters, failures and stalls.

    Reports, log lines and samples come from different threads. Reading needs no lock.
    """

    def __init__(
        self,
        volume: str,
        interval: float,
        on_refused: Callable[[], None],
        *,
        inline: bool = False,
        sends_checksums: bool = False,
        stages: bool = False,
    ) -> None:
        """`on_refused` is called when `refused` becomes true."""
        self.volume = volume
        self.inline = inline
        self.totals: Report | None = None
        """None until the daemon has reported."""
        self._on_refused = on_refused
        self.sends_checksums = sends_checksums
        self.stages = stages
        self.was_listed = False
        self.failed_closes = 0
        """Those that the log has shown, and no report has counted yet."""
        self.namespaces: frozenset[str] = frozenset()
        """Of the pods that have left. The log may yet name their files."""
        self._interval = interval
        self._report_gap = 0.0
        """An adopted daemon reports as often as the agent that started it asked."""
        self._lock = threading.Lock()
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=_MOST_RECENT)
        self._failing: failures.Failing = {}
        self._sample: stalls.Progress | None = None
        self._waiting_since: float | None = None
        self._left: dict[PodRef, float] = {}
        """Pods that have been unpublished, and until when an upload of theirs may yet fail."""

    def take_report(self, report: Report) -> None:
        with self._lock:
            now, totals = time.monotonic(), self.totals or Report()
            totals.add(report)
            self.totals = totals
            if self._recent:
                self._report_gap = min(now - self._recent[-1][0], LONGEST_INTERVAL)
            self._recent.append((now, report.transferred["read"], report.transferred["write"]))
            self._set_failing(failures.after_report(self._failing, report, now))
            if self._waiting_since is not None and stalls.shows_progress(report):
                self._waiting_since = now

    def take_line(self, line: str) -> None:
        if failure := failures.failure_in(line):
            with self._lock:
                self._set_failing(failures.after_failure(self._failing, failure, time.monotonic()))

    def _set_failing(self, failing: failures.Failing) -> None:
        was_refused, self._failing = self.refused, failing
        if self.refused and not was_refused:
            self._on_refused()

    def take_sample(self, waiting: int, moved: int) -> None:
        with self._lock:
            sample = stalls.Progress(time.monotonic(), waiting, moved)
            self._waiting_since = stalls.waiting_since(self._waiting_since, self._sample, sample)
            self._sample = sample
            self._failing = failures.still_failing(self._failing, sample.at, self._interval)
            self._left = {pod: until for pod, until in self._left.items() if until > sample.at}

    def take_leave(self, pod: PodRef) -> None:
        with self._lock:
            self.namespaces |= {pod.namespace}
            self._left = self._left | {pod: time.monotonic() + _LAST_UPLOADS_SECONDS}

    @property
    def stalled(self) -> bool:
        interval = max(self._interval, self._report_gap)
        return stalls.is_stalled(self._waiting_since, time.monotonic(), interval)

    @property
    def failing(self) -> str:
        """Each operation that fails, with its status. Empty if none does."""
        return "; ".join(str(seen.failure) for _, seen in sorted(self._failing.items()))

    @property
    def refused(self) -> bool:
        """Whether the store has lately refused the daemon's identity."""
        return any(seen.failure.is_refusal for seen in self._failing.values())

    def findings(self, pod: PodRef | None) -> list[Finding]:
        found = []
        if self.stalled:
            evidence = f"Calls to volume {self.volume} wait for the store, and none completes."
            step = "The daemon is left alone, and they go on when the store answers. Check the "
            step += "endpoint, and the node's way to it."
            found.append(Finding("MountUnresponsive", self.volume, evidence, step, pod))
        if failing := self.failing:
            evidence = f"The store fails requests of volume {self.volume}: {failing}."
            if "PutObject" in self._failing and not self.stages:
                evidence += " An empty file is lost even though its close succeeds."
            found.append(Finding("VolumeFailing", self.volume, evidence, self._cure(), pod))
        return found

    def _cure(self) -> str:
        if self.refused:
            return "Check that the volume's credentials are valid and have that right."
        upload = self._failing.get("PutObject")
        if self.sends_checksums and upload and upload.failure.status in ("400", "501"):
            return (
                "Some stores refuse the checksums that follow an upload: give the volume the mount "
                "option `upload-checksums off`."
            )
        return "Check the store, the bucket and the node's way to the endpoint."

    def late_findings(self) -> list[Finding]:
        """For the pods that have just left, which may have lost a file."""
        return [f for pod in self._left for f in self.findings(pod) if f.reason == "VolumeFailing"]

    def describe(self) -> dict[str, Any] | None:
        """The daemon's I/O for `status`, or None if it sends no reports."""
        totals, span = self.totals, _RATE_INTERVALS * self._interval
        if totals is None:
            return None
        since = time.monotonic() - span
        recent = [entry for entry in self._recent.copy() if entry[0] > since]
        errors = (count for key, count in totals.errors.items() if not failures.is_routine(*key))
        return {
            "readBytesPerSecond": round(sum(read for _, read, _ in recent) / span),
            "writtenBytesPerSecond": round(sum(written for _, _, written in recent) / span),
            "requests": totals.requests.total(),
            "errors": sum(errors),
        }

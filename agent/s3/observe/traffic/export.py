"""The daemons' I/O, and the publishes that failed, as metrics."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from agent.report.metrics import INLINE
from agent.s3.observe.traffic.report import LATENCY_BOUNDS, NO_ANSWER, Report
from agent.s3.observe.traffic.watch import Watch

_PREFIX = "csi_node_agent_s3_"
_DAEMON = ["volume", "daemon"]
_MOST_FAILED_VOLUMES = 128
_FAILURES_KEPT_FOR = 3600.0


def _label(watch: Watch) -> str:
    return INLINE if watch.inline else watch.volume


def _by_status(totals: Report) -> Mapping[str, int]:
    """The error counts by status.

    The usual ones start at zero, so that the first of each shows as an increase.
    """
    counts = Counter(dict.fromkeys(("403", "500", "503", NO_ANSWER), 0))
    for (_, status), count in totals.errors.items():
        counts[status] += count
    return counts


_LABELLED: tuple[tuple[str, str, str, Callable[[Report], Mapping[str, int]]], ...] = (
    ("requests", "Requests to the store, retries included.", "operation", lambda t: t.requests),
    ("request_errors", "Requests that failed, by HTTP status.", "status", _by_status),
    ("fs_errors", "File-system calls that returned an error.", "call", lambda t: t.call_errors),
)
_PLAIN: tuple[tuple[str, str, Callable[[Report], int]], ...] = (
    ("read_bytes", "Bytes that pods read.", lambda t: t.transferred["read"]),
    ("written_bytes", "Bytes that pods wrote.", lambda t: t.transferred["write"]),
    ("cache_hits", "Reads that the data cache answered.", lambda t: t.cache_hits),
    ("writers_refused", "Opens past the cap on files being written.", lambda t: t.refused_writers),
)


def traffic_metrics(watches: Mapping[str, Watch], refused: int) -> Iterator[Metric]:
    """The daemons' I/O as metrics. `watches` are by daemon ID, and `refused` counts posts."""
    failing = GaugeMetricFamily(
        _PREFIX + "volume_failing", "1 while the store fails a daemon's requests.", labels=_DAEMON
    )
    for daemon, watch in watches.items():
        failing.add_metric([_label(watch), daemon], bool(watch.failing))
    yield failing
    posts = "Posts to the metrics port that were refused."
    yield CounterMetricFamily(_PREFIX + "reports_refused", posts, refused)

    reported = [([_label(w), daemon], w.totals) for daemon, w in watches.items() if w.totals]
    for name, text, label, counts in _LABELLED:
        family = CounterMetricFamily(_PREFIX + name, text, labels=[*_DAEMON, label])
        for labels, totals in reported:
            for value, count in counts(totals).items():
                family.add_metric([*labels, value], count)
        yield family
    for name, text, total in _PLAIN:
        family = CounterMetricFamily(_PREFIX + name, text, labels=_DAEMON)
        for labels, totals in reported:
            family.add_metric(labels, total(totals))
        yield family

    latency = HistogramMetricFamily(
        _PREFIX + "first_byte_seconds", "From a request to its answer's first byte.", labels=_DAEMON
    )
    bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
    for labels, totals in reported:
        below = itertools.accumulate(map(totals.latencies.__getitem__, range(len(bounds))))
        latency.add_metric(labels, list(zip(bounds, below, strict=True)), totals.latency_seconds)
    yield latency


class FailedPublishes:
    """Counts failed publishes by volume.

    A volume that never mounts has no daemon for its series to end with.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, tuple[int, float]] = {}
        """With the time of the last failure, oldest first."""

    def add(self, volume: str) -> None:
        with self._lock:
            count, _ = self._counts.pop(volume, (0, 0))
            self._counts[volume] = count + 1, time.monotonic()
            if len(self._counts) > _MOST_FAILED_VOLUMES:
                del self._counts[next(iter(self._counts))]

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            _PREFIX + "publish_failures", "Publish calls that failed.", labels=["volume"]
        )
        with self._lock:
            since = time.monotonic() - _FAILURES_KEPT_FOR
            self._counts = {name: seen for name, seen in self._counts.items() if seen[1] > since}
            for volume, (count, _) in self._counts.items():
                family.add_metric([volume], count)
        yield family

"""The driver as metrics and as a section of `status`. Only the latter names buckets and pods."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from agent.report.metrics import register
from agent.s3.budget import Budget
from agent.s3.daemons.daemon import Daemon, State
from agent.s3.daemons.pool import Pool

_PREFIX = "csi_node_agent_"
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)
_DAEMON = ["volume", "daemon"]


def describe_daemon(daemon: Daemon) -> dict[str, Any]:
    record, run = daemon.record, daemon.live_run()
    memory, cpu = (run and run.process.usage()) or (None, None)
    return {
        "id": daemon.id,
        "volume": record.volume,
        "bucket": record.bucket,
        "state": daemon.state.value,
        "detail": daemon.detail,
        "pid": run.process.id.pid if run else None,
        "backend": record.recipe.backend,
        "version": record.recipe.version,
        "restarts": record.restarts,
        "memoryBytes": memory,
        "memoryLimitBytes": record.recipe.limits.memory,
        "cpuSeconds": cpu,
        "targets": [
            {"path": path, "pod": str(target.pod) if target.pod else None}
            for path, target in record.targets.items()
        ],
    }


class Metrics:
    def __init__(self, registry: CollectorRegistry, pool: Pool, budget: Budget) -> None:
        self._pool = pool
        self._budget = budget
        self._calls = Counter(
            _PREFIX + "csi_calls",
            "CSI calls that the S3 driver answered.",
            ["method", "code"],
            registry=registry,
        )
        self._call_seconds = Histogram(
            _PREFIX + "csi_call_duration_seconds",
            "How long the S3 driver took to answer.",
            ["method"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._deaths = Counter(
            _PREFIX + "s3_daemon_deaths",
            "Daemons that exited, ran out of memory, or were replaced by the agent.",
            ["cause"],
            registry=registry,
        )
        for cause in ("exited", "oom", "replaced"):  # So that the first one shows as an increase.
            self._deaths.labels(cause)
        self._heal_seconds = Histogram(
            _PREFIX + "s3_heal_duration_seconds",
            "From a daemon's death to its pods' mounts being replaced.",
            buckets=_BUCKETS,
            registry=registry,
        )
        register(registry, self._collect)

    def called(self, method: str, code: str, seconds: float) -> None:
        self._calls.labels(method, code).inc()
        self._call_seconds.labels(method).observe(seconds)

    def died(self, cause: str) -> None:
        self._deaths.labels(cause).inc()

    def healed(self, seconds: float) -> None:
        self._heal_seconds.observe(seconds)

    def _collect(self) -> Iterator[Metric]:
        daemons = [describe_daemon(daemon) for daemon in self._pool.all()]
        for name, text, value in (
            ("s3_budget_bytes", "Memory for all daemons together.", self._budget.memory),
            ("s3_daemons", "Daemons on this node.", len(daemons) + len(self._pool.strays)),
            ("s3_daemons_limit", "How many daemons may run.", self._budget.max_daemons),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value)

        states = GaugeMetricFamily(
            _PREFIX + "s3_daemon_state", "1 for a daemon's state.", labels=[*_DAEMON, "state"]
        )
        for daemon in daemons:
            for state in State:
                labels = [daemon["volume"], daemon["id"], state.value]
                states.add_metric(labels, daemon["state"] == state)
        yield states

        for kind, name, text, key in (
            (CounterMetricFamily, "restarts", "Times a daemon was started again.", "restarts"),
            (CounterMetricFamily, "cpu_seconds", "A daemon's CPU time.", "cpuSeconds"),
            (GaugeMetricFamily, "memory_bytes", "A daemon's resident memory.", "memoryBytes"),
            (GaugeMetricFamily, "memory_limit_bytes", "A daemon's ceiling.", "memoryLimitBytes"),
        ):
            family = kind(f"{_PREFIX}s3_daemon_{name}", text, labels=_DAEMON)
            for daemon in daemons:
                if daemon[key] is not None:
                    family.add_metric([daemon["volume"], daemon["id"]], daemon[key])
            yield family

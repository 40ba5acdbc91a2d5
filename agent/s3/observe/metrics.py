"""The driver as metrics and as a section of `status`. Only the latter names buckets and pods."""

import collections
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from agent.report.metrics import register
from agent.s3.capacity.budget import NodeBudget
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.run import Role, Run
from agent.s3.observe.traffic.monitor import TrafficMonitor
from agent.s3.replace.outdated import old_keys

_PREFIX = "csi_node_agent_"
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120)
_DAEMON = ["volume", "daemon"]


def describe_daemon(daemon: Daemon, traffic: TrafficMonitor) -> dict[str, Any]:
    watch = traffic.watch_of(daemon)
    state, detail = daemon.state, daemon.detail
    if watch and watch.stalled and state is State.RUNNING:
        state, detail = State.UNRESPONSIVE, "calls wait for the store, and none completes"
    record, run = daemon.record, daemon.live_run()
    buffers = record.recipe.buffers
    memory, cpu = (run and run.process.usage()) or (None, None)
    return {
        "id": daemon.id,
        "volume": record.volume,
        "bucket": record.bucket,
        "state": state.value,
        "detail": detail,
        "pid": run.process.id.pid if run else None,
        "backend": record.recipe.backend,
        "version": record.recipe.version,
        "restarts": record.restarts,
        "replacements": record.replacements,
        "outdated": daemon.outdated,
        "oldKeys": old_keys(daemon),
        "earlier": [_describe_earlier(r) for r in daemon.earlier if r.role is not Role.WAITING],
        "memoryBytes": memory,
        "memoryLimitBytes": record.recipe.limits.memory,
        "memoryTargetBytes": buffers.target if buffers else None,
        "maxWriters": buffers.writers if buffers else None,
        "cpuSeconds": cpu,
        "io": watch.describe() if watch else None,
        "failing": watch.failing if watch else "",
        "targets": [
            {"path": path, "pod": str(target.pod) if target.pod else None}
            for path, target in record.targets.items()
        ],
    }


def _describe_earlier(run: Run) -> dict[str, Any]:
    return {
        "role": run.role.value,
        "pid": run.process.id.pid,
        "version": run.recipe.version if run.recipe else None,
        "memoryBytes": (run.process.usage() or (None,))[0],
    }


def _versions(daemons: list[dict[str, Any]]) -> Iterator[Metric]:
    """What an upgrade has left to do, and the processes that serve only open files."""
    versions = GaugeMetricFamily(
        _PREFIX + "s3_daemon_versions",
        "Daemons by backend and version, and whether a new one would differ.",
        labels=["backend", "version", "outdated"],
    )
    kinds = ((d["backend"], d["version"], "true" if d["outdated"] else "false") for d in daemons)
    for labels, count in collections.Counter(kinds).items():
        versions.add_metric(labels, count)
    yield versions
    counts = GaugeMetricFamily(
        _PREFIX + "s3_earlier_processes", "Draining daemons and relays.", labels=["role"]
    )
    memory = GaugeMetricFamily(
        _PREFIX + "s3_earlier_memory_bytes", "Their resident memory.", labels=["role"]
    )
    for role in (Role.DRAINING, Role.RELAY):
        runs = [run for daemon in daemons for run in daemon["earlier"] if run["role"] == role]
        counts.add_metric([role], len(runs))
        memory.add_metric([role], sum(run["memoryBytes"] or 0 for run in runs))
    yield from (counts, memory)


class Metrics:
    def __init__(
        self,
        registry: CollectorRegistry,
        pool: Pool,
        budget: NodeBudget,
        traffic: TrafficMonitor,
    ) -> None:
        self._traffic = traffic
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
        self._lost = Counter(
            _PREFIX + "s3_uploads_lost",
            "Files that were being written when a daemon or a relay died.",
            registry=registry,
        )
        self._heal_seconds = Histogram(
            _PREFIX + "s3_heal_duration_seconds",
            "From a daemon's death to its pods' mounts being replaced.",
            buckets=_BUCKETS,
            registry=registry,
        )
        register(registry, self._collect)
        register(registry, traffic.collect)

    def called(self, method: str, code: str, seconds: float) -> None:
        self._calls.labels(method, code).inc()
        self._call_seconds.labels(method).observe(seconds)

    def died(self, cause: str) -> None:
        self._deaths.labels(cause).inc()

    def lost(self, files: int) -> None:
        self._lost.inc(files)

    def healed(self, seconds: float) -> None:
        self._heal_seconds.observe(seconds)

    def _collect(self) -> Iterator[Metric]:
        daemons = [describe_daemon(daemon, self._traffic) for daemon in self._pool.all()]
        old = sum(bool(daemon["oldKeys"]) for daemon in daemons)
        for name, text, value in (
            ("s3_budget_bytes", "Memory for all daemons together.", self._budget.current.memory),
            ("s3_daemons", "Daemons on this node.", len(daemons) + len(self._pool.strays)),
            ("s3_daemons_with_old_keys", "Daemons that may still need rotated keys.", old),
            ("s3_daemons_limit", "How many daemons may run.", self._budget.current.max_daemons),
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
        yield from _versions(daemons)

        for kind, name, text, key in (
            (CounterMetricFamily, "restarts", "Times a daemon was started again.", "restarts"),
            (CounterMetricFamily, "replacements", "Its live replacements.", "replacements"),
            (CounterMetricFamily, "cpu_seconds", "A daemon's CPU time.", "cpuSeconds"),
            (GaugeMetricFamily, "memory_bytes", "A daemon's resident memory.", "memoryBytes"),
            (GaugeMetricFamily, "memory_limit_bytes", "A daemon's ceiling.", "memoryLimitBytes"),
        ):
            family = kind(f"{_PREFIX}s3_daemon_{name}", text, labels=_DAEMON)
            for daemon in daemons:
                if daemon[key] is not None:
                    family.add_metric([daemon["volume"], daemon["id"]], daemon[key])
            yield family

"""Metrics about the agent itself. Each feature registers its own beside these."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agent import __version__
from agent.base.loop import Loop
from agent.kube.client import Api
from agent.report.events import Events
from agent.report.health import Checks

INLINE = "(inline)"
"""The `volume` label of every inline volume: a pod's author can give one any name, even a PV's."""


class _Function(Collector):
    def __init__(self, function: Callable[[], Iterator[Metric]]) -> None:
        self._function = function

    def collect(self) -> Iterator[Metric]:
        return self._function()


def register(registry: CollectorRegistry, collect: Callable[[], Iterator[Metric]]) -> None:
    """Have each scrape call `collect`, which must answer from memory."""
    registry.register(_Function(collect))


def register_agent_metrics(registry: CollectorRegistry, api: Api, ready: Checks) -> None:
    def collect() -> Iterator[Metric]:
        build = GaugeMetricFamily(
            "csi_node_agent_build_info", "The agent's version. Always 1.", labels=["version"]
        )
        build.add_metric([__version__], 1)
        yield build
        checks = GaugeMetricFamily(
            "csi_node_agent_ready", "Whether each check behind /readyz passes.", labels=["check"]
        )
        for name, problem in ready.results().items():
            checks.add_metric([name], problem is None)
        yield checks
        requests = CounterMetricFamily(
            "csi_node_agent_api_requests",
            "Requests to the API server. Code 0 means that no answer came.",
            labels=["verb", "code"],
        )
        for (verb, code), count in api.request_counts().items():
            requests.add_metric([verb, str(code)], count)
        yield requests

    disable_created_metrics()  # type: ignore[no-untyped-call]
    register(registry, collect)
    ProcessCollector(namespace="csi_node_agent", registry=registry)


def loop_metrics(loops: Iterable[Loop]) -> Iterator[Metric]:
    healthy = GaugeMetricFamily(
        "csi_node_agent_loop_healthy", "Whether each loop passes /healthz.", labels=["loop"]
    )
    failures = CounterMetricFamily(
        "csi_node_agent_loop_failures", "Passes that ended in an exception.", labels=["loop"]
    )
    for loop in loops:
        healthy.add_metric([loop.name], loop.problem() is None)
        failures.add_metric([loop.name], loop.failures)
    yield from (healthy, failures)


def event_metrics(events: Events) -> Iterator[Metric]:
    yield CounterMetricFamily(
        "csi_node_agent_events_dropped",
        "Events that were lost to a full queue or refused by the API server.",
        events.dropped,
    )

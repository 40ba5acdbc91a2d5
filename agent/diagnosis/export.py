"""Drains and repairs as a `status` section and as metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from agent.diagnosis.monitor import Diagnosis
from agent.kube.client import Json


def section(report: Diagnosis) -> Json:
    return {
        "by": report.facts.drained_by,
        "seconds": round(report.drain_seconds),
        "volumes": [
            {"volume": h.volume, "driver": h.driver, "heldBy": h.held_by, "blocking": h.blocking}
            for h in report.holds
        ],
        "repair": report.facts.repair,
        "hostAccessProblem": report.host_problem,
    }


def metrics(report: Diagnosis, repairs: Mapping[str, int]) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "csi_node_agent_draining",
        "Whether the node is cordoned, disrupted or being deleted.",
        report.facts.drained_by is not None,
    )
    yield GaugeMetricFamily(
        "csi_node_agent_drain_blocking_volumes",
        "Volumes that have yet to leave a draining node.",
        sum(hold.blocking for hold in report.holds),
    )
    yield GaugeMetricFamily(
        "csi_node_agent_host_access",
        "Whether the agent can see the host's processes and mount namespaces.",
        report.host_problem is None,
    )
    counts = CounterMetricFamily(
        "csi_node_agent_repairs",
        "Attempts to delete a leaked VolumeAttachment: deleted, dry_run, refused or failed.",
        labels=["outcome"],
    )
    for outcome, count in repairs.items():
        counts.add_metric([outcome], count)
    yield counts

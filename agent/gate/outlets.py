"""Passes each snapshot of the gate on to the log, Events, findings and metrics."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from agent.base.logs import Log
from agent.gate import summary
from agent.gate.gate import Gate, GateSnapshot
from agent.gate.model import Fault
from agent.report.events import Events
from agent.report.findings import Findings

log = Log(__name__)


class Outlets:
    def __init__(self, gate: Gate, events: Events, findings: Findings, debounce: float) -> None:
        self._gate = gate
        self._events = events
        self._findings = findings
        self._debounce = debounce
        self._logged: dict[str, Fault | None] = {}
        self._awaited: set[str] = set()
        self._pointed_out: set[str] = set()
        self._changes: Counter[str] = Counter(added=0, removed=0)
        self.snapshot = gate.snapshot()

    def publish(self, snapshot: GateSnapshot) -> None:
        self.snapshot = snapshot
        if not snapshot.known:
            return
        self._tell_of_drivers(snapshot)
        self._tell_of_taints(snapshot)
        self._findings.set("gate", summary.findings(snapshot, time.monotonic() - self._debounce))

    def _tell_of_drivers(self, snapshot: GateSnapshot) -> None:
        for verdict in (state.verdict for state in snapshot.drivers):
            if self._logged.get(verdict.name, Fault.UNCHECKED) == verdict.fault:
                continue
            self._logged[verdict.name] = verdict.fault
            if verdict.ready:
                log.info("driver is ready", driver=verdict.name, limit=verdict.plugin.limit)
            else:
                log.info("waiting for driver", driver=verdict.name, reason=verdict.detail)
        awaited = {hold.driver: hold.detail for hold in snapshot.holds if hold.driver}
        for name in awaited.keys() - self._awaited:
            log.info("waiting for driver", driver=name, reason=awaited[name])
        self._awaited = set(awaited)
        for name in set(snapshot.not_required) - self._pointed_out:
            self._pointed_out.add(name)
            log.info("a driver on this node is not required", driver=name)
            self._events.normal(
                "DriverNotRequired",
                f"CSI driver {name} is on this node, but the gate does not wait for it. "
                f"Add --driver {name} if it should.",
            )

    def _tell_of_taints(self, snapshot: GateSnapshot) -> None:
        for key in snapshot.added:
            self._changes["added"] += 1
            why = summary.readiness(snapshot).message
            log.warning("added taint", key=key, reason=why)
            self._events.warning("TaintAdded", f"Added taint {key}:NoSchedule. {why}", topic=key)
        for key in snapshot.removed:
            self._changes["removed"] += 1
            log.info("removed taint", key=key)
            why = summary.status(snapshot)["message"] if key == snapshot.taint_key else ""
            self._events.normal("TaintRemoved", f"Removed taint {key}. {why}".strip(), topic=key)

    def collect(self) -> Iterator[Metric]:
        snapshot = self.snapshot
        yield GaugeMetricFamily(
            "csi_node_agent_gate_tainted", "Whether the Node has the taint.", snapshot.tainted
        )
        yield GaugeMetricFamily(
            "csi_node_agent_storage_ready",
            "Whether every required driver is ready.",
            summary.readiness(snapshot).ready,
        )
        ready = GaugeMetricFamily(
            "csi_node_agent_driver_ready", "Whether a required driver is ready.", labels=["driver"]
        )
        drift = GaugeMetricFamily(
            "csi_node_agent_driver_limit_drift",
            "Whether CSINode has a higher volume limit than the driver gives.",
            labels=["driver"],
        )
        for verdict in (state.verdict for state in snapshot.drivers):
            ready.add_metric([verdict.name], verdict.ready)
            drift.add_metric([verdict.name], verdict.overstated)
        yield from (ready, drift)
        changes = CounterMetricFamily(
            "csi_node_agent_gate_taint_changes", "Taints added and removed.", labels=["change"]
        )
        for change, count in self._changes.items():
            changes.add_metric([change], count)
        yield changes
        yield CounterMetricFamily(
            "csi_node_agent_gate_patch_conflicts",
            "Taint patches that lost a race and were made again.",
            self._gate.lost_races,
        )

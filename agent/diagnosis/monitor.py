"""The loop: take stock of the node, diagnose it, publish the result, and repair."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from agent.base.loop import Loop
from agent.diagnosis.attachments import Attachments
from agent.diagnosis.facts import Facts
from agent.diagnosis.inspector import Inspector
from agent.diagnosis.inventory.slots import Slots, count_slots, slot_findings
from agent.diagnosis.inventory.tracker import Tracker
from agent.diagnosis.observer import Observer
from agent.diagnosis.pods import pod_findings
from agent.diagnosis.progress import RemainingVolume, drain_findings, holds
from agent.diagnosis.repair import Repairer
from agent.diagnosis.verdict import HOLDS
from agent.diagnosis.volumes import volume_findings
from agent.kube.cluster import Cluster
from agent.kube.volumes import VolumeId
from agent.report.findings import Finding, Findings

_IDLE_SECONDS = 30.0
_WATCHFUL_SECONDS = 10.0
_SHORTEST_GAP = 1.0


@dataclass(frozen=True)
class Diagnosis:
    facts: Facts
    slots: Slots
    holds: list[RemainingVolume]
    drain_seconds: float
    host_problem: str | None


def attached_slots(facts: Facts) -> set[VolumeId]:
    """The attached volumes that take a slot.

    The Node's list stands in for the attachments that have not been read.
    """
    listed = facts.snapshot.node.attached
    unread = {volume for volume in listed if facts.attachment_name(volume) not in facts.attachments}
    return unread | {
        VolumeId(found.driver, found.id.handle)
        for found in facts.attachments.values()
        if found and found.id and found.takes_slot
    }


def diagnose(report: Diagnosis, own_driver: str | None) -> Iterator[Finding]:
    facts = report.facts
    yield from pod_findings(facts)
    yield from volume_findings(facts)
    yield from drain_findings(facts.drained_by, report.holds)
    yield from slot_findings(report.slots, own_driver)
    if facts.repair != "off" and report.host_problem:
        yield Finding(
            "HostAccessMissing",
            "repair",
            f"--repair is {facts.repair}, but {report.host_problem}, so every repair is refused.",
            "Set the chart's hostAccess value, which gives the pod hostPID and privileges.",
        )


class Monitor:
    def __init__(
        self,
        cluster: Cluster,
        findings: Findings,
        tracker: Tracker,
        observer: Observer,
        attachments: Attachments,
        inspector: Inspector,
        repairer: Repairer,
        *,
        patience: float,
        own_driver: str | None,
        more_findings: Callable[[Facts], Iterable[Finding]],
    ) -> None:
        self._more_findings = more_findings
        self._cluster = cluster
        self._findings = findings
        self._tracker = tracker
        self._observer = observer
        self._attachments = attachments
        self._inspector = inspector
        self._repairer = repairer
        self._soon = min(_WATCHFUL_SECONDS, patience / 3)
        self._own_driver = own_driver
        self._lock = threading.Lock()
        self._ran_at = 0.0
        self.report: Diagnosis | None = None
        self.loop = Loop("volumes", self.step, stuck_after=1800)

    def look_now(self) -> Diagnosis:
        """A pass that reads everything afresh, for a person who asks. It never repairs."""
        with self._lock:
            report = self._look(asked=True)
        self.loop.wake()
        return report

    def step(self) -> float:
        """One pass. Returns the seconds until the next."""
        if self._cluster.problem():
            return _IDLE_SECONDS  # Each watch wakes the loop when its first answer comes.
        if (early := self._ran_at + _SHORTEST_GAP - time.monotonic()) > 0:
            return early
        with self._lock:
            facts = self._look(asked=False).facts
            if deleted := self._repairer.run(a for a in facts.strays if a.at_rest):
                self._attachments.hurry(deleted)
        self._ran_at = time.monotonic()
        busy = self._observer.watchful or self._tracker.warming_up
        unsettled = any(pod.deadline or pod.phase == "Pending" for pod in facts.snapshot.pods)
        return self._soon if busy or unsettled else _IDLE_SECONDS

    def _look(self, *, asked: bool) -> Diagnosis:
        facts = self._observer.observe(self._tracker.snapshot(look_up_all=asked), asked=asked)
        held = tuple(finding for finding in self._findings.all() if finding.reason in HOLDS)
        facts = replace(facts, held=held)
        # Access cannot be lost while the process lives, and each inspection checks it anyway.
        confirmed = self.report is not None and self.report.host_problem is None
        self.report = report = Diagnosis(
            facts=facts,
            slots=count_slots(facts.snapshot, attached_slots(facts)),
            holds=holds(facts),
            drain_seconds=self._observer.drain_seconds,
            host_problem=None if confirmed else self._inspector.problem(),
        )
        # After a restart of the fleet, every full node would otherwise post an Event at once.
        if asked or not self._tracker.warming_up:
            found = (*diagnose(report, self._own_driver), *self._more_findings(facts))
            self._findings.set("volumes", (self._with_repair(facts, f) for f in found))
        return report

    def _with_repair(self, facts: Facts, finding: Finding) -> Finding:
        for stray in facts.strays if finding.reason == "AttachmentLeaked" else ():
            outcome = self._repairer.last_outcome(stray)
            if outcome and finding.subject in (stray.pv, stray.name):
                return replace(finding, evidence=f"{finding.evidence} Last repair: {outcome}")
        return finding

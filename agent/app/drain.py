"""Wires the inventory, the diagnosis of drains and stuck volumes, and repair."""

import time
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from prometheus_client.core import Metric

from agent.app.context import Context, OwnDriver
from agent.diagnosis import export as drain_export
from agent.diagnosis.attachments import Attachments
from agent.diagnosis.explain import Explainer
from agent.diagnosis.inspector import Inspector
from agent.diagnosis.inventory import export as inventory_export
from agent.diagnosis.inventory.model import Snapshot
from agent.diagnosis.inventory.tracker import Tracker
from agent.diagnosis.monitor import Monitor
from agent.diagnosis.notes import Notes
from agent.diagnosis.observer import Observer, driver_problem
from agent.diagnosis.repair import Repairer
from agent.diagnosis.settings_check import SettingsCheck
from agent.diagnosis.signals import Linger
from agent.diagnosis.subpaths import SubPaths
from agent.diagnosis.vacancy import Vacancy
from agent.gate.model import Mode
from agent.gate.registry import Registry
from agent.kube.client import Json
from agent.linux.disks import Disks
from agent.report import metrics

_START_UP_SPREAD = 30.0
_VACANT_SECONDS = 10.0  # The longest that the scheduler backs off from a pod.


def start(context: Context, own: OwnDriver | None) -> None:
    cluster, settings = context.cluster, context.settings.drain
    kubelet_dir, patience = context.settings.node.kubelet_dir, settings.stuck_after
    disks = Disks()
    inspector = Inspector(disks, enabled=settings.host_access, own_driver=own.name if own else None)
    attachments = Attachments(
        cluster.api, cluster.node_name, Notes(kubelet_dir), first_reread=min(15, patience / 2)
    )
    problem_of = partial(_driver_problem, context)
    repairer = Repairer(
        cluster,
        context.events,
        inspector,
        disks,
        kubelet_dir,
        mode=settings.repair,
        grace=settings.repair_grace,
    )
    gated = [driver.name for driver in context.settings.gate.required]
    monitor = Monitor(
        cluster,
        context.findings,
        Tracker(cluster, kubelet_dir, spread=min(_START_UP_SPREAD, patience / 4)),
        Observer(attachments, inspector, problem_of, patience=patience, repair=settings.repair),
        attachments,
        inspector,
        repairer,
        patience=patience,
        own_driver=own.name if own else None,
        more_findings=SettingsCheck(kubelet_dir, gated + ([own.name] if own else [])).findings,
    )
    _publish(context, monitor, repairer)
    explainer = Explainer(
        cluster,
        monitor,
        context.findings,
        partial(_gate, context),
        own_driver=own.name if own else None,
        driver_problem=problem_of,
        probe=partial(_probe, own),
    )
    context.commands["explain"] = explainer.answer
    if own:
        context.linger.append(Linger(cluster, own.pods_served).reason)
        vacancy = Vacancy(
            cluster,
            context.events,
            lambda: monitor.report.facts.snapshot if monitor.report else None,
            # A new limit reaches CSINode only under the taint, which `observe` never adds.
            own.raise_limit if context.settings.gate.mode is not Mode.OBSERVE else lambda _: False,
            driver=own.name,
            taint_key=context.settings.gate.taint_key,
            wait=min(_VACANT_SECONDS, patience),
        )
        context.run_loop(vacancy.loop)
    if own and own.prober:
        subpaths = SubPaths(cluster.pods, kubelet_dir, own.name, own.pods_served, own.prober)
        cluster.pods.subscribe(subpaths.loop.wake)
        context.run_loop(subpaths.loop)
    for watch in cluster.watches:
        watch.subscribe(monitor.loop.wake)
    context.run_loop(monitor.loop)


def _publish(context: Context, monitor: Monitor, repairer: Repairer) -> None:
    def inventory() -> Json | None:
        report = monitor.report
        return inventory_export.section(report.facts.snapshot, report.slots) if report else None

    def collect() -> Iterator[Metric]:
        if report := monitor.report:
            yield from inventory_export.metrics(report.facts.snapshot, report.slots)
            yield from drain_export.metrics(report, repairer.counts)

    context.status["inventory"] = inventory
    context.status["drain"] = lambda: monitor.report and drain_export.section(monitor.report)
    metrics.register(context.registry, collect)


def _probe(own: OwnDriver | None, paths: Collection[str], seconds: float) -> dict[str, int | None]:
    probes = own.prober.probe(paths) if own and own.prober else {}
    deadline = time.monotonic() + seconds
    for probe in probes.values():
        probe.done.wait(deadline - time.monotonic())
    return {path: probe.errno for path, probe in probes.items()}


def _gate(context: Context) -> Json | None:
    section = context.status.get("gate")
    return section() if section else None


def _driver_problem(context: Context, driver: str, snapshot: Snapshot) -> str | None:
    """What is wrong with a driver, or None.

    The gate knows a required driver's socket. Another's is looked for by convention.
    """
    required = (_gate(context) or {}).get("drivers", ())
    known = next((entry["socket"] for entry in required if entry["name"] == driver), None)
    usual = Registry(context.settings.node.kubelet_dir).default_socket(driver)
    socket = Path(known) if known else usual if usual.is_socket() else None
    return driver_problem(driver, socket, snapshot)

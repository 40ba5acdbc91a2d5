"""Wires the inventory."""

from typing import Any

from agent.app.context import Context, OwnDriver
from agent.base.loop import Loop
from agent.inventory import export
from agent.inventory.slots import count_slots, slot_findings
from agent.inventory.tracker import Tracker
from agent.report import metrics


def start(context: Context, own: OwnDriver | None) -> None:
    tracker = Tracker(context.cluster, context.settings.node.kubelet_dir, 5)
    latest: list[Any] = []

    def step() -> float:
        if context.cluster.problem():
            return 1
        snapshot = tracker.snapshot()
        slots = count_slots(snapshot, snapshot.node.attached)
        latest[:] = snapshot, slots
        context.findings.set("slots", slot_findings(slots, own.name if own else None))
        return 5

    loop = Loop("inventory", step)
    for watch in context.cluster.watches:
        watch.subscribe(loop.wake)
    context.status["inventory"] = lambda: export.section(*latest) if latest else None
    metrics.register(context.registry, lambda: export.metrics(*latest) if latest else iter(()))
    context.run_loop(loop)

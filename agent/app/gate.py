"""Wires the gate."""

from collections.abc import Callable

from agent.app.context import Context, OwnDriver
from agent.base.loop import Loop
from agent.gate import summary
from agent.gate.driver import GatedDriver
from agent.gate.gate import Gate
from agent.gate.handover import Handover
from agent.gate.holds import NodeHolds
from agent.gate.model import Required
from agent.gate.outlets import Outlets
from agent.gate.prober import Prober
from agent.gate.registry import Registry
from agent.gate.survey import Survey
from agent.gate.upkeep import GateUpkeep
from agent.report import metrics

_LONGEST_PLUGIN_RESTART = 300.0


def start(context: Context, own: OwnDriver | None) -> None:
    settings, cluster = context.settings.gate, context.cluster
    registry = Registry(context.settings.node.kubelet_dir)
    required = {driver.name: driver for driver in settings.required}
    if own:
        required[own.name] = Required(own.name, own.socket, register=True)

    def wake() -> None:
        gate.loop.wake()

    drivers = [
        _driver(context, wake, registry, each, own if own and own.name == name else None)
        for name, each in required.items()
    ]
    survey = Survey(cluster.api, wake)
    holds = NodeHolds(
        cluster,
        registry,
        survey,
        required.values(),
        own_driver=own.name if own else None,
        taint_key=settings.taint_key,
        discover=settings.discover,
        timeout=settings.discover_timeout,
    )
    gate: Gate = Gate(cluster, drivers, holds, settings.mode, settings.taint_key, settings.debounce)
    _hand_back(
        context, gate, registry, keep={each.name for each in required.values() if each.register}
    )

    outlets = Outlets(gate, context.events, context.findings, settings.debounce)
    upkeep = GateUpkeep(gate, cluster, context.events, settings.resync)
    gate.subscribe(outlets.publish)
    gate.subscribe(upkeep.publish)
    metrics.register(context.registry, outlets.collect)
    context.status["gate"] = lambda: summary.status(outlets.snapshot)
    sockets = Loop("gate-sockets", lambda: registry.watch(wake), stuck_after=float("inf"))
    probers = (driver.prober.loop for driver in drivers)
    for loop in (*probers, survey.loop, gate.loop, upkeep.loop, sockets):
        context.run_loop(loop)


def _driver(
    context: Context,
    wake_gate: Callable[[], None],
    registry: Registry,
    required: Required,
    own: OwnDriver | None,
) -> GatedDriver:
    prober = Prober(
        required,
        registry,
        wake_gate,
        interval=context.settings.gate.probe_interval,
        info_interval=context.settings.gate.info_interval,
        problem=own.problem if own else lambda: None,
    )
    driver = GatedDriver(required, registry, prober, wake_gate)
    if own:
        own.subscribe(prober.start_afresh)
        context.ready.add("registered", lambda: driver.state.verdict.detail or None)
    return driver


def _hand_back(context: Context, gate: Gate, registry: Registry, keep: set[str]) -> None:
    for name in set(registry.linked_drivers()) - keep:
        turned_off = name == context.settings.volumes.driver_name
        patience = 0 if turned_off else _LONGEST_PLUGIN_RESTART
        handover = Handover(name, registry, context.findings, gone_after=patience, gate=gate)
        context.run_loop(handover.loop)

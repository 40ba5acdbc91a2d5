"""Wires the gate."""

from agent.app.context import Context, OwnDriver
from agent.gate import summary
from agent.gate.driver import Driver
from agent.gate.gate import Gate
from agent.gate.handover import Handover
from agent.gate.model import Required
from agent.gate.outlets import Outlets
from agent.gate.prober import Prober
from agent.gate.registry import Registry
from agent.gate.upkeep import Upkeep
from agent.report import metrics

_LONGEST_PLUGIN_RESTART = 300.0


def start(context: Context, own: OwnDriver | None) -> None:
    settings = context.settings.gate
    registry = Registry(context.settings.node.kubelet_dir)
    gate = Gate(context.cluster, settings.mode, settings.taint_key, settings.debounce)
    required = {driver.name: driver for driver in settings.required}
    if own:
        required[own.name] = Required(own.name, own.socket, register=True)
    for each in required.values():
        built_in = own if own and own.name == each.name else None
        gate.drivers.append(_driver(context, gate, registry, each, built_in))
    _hand_back(
        context, gate, registry, keep={each.name for each in required.values() if each.register}
    )

    outlets = Outlets(gate, context.events, context.findings, settings.debounce)
    upkeep = Upkeep(gate, context.cluster, context.events, settings.resync)
    gate.listeners += [outlets.publish, upkeep.publish]
    metrics.register(context.registry, outlets.collect)
    context.status["gate"] = lambda: summary.status(outlets.snapshot)
    for loop in (*(driver.prober.loop for driver in gate.drivers), gate.loop, upkeep.loop):
        context.run_loop(loop)


def _driver(
    context: Context, gate: Gate, registry: Registry, required: Required, own: OwnDriver | None
) -> Driver:
    prober = Prober(
        required,
        registry,
        gate.loop.wake,
        interval=context.settings.gate.probe_interval,
        info_interval=context.settings.gate.info_interval,
        problem=own.problem if own else lambda: None,
    )
    driver = Driver(required, registry, prober, gate.loop.wake)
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

"""The gate in words: the condition, the findings, and its section of `status`."""

from collections.abc import Iterator
from dataclasses import dataclass

from agent.gate.checks import limit_text
from agent.gate.driver import DriverState
from agent.gate.gate import GateSnapshot
from agent.gate.model import OPEN_ANNOTATION, Fault, Mode, NodeHold, Verdict
from agent.gate.taints import driver_taint_key
from agent.kube.client import ApiError, Json
from agent.report.findings import Finding

_READ_ITS_LOG = "Read the log of the driver's pod on this node."
_RESTART_REGISTRAR = "Restart the driver's pod on this node, so that kubelet registers it again."
_READ_KUBELET_LOG = (
    "If this lasts, check that the chart's kubeletDir (--kubelet-dir) is kubelet's root folder, "
    "and look for the driver's name in kubelet's log."
)

# For each fault, the check that failed and what to do about it.
_FAULTS = {
    Fault.UNCHECKED: ("Socket", _READ_ITS_LOG),
    Fault.CHECK_FAILED: ("Agent", "Read the agent's log, which has the traceback."),
    Fault.BUILT_IN: ("BuiltIn", "Put that right, or turn the driver off with --no-s3."),
    Fault.NO_SOCKET: (
        "Socket",
        "Check that the driver's pod runs on this node, and that --kubelet-dir is kubelet's root "
        "folder.",
    ),
    Fault.NO_ANSWER: ("GetPluginInfo", _READ_ITS_LOG),
    Fault.WRONG_NAME: ("GetPluginInfo", "Correct the name or the socket in --driver."),
    Fault.UNHEALTHY: ("Probe", _READ_ITS_LOG),
    Fault.BAD_INFO: ("NodeGetInfo", _READ_ITS_LOG),
    Fault.NO_ENTRY: ("CSINode", "Read the log of the driver's registrar container, and kubelet's."),
    Fault.WRONG_NODE_ID: ("CSINode", _RESTART_REGISTRAR),
    Fault.NO_COUNT: ("CSINode", _RESTART_REGISTRAR),
    Fault.NEW_LIMIT: ("CSINode", _READ_KUBELET_LOG),
    Fault.UNCONFIRMED: ("Registration", _READ_KUBELET_LOG),
}


@dataclass(frozen=True)
class StorageReadiness:
    ready: bool
    reason: str
    message: str
    settled: bool = True
    """False during a failure that is still too short to count."""
    known: bool = True
    """False if no driver is known to be down, but the agent's own check of one is broken."""


def readiness(snapshot: GateSnapshot) -> StorageReadiness:
    verdicts = (state.verdict for state in snapshot.drivers if not state.verdict.ready)
    causes: list[Verdict | NodeHold] = [*verdicts, *snapshot.holds]
    if causes:
        message = " ".join(cause.message for cause in causes)
        is_held = snapshot.tainted and any(hold.driver for hold in snapshot.holds)
        settled = snapshot.down or is_held
        if not settled and any(cause.fault is Fault.CHECK_FAILED for cause in causes):
            return StorageReadiness(False, str(Fault.CHECK_FAILED), message, known=False)
        return StorageReadiness(False, str(causes[0].fault), message, settled)
    if back := ", ".join(state.verdict.name for state in snapshot.drivers if state.trend.down):
        message = f"Working again, but not yet for as long as --gate-debounce: {back}."
        return StorageReadiness(False, "DriverRecovering", message)
    if names := ", ".join(snapshot.handing_back):
        message = f"Going back to a registrar of its own: {names}."
        return StorageReadiness(False, "RegistrarChanging", message, settled=False)
    names = ", ".join([*(state.verdict.name for state in snapshot.drivers), *snapshot.found])
    message = f"CSI drivers are ready: {names}." if names else "No CSI driver is required."
    return StorageReadiness(True, "DriversReady", message)


def status(snapshot: GateSnapshot) -> Json:
    state = readiness(snapshot)
    reason, message = state.reason, state.message
    if not snapshot.known:
        reason, message = "NodeUnknown", "The API server has not shown the agent its Node."
    elif snapshot.error:
        reason = "TaintUpdateFailed"
        message = f"The Node's taints cannot be changed: {snapshot.error}. {message}"
    elif snapshot.mode is Mode.OBSERVE:
        message += " With --gate observe the agent changes no taint."
    elif snapshot.open:
        reason = "GateOpen"
        message = f"The annotation {OPEN_ANNOTATION}=open keeps the taint off. {message}"
    return {
        "mode": str(snapshot.mode),
        "taintKey": snapshot.taint_key,
        "tainted": snapshot.tainted,
        "driverTaints": list(snapshot.driver_taints),
        "reason": reason,
        "message": message,
        "drivers": [_driver_status(driver) for driver in snapshot.drivers],
        "found": list(snapshot.found),
        "waitingFor": [
            {"name": hold.driver, "reason": str(hold.fault), "message": hold.message}
            for hold in snapshot.holds
            if hold.driver
        ],
        "notRequired": list(snapshot.not_required),
    }


def _driver_status(state: DriverState) -> Json:
    verdict = state.verdict
    return {
        "name": verdict.name,
        "ready": verdict.ready,
        "step": _FAULTS[verdict.fault][0] if verdict.fault else "Ready",
        "message": verdict.message,
        "socket": verdict.plugin.socket and str(verdict.plugin.socket),
        "nodeId": verdict.plugin.node_id or None,
        "limit": verdict.plugin.limit,
        "csinodeLimit": verdict.entry and verdict.entry.limit,
        "registeredByAgent": state.registered_by_agent,
    }


def findings(snapshot: GateSnapshot, failing_before: float) -> Iterator[Finding]:
    """The gate's findings.

    A driver that began to fail after `failing_before` may just be starting.
    """
    for state in snapshot.drivers:
        fault = state.verdict.fault
        lasting = fault is Fault.CHECK_FAILED or state.trend.since <= failing_before
        if fault and fault is not Fault.UNCHECKED and lasting:
            yield _not_ready(snapshot, state, fault)
        yield from _about_registration(state)
    for hold in snapshot.holds:
        if hold.driver and hold.since <= failing_before:
            evidence = hold.message + (f" Taint {snapshot.taint_key} stays." * snapshot.tainted)
            is_routine = hold.fault in (Fault.STARTING, Fault.RESTARTING)
            reason = str(hold.fault)
            yield Finding(reason, hold.driver, evidence, hold.next_step, warning=not is_routine)
    yield from snapshot.remarks
    if snapshot.error:
        yield _cannot_patch(snapshot.error)
    if snapshot.open:
        yield Finding(
            "GateOpen",
            snapshot.taint_key,
            f"The annotation {OPEN_ANNOTATION}=open keeps taint {snapshot.taint_key} off this "
            "node, whether storage works or not.",
            "Remove the annotation when it is no longer needed.",
            warning=False,
        )


def _not_ready(snapshot: GateSnapshot, state: DriverState, fault: Fault) -> Finding:
    evidence, next_step = state.verdict.message, _FAULTS[fault][1]
    if state.registered_by_agent and not state.verdict.plugin.fault:
        next_step = _READ_KUBELET_LOG
    if fault is Fault.NO_ENTRY and snapshot.earlier_csinode:
        evidence += " The CSINode that is there belongs to an earlier Node of the same name."
        next_step = "Kubernetes deletes that one by itself. If no new one comes, restart kubelet."
    keys = [snapshot.taint_key] if snapshot.tainted else []
    keys += {driver_taint_key(state.verdict.name)}.intersection(snapshot.driver_taints)
    if keys:
        evidence += "".join(f" Taint {key} stays." for key in keys)
        # A DaemonSet makes no pod for a node that it does not tolerate, so there is none to see.
        if fault in (Fault.NO_SOCKET, Fault.NO_ANSWER):
            tolerations = " and ".join(f"{{key: {key}, operator: Exists}}" for key in keys)
            next_step += (
                " If it has no pod here, it cannot start until its DaemonSet has the toleration "
                f"{tolerations}."
            )
    return Finding(str(fault), state.verdict.name, evidence, next_step)


def _about_registration(state: DriverState) -> Iterator[Finding]:
    verdict, name = state.verdict, state.verdict.name
    if verdict.drift and verdict.entry and state.drift_lasts:
        yield Finding(
            "VolumeLimitDrift",
            name,
            f"CSI driver {name} gives a volume limit of {limit_text(verdict.plugin.limit)}, but "
            f"the scheduler uses CSINode's: {limit_text(verdict.entry.limit)}.",
            "The agent registers it again only if it may taint the node, and if the limit holds "
            "still: check --gate, the Node's annotation and the driver's log."
            if state.registered_by_agent
            else f"{_RESTART_REGISTRAR} With --register the agent does that, under the taint.",
            warning=verdict.overstated,
        )
    if state.rival:
        yield Finding(
            "RegistrarConflict",
            name,
            f"CSI driver {name} has a live registrar of its own at {state.rival}, so the agent "
            "does not register it.",
            "Remove the registrar sidecar from the driver's pod, or drop --register.",
        )
    elif state.registration_error:
        yield Finding(
            "RegistrationFailed",
            name,
            f"The agent could not register CSI driver {name}: {state.registration_error}.",
            "It keeps trying. It needs to write to plugins_registry and to the driver's folder, "
            "and kubelet needs an answer to NodeGetInfo.",
        )


def _cannot_patch(error: ApiError) -> Finding:
    lacks_permission = error.status == 403 and " cannot " in error.message
    cause = "it lacks a permission, which its log names" if lacks_permission else error
    return Finding(
        "TaintUpdateFailed",
        "taints",
        f"The agent cannot change this Node's taints: {cause}.",
        "It keeps trying. Check the API server, the agent's ClusterRole and admission policies.",
    )

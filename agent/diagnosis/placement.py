"""Why the scheduler will not put a pod on this node."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from agent.diagnosis.inventory.slots import (
    Slots,
    limit_setting,
    slot_of,
    slots_needed,
    too_many_volumes,
)
from agent.kube.client import Json
from agent.kube.volumes import Volume

UNSCHEDULED = "spec.nodeName=,status.phase=Pending"
"""The field selector for pods that wait for a node."""

_HOSTNAME = "kubernetes.io/hostname"
_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def _terms(spec: Json) -> list[Json] | None:
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    return None if required is None else required.get("nodeSelectorTerms") or []


def _satisfies(requirement: Json, values: Json) -> bool:
    value, listed = values.get(requirement["key"]), requirement.get("values") or []
    match requirement["operator"]:
        case "In":
            return value in listed
        case "NotIn":
            return value not in listed
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator if len(listed) == 1:
            if all(re.fullmatch(r"[+-]?[0-9]{1,19}", text or "") for text in (value, *listed)):
                difference = int(value or 0) - int(listed[0])
                return difference > 0 if operator == "Gt" else difference < 0
    return False


def _term_matches(term: Json, node: Json) -> bool:
    labels, fields = (
        node["metadata"].get("labels") or {},
        {"metadata.name": node["metadata"]["name"]},
    )
    checks = [_satisfies(r, labels) for r in term.get("matchExpressions") or ()]
    checks += [_satisfies(r, fields) for r in term.get("matchFields") or ()]
    return bool(checks) and all(checks)


def selects(spec: Json, node: Json) -> bool:
    """Whether the pod's node selector and required node affinity allow this node."""
    labels, terms = node["metadata"].get("labels") or {}, _terms(spec)
    if not (spec.get("nodeSelector") or {}).items() <= labels.items():
        return False
    return terms is None or any(_term_matches(term, node) for term in terms)


def is_pinned(spec: Json, node: Json) -> bool:
    """Whether the pod asks for this node by name, as DaemonSet and helper pods do."""
    by_name = _HOSTNAME in (spec.get("nodeSelector") or {}) or any(
        requirement["key"] in (_HOSTNAME, "metadata.name") and requirement["operator"] == "In"
        for term in _terms(spec) or ()
        if _term_matches(term, node)
        for requirement in (*(term.get("matchExpressions") or ()), *(term.get("matchFields") or ()))
    )
    return by_name and selects(spec, node)


def tolerates(tolerations: Iterable[Json], taint: Json) -> bool:
    return any(_matches(toleration, taint) for toleration in tolerations)


def untolerated(spec: Json, node: Json) -> list[Json]:
    """The node's taints that keep the pod away, with a cordon as one."""
    taints = [t for t in node["spec"].get("taints") or () if t["effect"] != "PreferNoSchedule"]
    if node["spec"].get("unschedulable") and all(t["key"] != _CORDON["key"] for t in taints):
        taints.append(_CORDON)
    return [taint for taint in taints if not tolerates(spec.get("tolerations") or (), taint)]


def _matches(toleration: Json, taint: Json) -> bool:
    if toleration.get("effect") not in (None, "", taint["effect"]):
        return False
    if toleration.get("key") not in (None, "", taint["key"]):
        return False
    any_value = toleration.get("operator") == "Exists"
    return any_value or toleration.get("value", "") == taint.get("value", "")


def driver_behind(taint_key: str) -> str | None:
    """The driver whose own startup taint this is, if it is one. Cilium's looks alike."""
    driver, _, name = taint_key.partition("/")
    return driver if name == "agent-not-ready" and "csi" in driver else None


def _way_past(key: str) -> str:
    if driver := driver_behind(key):
        return (
            f"That keeps pods away until driver {driver} is ready. If the taint stays, check the "
            "driver's pod here, and list the driver in gate.drivers so that the agent removes it."
        )
    return f"If it should run here regardless, add the toleration {{key: {key}, operator: Exists}}."


def obstacles(
    spec: Json, volumes: tuple[Volume, ...], node: Json, slots: Slots, own_driver: str | None = None
) -> Iterator[str]:
    """The reasons, as far as the node can tell, why the pod does not fit on it.

    CPU, memory and the rest are left to the scheduler's own message.
    """
    for gate in spec.get("schedulingGates") or ():
        yield f"It has scheduling gate {gate['name']}, so the scheduler has not tried it."
    if not selects(spec, node):
        yield "Its nodeSelector or node affinity does not match this node."
    for taint in untolerated(spec, node):
        key = taint["key"]
        yield f"It does not tolerate taint {key}:{taint['effect']}. {_way_past(key)}"
    if not slots.pods.fits(1):
        yield (
            f"The node has no free pod slot: {slots.pods.used} of {slots.pods.limit} are taken. "
            "Move a pod away, raise kubelet's maxPods, or give this pod a higher priority."
        )
    needed = {slot for volume in volumes if (slot := slot_of(volume))}
    in_all = slots_needed(volumes)
    for driver, count in sorted(Counter(slot.driver for slot in needed - slots.taken).items()):
        usage, setting = slots.volumes.get(driver), limit_setting(driver, own_driver)
        if usage is None or usage.fits(count):
            continue
        advice = f"Move a pod with such a volume away, or raise {setting}."
        if in_all[driver] > (usage.limit or 0):
            advice = (
                f"It can never fit here: {too_many_volumes(in_all[driver], driver, own_driver)}"
            )
        yield (
            f"It needs {count} more of driver {driver}'s volume slots, and {usage.used} of "
            f"{usage.limit} are taken. {advice}"
        )
    for volume in volumes:
        if not volume.settled and not volume.provisioner:
            yield f"Its claim {volume.claim} does not exist, or has no PV and no StorageClass."

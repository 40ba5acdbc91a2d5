"""The scheduler's rules for node selectors, node affinity and taints."""

import re
from collections.abc import Iterable

from agent.kube.client import Json

UNSCHEDULED = "spec.nodeName=,status.phase=Pending"
"""The field selector for pods that wait for a node."""

_HOSTNAME = "kubernetes.io/hostname"
_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
_STARTUP_TAINT_ENDINGS = (
    "/agent-not-ready",
    "karpenter.sh/unregistered",
    "kubernetes.io/uninitialized",
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/network-unavailable",
)
_STARTUP_TAINT_PREFIXES = ("startup-taint.cluster-autoscaler.kubernetes.io/", "readiness.k8s.io/")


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


def _volume_terms(pv: Json) -> list[Json]:
    required = (pv["spec"].get("nodeAffinity") or {}).get("required") or {}
    return required.get("nodeSelectorTerms") or []


def reaches(pv: Json, node: Json) -> bool:
    """Whether the PV's node affinity allows this node."""
    terms = _volume_terms(pv)
    return not terms or any(_term_matches(term, node) for term in terms)


def topology(pv: Json) -> dict[str, set[str]]:
    """The labels that the PV's node affinity names, such as its zone, with their values."""
    labels: dict[str, set[str]] = {}
    for term in _volume_terms(pv):
        for each in term.get("matchExpressions") or ():
            values = each["values"] if each["operator"] == "In" else [f"({each['operator']})"]
            labels.setdefault(each["key"], set()).update(values)
    return labels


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


def is_startup_taint(key: str) -> bool:
    """Whether this is a well-known taint that a new node loses by itself."""
    return key.endswith(_STARTUP_TAINT_ENDINGS) or key.startswith(_STARTUP_TAINT_PREFIXES)


def taints_against_daemonset(spec: Json, node: Json) -> list[str]:
    """The keys of the taints that keep a DaemonSet's pod away.

    Kubernetes' own do not count: they pass, or every DaemonSet's pod tolerates them.
    """
    keys = (taint["key"] for taint in untolerated(spec, node))
    return [key for key in keys if not key.startswith("node.kubernetes.io/")]

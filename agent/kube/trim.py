"""What the caches keep of each object. A field that is not listed here cannot be read from them."""

from agent.kube.client import Json
from agent.kube.plugins import plugin_folder

_METADATA = (
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "finalizers",
    "ownerReferences",
)
# Volume sources that can never take a CSI slot.
_LOCAL_SOURCES = {"projected", "configMap", "secret", "downwardAPI", "emptyDir", "hostPath"}


def _pick(source: Json | None, *keys: str) -> Json:
    return {key: source[key] for key in keys if source and key in source}


def trim_node(node: Json) -> Json:
    status = node.get("status") or {}
    conditions = [
        _pick(condition, "type", "status", "reason", "message", "lastTransitionTime")
        for condition in status.get("conditions") or ()
    ]
    return {
        "metadata": _pick(
            node["metadata"], *_METADATA, "creationTimestamp", "labels", "annotations"
        ),
        "spec": _pick(node.get("spec"), "taints", "unschedulable", "providerID"),
        "status": _pick(status, "allocatable", "volumesInUse", "volumesAttached")
        | {"conditions": conditions},
    }


def trim_csinode(csinode: Json) -> Json:
    return {
        "metadata": _pick(csinode["metadata"], *_METADATA),
        "spec": {"drivers": (csinode.get("spec") or {}).get("drivers") or []},
    }


def trim_csidriver(csidriver: Json) -> Json:
    return {
        "metadata": _pick(csidriver["metadata"], "name", "uid", "resourceVersion"),
        "spec": _pick(csidriver.get("spec"), "attachRequired", "preventPodSchedulingIfMissing"),
    }


def _reasons(states: Json) -> Json:
    return {state: _pick(details, "reason") for state, details in states.items()}


def _has_failed(spec: Json, status: Json) -> bool:
    """Whether a container has exited with an error. A sidecar's exit does not fail its pod."""
    sidecars = {c["name"] for c in spec.get("initContainers") or () if c.get("restartPolicy")}
    return any(
        ((container.get("state") or {}).get("terminated") or {}).get("exitCode")
        for key in ("initContainerStatuses", "containerStatuses")
        for container in status.get(key) or ()
        if container["name"] not in sidecars
    )


def trim_pod(pod: Json) -> Json:
    spec, status = pod["spec"], pod.get("status") or {}
    volumes = [v for v in spec.get("volumes") or () if _LOCAL_SOURCES.isdisjoint(v)]
    containers = [
        {"name": container["name"], "state": _reasons(container.get("state") or {})}
        for key in ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
        for container in status.get(key) or ()
    ]
    # Nearly every pod has a few for Kubernetes' own taints, which decide no drain.
    tolerations = [
        t
        for t in spec.get("tolerations") or ()
        if not t.get("key", "").startswith("node.kubernetes.io/")
    ]
    plugin = {"pluginFolder": folder} if (folder := plugin_folder(spec)) else {}
    return plugin | {
        "metadata": _pick(pod["metadata"], *_METADATA),
        "spec": {"volumes": volumes, "tolerations": tolerations}
        | _pick(spec, "restartPolicy")
        | _pick(spec.get("securityContext"), "fsGroup"),
        "status": _pick(status, "phase")
        | {"hasFailed": _has_failed(spec, status)}
        | {"containerStatuses": containers},
    }

"""Asks Karpenter and the cluster autoscaler to leave alone a node whose staged files are late.

A third annotation lists the ones that the agent set. It changes in the same patch as they do, so
the next agent and the admission policy can tell them from an operator's.
"""

from collections.abc import Mapping

from agent.base.logs import Log
from agent.kube.client import JSON_PATCH, Json
from agent.kube.cluster import Cluster

log = Log(__name__)

KEYS = ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/scale-down-disabled")
SET_BY_AGENT = "csi-node-agent/set-for-uploads"


def wanted_annotations(present: Mapping[str, str], *, protect: bool) -> dict[str, str]:
    """The Node's annotations as they should be. A value that anyone else gave a key stays."""
    listed = present.get(SET_BY_AGENT, "").split(",")
    ours = [key for key in KEYS if key in listed and present.get(key) == "true"]
    wanted = {key: value for key, value in present.items() if key not in (*ours, SET_BY_AGENT)}
    if protect and (missing := [key for key in KEYS if key not in wanted]):
        wanted |= dict.fromkeys(missing, "true") | {SET_BY_AGENT: ",".join(missing)}
    return wanted


def annotate(cluster: Cluster, node: Json, *, protect: bool) -> None:
    """Raises ApiError, also if the Node has changed since `node` was read."""
    present = node["metadata"].get("annotations") or {}
    if (wanted := wanted_annotations(present, protect=protect)) != present:
        version = node["metadata"]["resourceVersion"]
        patch: list[Json] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/metadata/annotations", "value": wanted},
        ]
        cluster.api.patch(cluster.node_path, patch, JSON_PATCH)
        log.info("autoscalers must keep this node" if protect else "autoscalers may take this node")

"""When a node loses a claim that it has not given up, and what the next node's pod is told.

The rules are those by which Kubernetes takes a disk from a dead node.
"""

from collections.abc import Iterable
from datetime import datetime

from agent.kube.claims import BoundClaim, claim_names
from agent.kube.client import Json
from agent.kube.leases import Lease

OUT_OF_SERVICE = "node.kubernetes.io/out-of-service"
_NOT_READY_FOR = 360.0
_PODS_SHOWN = 3


def users_of(claim: BoundClaim, pods: Iterable[Json]) -> list[str]:
    """The names of those pods that use the claim and have not ended."""
    return sorted(
        pod["metadata"]["name"]
        for pod in pods
        if pod["metadata"]["namespace"] == claim.namespace
        and claim.name in claim_names(pod)
        and pod["status"].get("phase") not in ("Succeeded", "Failed")
    )


def readiness_of(node: Json) -> Json:
    """The Node's Ready condition, or an empty one."""
    conditions = node["status"].get("conditions") or ()
    return next((each for each in conditions if each["type"] == "Ready"), {})


def why_forfeited(lease: Lease, node: Json | None, users: list[str], now: float) -> str | None:
    """Why the holder must give way, or None. `node` has its name, and `users` are its pods."""
    if not node or node["metadata"]["uid"] != lease.node_uid:
        return "has been removed"
    ready = readiness_of(node)
    if ready.get("status") == "True":  # Its agent knows best, and gives the claim up itself.
        return None
    if any(taint["key"] == OUT_OF_SERVICE for taint in node["spec"].get("taints") or ()):
        return "is out of service"
    since = ready.get("lastTransitionTime")
    if not users and since and now - datetime.fromisoformat(since).timestamp() > _NOT_READY_FOR:
        return "has not been Ready for 6 minutes, and its pods have gone"
    return None


def why_waiting(lease: Lease, node: Json, users: list[str]) -> str:
    """For whom a mount waits, and what ends the wait."""
    more = [f"{len(users) - _PODS_SHOWN} more"] if len(users) > _PODS_SHOWN else []
    whom = f"for pod {', '.join(users[:_PODS_SHOWN] + more)}" if users else "with no pod left"
    fact = f"claim {lease.claim} is for one node at a time, and node {lease.node} has it {whom}. "
    if readiness_of(node).get("status") != "True":
        return fact + (
            "That node is not Ready. If it is switched off for good, delete the Node or give it "
            f"the taint {OUT_OF_SERVICE}; files that it has not uploaded are then left behind"
        )
    if not users:
        return fact + (
            "This mount follows once that node's files are in the bucket. If that takes long, "
            "`csi-node-agent status --all-nodes` says why"
        )
    return fact + (
        "This mount follows once the pods there have ended and their files are in the bucket. A "
        "rolling update would wait for ever, so give a Deployment the strategy Recreate, which "
        "ends the old pod before it starts the new one"
    )

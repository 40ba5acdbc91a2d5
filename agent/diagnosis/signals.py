"""Whether the node is being drained, and what that means for the agent's own exit."""

import time
from collections.abc import Callable, Collection, Iterable

from agent.diagnosis.inventory.model import KubeNode, Pod
from agent.kube.cluster import Cluster
from agent.kube.scheduling import tolerates

CORDON = "cordon"
"""`kubectl drain` and `kubectl cordon` look alike."""

_NOTICE, _SHUTDOWN = "termination-notice", "shutdown"
_KARPENTER_TAINTS = (
    {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"},
    {"key": "karpenter.sh/disruption", "value": "disrupting", "effect": "NoSchedule"},
)
_TAINTS = {
    **{taint["key"]: "karpenter" for taint in _KARPENTER_TAINTS},
    "ToBeDeletedByClusterAutoscaler": "cluster-autoscaler",
    "node.cloudprovider.kubernetes.io/shutdown": _SHUTDOWN,
    "node.kubernetes.io/out-of-service": _SHUTDOWN,
}
_NOTICE_TAINTS = {
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/scheduled-maintenance",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/rebalance-recommendation",
    "cloud.google.com/impending-node-termination",
}
_GIVE_UP_AFTER = 60.0


def drained_by(node: KubeNode) -> str | None:
    if node.shutting_down:
        return _SHUTDOWN
    for key, actor in _TAINTS.items():
        if key in node.taint_keys:
            return actor
    if node.deleting or not node.exists:
        return "node-deletion"
    if _NOTICE_TAINTS & node.taint_keys:  # After those: it stays when the real drain begins.
        return _NOTICE
    if node.unschedulable or "node.kubernetes.io/unschedulable" in node.taint_keys:
        return CORDON
    return None


def is_spared(pod: Pod, node: KubeNode) -> bool:
    """Whether the node's drain leaves the pod running.

    Karpenter spares the pods that tolerate its taint, whoever owns them. Others spare DaemonSets,
    but for a graceful shutdown, which spares none.
    """
    if node.shutting_down:
        return False
    for taint in _KARPENTER_TAINTS:
        if taint["key"] in node.taint_keys:
            return pod.static or tolerates(pod.tolerations, taint)
    return pod.stays


def has_stalled(by: str | None, pods: Iterable[Pod]) -> bool:
    """Whether a drain that has lasted counts as stalled.

    A cordoned node whose pods nobody evicts is only cordoned, and a notice may come days ahead.
    """
    if by in (CORDON, _NOTICE):
        return all(pod.stays or pod.finished or pod.deadline is not None for pod in pods)
    return by is not None


def worth_waiting_for(
    node: KubeNode, pods: Iterable[Pod], served: Collection[str], now: float
) -> list[Pod]:
    """The pods that will soon need the S3 driver to unpublish, with no later agent to do it.

    A pod that is long past its grace period is stuck on something else.
    """
    if drained_by(node) is None:
        return []
    if node.shutting_down:
        return [pod for pod in pods if pod.ref.uid in served]
    return [
        pod
        for pod in pods
        if pod.ref.uid in served and pod.deadline and now < pod.deadline + _GIVE_UP_AFTER
    ]


class Linger:
    """Says which terminating pods the agent should wait for before it exits.

    The first call fixes the set of pods, so later evictions cannot prolong the wait.
    """

    def __init__(self, cluster: Cluster, pods_served: Callable[[], set[str]]) -> None:
        self._cluster = cluster
        self._pods_served = pods_served
        self._uids: set[str] | None = None

    def reason(self) -> str | None:
        cluster = self._cluster
        served = self._pods_served()
        waiting = worth_waiting_for(
            KubeNode.parse(cluster.node_name, cluster.node.one()),
            (Pod.parse(pod, None) for pod in cluster.pods.items()),
            served if self._uids is None else served & self._uids,
            time.time(),
        )
        self._uids = {pod.ref.uid for pod in waiting}
        names = ", ".join(sorted(str(pod.ref) for pod in waiting))
        return f"the node drains and terminating pods have S3 volumes: {names}" if names else None

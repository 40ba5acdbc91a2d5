"""After SIGTERM, keep the S3 driver up for the pods that a drain is already terminating."""

import time
from collections.abc import Callable

from agent.diagnosis.inventory.model import Node, Pod
from agent.diagnosis.signals import worth_waiting_for
from agent.kube.cluster import Cluster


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
            Node.parse(cluster.node_name, cluster.node.one()),
            (Pod.parse(pod, None) for pod in cluster.pods.items()),
            served if self._uids is None else served & self._uids,
            time.time(),
        )
        self._uids = {pod.ref.uid for pod in waiting}
        names = ", ".join(sorted(str(pod.ref) for pod in waiting))
        return f"the node drains and terminating pods have S3 volumes: {names}" if names else None

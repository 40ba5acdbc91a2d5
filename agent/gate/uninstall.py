"""Takes back what the gate has put on the Node."""

from collections.abc import Callable

import tenacity

from agent.gate.checks import entries_of
from agent.gate.model import CONDITION
from agent.gate.taints import has_taint, is_lost_race, taint_patch, taints_of
from agent.kube.client import JSON_PATCH, STRATEGIC_PATCH
from agent.kube.cluster import Cluster
from agent.kube.fields import condition

_DEREGISTER_SECONDS = 20


@tenacity.retry(
    retry=tenacity.retry_if_exception(is_lost_race),
    wait=tenacity.wait_random_exponential(multiplier=0.01, max=1),
    stop=tenacity.stop_after_attempt(20),
    reraise=True,
)
def clear_node(cluster: Cluster, taint_key: str) -> None:
    """Remove our taint and our condition from the Node.

    Drivers' own `agent-not-ready` taints stay: nothing here shows that they are ready.
    """
    node = cluster.read_node()
    if node and has_taint(node, taint_key):
        kept = [taint for taint in taints_of(node) if taint["key"] != taint_key]
        cluster.api.patch(cluster.node_path, taint_patch(node, kept), JSON_PATCH)
    if node and condition(node, CONDITION):
        patch = {"status": {"conditions": [{"type": CONDITION, "$patch": "delete"}]}}
        cluster.api.patch(f"{cluster.node_path}/status", patch, STRATEGIC_PATCH)


def wait_until_deregistered(cluster: Cluster, driver: str) -> bool:
    """Whether kubelet has dropped the entry, as it does soon after the link goes."""
    gone: Callable[[], bool] = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda result: not result),
        wait=tenacity.wait_random_exponential(multiplier=0.25, min=0.25, max=4),
        stop=tenacity.stop_after_delay(_DEREGISTER_SECONDS),
        retry_error_callback=lambda _: False,
    ).wraps(lambda: driver not in entries_of(cluster.read_csinode()))
    return gone()

"""All that a healthy agent watches: its Node, its CSINode, its pods and the CSIDrivers."""

from agent.kube.client import Api, Json, segment
from agent.kube.trim import trim_csidriver, trim_csinode, trim_node, trim_pod
from agent.kube.watch import Watched

_NODES = "/api/v1/nodes"
_PODS = "/api/v1/pods"
_CSINODES = "/apis/storage.k8s.io/v1/csinodes"
_CSIDRIVERS = "/apis/storage.k8s.io/v1/csidrivers"


class Cluster:
    def __init__(self, api: Api, node_name: str) -> None:
        self.api = api
        self.node_name = node_name
        self.node_path = f"{_NODES}/{segment(node_name)}"
        self.csinode_path = f"{_CSINODES}/{segment(node_name)}"
        self.node = Watched(api, _NODES, f"metadata.name={node_name}", trim_node)
        self.csinode = Watched(api, _CSINODES, f"metadata.name={node_name}", trim_csinode)
        self._bound_here = f"spec.nodeName={node_name}"
        self.pods = Watched(api, _PODS, self._bound_here, trim_pod)
        self.watches = (self.node, self.csinode, self.pods)
        """The watches of this node, without which the agent is not ready."""
        self.csidrivers = Watched(api, _CSIDRIVERS, "", trim_csidriver)

    def read_node(self) -> Json | None:
        """The Node as it is now, not as the watch last saw it."""
        return self.api.find(self.node_path)

    def read_csinode(self) -> Json | None:
        return self.api.find(self.csinode_path)

    def read_pods(self) -> list[Json]:
        """The pods bound to this node as they are now, trimmed like the watch's."""
        pages = self.api.pages(_PODS, fieldSelector=self._bound_here)
        return [trim_pod(pod) for page in pages for pod in page["items"] or ()]

    def problem(self) -> str | None:
        """Why the agent has not seen its node yet. A later outage is no reason to be unready."""
        for watch in self.watches:
            if not watch.synced.is_set():
                return watch.error or "waiting for the API server's first answer"
        return None


def is_of_earlier_node(csinode: Json | None, node: Json | None) -> bool:
    """Whether another Node of the same name owns `csinode`, which is then about to be deleted."""
    owners = ((csinode or {}).get("metadata") or {}).get("ownerReferences") or ()
    uids = [owner["uid"] for owner in owners if owner["kind"] == "Node"]
    return node is not None and bool(uids) and node["metadata"].get("uid") not in uids

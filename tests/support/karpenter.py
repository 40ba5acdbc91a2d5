"""Karpenter's part in a node's life, played by the test: its taints, evictions and deletions.

The test decides when a node comes or goes. `real_karpenter` has the same calls for the real one.
"""

from hack.lab import objects
from hack.lab.api import ApiError
from hack.lab.gated_node import taint
from hack.lab.waiting import wait_until
from tests.support.taints import edit_taints

UNREGISTERED = taint("karpenter.sh/unregistered", "NoExecute")
DISRUPTED = taint("karpenter.sh/disrupted")


class Karpenter:
    def __init__(self, lab) -> None:
        self._lab = lab
        self._startup_taints: dict[str, list[dict]] = {}

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        """Remove the nodes that are left."""
        for name in list(self._lab.workers):
            self._lab.remove_node(name)

    def launch(self, name, startup_taints=(), **options):
        """Boot a node, which takes no ordinary pod until `register`."""
        self._startup_taints[name] = list(startup_taints)
        taints = [f"{each['key']}:{each['effect']}" for each in (UNREGISTERED, *startup_taints)]
        return self._lab.add_node(name, taints=tuple(taints), **options)

    def register(self, name) -> None:
        """This copies the startup taints onto the Node, even one that was removed meanwhile."""
        edit_taints(self._lab, name, add=self._startup_taints[name], remove=[UNREGISTERED])

    def disrupt(self, name) -> None:
        edit_taints(self._lab, name, add=[DISRUPTED])

    def drain(self, name) -> None:
        """Evict ordinary pods, then critical ones, each with DaemonSets' last. Await the disks."""
        lab = self._lab

        def drained():
            pods = [pod for pod in lab.pods_on(name) if not _tolerates_disruption(pod)]
            for pod in pods:
                if _turn(pod) == min(map(_turn, pods)):
                    self._evict(pod["metadata"])
            attachments = lab.items("VolumeAttachment")
            return not pods and all(each["spec"]["nodeName"] != name for each in attachments)

        wait_until(drained, f"node {name} to drain")

    def terminate(self, name) -> None:
        self._lab.remove_node(name)

    def _evict(self, pod: dict) -> None:
        if "deletionTimestamp" in pod:
            return
        eviction = objects.resource("Eviction", pod["name"], pod["namespace"], "policy/v1")
        eviction["deleteOptions"] = {"preconditions": {"uid": pod["uid"]}}
        path = f"/api/v1/namespaces/{pod['namespace']}/pods/{pod['name']}/eviction"
        try:
            self._lab.api.request("POST", path, json=eviction)
        except ApiError as error:
            if error.status not in (404, 409, 429):  # Gone, replaced, or under a budget
                raise


def _tolerates_disruption(pod: dict) -> bool:
    return any(
        each.get("key", DISRUPTED["key"]) == DISRUPTED["key"]
        and each.get("effect", DISRUPTED["effect"]) == DISRUPTED["effect"]
        for each in pod["spec"].get("tolerations", ())
    )


def _turn(pod: dict) -> tuple[bool, bool]:
    owners = [owner["kind"] for owner in pod["metadata"].get("ownerReferences", ())]
    return pod["spec"].get("priorityClassName", "").startswith("system-"), "DaemonSet" in owners

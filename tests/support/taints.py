"""Editing a Node's taints as a careful controller does, losing nobody else's change."""

from hack.lab.api import ApiError
from hack.lab.waiting import wait_until


def edit_taints(lab, node: str, *, add=(), remove=()) -> None:
    def written():
        found = lab.get("Node", node)
        taints = [each for each in found["spec"].get("taints", []) if each not in remove]
        taints += [each for each in add if each not in taints]
        version = {"resourceVersion": found["metadata"]["resourceVersion"]}
        return lab.patch("Node", node, {"metadata": version, "spec": {"taints": taints}})

    wait_until(written, f"an edit of {node}'s taints", interval=0.01, ignore=ApiError)

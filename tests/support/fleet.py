"""Workloads that move between nodes, and where they are."""

from hack.lab import objects
from hack.lab.waiting import wait_until


def stateful_set(lab, name, script, claims, *, replicas, pool):
    """Pods on nodes with the label `pool`. Their script has $NODE. Returns the pods' names."""
    where = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    pod = objects.pod(name, script, claims=claims, container={"env": [where]})["spec"]
    pod |= {"nodeSelector": {"pool": pool}, "terminationGracePeriodSeconds": 100}
    spec = {
        "replicas": replicas,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
    }
    wait_bound(lab, *claims.values())
    lab.apply(objects.resource("StatefulSet", name, "default", "apps/v1", spec=spec))
    return [f"{name}-{number}" for number in range(replicas)]


def wait_bound(lab, *claims):
    def bound():
        return all(lab.get("pvc", name)["status"]["phase"] == "Bound" for name in claims)

    wait_until(bound, "the claims to be bound")


def placed(lab, node):
    """The names of the workload pods on a node."""
    pods = lab.items("Pod", fields=f"spec.nodeName={node}")
    return sorted(pod["metadata"]["name"] for pod in pods)


def wait_placed(lab, node, pods):
    wait_until(lambda: set(pods) <= set(placed(lab, node)), f"{pods} to land on {node}")


def wait_writing(lab, node, pods):
    """Until the pods run on the node, and each has logged "started"."""
    wait_placed(lab, node, pods)
    lab.wait_running(*pods)
    wait_until(lambda: all("started" in lab.logs(pod) for pod in pods), "the writers")


def failed_mounts(lab, node):
    """The node's FailedMount Events, each as the pod's name and the message."""
    return [
        (event["involvedObject"]["name"], event["message"])
        for event in lab.events(reason="FailedMount")
        if event["source"].get("host") == node
    ]


def wait_held(lab, agent, pod):
    """Until then, each close waits for its upload, and fails if the store refuses that."""
    lab.wait_running(pod)

    def states():
        return {each["pod"]: each["state"] for each in agent.status()["s3"]["holds"]}

    wait_until(lambda: states().get(f"default/{pod}") == "ready", f"{pod} to be held")

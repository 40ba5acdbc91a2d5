"""The chart and the plain manifest against a real API server and DaemonSet controller."""

import pytest

from hack.lab import objects
from hack.lab.agent import CHART
from hack.lab.options import Options
from hack.lab.process import CommandError
from hack.lab.waiting import wait_until
from hack.paths import REPO

LAB = Options(node=False, minio=False)
POOL = "karpenter.sh/nodepool"
COMPUTE = "eks.amazonaws.com/compute-type"
NODES = {
    "general": {POOL: "general"},
    "analytics": {POOL: "analytics"},
    "fargate": {POOL: "general", COMPUTE: "fargate"},
    "auto-mode": {POOL: "general", COMPUTE: "auto"},
    "windows": {POOL: "general", "kubernetes.io/os": "windows"},
}


@pytest.fixture(scope="module", autouse=True)
def nodes(lab):
    for name, labels in NODES.items():
        node = objects.resource("Node", name)
        node["metadata"]["labels"] = {"kubernetes.io/os": "linux"} | labels
        node["spec"] = {"taints": [{"key": "csi-node-agent/not-ready", "effect": "NoExecute"}]}
        lab.apply(node)


def wait_for_pods_on(lab, namespace, wanted):
    def placed():
        (daemonset,) = lab.items("DaemonSet", namespace)
        terms = [
            pod["spec"]["affinity"]["nodeAffinity"][
                "requiredDuringSchedulingIgnoredDuringExecution"
            ]
            for pod in lab.items("Pod", namespace)
        ]
        found = {term["nodeSelectorTerms"][0]["matchFields"][0]["values"][0] for term in terms}
        return found == wanted and daemonset["status"]["desiredNumberScheduled"] == len(wanted)

    wait_until(placed, f"pods for {wanted} and no other node")


def test_the_plain_manifest_runs_on_the_linux_nodes_that_aws_does_not_run(lab):
    manifest = REPO / "daemonset/csi-node-agent.yaml"
    assert lab.run("kubectl", "apply", "--validate=strict", "-f", manifest).stderr == ""
    wait_for_pods_on(lab, "kube-system", {"general", "analytics"})
    lab.kubectl("delete", "-f", manifest)


def test_each_pool_can_have_a_release_and_lose_it_alone(lab):
    install = ["install", "agent", CHART, "--create-namespace"]
    lab.helm(*install, "-n", "a", "-f", "-", input=f"nodeSelector: {{{POOL}: general}}")
    lab.helm(*install, "-n", "b", "-f", REPO / "daemonset/examples/values-pool.yaml")
    wait_for_pods_on(lab, "a", {"general"})
    wait_for_pods_on(lab, "b", {"analytics"})

    lab.helm("uninstall", "agent", "-n", "b")
    assert lab.get("CSIDriver", objects.S3_DRIVER)
    account = "--as=system:serviceaccount:a:agent-csi-node-agent"
    assert lab.kubectl("auth", "can-i", "patch", "nodes", account) == "yes\n"
    lab.helm("uninstall", "agent", "-n", "a")


def test_turning_inline_volumes_on_says_how_to_replace_the_csidriver(lab):
    install = ["upgrade", "--install", "inline", CHART, "--set=s3.driverName=inline.example"]
    lab.helm(*install)
    with pytest.raises(CommandError, match=r"kubectl delete csidriver inline\.example"):
        lab.helm(*install, "--set=s3.inlineVolumes.enabled=true")
    lab.delete("CSIDriver", "inline.example")
    lab.helm(*install, "--set=s3.inlineVolumes.enabled=true")
    assert "Ephemeral" in lab.get("CSIDriver", "inline.example")["spec"]["volumeLifecycleModes"]

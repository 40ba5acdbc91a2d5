"""The problems that happen between nodes, each once without the agent and once with it.

Every node has a real kubelet. The first stays throughout and runs the agent. A test launches the
others that it needs, and they go when it ends. Pods come before their node, because the real
Karpenter launches one only for pods that wait.
"""

import json

import pytest

from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.api import Api, ApiError
from hack.lab.cluster import is_ready
from hack.lab.csi_plugin import PluginProcess
from hack.lab.gated_node import taint
from hack.lab.network import NODE_IP, NODE_NAME
from hack.lab.options import STARTUP_TAINT
from hack.lab.waiting import wait_until
from tests.support import fleet, real_karpenter
from tests.support.disk_driver import Attacher, DiskPlugin, disk_volume
from tests.support.fleet import placed, wait_bound, wait_placed, wait_writing
from tests.support.helper_driver import NO_HELPER, HelperPlugin, helper_pod
from tests.support.karpenter import UNREGISTERED, Karpenter
from tests.support.laptop import from_a_laptop
from tests.support.taints import edit_taints

FILES, DISKS, HELPED = "files.test", "disk.test", "helped.test"
LIMIT = 2
WITH_AGENT = {"storage": "agent"}
VALUES = {
    "nodeSelector": WITH_AGENT,
    "gate": {"drivers": [FILES]},
    "stuckAfter": "2s",
    "extraArgs": ["--driver-probe-interval=500ms"],
}
NOT_REGISTERED = "not found in the list of registered CSI drivers"
DRIVERS_TAINT = taint(f"{FILES}/agent-not-ready")
# Its last words go to the volume only when it is told to end.
WRITER = """
trap 'echo "left $NODE" >/data/$(hostname); exit' TERM
echo started; sleep 3600 & wait
"""


@pytest.fixture(scope="module")
def agent(lab):
    for driver in (FILES, HELPED):
        spec = {"attachRequired": False}
        lab.apply(objects.resource("CSIDriver", driver, api="storage.k8s.io/v1", spec=spec))
    label(lab, NODE_NAME, WITH_AGENT)
    with PluginProcess(lab, FILES, limit=LIMIT), PluginProcess(lab, DISKS, kind=DiskPlugin):
        release = AgentRelease(lab).install(VALUES)
        wait_until(lambda: {FILES, DISKS} <= lab.csi_drivers().keys(), "the drivers")
        yield release


@pytest.fixture(scope="module")
def attacher(lab):
    with Attacher(lab) as attacher:
        yield attacher


@pytest.fixture
def karpenter(lab, agent):
    kind = real_karpenter.RealKarpenter if real_karpenter.program() else Karpenter
    with kind(lab) as karpenter:
        yield karpenter
        lab.kubectl("delete", "statefulsets", "--all")

    def emptied():
        pods = lab.items("Pod")
        for pod in pods:
            lab.api.delete("Pod", pod["metadata"]["name"], grace=0)
        return not pods

    wait_until(emptied, "the test's pods to go")


def label(lab, node, labels):
    lab.patch("Node", node, {"metadata": {"labels": labels}})


def launch(karpenter, name, *taints, agent, pool="", register=True, **options):
    """A node with the agent and its taint, or with neither. Other drivers are not there yet."""
    labels = {"pool": pool} | (WITH_AGENT if agent else {})
    taints = (taint(), *taints) if agent else taints
    node = karpenter.launch(name, taints, labels=labels, preload=None if agent else (), **options)
    if register:
        karpenter.register(name)
    return node


def start_driver(lab, node, driver, **behaviour):
    """It runs until the node shuts down. Returns its entry in the node's CSINode."""
    PluginProcess(node, driver, **behaviour)
    return wait_until(lambda: lab.csi_drivers(node.name).get(driver), f"{driver} on {node.name}")


def stateful_set(lab, name, claim, *, replicas, pool=""):
    """Writers in a pool, by default the one of their name. Returns the pods' names."""
    claims = {"/data": claim}
    return fleet.stateful_set(lab, name, WRITER, claims, replicas=replicas, pool=pool or name)


def wait_refused(lab, count, text):
    """Until the scheduler's last word on `count` pods has been `text`."""

    def refused():
        statuses = [pod["status"].get("conditions", []) for pod in lab.items("Pod")]
        return sum(any(text in each.get("message", "") for each in one) for one in statuses)

    wait_until(lambda: refused() == count, f"{count} pods to be refused for {text}")


def wait_storage(lab, node, status, text=""):
    """Until the node's agent has said whether storage is ready."""

    def said():
        return any(
            (each["type"], each["status"]) == ("StorageReady", status) and text in each["message"]
            for each in lab.get("Node", node)["status"]["conditions"]
        )

    wait_until(said, f"StorageReady={status} on {node}")


def taints_of(lab, node):
    """All but those that Kubernetes itself puts on a starting node."""
    taints = lab.get("Node", node)["spec"].get("taints", [])
    return [each for each in taints if not each["key"].startswith("node.kubernetes.io/")]


def mount_failures(lab, node, text):
    return {pod for pod, message in fleet.failed_mounts(lab, node) if text in message}


def test_an_added_node_is_a_machine_of_its_own_with_no_route_out(lab, karpenter):
    lab.apply(objects.pod("client", nodeSelector={"pool": "plain"}))
    node = launch(karpenter, "plain", agent=False, pool="plain")
    kubeconfig = next(a for a in node.node.kubelet.command if a.startswith("--kubeconfig="))
    user = json.loads(lab.kubectl(kubeconfig, "auth", "whoami", "-o=json"))["status"]["userInfo"]
    assert user["username"] == "system:node:plain"
    assert "system:masters" not in user["groups"]
    for machine in (lab, node):
        assert machine.run("ip", "route", "show", "default").stdout == ""
    lab.wait_running("client")
    health = lab.exec("client", f"wget -S -O- http://{NODE_IP}:9000/minio/health/live")
    assert "200 OK" in health.stderr
    karpenter.terminate("plain")
    assert not node.machine.folder.exists()


def test_an_agent_cannot_change_another_node(lab, agent, karpenter):
    lab.add_node("neighbour", taints=(STARTUP_TAINT,), preload=())
    pod = lab.pods_on(NODE_NAME)[0]["metadata"]["name"]
    read = "cat /var/run/secrets/kubernetes.io/serviceaccount/token"
    token = lab.exec(pod, read, namespace=agent.namespace).stdout
    api = Api(lab.control_plane.write_kubeconfig("agent-pod", token))
    condition = {"type": "StorageReady", "status": "True", "reason": "SetByTheTest"}
    add_condition = [{"op": "add", "path": "/status/conditions/-", "value": condition}]

    for change, part in (({"spec": {"taints": []}}, ""), (add_condition, "status")):
        with pytest.raises(ApiError, match="only the Node that its pod runs on"):
            api.patch("Node", "neighbour", change, subresource=part)
    with pytest.raises(ApiError, match="cannot delete"):
        api.delete("Node", "neighbour")
    assert taints_of(lab, "neighbour") == [taint()]
    assert api.patch("Node", NODE_NAME, {"spec": {"taints": [taint()]}})["spec"]["taints"]
    wait_until(lambda: not lab.taints(), "the agent to lift its own node's taint")


# A node group rolls over while its nodes are full.


def test_without_the_agent_a_full_node_has_no_slot_for_the_mounts_helper(lab, karpenter):
    def full_node(name, slots):
        node = launch(karpenter, name, agent=False, pool="helped", max_pods=slots, register=False)
        start_driver(lab, node, HELPED, kind=HelperPlugin)
        karpenter.register(name)

    lab.apply(*objects.volume("helped", HELPED))
    pods = stateful_set(lab, "helped", "helped", replicas=2)
    full_node("helped-old", 3)
    lab.apply(helper_pod("helped-old"))
    wait_writing(lab, "helped-old", pods)

    karpenter.disrupt("helped-old")
    full_node("helped-new", 2)  # Room for the pods that move: their next helper does not exist yet.
    karpenter.drain("helped-old")
    karpenter.terminate("helped-old")
    wait_placed(lab, "helped-new", pods)
    lab.apply(helper_pod("helped-new"))
    wait_refused(lab, 1, "Too many pods")
    wait_until(lambda: mount_failures(lab, "helped-new", NO_HELPER), "a mount to fail")
    assert not any(is_ready(lab.get("Pod", pod)) for pod in pods)


def test_with_the_agent_buckets_and_a_disk_move_with_their_last_writes(lab, karpenter, attacher):
    def full_node(name):
        node = launch(karpenter, name, agent=True, pool="s3", max_pods=4)
        start_driver(lab, node, DISKS, kind=DiskPlugin)
        start_driver(lab, node, FILES)

    bucket = lab.minio.bucket()
    lab.apply(*objects.s3_volume("bucket", bucket, lab.minio.endpoint), *disk_volume("db", DISKS))
    pods = stateful_set(lab, "s3", "bucket", replicas=2)
    pods += stateful_set(lab, "db", "db", replicas=1, pool="s3")
    full_node("s3-old")
    wait_writing(lab, "s3-old", pods)

    karpenter.disrupt("s3-old")
    full_node("s3-new")
    karpenter.drain("s3-old")
    karpenter.terminate("s3-old")
    wait_writing(lab, "s3-new", pods)
    for pod in pods:
        assert lab.exec(pod, f"cat /data/{pod}").stdout == "left s3-old\n"
    assert len(lab.pods_on("s3-new")) == 4
    assert not mount_failures(lab, "s3-new", NOT_REGISTERED)


# A node joins while pods wait on a volume limit. Its driver starts late.


def queue_on_the_limit(lab, name):
    """Fills the first node's volume slots, and leaves enough pods waiting for two more nodes."""
    names = [f"{name}-{number}" for number in range(3 * LIMIT)]
    for each in names:
        lab.apply(*objects.volume(each, FILES))
    wait_bound(lab, *names)
    lab.apply(*(objects.pod(each, claims={"/data": each}) for each in names))
    wait_refused(lab, 2 * LIMIT, "exceed max volume count")


def test_without_the_agent_pods_land_before_the_driver_and_overfill_the_node(lab, karpenter):
    queue_on_the_limit(lab, "early")
    node = launch(karpenter, "ungated", agent=False)
    wait_until(lambda: len(placed(lab, "ungated")) == 2 * LIMIT, "every waiting pod to land")
    wait_until(lambda: mount_failures(lab, "ungated", NOT_REGISTERED), "a mount to fail")
    entry = start_driver(lab, node, FILES, limit=LIMIT)
    assert len(placed(lab, "ungated")) > entry["allocatable"]["count"]


def test_with_the_agent_pods_wait_for_the_driver_and_keep_to_its_limit(lab, karpenter):
    queue_on_the_limit(lab, "patient")
    node = launch(karpenter, "gated", agent=True)
    wait_storage(lab, "gated", "False", FILES)
    wait_until(lambda: objects.S3_DRIVER in lab.csi_drivers("gated"), "the agent's own driver")
    assert (placed(lab, "gated"), taints_of(lab, "gated")) == ([], [taint()])
    start_driver(lab, node, FILES, limit=LIMIT)
    wait_refused(lab, LIMIT, "2 node(s) exceed max volume count")
    assert len(placed(lab, "gated")) == LIMIT
    lab.wait_running(*placed(lab, "gated"))
    assert not mount_failures(lab, "gated", NOT_REGISTERED)


# Other controllers edit a new node's taints while a startup taint is being removed.


def test_without_the_agent_a_taint_that_its_driver_removed_comes_back_and_stays(lab, karpenter):
    lab.apply(objects.pod("waiting", nodeSelector={"pool": "stuck"}))
    node = launch(karpenter, "stuck", DRIVERS_TAINT, agent=False, pool="stuck", register=False)
    start_driver(lab, node, FILES)
    edit_taints(lab, "stuck", remove=[DRIVERS_TAINT])  # A driver does this once, as it starts.
    karpenter.register("stuck")
    lab.apply(objects.pod("shut-out", nodeSelector={"pool": "stuck"}))
    wait_refused(lab, 2, "untolerated taint")
    assert taints_of(lab, "stuck") == [DRIVERS_TAINT]


def test_with_the_agent_startup_taints_go_each_time_and_no_other_edit_is_lost(lab, karpenter):
    def taints():
        return taints_of(lab, "busy")

    def edit_until_lifted():
        """Another controller swaps its taint for a new one, again and again."""

        def lifted():
            assert [each for each in taints() if each["key"].startswith("other/")] == theirs[-1:]
            theirs.append(taint(f"other/edit-{len(theirs)}"))
            edit_taints(lab, "busy", add=theirs[-1:], remove=theirs[-2:-1])
            return taint() not in taints() and DRIVERS_TAINT not in taints()

        wait_until(lifted, "the startup taints to go", interval=0.05)

    theirs = []
    lab.apply(objects.pod("let-in", nodeSelector={"pool": "busy"}))
    node = launch(karpenter, "busy", DRIVERS_TAINT, agent=True, pool="busy", register=False)
    wait_storage(lab, "busy", "False", FILES)
    PluginProcess(node, FILES)
    edit_until_lifted()
    assert taints() == [UNREGISTERED, theirs[-1]]
    karpenter.register("busy")
    edit_until_lifted()
    assert taints() == [theirs[-1]]
    edit_taints(lab, "busy", remove=theirs)
    lab.wait_running("let-in")


# A StatefulSet's disk must leave a disrupted node.


def disk_node(lab, karpenter, name, pool):
    node = launch(karpenter, name, agent=False, pool=pool, register=False)
    start_driver(lab, node, DISKS, kind=DiskPlugin)
    karpenter.register(name)


def start_database(lab, karpenter, name):
    """A pod that has written to its disk, on the disrupted node NAME-old. Returns its name."""
    lab.apply(*disk_volume(name, DISKS))
    (pod,) = stateful_set(lab, name, name, replicas=1)
    disk_node(lab, karpenter, f"{name}-old", name)
    wait_writing(lab, f"{name}-old", [pod])
    lab.exec(pod, "echo committed | dd of=/data/ledger conv=fsync")
    karpenter.disrupt(f"{name}-old")
    return pod


def lose_power(lab, node, pod):
    lab.workers[node].shut_down()
    lab.api.delete("Pod", pod, grace=0)  # No kubelet is left to confirm an eviction.


def test_without_the_agent_nothing_says_which_dead_or_gone_node_has_the_disk(
    lab, karpenter, attacher
):
    def waits_with_no_word_of_the_old_node():
        uid = lab.get("Pod", pod)["metadata"]["uid"]
        said = [e["message"] for e in lab.events(pod) if e["involvedObject"]["uid"] == uid]
        assert not [message for message in said if "mute-old" in message]
        assert not is_ready(lab.get("Pod", pod))
        return any("Multi-Attach" in message for message in said)

    pod = start_database(lab, karpenter, "mute")
    lose_power(lab, "mute-old", pod)
    disk_node(lab, karpenter, "mute-new", "mute")
    wait_placed(lab, "mute-new", [pod])
    wait_until(waits_with_no_word_of_the_old_node, "the attach to fail")

    karpenter.terminate("mute-old")
    lab.api.delete("Pod", pod, grace=0)  # Its successor has only ever known the node as gone.
    wait_placed(lab, "mute-new", [pod])
    wait_until(waits_with_no_word_of_the_old_node, "the attach to fail again")
    assert "mute-old" in [each["spec"]["nodeName"] for each in lab.items("VolumeAttachment")]


def test_with_the_agent_the_dead_node_is_named_and_the_advice_frees_the_disk(
    lab, karpenter, attacher
):
    pod = start_database(lab, karpenter, "dead")
    label(lab, NODE_NAME, {"pool": "dead"})
    lose_power(lab, "dead-old", pod)
    advice = lab.wait_event(pod, "VolumeAttachedElsewhere", "node dead-old")
    assert "node.kubernetes.io/out-of-service" in advice
    edit_taints(lab, "dead-old", add=[taint("node.kubernetes.io/out-of-service", "NoExecute")])
    wait_writing(lab, NODE_NAME, [pod])
    assert lab.exec(pod, "cat /data/ledger").stdout == "committed\n"


def test_a_rolling_update_with_a_disk_is_told_its_old_pod_and_the_advice_ends_it(
    lab, karpenter, attacher
):
    def advice():
        said = from_a_laptop(lab, lab.kubeconfig, "explain", "pvc/rolled").stdout
        print(said)
        return "Waiting will not help" in said and said.splitlines()[0]

    lab.apply(*disk_volume("rolled", DISKS))
    pod = objects.pod("", claims={"/data": "rolled"}, nodeSelector={"pool": "rolled"})["spec"]
    template = {"metadata": {"labels": {"app": "rolled"}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": "rolled"}}, "template": template}
    lab.apply(objects.resource("Deployment", "rolled", "default", "apps/v1", spec=spec))
    disk_node(lab, karpenter, "rolled-old", "rolled")
    lab.kubectl("rollout", "status", "deployment/rolled")
    (old,) = placed(lab, "rolled-old")
    label(lab, NODE_NAME, {"pool": "rolled"})
    lab.kubectl("cordon", "rolled-old")
    lab.kubectl("rollout", "restart", "deployment/rolled")
    line = wait_until(advice, "the verdict", interval=1)
    assert f"pod default/{old} uses it on node rolled-old" in line
    lab.run("sh", "-c", line.split("`")[1])
    lab.kubectl("rollout", "status", "deployment/rolled")
    lab.kubectl("delete", "deployment/rolled")


def test_with_the_agent_a_node_that_has_gone_is_named_too(lab, karpenter, attacher):
    pod = start_database(lab, karpenter, "gone")
    label(lab, NODE_NAME, {"pool": "gone"})
    karpenter.terminate("gone-old")
    assert "has been deleted, wait" in lab.wait_event(pod, "VolumeAttachedElsewhere", "gone-old")
    assert placed(lab, NODE_NAME) == [pod]

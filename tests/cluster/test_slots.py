"""The agent's counts against the real scheduler's, and its cost to the API server.

Each case has a driver of its own, whose limit is the expected count plus one. The scheduler agrees
with the count exactly if it refuses a pod with two new volumes and takes a pod with one.
"""

import json
import time

import pytest

from hack.lab import objects
from hack.lab.agent import AgentProcess
from hack.lab.network import NODE_NAME
from hack.lab.options import Options
from hack.lab.tools import MINOR
from hack.lab.waiting import wait_until
from tests.support.disk_driver import attachment, handle_of

LAB = Options(
    node=False,
    minio=False,
    audit=True,
    controller_flags=(
        "--controllers=*,-node-lifecycle-controller,-persistentvolume-binder-controller",
    ),
)
EBS, GCE = "ebs.csi.aws.com", "pd.csi.storage.gke.io"
EXPECTED = {
    "shared.test": 2,
    "phases.test": 2,
    "ephemeral.test": 1,
    "inline.test": 0,
    "unbound.test": 2,
    "attachments.test": 2,
    "attachless.test": 1,
    EBS: 3,
    GCE: 1,
}
# Before 1.32 the scheduler overlooks an attachment with no pod, though its disk takes a slot.
SEEN = EXPECTED if MINOR >= 32 else EXPECTED | {"attachments.test": 1}
LIMITS = {driver: count + 1 for driver, count in SEEN.items()}
PINNED = {"kubernetes.io/hostname": NODE_NAME}


def bound(name, driver, handle="", **source):
    """A PV and its claim as the volume controller leaves them, without the wait for it."""
    pv, claim = objects.volume(name, driver, volumeHandle=handle or handle_of(name))
    if source:
        del pv["spec"]["csi"]
    pv["spec"] |= source | {"claimRef": {"namespace": "default", "name": name}}
    claim["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
    return pv, claim


def unbound(name, storage_class, **spec):
    spec = bound(name, "")[1]["spec"] | {"storageClassName": storage_class, "volumeName": ""} | spec
    return objects.resource("PersistentVolumeClaim", name, "default", spec=spec)


def storage(kind, name, **body):
    return objects.resource(kind, name, api="storage.k8s.io/v1", **body)


def pod(name, *claims, volumes=(), **spec):
    spec["volumes"] = [
        *({"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims),
        *volumes,
    ]
    container = {"name": "main", "image": "never-pulled"}
    return objects.resource("Pod", name, "default", spec={"containers": [container], **spec})


def placed(name, *claims, **spec):
    return pod(name, *claims, nodeName=NODE_NAME, **spec)


def set_pod_limit(lab, count):
    room = {"pods": str(count), "cpu": "4", "memory": "4Gi"}
    status = {"allocatable": room, "capacity": room}
    lab.patch("Node", NODE_NAME, {"status": status}, subresource="status")


def refusal(lab, name, text):
    def message():
        found = lab.get("Pod", name)
        assert not found["spec"].get("nodeName"), f"the scheduler took {name}"
        conditions = found["status"].get("conditions", [])
        if not any(text in condition.get("message", "") for condition in conditions):
            raise LookupError(conditions)
        return True

    wait_until(message, f"the scheduler to refuse {name}", ignore=LookupError)


def scheduled(lab, name):
    wait_until(lambda: lab.get("Pod", name)["spec"].get("nodeName"), f"{name} to be scheduled")


def explain(agent, *arguments):
    return json.loads(agent.cli("explain", *arguments, "-o", "json").stdout)


def populate(lab):
    node = objects.resource("Node", NODE_NAME)
    node["metadata"]["labels"] = PINNED
    drivers = [
        {"name": name, "nodeID": NODE_NAME, "allocatable": {"count": limit}}
        for name, limit in LIMITS.items()
    ]
    lab.apply(node, storage("CSINode", NODE_NAME, spec={"drivers": drivers}))
    lab.patch("Node", NODE_NAME, {"spec": {"taints": None}})
    set_pod_limit(lab, 110)
    for number, driver in enumerate(EXPECTED):
        lab.apply(*bound(f"a{number}", driver), *bound(f"b{number}", driver))

    lab.apply(*bound("one", "shared.test", "same"), *bound("two", "shared.test", "same"))
    lab.apply(*bound("three", "shared.test"))
    lab.apply(placed("first", "one", "three"), placed("second", "two", "three"))

    for name in ("succeeded", "failed", "terminating", "pending"):
        lab.apply(*bound(name, "phases.test"), placed(name, name))
    for phase in ("Succeeded", "Failed"):
        lab.patch("Pod", phase.lower(), {"status": {"phase": phase}}, subresource="status")
    lab.api.delete("Pod", "terminating", grace=3600)

    template = {"spec": bound("scratch-data", "")[1]["spec"]}
    generic = {"name": "data", "ephemeral": {"volumeClaimTemplate": template}}
    lab.apply(bound("scratch-data", "ephemeral.test")[0], placed("scratch", volumes=[generic]))
    wait_until(lambda: lab.get("PersistentVolumeClaim", "scratch-data"), "the pod's own claim")
    lab.apply(placed("inline", volumes=[{"name": "data", "csi": {"driver": "inline.test"}}]))

    lab.apply(*bound("used", "attachments.test"), *bound("stray", "attachments.test"))
    lab.apply(*(attachment(pv, "attachments.test") for pv in ("used", "stray", "pv-is-gone")))
    lab.apply(attachment("used", "attachments.test", "node2"), placed("attached", "used"))

    lab.apply(storage("CSIDriver", "attachless.test", spec={"attachRequired": False}))
    lab.apply(*bound("attachless", "attachless.test"), placed("attachless", "attachless"))

    lab.apply(*bound("old", "", awsElasticBlockStore={"volumeID": "aws://eu-west-1a/vol-01"}))
    lab.apply(*bound("new", EBS, "vol-01"), *bound("nfs", "", nfs={"server": "x", "path": "/"}))
    direct = [
        {"name": "ebs", "awsElasticBlockStore": {"volumeID": "vol-02"}},
        {"name": "gce", "gcePersistentDisk": {"pdName": "disk"}},
    ]
    lab.apply(placed("in-tree", "old", "new", "nfs", volumes=direct))


def add_claims_without_volumes(lab):
    lab.apply(storage("StorageClass", "later", provisioner="unbound.test"))
    lab.apply(unbound("waits", "later"), unbound("lost", "later", volumeName="no-such-pv"))
    lab.apply(unbound("classless", ""), unbound("misclassed", "no-such-class"))
    lab.apply(placed("early", "waits", "lost", "classless", "misclassed"), placed("also", "waits"))
    lab.apply(storage("StorageClass", "gp2", provisioner="kubernetes.io/aws-ebs"))
    lab.apply(unbound("gp2", "gp2"), placed("in-tree-class", "gp2", "no-such-claim"))


@pytest.fixture(scope="module")
def agent(lab):
    populate(lab)
    lab.apply(objects.resource("ServiceAccount", "agent", "default"))
    lab.kubectl(
        *("create", "clusterrolebinding", "agent"),
        *("--clusterrole=cluster-admin", "--serviceaccount=default:agent"),
    )
    lab.run("mkdir", "-p", "/var/lib/kubelet")
    flags = ("--no-s3", "--gate=observe", "--stuck-after=2s")
    with AgentProcess(lab, *flags, kubeconfig=lab.kubeconfig_for("agent")) as agent:
        agent.wait_ready()
        yield agent


def requests(lab):
    """The agent's, as (verb, resource, URI)."""
    return [
        (event["verb"], event["objectRef"]["resource"], event["requestURI"])
        for event in lab.control_plane.audit_events()
        if event["user"]["username"].endswith(":agent")
    ]


def test_an_idle_node_lists_only_its_own_and_asks_nothing_twice(lab, agent):
    wait_until(lambda: (agent.status()["inventory"] or {}).get("podsNotLookedUp") == 0)

    def reads():
        return [r for r in requests(lab) if r[1].startswith(("persistent", "volume", "storage"))]

    before = reads()
    for beat in range(12):  # Each change wakes the loop, for three times --stuck-after.
        lab.patch("Node", NODE_NAME, {"metadata": {"annotations": {"beat": str(beat)}}})
        time.sleep(0.5)
    assert before
    assert reads() == before
    wide = {(resource, uri) for verb, resource, uri in requests(lab) if verb in ("list", "watch")}
    assert {resource for resource, _ in wide} == {"nodes", "csinodes", "pods", "csidrivers"}
    assert all(f"%3D{NODE_NAME}" in uri for resource, uri in wide if resource != "csidrivers")


def test_volume_counts_are_the_schedulers(lab, agent):
    add_claims_without_volumes(lab)
    for number in range(len(EXPECTED)):
        lab.apply(pod(f"two-{number}", f"a{number}", f"b{number}", nodeSelector=PINNED))
    for number in range(len(EXPECTED)):
        refusal(lab, f"two-{number}", "exceed max volume count")

    waiting = {entry["pod"]: entry for entry in explain(agent)["pods"]}
    counted = {d["name"]: d["used"] for d in agent.status()["inventory"]["drivers"]}
    assert counted == EXPECTED
    for number, (driver, count) in enumerate(EXPECTED.items()):
        (obstacle,) = waiting[f"default/two-{number}"]["obstacles"]
        taken = f"{count} of {LIMITS[driver]}"
        assert f"2 more of driver {driver}'s volume slots, and {taken}" in obstacle
        lab.api.delete("Pod", f"two-{number}")
        lab.apply(pod(f"one-{number}", f"a{number}"))
    for number in range(len(EXPECTED)):
        scheduled(lab, f"one-{number}")


def test_a_volume_limit_is_reported_once_when_reached_and_once_when_passed(lab, agent):
    def messages(reason):
        found = lab.events(NODE_NAME, reason=reason)
        return [event["message"] for event in found if "inline.test" in event["message"]]

    wait_until(lambda: messages("VolumeLimitReached"))
    for name, count in (("over", 2), ("further", 3)):
        lab.apply(*bound(name, "inline.test"), placed(name, name))
        used = "csi_node_agent_volume_slots_used"
        wait_until(lambda: agent.metric(used, driver="inline.test") == count)  # noqa: B023
    (message,) = wait_until(lambda: messages("VolumeLimitExceeded"))
    assert "has 2 volumes here and a limit of 1" in message
    assert len(messages("VolumeLimitReached")) == 1


def test_the_pod_count_is_the_schedulers_and_explains_a_helper_pod(lab, agent):
    explain(agent)
    used = agent.status()["inventory"]["pods"]["used"]
    set_pod_limit(lab, used + 1)
    lab.patch("Node", NODE_NAME, {"spec": {"taints": [{"key": "fence", "effect": "NoSchedule"}]}})
    lab.apply(pod("last", tolerations=[{"key": "fence", "operator": "Exists"}]))
    scheduled(lab, "last")
    by_name = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [NODE_NAME]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [by_name]}}
    anywhere = [{"operator": "Exists"}]
    lab.apply(pod("helper", affinity={"nodeAffinity": required}, tolerations=anywhere), pod("free"))
    refusal(lab, "helper", "Too many pods")
    refusal(lab, "free", "untolerated taint")
    wait_until(lambda: lab.events(NODE_NAME, reason="PodSlotsFull"))

    (helper,) = explain(agent)["pods"]
    (obstacle,) = helper["obstacles"]
    assert f"no free pod slot: {used + 1} of {used + 1}" in obstacle
    text = " ".join(agent.cli("explain", "default/free").stdout.split())
    assert "does not tolerate taint fence:NoSchedule" in text
    missing = agent.cli("explain", "default/nobody", check=False)
    assert missing.returncode == 1
    assert missing.stderr == "csi-node-agent: there is no pod default/nobody\n"


def test_a_new_empty_node_tells_the_pod_that_has_too_many_volumes(lab, agent):
    name, driver, fence = "launched", "buckets.test", {"key": "pool", "effect": "NoSchedule"}
    claims = [f"bucket-{number}" for number in range(3)]
    for claim in claims:
        pv, bound_claim = bound(claim, driver)
        pv["spec"]["csi"]["volumeAttributes"] = {"bucketName": claim}
        lab.apply(pv, bound_claim)
    entry = {"name": driver, "nodeID": name, "allocatable": {"count": 2}}
    node = objects.resource("Node", name)
    node["metadata"]["labels"] = pool = {"pool": name}
    lab.apply(node, storage("CSINode", name, spec={"drivers": [entry]}))
    lab.patch("Node", name, {"spec": {"taints": [fence]}})
    status = {"allocatable": {"pods": "9"}, "conditions": [{"type": "Ready", "status": "True"}]}
    lab.patch("Node", name, {"status": status}, subresource="status")
    lab.apply(pod("greedy", *claims, nodeSelector=pool, tolerations=[fence]))
    refusal(lab, "greedy", "exceed max volume count")

    lab.run("mkdir", "/var/lib/kubelet/second")
    flags = ["--kubelet-dir=/var/lib/kubelet/second", "--control-socket=/run/second.sock"]
    flags += [f"--s3-driver-name={driver}", "--gate=observe", "--stuck-after=1s"]
    with AgentProcess(lab, *flags, node=name, port=9808, env={"AWS_EC2_METADATA_DISABLED": "true"}):
        told = lab.wait_event("greedy", "TooManyVolumes")
    advice = f"is 2: it has 3 volumes of driver {driver}. Raise s3.maxVolumes"
    assert advice in told
    (obstacle,) = explain(agent, "default/greedy", f"--kubeconfig={lab.kubeconfig}")["obstacles"]
    assert advice in obstacle


def test_a_stalled_drain_lists_attachments_once(lab, agent):
    def lists():
        return sum(request[:2] == ("list", "volumeattachments") for request in requests(lab))

    before = lists()
    lab.apply(*bound("hidden", "late.test"), attachment("hidden", "late.test"))
    taint = {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}
    lab.patch("Node", NODE_NAME, {"spec": {"taints": [taint]}})
    wait_until(lambda: "hidden" in [v["volume"] for v in agent.status()["drain"]["volumes"]])
    assert "drain=cluster-autoscaler" in agent.cli("status", "-o", "line").stdout
    wait_until(lambda: agent.status()["drain"]["seconds"] >= 8, interval=1)
    assert lists() == before + 1


def test_a_node_that_is_gone_counts_as_draining(lab, agent):
    lab.delete("Node", NODE_NAME)
    wait_until(lambda: agent.status()["drain"]["by"] == "node-deletion")
    assert "The node is draining: node-deletion" in agent.cli("explain").stdout
    assert "loop pass failed" not in agent.logs()

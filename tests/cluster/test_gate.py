"""The gate against a real API server, through a proxy that races, lies and refuses."""

import json
import sys
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from kubernetes.config import incluster_config

from agent.kube import client
from hack.lab import objects
from hack.lab.agent import CHART
from hack.lab.api import Api, ApiError
from hack.lab.api_proxy import Refusal
from hack.lab.gated_node import KEY, GatedNode, entry, taint
from hack.lab.network import NODE_IP
from hack.lab.options import Options
from hack.lab.tools import MINOR
from hack.lab.waiting import wait_until
from tests.support.driver_charts import CEPH, EBS, EFS, EVERY_TAINT, LINUX, TOLERANT

CAN_TAINT = MINOR >= 32
POLICY_API = f"admissionregistration.k8s.io/{'v1beta1' if MINOR >= 34 else 'v1alpha1'}"
LAB = Options(
    node=False,
    minio=False,
    feature_gates={"ServiceAccountTokenNodeBinding": True}
    | ({"MutatingAdmissionPolicy": True} if CAN_TAINT else {}),
    apiserver_flags=(f"--runtime-config={POLICY_API}=true",),
)
needs_mutation = pytest.mark.skipif(not CAN_TAINT, reason="taintNewNodes needs Kubernetes 1.32")
DISK = "disk.test"
OFTEN = "--gate-resync=200ms"
CILIUM = taint("node.cilium.io/agent-not-ready")


@pytest.fixture
def node(lab, tmp_path):
    with GatedNode(lab, tmp_path) as node:
        yield node


def start_with_working_driver(node, *flags):
    plugin = node.plugin(DISK, limit=25)
    node.set_entries(entry(DISK, 25))
    node.start_agent(f"--driver={DISK}", *flags).wait_ready()
    wait_until(lambda: node.condition().get("status") == "True", "the condition", interval=0.05)
    return plugin


def test_three_lost_races_lose_nobodys_change(node):
    stamped = taint("node.kubernetes.io/not-ready", "NoExecute", timeAdded="2025-01-02T03:04:05Z")
    theirs = [taint(f"{name}.csi.aws.com/agent-not-ready") for name in ("ebs", "efs", "fsx")]
    node.set_taints(*theirs, taint(), stamped)

    def race(request):
        if request.patches_taints and theirs:
            theirs.pop(0)
            node.set_taints(*theirs, taint(), stamped)

    node.proxy.before = race
    start_with_working_driver(node, "--gate-debounce=1h")
    node.wait_taints(stamped)
    assert [patch.status for patch in node.proxy.taint_patches()] == [422, 422, 422, 200]
    assert node.agent.metric("csi_node_agent_gate_patch_conflicts_total") == 3
    assert not {"WARNING", "ERROR"} & set(node.agent.logs().split())


@pytest.mark.parametrize("lie", ["replays-a-stale-node", "goes-silent", "ends-with-410"])
def test_a_lying_watch_costs_no_second_patch(node, lie):
    stale = []

    def rewrite(event):
        if lie == "goes-silent":
            return []
        if lie == "ends-with-410":
            return [{"type": "ERROR", "object": {"code": 410, "message": "too old"}}]
        if event["object"]["spec"].get("taints"):
            stale.append(event)
        return stale[:1] if event["object"]["kind"] == "Node" else []

    node.proxy.rewrite = rewrite
    node.plugin(DISK)
    node.start_agent(f"--driver={DISK}", OFTEN).wait_ready()
    node.set_taints(taint())
    node.set_entries(entry(DISK))
    node.wait_taints()
    node.annotate("example.com/unrelated", "change")
    node.wait_resyncs()
    assert len(node.proxy.taint_patches()) == 1
    assert node.agent.logs().count("removed taint") == 1
    assert node.status()["gate"]["tainted"] is False


def test_a_taint_that_comes_late_or_comes_back_goes_each_time(node):
    start_with_working_driver(node)
    assert not node.proxy.taint_patches()
    for _ in range(3):
        node.set_taints(taint(), CILIUM, taint(effect="NoExecute"))
        node.wait_taints(CILIUM)
    assert len(node.proxy.taint_patches()) == 3


def test_the_node_is_held_until_csinode_has_the_count(node):
    node.set_taints(taint())
    node.plugin(DISK, limit=25)
    node.start_agent(f"--driver={DISK}", "--gate-resync=1h")
    node.wait_finding("DriverNotRegistered", DISK)
    node.set_entries(entry(DISK))
    assert "limit of 25" in node.wait_finding("VolumeLimitMissing", DISK)
    node.set_entries()
    node.wait_finding("DriverNotRegistered", DISK)
    wait_until(lambda: node.condition().get("status") == "False", "the condition")
    assert node.taints() == [taint()]

    already = len(node.proxy.requests)
    node.set_entries(entry(DISK, 25))
    node.wait_taints()
    assert DISK in node.wait_event("TaintRemoved")
    assert DISK in node.wait_event("StorageReady")
    [patch] = node.proxy.taint_patches()
    before = node.proxy.requests[already : node.proxy.requests.index(patch)]
    assert ("GET", patch.path) in [(request.verb, request.path) for request in before]


def test_the_csinode_of_an_earlier_node_with_this_name_does_not_count(lab, node):
    def owned_by(uid):
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": uid}
        lab.patch("CSINode", node.name, {"metadata": {"ownerReferences": [owner]}})

    node.plugin(DISK, limit=25)
    node.set_entries(entry(DISK, 25))
    # The garbage collector would delete it at once, where a busy one takes a while.
    lab.patch("CSINode", node.name, {"metadata": {"finalizers": ["example.com/slow"]}})
    owned_by("an-earlier-uid")
    node.set_taints(taint())
    node.start_agent(f"--driver={DISK}", OFTEN)
    node.wait_finding("DriverNotRegistered", DISK, "earlier Node")
    assert node.taints() == [taint()]
    owned_by(node.read()["metadata"]["uid"])
    node.wait_taints()


def test_a_node_that_is_made_again_during_the_patch_keeps_its_taint(lab, node):
    def remake(request):
        if request.patches_taints and not remade:
            remade.append(lab.api.delete("CSINode", node.name))
            lab.api.delete("Node", node.name)
            lab.apply(objects.resource("Node", node.name))
            node.set_taints(taint())

    remade = []
    start_with_working_driver(node, OFTEN)
    node.proxy.before = remake
    node.set_taints(taint())
    wait_until(lambda: [patch for patch in node.proxy.taint_patches() if patch.status], "a patch")
    assert node.proxy.taint_patches()[0].status == 422


def test_each_broken_driver_is_named_and_delays_no_other(node):
    node.plugin("hangs.test", hang=["GetPluginInfo"])
    node.plugin("dead.test").stop()
    node.plugin("mixed-up.test", answers_as="other.test")
    node.plugin("negative.test", limit=-1)
    node.plugin("good.test")
    expected = {
        "hangs.test": ("DriverNotAnswering", "GetPluginInfo"),
        "dead.test": ("DriverNotAnswering", "connection refused"),
        "mixed-up.test": ("DriverNameMismatch", "'other.test'"),
        "negative.test": ("DriverInfoInvalid", "limit of -1"),
        "absent.test": ("DriverSocketMissing", f"toleration {{key: {KEY}, operator: Exists}}"),
    }
    names = [*expected, "good.test"]
    held = [taint(), taint("dead.test/agent-not-ready")]
    node.set_taints(*held, taint("good.test/agent-not-ready"))
    node.set_entries(*map(entry, [*names, "extra.test"]))
    agent = node.start_agent(*(f"--driver={name}" for name in names))
    node.wait_taints(*held)
    for name, (reason, text) in expected.items():
        node.wait_finding(reason, name, text)
        assert agent.metric("csi_node_agent_driver_ready", driver=name) == 0
    assert "absent.test" in node.wait_event("DriverSocketMissing")
    assert "--driver extra.test" in node.wait_event("DriverNotRequired")
    assert agent.logs().count("is not required") == 1
    assert agent.http("/livez")[0] == agent.http("/readyz")[0] == 200

    node.annotate("csi-node-agent/gate", "open")
    node.wait_taints(held[1])
    wait_until(lambda: node.status()["gate"]["driverTaints"] == [held[1]["key"]])
    node.wait_finding("DriverNotAnswering", "dead.test", "Taint dead.test/agent-not-ready stays")


def test_a_limit_that_drifts_is_reported_and_holds_nothing(node):
    plugin = start_with_working_driver(node, "--driver-info-interval=200ms")
    plugin.set(limit=24)
    assert "24, but the scheduler uses CSINode's: 25" in node.wait_finding("VolumeLimitDrift")
    node.set_taints(taint())
    node.wait_taints()


def test_continuous_mode_follows_an_outage_of_the_driver_but_not_a_blip(node):
    plugin = start_with_working_driver(node, "--gate=continuous", "--gate-debounce=1h", OFTEN)
    plugin.set(ready=False)
    wait_until(lambda: node.status()["gate"]["reason"] == "DriverUnhealthy", "a failed probe")
    node.wait_resyncs()
    assert (node.taints(), node.condition()["status"]) == ([], "True")

    node.set_entries()
    node.wait_taints(taint())
    assert DISK in node.wait_event("StorageNotReady")
    plugin.set(ready=True)
    node.set_entries(entry(DISK, 25))
    wait_until(lambda: node.status()["gate"]["reason"] == "DriverRecovering", "the recovery")
    node.wait_resyncs()
    assert node.taints() == [taint()]

    node.agent.process.stop()
    node.start_agent(f"--driver={DISK}", "--gate=continuous", "--gate-debounce=500ms")
    node.wait_taints()
    plugin.stop()
    node.wait_taints(taint())
    plugin.start()
    node.wait_taints()
    # Adding a taint can lose a race with the agent's own heartbeat.
    assert sum(patch.status != 409 for patch in node.proxy.taint_patches()) == 4


def test_neither_an_api_outage_nor_a_restart_taints_the_node(node):
    start_with_working_driver(node, "--gate=continuous", "--gate-debounce=10s", OFTEN)
    since = node.condition()["lastTransitionTime"]
    node.proxy.before = lambda request: Refusal(0)
    node.wait_resyncs(1)
    node.agent.process.restart()
    node.agent.wait_ready("/livez")
    wait_until(lambda: "watch failed" in node.agent.logs(), "the agent to miss the API server")
    node.proxy.before = lambda request: None
    node.agent.wait_ready()
    node.wait_resyncs()
    assert not node.proxy.taint_patches()
    assert node.condition()["lastTransitionTime"] == since


def test_observe_mode_changes_no_taint(node):
    taints = [taint(), taint(f"{DISK}/agent-not-ready")]
    node.set_taints(*taints)
    start_with_working_driver(node, "--gate=observe", OFTEN)
    node.wait_resyncs()
    assert node.taints() == taints
    assert "observe" in node.status()["gate"]["message"]


def test_the_gate_outlasts_refusals_and_names_a_missing_permission_once(node):
    denied = Refusal(403, 'User "agent" cannot patch resource "nodes" in API group ""')
    refusals = [Refusal(0), Refusal(429, retry_after=1), denied, denied]
    node.proxy.before = lambda r: refusals.pop(0) if r.patches_taints and refusals else None
    node.set_taints(taint())
    start_with_working_driver(node)
    node.wait_taints()
    patches = node.proxy.taint_patches()
    assert [patch.status for patch in patches] == [0, 429, 403, 403, 200]
    assert patches[2].time - patches[1].time >= 1
    assert node.agent.logs().count("cannot patch resource") == 1
    assert node.agent.logs().count("WARNING finding reason=TaintUpdateFailed") == 1


def daemonset_reads(node):
    return [request.path for request in node.proxy.requests if "/daemonsets" in request.path]


def waiting_for(node):
    return {each["name"] for each in node.status()["gate"]["waitingFor"]}


def test_every_driver_that_is_meant_for_the_node_is_waited_for_with_no_list(node):
    charts = [*TOLERANT, CEPH]
    for chart in charts:
        node.daemonset(chart.daemonset(node.kubelet_dir, tolerations=EVERY_TAINT))
    windows = EBS.daemonset("/windows", nodeSelector={"kubernetes.io/os": "windows"})
    windows["metadata"]["name"] += "-windows"
    node.daemonset(windows)
    node.label(LINUX)
    node.set_taints(taint())
    node.start_agent()
    said = wait_until(lambda: "ebs" in (text := node.condition().get("message", "")) and text)
    assert f"{EBS.driver} is not ready: DaemonSet kube-system/{EBS.name} is meant" in said
    for count, chart in enumerate(charts):
        awaited = {each.folder or each.driver for each in charts[count:]}
        wait_until(lambda names=awaited: waiting_for(node) == names, awaited, interval=0.05)
        assert node.taints() == [taint()]
        node.plugin(chart.driver, Path(chart.socket(node.kubelet_dir))).start_registrar()
        node.set_entries(*(entry(each.driver, 25) for each in charts[: count + 1]))
    node.wait_taints()
    assert node.status()["gate"]["found"] == sorted(chart.driver for chart in charts)
    assert daemonset_reads(node).count("/apis/apps/v1/daemonsets") == 1
    assert "is not required" not in node.agent.logs()


def test_a_found_driver_that_is_broken_holds_the_node_only_until_the_time_out(node):
    node.daemonset(EBS.daemonset())
    node.label(LINUX)
    node.set_taints(taint())
    node.start_agent("--discover-timeout=2s")
    assert EBS.driver in node.wait_event("DriverWaitTimedOut")
    node.wait_taints()


def test_a_driver_that_cannot_start_under_the_taint_or_is_meant_elsewhere_is_not_awaited(node):
    for chart in (CEPH, EFS):
        node.daemonset(chart.daemonset())
    node.label(LINUX)
    node.set_taints(taint())
    node.start_agent("--discover-timeout=1h")
    node.wait_finding("DriverLacksToleration", CEPH.driver, f"{{key: {KEY}, operator: Exists}}")
    assert (waiting_for(node), node.taints()) == ({EFS.driver}, [taint()])
    node.label({"eks.amazonaws.com/compute-type": "hybrid"})
    node.wait_taints()


@pytest.mark.parametrize("case", ["open-node", "turned-off", "forbidden"])
def test_a_node_that_need_not_or_may_not_list_daemonsets_is_not_held(node, case):
    denied = Refusal(403, 'User "agent" cannot list that')
    if case == "forbidden":
        node.proxy.before = lambda r: denied if r.path.endswith(("nsets", "csidrivers")) else None
    node.daemonset(EBS.daemonset())
    node.label(LINUX)
    node.set_taints(*[taint()] * (case != "open-node"))
    start_with_working_driver(node, OFTEN, *["--no-discover"] * (case == "turned-off"))
    node.wait_taints()
    node.wait_resyncs()
    assert bool(daemonset_reads(node)) == (case == "forbidden")
    if case == "forbidden":
        node.wait_finding("DriverDiscoveryFailed")


@pytest.mark.parametrize("way_out", ["csidriver", "attacher"])
def test_a_driver_with_no_csidriver_holds_the_node_unless_it_has_an_attacher(lab, node, way_out):
    node.plugin(name := f"{way_out}.test")
    lab.delete("CSIDriver", name)
    node.set_entries(entry(name))
    node.set_taints(taint())
    node.start_agent(f"--driver={name}")
    node.wait_finding("CSIDriverMissing", name, f"the CSIDriver object {name} does not exist")
    wait_until(lambda: node.condition().get("reason") == "CSIDriverMissing", "the condition")
    assert node.taints() == [taint()]
    if way_out == "csidriver":
        lab.apply(objects.csi_driver(name))
    else:
        node.agent.process.stop()
        spec = {"attacher": name, "nodeName": "other", "source": {"persistentVolumeName": "data"}}
        lab.apply(objects.resource("VolumeAttachment", name, api="storage.k8s.io/v1", spec=spec))
        lab.patch("VolumeAttachment", name, {"status": {"attached": True}}, subresource="status")
        node.start_agent(f"--driver={name}")
    node.wait_taints()


def test_a_listed_drivers_restart_closes_the_node_at_its_first_sign_and_not_for_ever(node):
    plugin = start_with_working_driver(node, "--discover-timeout=4s")
    plugin.start_registrar()
    node.set_entries(entry(DISK, 25), entry("other.test"))
    wait_until(lambda: node.status()["gate"]["notRequired"], "a pass that has seen the socket")
    plugin.stop()  # CSINode keeps the entry, so only the socket shows it.
    assert "restarting" in node.wait_event("TaintAdded")
    node.wait_finding("DriverWaitTimedOut", DISK)
    node.wait_taints()
    assert not daemonset_reads(node)


def test_the_next_agent_lifts_a_restarts_taint_although_a_listed_driver_stays_down(node):
    plugin = start_with_working_driver(node)
    plugin.stop()
    node.set_entries()
    assert "restarting" in node.wait_event("TaintAdded")
    node.agent.process.stop()
    assert node.taints()
    node.start_agent(f"--driver={DISK}", "--discover-timeout=1s")
    node.wait_taints()


def test_start_jitter_holds_back_the_first_lists_and_no_more(node):
    node.set_taints(taint())
    agent = node.start_agent("--start-jitter=720h")
    wait_until(lambda: "[+]started ok" in agent.http("/readyz?verbose")[1])
    assert "[-]api failed" in agent.http("/readyz?verbose")[1]
    assert not [request for request in node.proxy.requests if request.path.endswith("/pods")]
    agent.process.stop()
    node.start_agent("--start-jitter=1s")
    node.wait_taints()


def test_a_rotated_token_is_picked_up(lab, monkeypatch, tmp_path):
    def rotate_to(account):
        lab.apply(objects.resource("ServiceAccount", account, "default"))
        token.write_text(lab.kubectl("create", "token", account).strip())

    def user():
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        return api.create(path, {})["status"]["userInfo"]["username"].rpartition(":")[2]

    token = tmp_path / "token"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", NODE_IP)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", f"{lab.machine.folder}/ca.crt")
    # The client trusts a token for a minute. Here that minute takes no time.
    instant = SimpleNamespace(datetime=datetime, timedelta=lambda **_: timedelta())
    monkeypatch.setattr(incluster_config, "datetime", instant)
    rotate_to("before")
    api = client.Api(None)
    assert user() == "before"
    rotate_to("after")
    assert user() == "after"


def test_cleanup_waits_for_a_pod_that_kubelet_has_not_unpublished(lab, node):
    node.set_taints(taint(), CILIUM)
    lab.apply(objects.pod("unmounted", nodeName=node.name))
    uid = lab.get("Pod", "unmounted")["metadata"]["uid"]
    record = node.kubelet_dir / f"pods/{uid}/volumes/kubernetes.io~csi/data/vol_data.json"
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps({"driverName": objects.S3_DRIVER, "volumeHandle": "data"}))
    folder = node.kubelet_dir / "plugins" / objects.S3_DRIVER
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "agent", "cleanup", f"--kubeconfig={lab.kubeconfig}"]
    command += [f"--node-name={node.name}", f"--kubelet-dir={node.kubelet_dir}"]

    refusal = lab.run(*command, check=False)
    assert (refusal.returncode, "default/unmounted" in refusal.stderr) == (1, True)
    assert (node.taints(), folder.exists()) == ([taint(), CILIUM], True)
    lab.api.delete("Pod", "unmounted", grace=0)  # Its record stays, as an orphan's does.
    lab.run(*command)
    assert (node.taints(), folder.exists()) == ([CILIUM], False)


POOL_KEY = "startup-taint.cluster-autoscaler.kubernetes.io/storage"


@pytest.fixture(scope="module")
def releases(lab):
    """Two releases of the chart. With no kubelet here, their pods never start."""
    pools = {
        "pool-a": {"gate": {"taintKey": POOL_KEY, "drivers": [f"{DISK}=/run/disk.sock"]}},
        "pool-b": {},
        "pool-ebs": {"gate": {"drivers": ["ebs.csi.aws.com"]}},
    }
    for name, values in pools.items():
        values |= {"s3": {"enabled": False}, "nodeSelector": {"pool": name}}
        values |= {"admissionPolicy": {"taintNewNodes": CAN_TAINT}, "repair": {"mode": "on"}}
        lab.helm("install", name, CHART, "-n", "kube-system", "-f", "-", input=json.dumps(values))
    if CAN_TAINT:
        wait_until(lambda: KEY in taints_at_creation(lab, pool="pool-ebs"), "the policies to load")


def taints_at_creation(lab, *taints, **labels):
    node = objects.resource("Node", "new", spec={"taints": list(taints)})
    node["metadata"]["labels"] = {"kubernetes.io/os": "linux", **labels}
    made = lab.api.request("POST", "/api/v1/nodes", params={"dryRun": "All"}, json=node).json()
    keys = [taint["key"] for taint in made["spec"].get("taints", [])]
    return [key for key in keys if key != "node.kubernetes.io/not-ready"]


def agents_kubeconfig(lab, node):
    """The token of pool-a's agent, which names its node as a pod's token does."""
    path = "/api/v1/namespaces/kube-system/serviceaccounts/pool-a-csi-node-agent/token"
    bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": node.name}}
    token = lab.api.request("POST", path, json={"spec": bound}).json()["status"]["token"]
    return lab.control_plane.write_kubeconfig(node.name, token)


@needs_mutation
def test_new_nodes_get_the_taint_of_the_release_that_will_run_there(lab, releases):
    fargate = {"eks.amazonaws.com/compute-type": "fargate"}
    assert taints_at_creation(lab, pool="pool-a") == [POOL_KEY]
    assert taints_at_creation(lab, CILIUM, pool="pool-b") == [CILIUM["key"], KEY]
    assert taints_at_creation(lab, taint(), pool="pool-b") == [KEY]
    assert taints_at_creation(lab, pool="neither") == []
    assert taints_at_creation(lab, pool="pool-a", **fargate) == []
    assert taints_at_creation(lab, pool="pool-a", **{"kubernetes.io/os": "windows"}) == []


@needs_mutation
def test_a_hybrid_node_is_not_held_for_the_ebs_driver_which_never_runs_there(lab, releases):
    hybrid = {"eks.amazonaws.com/compute-type": "hybrid"}
    assert taints_at_creation(lab, pool="pool-ebs", **hybrid) == []
    assert taints_at_creation(lab, pool="pool-b", **hybrid) == [KEY]


def test_the_policy_refuses_everything_but_the_agents_own_taints_and_condition(lab, releases, node):
    ready = {"type": "Ready", "status": "True"}
    node.set_taints(CILIUM, taint(POOL_KEY))
    node.annotate("example.com/owner", "someone")
    lab.patch("Node", node.name, {"status": {"conditions": [ready]}}, subresource="status")
    lab.apply(objects.resource("Node", "neighbour"))
    api = Api(agents_kubeconfig(lab, node))

    def refusal(change, subresource="", name=node.name):
        try:
            api.request(
                "PATCH",
                f"/api/v1/nodes/{name}/{subresource}".rstrip("/"),
                params={"dryRun": "All"},
                headers={"Content-Type": "application/merge-patch+json"},
                json=change,
            )
        except ApiError as error:
            return str(error)
        return ""

    def taints(*taints):
        return {"spec": {"taints": list(taints)}}

    wait_until(lambda: refusal(taints()), "the policy to load")
    storage = {"type": "StorageReady", "status": "True"}
    assert refusal(taints(CILIUM)) == ""
    assert refusal({"status": {"conditions": [storage, ready]}}, "status") == ""
    assert "only the Node that its pod runs on" in refusal(taints(), name="neighbour")
    assert "only these taints" in refusal(taints(taint(POOL_KEY)))
    assert "only these taints" in refusal(taints(CILIUM, taint(KEY)))
    assert "only as NoSchedule" in refusal(taints(CILIUM, taint(POOL_KEY, "NoExecute")))
    assert "add only its own" in refusal(taints(CILIUM, taint(f"{DISK}/agent-not-ready")))
    assert "StorageReady" in refusal({"status": {"conditions": [storage]}}, "status")
    assert "Node's spec" in refusal({"spec": {"unschedulable": True}})
    assert "Node's status" in refusal({"status": {"capacity": {"pods": "500"}}}, "status")
    for subresource in ("", "status"):
        for change in (
            {"labels": {"pool": "pool-b"}},
            {"annotations": {"example.com/owner": "me"}},
            {"annotations": None},
            {"finalizers": ["example.com/stay"]},
        ):
            assert "Node's metadata" in refusal({"metadata": change}, subresource), change


def test_new_nodes_are_not_tainted_for_an_agent_that_might_not_tolerate_them(lab):
    values = {"admissionPolicy": {"taintNewNodes": True}, "tolerations": []}
    result = lab.run("helm", "template", CHART, "-f", "-", input=json.dumps(values), check=False)
    assert (result.returncode, "held for ever" in result.stderr) == (1, True)


def test_the_policy_confines_repair_to_the_agents_own_node(lab, releases, node):
    for name in (node.name, "neighbour"):
        spec = {"attacher": DISK, "nodeName": name, "source": {"persistentVolumeName": "data"}}
        lab.apply(objects.resource("VolumeAttachment", name, api="storage.k8s.io/v1", spec=spec))
    api = Api(agents_kubeconfig(lab, node))
    with pytest.raises(ApiError, match="only the VolumeAttachments of the Node"):
        api.delete("VolumeAttachment", "neighbour")
    api.delete("VolumeAttachment", node.name)
    assert not lab.get("VolumeAttachment", node.name)


def test_the_agent_works_within_the_policy_under_the_autoscalers_key(lab, releases, node):
    node.set_taints(taint(POOL_KEY), CILIUM, taint(f"{DISK}/agent-not-ready"))
    kubeconfig = f"--kubeconfig={agents_kubeconfig(lab, node)}"
    start_with_working_driver(node, f"--taint-key={POOL_KEY}", "--gate=continuous", kubeconfig)
    node.wait_taints(CILIUM)
    node.set_entries()
    node.wait_taints(CILIUM, taint(POOL_KEY))
    assert "ERROR" not in node.agent.logs()

"""SQLite on a staged claim that moves between two nodes, and files that a node takes with it."""

import json
import signal
import sqlite3
from contextlib import closing, contextmanager

import pytest

from agent.s3.staged.autoscalers import KEYS, SET_BY_AGENT
from agent.s3.staged.succession import OUT_OF_SERVICE
from hack.lab import images, objects
from hack.lab.api import Api, ApiError
from hack.lab.network import NODE_NAME
from hack.lab.options import QUICK_RESTARTS, Options
from hack.lab.waiting import wait_until
from tests.support.laptop import from_a_laptop

OTHER = "node2"
LAB = Options(workers=1, **QUICK_RESTARTS)
ROWS = 200
# It adds its rows, says how many it found, and keeps the database open until it is told to end.
SERVICE = f"""exec python3 -uc '
import signal, socket, sqlite3
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
db = sqlite3.connect("/data/shop.db")
db.execute("create table if not exists orders(pod, n, padding)")
found = db.execute("select count(*) from orders").fetchone()[0]
with db:
    rows = [(socket.gethostname(), n, str(n) * 100) for n in range({ROWS})]
    db.executemany("insert into orders values(?, ?, ?)", rows)
print("found", found)
signal.sigwait([signal.SIGTERM])
db.close()
'"""


@pytest.fixture(autouse=True)
def no_lease_is_left(lab, agent):
    yield
    lab.kubectl("delete", "deployments", "--all")
    wait_until(lambda: not lab.items("Pod") and not lab.items("Lease"), "pods and Leases to go")


def claim(lab, name, access="ReadWriteOnce", **rest):
    bucket, staged = lab.minio.bucket(), {"writeMode": "staged"}
    endpoint = lab.minio.endpoint
    lab.apply(*objects.s3_volume(name, bucket, endpoint, attributes=staged, access=access, **rest))
    return bucket


def deploy(lab, agent, name, prefer, strategy="Recreate"):
    """A Deployment of the service. Its pods go to the node `prefer` while they can."""
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [prefer]}]}
    wish = [{"weight": 100, "preference": term}]
    pod = objects.pod(
        name,
        SERVICE,
        claims={"/data": name},
        container={"image": str(images.agent(agent.backend))},
        affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}},
        terminationGracePeriodSeconds=120,
    )
    labels = {"app": name}
    spec = {
        "selector": {"matchLabels": labels},
        "strategy": {"type": strategy},
        "template": {"metadata": {"labels": labels}, "spec": pod["spec"]},
    }
    lab.apply(objects.resource("Deployment", name, "default", api="apps/v1", spec=spec))


def next_pod(lab, name, *earlier):
    def find():
        names = (pod["metadata"]["name"] for pod in lab.items("Pod", labels=f"app={name}"))
        return next((each for each in names if each not in earlier), None)

    return wait_until(find, f"a new pod of {name}")


def rows_found_by(lab, pod, node):
    said = wait_until(lambda: lab.logs(pod), f"{pod} to write", ignore=ApiError, timeout=180)
    assert lab.get("Pod", pod)["spec"]["nodeName"] == node
    return int(said.removeprefix("found "))


def assert_has_every_row(lab, bucket, name, *pods):
    lab.kubectl("delete", "deployment", name)
    wait_until(lambda: not lab.items("Pod", labels=f"app={name}"), "the last pod to go")
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(lab.minio.get(bucket, "shop.db"))
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        stored = db.execute("select * from orders order by rowid").fetchall()
    assert stored == [(pod, n, str(n) * 100) for pod in pods for n in range(ROWS)]


def holders(lab, purpose="exclusive"):
    leases = lab.items("Lease", labels=f"csi-node-agent/lease={purpose}")
    return {
        each["metadata"]["ownerReferences"][0]["name"]: each["spec"]["holderIdentity"]
        for each in leases
    }


def annotations(lab, node):
    present = lab.get("Node", node)["metadata"]["annotations"]
    return {key: present[key] for key in (*KEYS, SET_BY_AGENT) if key in present}


def attention(lab):
    answer = from_a_laptop(lab, lab.kubeconfig, "status", "--all-nodes", "-o", "json", check=False)
    rows = json.loads(answer.stdout)["attention"]
    return {(row["node"], row["reason"]): [v["claim"] for v in row["volumes"]] for row in rows}


@contextmanager
def paused(process):
    process.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.signal(signal.SIGCONT)


def crash_agent(lab, agent):
    """Kill the first node's agent, and wait for the next."""
    [pod] = [p for p in lab.pods_on(NODE_NAME) if p["metadata"]["namespace"] == agent.namespace]
    name, before = pod["metadata"]["name"], pod["status"]["containerStatuses"][0]["restartCount"]
    lab.run("kill", "-KILL", str(lab.container_pid(name, agent.namespace)))

    def is_back():
        [status] = lab.get("Pod", name, agent.namespace)["status"]["containerStatuses"]
        return status["restartCount"] > before and status["ready"]

    wait_until(is_back, "the next agent")


def test_a_drained_database_has_every_row_though_the_store_pauses_and_the_agent_crashes(lab, agent):
    buckets = {"once": claim(lab, "once"), "one-pod": claim(lab, "one-pod", "ReadWriteOncePod")}
    for name in buckets:
        deploy(lab, agent, name, NODE_NAME)
    old = {name: next_pod(lab, name) for name in buckets}
    assert [rows_found_by(lab, pod, NODE_NAME) for pod in old.values()] == [0, 0]
    operators = {KEYS[1]: "true"}
    lab.patch("Node", NODE_NAME, {"metadata": {"annotations": operators}})

    with paused(lab.minio.process):
        drain = lab.spawn(
            "kubectl", "drain", NODE_NAME, "--ignore-daemonsets", "--delete-emptydir-data"
        )
        new = {name: next_pod(lab, name, old[name]) for name in buckets}
        lab.wait_event(new["once"], "FailedMount", f"node {NODE_NAME} has it")
        for name in buckets:
            lab.wait_event(name, "UploadsPending", f"Node {NODE_NAME} has files of this claim")
        wait_until(lambda: SET_BY_AGENT in annotations(lab, NODE_NAME), "the annotation")
        crash_agent(lab, agent)
        wanted = dict.fromkeys(KEYS, "true") | {SET_BY_AGENT: KEYS[0]}
        assert annotations(lab, NODE_NAME) == wanted
        assert holders(lab) == holders(lab, "late-files") == dict.fromkeys(buckets, NODE_NAME)
        assert {lab.get("Pod", pod)["status"]["phase"] for pod in new.values()} == {"Pending"}

    assert drain.wait(180) == 0
    assert [rows_found_by(lab, pod, OTHER) for pod in new.values()] == [ROWS, ROWS]
    wait_until(lambda: annotations(lab, NODE_NAME) == operators, "only the operator's annotation")
    lab.wait_event("once", "UploadsCaughtUp")
    lab.kubectl("uncordon", NODE_NAME)
    for name, bucket in buckets.items():
        assert_has_every_row(lab, bucket, name, old[name], new[name])


def test_a_rolling_update_waits_through_an_api_outage_and_is_told_of_recreate(lab, agent):
    bucket = claim(lab, "rolling")
    deploy(lab, agent, "rolling", NODE_NAME, "RollingUpdate")
    old = next_pod(lab, "rolling")
    assert rows_found_by(lab, old, NODE_NAME) == 0
    [lease], file = lab.items("Lease"), f"/proc/{lab.container_pid(old)}/root/data/in-the-outage"
    deploy(lab, agent, "rolling", OTHER, "RollingUpdate")
    new = next_pod(lab, "rolling", old)
    lab.wait_event(new, "FailedMount", f"node {NODE_NAME} has it for pod {old}\\..*Recreate")

    lab.stop_apiserver()
    try:
        lab.run("sh", "-c", f"echo kept >{file}")
        assert wait_until(lambda: lab.minio.get(bucket, "in-the-outage")) == b"kept\n"
    finally:
        lab.start_apiserver()
    assert lab.items("Lease") == [lease]
    assert lab.get("Pod", new)["status"]["phase"] == "Pending"

    recreate = {"type": "Recreate", "rollingUpdate": None}
    lab.patch("Deployment", "rolling", {"spec": {"strategy": recreate}})
    assert rows_found_by(lab, new, OTHER) == ROWS
    assert_has_every_row(lab, bucket, "rolling", old, new)


def test_the_policy_allows_only_the_agents_own_annotations_and_leases(lab, agent):
    path = f"/api/v1/namespaces/{agent.namespace}/serviceaccounts/{agent.name}/token"
    bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": OTHER}}
    token = lab.api.request("POST", path, json={"spec": bound}).json()["status"]["token"]
    api = Api(lab.control_plane.write_kubeconfig("agent", token))
    leases = "/apis/coordination.k8s.io/v1/namespaces/{}/leases"

    def is_allowed(method, path, **options):
        try:
            api.request(method, path, params={"dryRun": "All"}, **options)
        except ApiError as error:
            assert "csi-node-agent may" in str(error)  # noqa: PT017
            return False
        return True

    def may_annotate(change):
        merge = {"Content-Type": "application/merge-patch+json"}
        body = {"metadata": {"annotations": change}}
        return is_allowed("PATCH", f"/api/v1/nodes/{OTHER}", headers=merge, json=body)

    def lease(name, holder):
        api = "coordination.k8s.io/v1"
        return objects.resource("Lease", name, "default", api, spec={"holderIdentity": holder})

    def may_create(name, holder):
        return is_allowed("POST", leases.format("default"), json=lease(name, holder))

    ours, theirs = KEYS
    lab.patch("Node", OTHER, {"metadata": {"annotations": {theirs: "true"}}})
    assert may_annotate({ours: "true", SET_BY_AGENT: ours})
    for change in (
        {ours: "true"},
        {ours: "false", SET_BY_AGENT: ours},
        {SET_BY_AGENT: ours},
        {SET_BY_AGENT: theirs},
        {SET_BY_AGENT: "example.com/other"},
        {theirs: None},
        {theirs: "false"},
        {"example.com/other": "true"},
    ):
        assert not may_annotate(change), change
    lab.patch("Node", OTHER, {"metadata": {"annotations": {theirs: None}}})

    exclusive, late = "csi-node-agent.exclusive.a", "csi-node-agent.late-files.a.b"
    assert may_create(exclusive, OTHER)
    assert not may_create(exclusive, NODE_NAME)
    assert not may_create("kube-scheduler", OTHER)
    assert not is_allowed("DELETE", f"{leases.format('kube-node-lease')}/{OTHER}")
    lab.apply(lease(exclusive, NODE_NAME), lease(late, NODE_NAME))
    assert is_allowed("DELETE", f"{leases.format('default')}/{exclusive}")
    assert not is_allowed("DELETE", f"{leases.format('default')}/{late}")
    lab.delete("Lease", exclusive, late)


def test_a_dead_node_gives_way_and_the_files_that_it_took_are_reported(lab, agent):
    """It comes last, because the second node does not come back."""
    bucket, refused = claim(lab, "shop"), "refused"
    secret = {"nodePublishSecretRef": {"name": refused, "namespace": "default"}}
    closed = claim(lab, refused, "ReadWriteMany", **secret)
    lab.apply(objects.keys_secret(refused, lab.minio.user(closed, closed, read_only=True)))
    script = "echo result >/data/result; sleep 1d"
    lab.apply(objects.pod("job", script, claims={"/data": refused}, nodeName=OTHER))
    deploy(lab, agent, "shop", OTHER)
    first = next_pod(lab, "shop")
    assert rows_found_by(lab, first, OTHER) == 0
    lab.delete("Pod", first)  # Now its rows are stored. The next pod's may die with the node.
    second = next_pod(lab, "shop", first)
    assert rows_found_by(lab, second, OTHER) == ROWS
    lab.wait_event(refused, "UploadsPending", "AccessDenied")
    wait_until(lambda: holders(lab, "late-files") == {refused: OTHER}, "the Lease of late files")
    assert annotations(lab, OTHER) == dict.fromkeys(KEYS, "true") | {SET_BY_AGENT: ",".join(KEYS)}
    assert attention(lab)[OTHER, "UploadsPending"] == [f"default/{refused}"]

    lab.workers[OTHER].shut_down()
    # The controller would take most of a minute to say so.
    unknown = {"type": "Ready", "status": "Unknown"}
    lab.patch("Node", OTHER, {"status": {"conditions": [unknown]}}, subresource="status")
    lab.kubectl("cordon", OTHER)
    lab.api.delete("Pod", second)
    third = next_pod(lab, "shop", first, second)
    lab.wait_event(third, "FailedMount", f"for pod {second}\\. .*not Ready.*{OUT_OF_SERVICE}")
    lab.kubectl("taint", "node", OTHER, f"{OUT_OF_SERVICE}=nodeshutdown:NoExecute")
    found = rows_found_by(lab, third, NODE_NAME)
    lab.wait_event("shop", "ClaimForfeited", f"Node {OTHER} is out of service")

    lab.remove_node(OTHER)
    assert attention(lab)[OTHER, "UploadsLost"] == [f"default/{refused}"]
    survivors = {ROWS: [first], 2 * ROWS: [first, second]}[found]
    assert_has_every_row(lab, bucket, "shop", *survivors, third)
    lab.api.delete("PersistentVolumeClaim", refused)
    lab.delete("PersistentVolume", refused)

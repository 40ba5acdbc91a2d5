"""IRSA, EKS Pod Identity and roles with kubelet's real tokens, under the AWS driver's names."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from agent.csi.gen import csi_pb2 as pb
from agent.csi.gen.csi_pb2_grpc import NodeStub
from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.options import Options
from hack.lab.waiting import wait_until
from tests.support import token_exchange
from tests.support.examples import example
from tests.support.token_exchange import EKS, STS, Role, TokenExchange, claims, pod_of
from tests.support.volumes import TOKENS, pod_context

LAB = Options(minio=False, apiserver_flags=token_exchange.API_SERVER_FLAGS)
DRIVER = "s3.csi.aws.com"
DRIVER_ROLE = "arn:aws:iam::111122223333:role/driver"
EXAMPLE_ROLE = "arn:aws:iam::111122223333:role/example"

# On EKS a webhook adds one of these pairs, and its token.
IRSA = {"AWS_ROLE_ARN": DRIVER_ROLE, "AWS_WEB_IDENTITY_TOKEN_FILE": "/run/tokens/sts.amazonaws.com"}
POD_IDENTITY = {
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": token_exchange.POD_IDENTITY_URL,
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "/run/tokens/pods.eks.amazonaws.com",
}
ENVIRONMENT = {
    "AWS_ENDPOINT_URL_STS": token_exchange.STS_URL,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def install(release, exchange, sources=IRSA | POD_IDENTITY):
    tokens = [{"serviceAccountToken": {"audience": name, "path": name}} for name in (STS, EKS)]
    environment = ENVIRONMENT | sources
    s3 = {
        "driverName": DRIVER,
        "podIdentityEndpoint": token_exchange.POD_IDENTITY_URL,
        "caBundle": exchange.ca_file.read_text(),
        "inlineVolumes": {"enabled": True, "endpoints": [exchange.store.endpoint]},
        "csiDriver": {"tokenExpirationSeconds": 600},
    }
    return release.install(
        {
            "s3": s3,
            "serviceAccount": {"name": "s3-csi-driver-sa"},
            "log": {"level": "debug"},
            "extraEnv": [{"name": name, "value": value} for name, value in environment.items()],
            "extraVolumes": [{"name": "tokens", "projected": {"sources": tokens}}],
            "extraVolumeMounts": [{"name": "tokens", "mountPath": "/run/tokens"}],
        }
    )


@pytest.fixture(scope="module")
def exchange(lab):
    with TokenExchange(lab) as server:
        server.trusted[DRIVER_ROLE] = "kube-system:s3-csi-driver-sa"
        server.trusted[EXAMPLE_ROLE] = "default:s3-pod-identity"
        yield server


@pytest.fixture(scope="module")
def agent(lab, exchange):
    return install(AgentRelease(lab), exchange)


def account(name, role=None):
    item = objects.resource("ServiceAccount", name, "default")
    item["metadata"]["annotations"] = {"eks.amazonaws.com/role-arn": role} if role else {}
    return item


def daemons_of(agent, volume):
    return [daemon for daemon in agent.daemons() if daemon["volume"] == volume]


def check_refused(lab, pod, reason):
    """Only one pod of a volume at a time: kubelet backs off for each volume."""
    name = pod["metadata"]["name"]
    lab.apply(pod)

    def is_refused():
        assert lab.get("Pod", name)["status"]["phase"] == "Pending"
        return any(re.search(reason, e["message"]) for e in lab.events(name, reason="FailedMount"))

    wait_until(is_refused, f"FailedMount for {name} with {reason!r}")


def token_used(lab, exchange, pod):
    """Write through the mount until its daemon has to exchange a token, and return that token."""
    seen = len(exchange.accepted)

    def exchanged():
        lab.exec(pod, "date > /data/now")
        return exchange.accepted[seen:]

    return wait_until(exchanged, "a token exchange")[-1]


def test_the_drivers_token_stays_fresh_for_a_daemon_that_outlives_its_agent(lab, agent, exchange):
    store = exchange.store
    bucket = store.bucket()
    lab.apply(*example("basic", bucket, store.endpoint, driver=DRIVER))
    wait_until(lambda: store.get(bucket, "reports/hello.txt"), "the pod's file")
    lab.wait_running("s3-basic")
    first_agent = agent.pod()["metadata"]["name"]
    assert pod_of(token_used(lab, exchange, "s3-basic")) == first_agent
    [before] = daemons_of(agent, "s3-basic")

    agent.restart()

    second_agent = agent.pod()["metadata"]["name"]
    assert second_agent != first_agent
    wait_until(lambda: pod_of(token_used(lab, exchange, "s3-basic")) == second_agent)
    assert [daemon["pid"] for daemon in daemons_of(agent, "s3-basic")] == [before["pid"]]


def test_a_pods_token_is_exchanged_and_rotates_under_a_live_mount(lab, agent, exchange):
    store, name = exchange.store, "s3-pod-identity"
    bucket = store.bucket()
    lab.apply(*example("pod-identity", bucket, store.endpoint, driver=DRIVER))
    assert wait_until(lambda: store.get(bucket, "hello.txt")) == f"{name}\n".encode()
    lab.wait_running(name)
    first = token_used(lab, exchange, name)
    assert (pod_of(first), claims(first)["aud"]) == (name, [STS])
    [before] = daemons_of(agent, name)

    lab.restart_kubelet()  # It renews a token after 8 minutes, or when it has forgotten it.
    wait_until(lambda: lab.exec(name, "true", check=False).returncode == 0, "kubelet's pod list")
    wait_until(lambda: token_used(lab, exchange, name) != first, "the renewed token")

    # Expiry is in whole seconds, and of two tokens from the same second neither is newer.
    renewed = claims(exchange.accepted[-1])["iat"]
    wait_until(lambda: time.time() >= renewed + 1, "the next second")
    lab.apply(objects.pod("sharer", claims={"/data": name}, serviceAccountName=name))
    lab.wait_running("sharer")
    wait_until(lambda: pod_of(token_used(lab, exchange, name)) == "sharer", "the newest token")
    lab.delete("Pod", "sharer")
    wait_until(lambda: pod_of(token_used(lab, exchange, name)) == name, "the remaining pod's token")
    assert [daemon["pid"] for daemon in daemons_of(agent, name)] == [before["pid"]]


def test_a_pod_gets_neither_the_drivers_identity_nor_another_accounts(lab, agent, exchange):
    store = exchange.store
    bucket = store.bucket()
    exchange.associated["default:associated"] = store.user("associated-user", bucket)
    attributes = {"authenticationSource": "pod"}
    lab.apply(
        *objects.s3_volume("shared", bucket, store.endpoint, attributes=attributes, driver=DRIVER),
        account("associated"),
        account("untrusted", DRIVER_ROLE),
        account("unassociated"),
        objects.pod("associated", claims={"/data": "shared"}, serviceAccountName="associated"),
    )
    lab.wait_running("associated")
    assert claims(token_used(lab, exchange, "associated"))["aud"] == [EKS]
    assert store.get(bucket, "now")

    def pod(name):
        return objects.pod(name, claims={"/data": "shared"}, serviceAccountName=name)

    check_refused(lab, pod("unassociated"), "no association|association of .* default/unassociated")
    lab.delete("Pod", "unassociated")
    check_refused(lab, pod("untrusted"), f"AssumeRoleWithWebIdentity|from role {DRIVER_ROLE}")
    assert DRIVER_ROLE in exchange.refused

    exchange.associated["default:untrusted"] = exchange.associated["default:associated"]
    lab.patch("ServiceAccount", "untrusted", {"metadata": {"annotations": None}})
    lab.wait_running("untrusted")
    assert len(daemons_of(agent, "shared")) == 2


def test_parallel_publishes_keep_token_files_whole_and_apart(lab, agent, exchange):
    """kubelet's part is played here, to rotate tokens far faster than it would."""
    store, accounts = exchange.store, ("left", "right")
    bucket = store.bucket()
    for name in accounts:
        lab.apply(account(name, f"{EXAMPLE_ROLE}-{name}"))
        exchange.trusted[f"{EXAMPLE_ROLE}-{name}"] = f"default:{name}"
    issued = {name: set() for name in accounts}
    socket = lab.path(f"/var/lib/kubelet/plugins/{DRIVER}/csi.sock")
    node = NodeStub(
        grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")])
    )
    lab.run("mkdir", "/var/lib/kubelet/parallel")

    def publish(number):
        name = accounts[number % 2]
        path = f"/api/v1/namespaces/default/serviceaccounts/{name}/token"
        status = lab.api.request("POST", path, json={"spec": {"audiences": [STS]}}).json()["status"]
        issued[name].add(status["token"])
        request = pb.NodePublishVolumeRequest(
            volume_id="../parallel",
            target_path=f"/var/lib/kubelet/parallel/{number}",
            volume_context={"bucketName": bucket} | pod_context(name, "default"),
        )
        request.volume_capability.access_mode.mode = 3
        request.volume_capability.mount.mount_flags.append(f"endpoint-url {store.endpoint}")
        carrier = request.secrets if number % 4 < 2 else request.volume_context
        carrier[TOKENS] = json.dumps({STS: status})
        node.NodePublishVolume(request, timeout=120)

    def unpublish(number):
        target = f"/var/lib/kubelet/parallel/{number}"
        request = pb.NodeUnpublishVolumeRequest(volume_id="../parallel", target_path=target)
        node.NodeUnpublishVolume(request, timeout=120)

    def watch(file, done):
        seen = {file.read_text()}
        while not done.wait(0.001):
            seen.add(file.read_text())
        return seen | {file.read_text()}

    with ThreadPoolExecutor(52) as pool:
        list(pool.map(publish, range(50)))
        daemons = daemons_of(agent, "../parallel")
        assert [len(daemon["targets"]) for daemon in daemons] == [25, 25]
        files = [lab.path(f"/proc/{d['pid']}/root/credentials/sts-token") for d in daemons]
        first_round = issued["left"] | issued["right"]
        done = threading.Event()
        watchers = [pool.submit(watch, file, done) for file in files]
        try:
            for _ in range(3):
                list(pool.map(publish, range(50)))
            assert not first_round & {file.read_text() for file in files}
            list(pool.map(unpublish, range(2, 50)))
        finally:
            done.set()
    seen = [watcher.result() for watcher in watchers]
    owners = [name for tokens in seen for name in accounts if tokens <= issued[name]]
    assert sorted(owners) == sorted(accounts)
    assert all(len(tokens) > 1 for tokens in seen)

    for number in (0, 1):
        lab.run("ls", f"/var/lib/kubelet/parallel/{number}")
        unpublish(number)
    assert daemons_of(agent, "../parallel") == []
    said = agent.logs() + str(lab.events()) + str(agent.status())
    assert not [t for t in {*exchange.accepted, *issued["left"], *issued["right"]} if t in said]


def test_a_role_is_assumed_from_each_identity_and_never_falls_back_to_it(lab, agent, exchange):
    """The role reaches one bucket. The identities that assume it reach only the other, or both."""
    store, role = exchange.store, "arn:aws:iam::444455556666:role/owner"
    owned, other = store.bucket(), store.bucket()
    caller = store.user("caller", other)
    exchange.trusted[f"{EXAMPLE_ROLE}-irsa"] = "default:irsa"
    exchange.associated["default:eks"] = caller
    callers = (caller.key_id, DRIVER_ROLE, f"{EXAMPLE_ROLE}-irsa")
    exchange.roles[role] = Role(store.user("owner", owned), callers, "team=a/b")
    lab.apply(
        objects.keys_secret("caller", caller),
        account("irsa", f"{EXAMPLE_ROLE}-irsa"),
        *map(account, ("eks", "secret", "driver")),
    )

    def pod(kind, name, bucket=owned, external_id="team=a/b"):
        source = "pod" if kind in ("irsa", "eks") else kind
        attributes = {"authenticationSource": source, "roleArn": role, "externalId": external_id}
        secret = {"nodePublishSecretRef": {"name": "caller", "namespace": "default"}}
        fields = {"attributes": attributes, "driver": DRIVER} | (secret if kind == "secret" else {})
        lab.apply(*objects.s3_volume(name, bucket, store.endpoint, **fields))
        script = f"echo {name} > /data/{name}"
        return objects.pod(
            name, script, claims={"/data": name}, serviceAccountName=kind, restartPolicy="Never"
        )

    kinds = ("secret", "driver", "irsa", "eks")
    refused = [pod(kind, f"wrong-id-{kind}", other, "wrong") for kind in kinds]
    refused.append(pod("driver", "beyond-the-role", other))
    lab.apply(*refused, *(pod(kind, f"from-{kind}") for kind in kinds))
    for one in refused:
        check_refused(lab, one, f"cannot mount bucket {other}")
    wait_until(lambda: store.objects(owned) == sorted(f"from-{kind}" for kind in kinds))
    assert exchange.refused.count(role) >= len(kinds)
    assert store.objects(other) == []
    lab.delete_pods()


def test_an_empty_secret_gets_no_other_identity(lab, agent, exchange):
    """The driver's identity would work for the PV, and the pod's for the inline volume."""
    store, reference = exchange.store, {"name": "empty", "namespace": "default"}
    bucket = store.bucket()
    exchange.associated["default:default"] = keys = store.user("tenant", bucket)
    options = f"endpoint-url {store.endpoint}\nforce-path-style\nread-only"
    source = {
        "driver": DRIVER,
        "volumeAttributes": {"bucketName": bucket, "mountOptions": options},
        "nodePublishSecretRef": {"name": "empty"},
    }
    pods = [
        objects.pod("on-pv", claims={"/data": "keyless"}),
        objects.pod("inline", claims={"/data": "a"}, volumes=[{"name": "a", "csi": source}]),
    ]
    lab.apply(
        objects.resource("Secret", "empty", "default"),
        *objects.s3_volume(
            "keyless", bucket, store.endpoint, driver=DRIVER, nodePublishSecretRef=reference
        ),
        *pods,
    )
    for pod in pods:
        check_refused(lab, pod, "names Secret (default/)?empty, which is empty")
    lab.apply(objects.keys_secret("empty", keys))
    lab.wait_running("on-pv", "inline")
    lab.delete_pods()


def test_a_terminating_pod_is_warned_before_its_token_expires(lab, agent, exchange):
    store, name = exchange.store, "slow-to-end"
    bucket = store.bucket()
    exchange.associated["default:default"] = store.user(name, bucket)
    attributes = {"authenticationSource": "pod"}
    script = "trap '' TERM; until [ -e /tmp/done ]; do sleep 0.2; done"
    lab.apply(
        *objects.s3_volume(name, bucket, store.endpoint, attributes=attributes, driver=DRIVER),
        objects.pod(name, script, claims={"/data": name}, terminationGracePeriodSeconds=1800),
    )
    lab.wait_running(name)
    assert not lab.events(reason="TokenExpiring")

    lab.api.delete("Pod", name, "default")

    message = lab.wait_event(name, "TokenExpiring", f"{name} expires at .* Terminating")
    assert "tokenExpirationSeconds" in message
    assert "TokenExpiring" in agent.cli("explain", name, check=False).stdout
    lab.exec(name, "mkdir -p /tmp; touch /tmp/done", check=False)
    wait_until(lambda: agent.metric("csi_node_agent_findings", reason="TokenExpiring") == 0)


def test_the_driver_uses_one_source_even_while_another_would_work(lab, agent, exchange):
    store = exchange.store
    bucket = store.bucket()
    exchange.associated["kube-system:s3-csi-driver-sa"] = store.user("driver-user", bucket)
    del exchange.trusted[DRIVER_ROLE]
    lab.apply(*objects.s3_volume("one-source", bucket, store.endpoint, driver=DRIVER))
    check_refused(lab, objects.pod("one-source", claims={"/data": "one-source"}), bucket)

    install(agent, exchange, POD_IDENTITY)
    lab.wait_running("one-source")
    token = token_used(lab, exchange, "one-source")
    assert (pod_of(token), claims(token)["aud"]) == (agent.pod()["metadata"]["name"], [EKS])

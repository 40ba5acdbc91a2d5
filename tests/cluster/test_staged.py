"""The promises of staged volumes, from real pods."""

import time

import pytest

from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.network import NODE_NAME
from hack.lab.options import Options
from hack.lab.waiting import wait_until
from tests.support import token_exchange
from tests.support.examples import example
from tests.support.fleet import wait_held
from tests.support.token_exchange import Role, TokenExchange

pytestmark = pytest.mark.usefixtures("node_is_left_clean")

LAB = Options(minio=False, apiserver_flags=token_exchange.API_SERVER_FLAGS)
ROLE = "arn:aws:iam::111122223333:role/"
NOT_ROOT = {"runAsUser": 4321, "runAsGroup": 4321, "fsGroup": 2000}
WORK = """
set -e; mkdir -p /tmp/tree/empty; echo 1 >/tmp/tree/file; ln -s file /tmp/tree/link
mkdir /data/tmp; tar -C /tmp/tree -c . | tar -C /data/tmp -x; mv /data/tmp /data/done
echo 2 >>/data/done/file; chmod 600 /data/done/file
"""


@pytest.fixture(scope="module")
def exchange(lab):
    with TokenExchange(lab) as server:
        lab.minio = server.store
        yield server


@pytest.fixture(scope="module")
def agent(lab, exchange):
    lab.apply(objects.keys_secret("aws-secret", lab.minio.keys, "kube-system"))
    s3 = {
        "podIdentityEndpoint": token_exchange.POD_IDENTITY_URL,
        "caBundle": exchange.ca_file.read_text(),
        "inlineVolumes": {"enabled": True, "endpoints": [lab.minio.endpoint]},
    }
    environment = {"AWS_ENDPOINT_URL_STS": token_exchange.STS_URL, "AWS_REGION": "us-east-1"}
    extra = [{"name": name, "value": value} for name, value in environment.items()]
    return AgentRelease(lab).install({"s3": s3, "extraEnv": extra})


def volume(lab, name, **attributes):
    """A staged volume whose keys may only read, so that its files stay pending."""
    bucket = lab.minio.bucket()
    lab.apply(objects.keys_secret(name, lab.minio.user(bucket, bucket, read_only=True)))
    secret = {"nodePublishSecretRef": {"name": name, "namespace": "default"}}
    attributes["writeMode"] = "staged"
    lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint, attributes=attributes, **secret))
    return bucket


def phase(lab, pod):
    return lab.get("Pod", pod)["status"]["phase"]


def test_a_drain_waits_for_files_through_an_outage_crashes_a_rollout_and_new_keys(lab, agent):
    bucket = volume(lab, "data")
    pod = objects.pod("writer", claims={"/data": "data"}, securityContext=NOT_ROOT)
    lab.apply(pod)
    wait_held(lab, agent, "writer")
    lab.exec("writer", WORK)

    lab.minio.process.kill()
    try:
        lab.exec("writer", "echo 3 >/data/done/in-the-outage")
        lab.run("kill", "-KILL", str(agent.daemons()[0]["pid"]))
        wait_until(lambda: agent.daemons()[0]["restarts"], "the heal")
    finally:
        lab.minio.process.start()
    crashed = lab.container_pid(agent.pod()["metadata"]["name"], agent.namespace)
    lab.run("kill", "-KILL", str(crashed))
    lab.exec("writer", "echo 4 >/data/done/with-no-agent")
    lab.minio.wait_ready()
    agent.restart()
    agent.cli("replace", "data")
    assert lab.exec("writer", "cat /data/done/link").stdout == "1\n2\n"

    drain = ["kubectl", "drain", NODE_NAME, "--force", "--ignore-daemonsets"]
    draining = lab.spawn(*drain, "--delete-emptydir-data")
    assert ".." not in lab.wait_event("writer", "UploadsPending", "AccessDenied")
    assert "UploadsPending" in agent.cli("explain", "writer", check=False).stdout
    assert "NOT UPLOADED" in agent.cli("status").stdout
    assert agent.metric("csi_node_agent_s3_pending_files", volume="data") == 4
    assert draining.poll() is None
    assert lab.get("Pod", "writer")

    # kubelet brings no keys for a pod that is ending, so another pod does.
    lab.apply(objects.keys_secret("data", lab.minio.keys))
    helper = pod["spec"] | {"nodeName": NODE_NAME}
    lab.apply(objects.resource("Pod", "helper", "default", spec=helper))
    assert draining.wait(300) == 0
    wanted = {"file": b"1\n2\n", "in-the-outage": b"3\n", "with-no-agent": b"4\n"}
    assert {name: lab.minio.get(bucket, f"done/{name}") for name in wanted} == wanted
    assert {"done/empty/", "done/link.rclonelink"} < set(lab.minio.objects(bucket))
    lab.kubectl("uncordon", NODE_NAME)


def test_a_job_that_waits_for_its_files_completes_once_rotated_keys_have_stored_them(lab, agent):
    bucket = volume(lab, "results")
    script = "until [ -e /tmp/go ]; do sleep 0.1; done; "
    script += "echo 42 >/data/result && echo written && cat /data/.wait-for-uploads"
    lab.apply(objects.pod("job", script, claims={"/data": "results"}, restartPolicy="Never"))
    wait_held(lab, agent, "job")
    lab.exec("job", "touch /tmp/go")
    wait_until(lambda: any(each["problem"] for each in agent.status()["s3"]["staged"]), "a failure")
    assert (lab.logs("job"), phase(lab, "job")) == ("written\n", "Running")
    lab.apply(objects.keys_secret("results", lab.minio.keys))

    def has_ended():
        # A change to the pod has kubelet publish again now, and not within a minute.
        lab.patch("Pod", "job", {"metadata": {"annotations": {"poke": str(time.time())}}})
        return phase(lab, "job") == "Succeeded"

    wait_until(has_ended, "the Job's end", interval=1)
    assert lab.minio.get(bucket, "result") == b"42\n"


def test_each_identity_uploads_as_itself_and_inline_volumes_may_not_stage(lab, agent, exchange):
    store, bucket = lab.minio, lab.minio.bucket()
    exchange.trusted[f"{ROLE}irsa"] = "default:irsa"
    exchange.associated["default:eks"] = store.user("eks", bucket)
    exchange.roles[f"{ROLE}owner"] = Role(store.user("owner", bucket), (f"{ROLE}irsa",))
    as_pod = {"authenticationSource": "pod"}
    allowed = {
        "driver": ("default", {}),
        "irsa": ("irsa", as_pod),
        "eks": ("eks", as_pod),
        "role": ("irsa", as_pod | {"roleArn": f"{ROLE}owner"}),
    }
    refused = {"untrusted": ("untrusted", as_pod)}
    for name in ("irsa", "untrusted", "eks"):
        account = objects.resource("ServiceAccount", name, "default")
        if name != "eks":
            account["metadata"]["annotations"] = {"eks.amazonaws.com/role-arn": f"{ROLE}irsa"}
        lab.apply(account)
    for name, (account, identity) in (allowed | refused).items():
        attributes = identity | {"writeMode": "staged"}
        script = f"echo >/data/{name} && cat /data/.wait-for-uploads"
        spec = {"serviceAccountName": account, "restartPolicy": "Never"}
        lab.apply(*objects.s3_volume(name, bucket, store.endpoint, attributes=attributes))
        lab.apply(objects.pod(name, script, claims={"/data": name}, **spec))
    secret, inline = example("inline", bucket, store.endpoint, keys=store.keys)
    inline["spec"]["volumes"][0]["csi"]["volumeAttributes"]["writeMode"] = "staged"
    lab.apply(secret, inline)

    lab.wait_event("s3-inline", "FailedMount", "--s3-inline-staging-size")
    lab.wait_event("untrusted", "FailedMount", "AssumeRoleWithWebIdentity|from role")
    wait_until(lambda: all(phase(lab, name) == "Succeeded" for name in allowed), "the Jobs' end")
    assert store.objects(bucket) == sorted(allowed)
    assert {"eks", f"{ROLE}irsa", f"{ROLE}owner"} <= set(exchange.holders.values())


def test_a_pod_cannot_fill_the_disk_and_goes_once_its_files_are_given_up(lab, agent):
    bucket = volume(lab, "small", stagingSize="2Mi")
    lab.apply(objects.pod("greedy", claims={"/data": "small"}))
    wait_held(lab, agent, "greedy")
    assert "No space left" in lab.exec("greedy", "cat /dev/zero >/data/all", check=False).stderr
    lab.wait_event("greedy", "WriteRefused", "stagingSize")

    lab.api.delete("Pod", "greedy")
    lab.wait_event("greedy", "UploadsPending", "discard small")
    assert "Discarded 1 file" in agent.cli("discard", "small", "--yes").stdout
    wait_until(lambda: not lab.get("Pod", "greedy"), "the pod to go")
    lab.wait_event(NODE_NAME, "UploadsDiscarded", "'all'")
    assert lab.minio.objects(bucket) == []

"""A Job completes only when its files are in the bucket, with no change to the Job."""

import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.network import NODE_NAME
from hack.lab.waiting import wait_until
from tests.support.fleet import wait_bound

COMMAND = Path(sys.executable).with_name("csi-node-agent")
OTHER_NODE = "node2"
# It writes when the test says so, by which time the test has had its say with the store.
WHEN_TOLD = "ls /data; echo started; until [ -e /tmp/go ]; do sleep 0.1; done; "


@pytest.fixture(scope="module")
def agent(lab):
    lab.add_node(OTHER_NODE)
    return AgentRelease(lab).install()


def volume(lab, name, mode, keys=None):
    bucket, more = lab.minio.bucket(name), {}
    lab.minio.put(bucket, "result", "yesterday\n")
    if keys:
        lab.apply(objects.keys_secret(name, keys(bucket)))
        more["nodePublishSecretRef"] = {"name": name, "namespace": "default"}
    attributes = {"writeMode": mode}
    lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint, attributes=attributes, **more))
    wait_bound(lab, name)


def start_job(lab, name, script, claim, node=NODE_NAME, **spec):
    """Returns the name of its pod."""
    spec |= {"restartPolicy": "Never", "nodeName": node}
    template = {"spec": objects.pod(name, script, claims={"/data": claim}, **spec)["spec"]}
    lab.apply(objects.resource("Job", name, "default", "batch/v1", spec={"template": template}))
    return wait_until(lambda: pods_of(lab, name), f"the pod of {name}")[0]


def pods_of(lab, job):
    names = (pod["metadata"]["name"] for pod in lab.items("Pod"))
    return [name for name in names if name.rpartition("-")[0] == job]


def succeeded(lab, job):
    return lab.kubectl("get", "job", job, "-o=jsonpath={.status.succeeded}") == "1"


def phase(lab, pod):
    return lab.get("Pod", pod)["status"]["phase"]


@contextmanager
def paused_store(lab):
    lab.minio.process.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        lab.minio.process.signal(signal.SIGCONT)


def test_the_next_step_on_another_node_reads_todays_file(lab, agent):
    volume(lab, "steps", "staged")
    specs = {
        "plain": {},
        "sharing": {"shareProcessNamespace": True},
        "forced": {},
        "unheld": {"hostPID": True},
    }
    script = WHEN_TOLD + "echo today >/data/{}"
    pods = {
        name: start_job(lab, name, script.format(name.replace("plain", "result")), "steps", **spec)
        for name, spec in specs.items()
    }
    lab.wait_running(*pods.values())
    wait_until(lambda: all("started" in lab.logs(pod) for pod in pods.values()), "the writers")
    with paused_store(lab):
        for pod in pods.values():
            lab.exec(pod, "touch /tmp/go", check=False)
        for name in ("plain", "sharing", "forced"):
            lab.wait_event(pods[name], "UploadsPending")
        lab.kubectl("delete", "job", "forced", "--cascade=orphan")
        lab.kubectl("delete", "pod", pods.pop("forced"), "--force")
        agent.restart()
        explain = [COMMAND, "explain", pods["plain"]]
        wait_until(lambda: "UploadsPending" in lab.run(*explain, check=False).stdout, "explain")
        assert {phase(lab, pod) for pod in pods.values()} == {"Running"}
        assert not any(succeeded(lab, job) for job in pods)
    for job, key in (("plain", "result"), ("sharing", "sharing"), ("unheld", "unheld")):
        wait_until(lambda job=job: succeeded(lab, job), f"{job} to complete", interval=0.1)
        assert lab.minio.get("steps", key) == b"today\n"
    reader = start_job(lab, "next", "cat /data/result", "steps", OTHER_NODE)
    wait_until(lambda: succeeded(lab, "next"), "the next step")
    assert lab.logs(reader) == "today\n"
    wait_until(lambda: lab.minio.get("steps", "forced") == b"today\n", "the deleted pod's file")


def test_a_job_that_lost_a_direct_file_never_completes_and_one_that_fails_is_not_held(lab, agent):
    volume(lab, "refusing", "direct", lambda bucket: lab.minio.user(bucket, bucket, read_only=True))
    volume(lab, "taking", "direct")
    script = "(true; /bin/true) >/data/out; true"
    loser = start_job(lab, "loser", script, "refusing", OTHER_NODE)
    start_job(lab, "winner", script, "taking", OTHER_NODE)
    wait_until(lambda: succeeded(lab, "winner"), "the Job that lost nothing")
    assert lab.minio.get("taking", "out") == b""
    wait_until(lambda: lab.events(loser, reason="PodHeld") or succeeded(lab, "loser"), "a verdict")
    assert phase(lab, loser) in ("Pending", "Running")  # kubelet may never have seen it run.

    claims, spec = {"/data": "refusing"}, {"restartPolicy": "Never", "nodeName": NODE_NAME}
    lab.apply(objects.pod("failing", f"{script}; false", claims=claims, **spec))
    lab.api.delete("Pod", loser)
    wait_until(lambda: phase(lab, "failing") == "Failed", "the pod that failed by itself")
    wait_until(lambda: not lab.get("Pod", loser), "the deleted pod to go")
    wait_until(lambda: pods_of(lab, "loser"), "the Job's next pod")
    assert not succeeded(lab, "loser")

"""The promises of staged volumes, from real pods."""

import pytest

from hack.lab import objects
from hack.lab.network import NODE_NAME
from hack.lab.waiting import wait_until

pytestmark = pytest.mark.usefixtures("node_is_left_clean")

NOT_ROOT = {"runAsUser": 4321, "runAsGroup": 4321, "fsGroup": 2000}
WORK = """
set -e; mkdir -p /tmp/tree/empty; echo 1 >/tmp/tree/file; ln -s file /tmp/tree/link
mkdir /data/tmp; tar -C /tmp/tree -c . | tar -C /data/tmp -x; mv /data/tmp /data/done
echo 2 >>/data/done/file; chmod 600 /data/done/file
"""


def volume(lab, name, **attributes):
    """A staged volume whose keys may only read, so that its files stay pending."""
    bucket = lab.minio.bucket()
    lab.apply(objects.keys_secret(name, lab.minio.user(bucket, bucket, read_only=True)))
    secret = {"nodePublishSecretRef": {"name": name, "namespace": "default"}}
    attributes["writeMode"] = "staged"
    lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint, attributes=attributes, **secret))
    return bucket


def test_a_drain_waits_for_files_through_a_crash_a_rollout_and_new_keys(lab, agent):
    bucket = volume(lab, "data")
    pod = objects.pod("writer", claims={"/data": "data"}, securityContext=NOT_ROOT)
    lab.apply(pod)
    lab.wait_running("writer")
    lab.exec("writer", WORK)

    lab.run("kill", "-KILL", str(agent.daemons()[0]["pid"]))
    wait_until(lambda: agent.daemons()[0]["restarts"], "the heal")
    agent.restart()
    agent.cli("replace", "data")
    assert lab.exec("writer", "cat /data/done/link").stdout == "1\n2\n"

    drain = ["kubectl", "drain", NODE_NAME, "--force", "--ignore-daemonsets"]
    draining = lab.spawn(*drain, "--delete-emptydir-data")
    lab.wait_event("writer", "UploadsPending", "AccessDenied")
    assert "UploadsPending" in agent.cli("explain", "writer", check=False).stdout
    assert "NOT UPLOADED" in agent.cli("status").stdout
    assert agent.metric("csi_node_agent_s3_pending_files", volume="data") == 3
    assert draining.poll() is None
    assert lab.get("Pod", "writer")

    # kubelet brings no keys for a pod that is ending, so another pod does.
    lab.apply(objects.keys_secret("data", lab.minio.keys))
    helper = pod["spec"] | {"nodeName": NODE_NAME}
    lab.apply(objects.resource("Pod", "helper", "default", spec=helper))
    assert draining.wait(300) == 0
    assert lab.minio.get(bucket, "done/file") == b"1\n2\n"
    assert {"done/empty/", "done/link.rclonelink"} < set(lab.minio.objects(bucket))
    lab.kubectl("uncordon", NODE_NAME)


def test_a_job_that_waits_for_its_files_completes_only_when_the_bucket_has_them(lab, agent):
    bucket = volume(lab, "results")
    script = "echo 42 >/data/result && echo written && cat /data/.wait-for-uploads"
    lab.apply(objects.pod("job", script, claims={"/data": "results"}, restartPolicy="Never"))
    wait_until(lambda: any(each["problem"] for each in agent.status()["s3"]["staged"]), "a failure")
    assert (lab.logs("job"), lab.get("Pod", "job")["status"]["phase"]) == ("written\n", "Running")
    lab.minio.policy(bucket, bucket)
    wait_until(lambda: lab.get("Pod", "job")["status"]["phase"] == "Succeeded", "the Job's end")
    assert lab.minio.get(bucket, "result") == b"42\n"


def test_a_pod_cannot_fill_the_disk_and_goes_once_its_files_are_given_up(lab, agent):
    bucket = volume(lab, "small", stagingSize="2Mi")
    lab.apply(objects.pod("greedy", claims={"/data": "small"}))
    lab.wait_running("greedy")
    assert "No space left" in lab.exec("greedy", "cat /dev/zero >/data/all", check=False).stderr
    lab.wait_event("greedy", "WriteRefused", "stagingSize")

    lab.api.delete("Pod", "greedy")
    lab.wait_event("greedy", "UploadsPending", "discard small")
    assert "Discarded 1 file" in agent.cli("discard", "small", "--yes").stdout
    wait_until(lambda: not lab.get("Pod", "greedy"), "the pod to go")
    lab.wait_event(NODE_NAME, "UploadsDiscarded", "'all'")
    assert lab.minio.objects(bucket) == []

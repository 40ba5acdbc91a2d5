"""S3 volumes on a full node: mounting, surviving the agent, failing clearly and cleaning up."""

import hashlib
import random

import pytest

from hack.lab import objects
from hack.lab.leftovers import leftovers
from hack.lab.minio import Keys
from hack.lab.network import NODE_IP, NODE_NAME
from hack.lab.options import STARTUP_TAINT, Options
from hack.lab.waiting import wait_until

LAB = Options(max_pods=5, taints=(STARTUP_TAINT,), audit=True)
VALUES = {"s3": {"maxVolumes": 8}}

# One file is read and one written, each through a single descriptor, until /tmp/finish appears.
# Beside them, small files are written and read back. Only errors and "round" reach the log.
WORKLOAD = """
set -o pipefail
trickle() { until [ -e /tmp/finish ]; do dd bs=4k count=1 status=none || return; sleep 0.3; done; }
{ { trickle && cat; } </data/large | md5sum >/tmp/read || echo "the read failed"; } &
{ { dd bs=1M count=12 status=none && trickle && dd bs=1M count=6 status=none; } </dev/urandom |
    tee /tmp/sent | dd of=/data/upload bs=64k status=none || echo "the upload failed"; } &
n=0
until [ -e /tmp/finish ]; do
  n=$((n + 1))
  echo $n | dd of=/data/small-$n status=none && [ "$(cat /data/small-$n)" = $n ] || echo "$n failed"
  echo round
  sleep 0.5
done
wait
echo finished
sleep 3600
"""


@pytest.fixture(autouse=True)
def node_is_left_clean(lab, agent):
    """Every test also shows that nothing remains, sooner than the shared fixture asks."""
    yield
    lab.delete_pods()

    # One look decides: kubelet may retry a failing mount for a moment after its pod has gone.
    def is_clean():
        assert leftovers(lab) + agent.daemons() == []
        return True

    wait_until(is_clean, "nothing to remain", timeout=60, ignore=AssertionError)


def pods_created(lab):
    return sum(
        event["verb"] == "create" and event["requestURI"].partition("?")[0].endswith("/pods")
        for event in lab.control_plane.audit_events()
    )


def test_a_pod_on_the_last_free_slot_mounts_a_bucket(lab, agent):
    fillers = [f"filler-{number}" for number in range(LAB.max_pods - 2)]
    lab.apply(*map(objects.pod, fillers))
    lab.wait_running(*fillers)
    bucket, created = lab.minio.bucket(), pods_created(lab)

    lab.apply(*objects.s3_volume("last", bucket, lab.minio.endpoint))
    lab.apply(objects.pod("last", claims={"/data": "last"}))
    lab.wait_running("last")
    lab.exec("last", "echo hello >/data/greeting")

    assert lab.minio.get(bucket, "greeting") == b"hello\n"
    assert lab.exec("last", "cat /data/greeting").stdout == "hello\n"
    assert len(lab.items("Pod", None)) == LAB.max_pods
    assert pods_created(lab) == created > 0  # The test's own pods are applied, which is a patch.
    kinds = {item.split()[0] for item in leftovers(lab)}
    assert kinds == {"mount", "process", "cgroup", "file", "credentials"}, "all of which must go"


def test_transfers_in_flight_survive_rollouts_and_a_killed_agent(lab, agent):
    bucket, large = lab.minio.bucket(), random.Random(1).randbytes(96 << 20)
    lab.minio.put(bucket, "large", large)
    lab.apply(*objects.s3_volume("busy", bucket, lab.minio.endpoint))
    lab.apply(objects.pod("busy", WORKLOAD, claims={"/data": "busy"}))
    lab.wait_running("busy")
    (daemon,) = agent.daemons()
    csinode = lab.get("CSINode", NODE_NAME)

    def wait_for_progress():
        rounds = lab.logs("busy").count("round")
        wait_until(lambda: lab.logs("busy").count("round") > rounds, "the workload to go on")

    for disturb in (agent.restart, agent.restart, agent.restart, lambda: kill_cgroup(lab, agent)):
        wait_for_progress()
        disturb()
        (adopted,) = agent.daemons()
        assert (adopted["pid"], adopted["restarts"]) == (daemon["pid"], 0)
    wait_for_progress()
    assert lab.minio.get(bucket, "upload") is None, "the upload should still be in flight"
    lab.exec("busy", "touch /tmp/finish")
    wait_until(lambda: "finished" in lab.logs("busy"), "the transfers to finish")

    log = lab.logs("busy").splitlines()
    assert set(log) == {"round", "finished"}
    read, sent = lab.exec("busy", "cat /tmp/read; md5sum </tmp/sent").stdout.split()[::2]
    assert read == hashlib.md5(large).hexdigest()
    assert sent == hashlib.md5(lab.minio.get(bucket, "upload")).hexdigest()
    small = {f"small-{number + 1}" for number in range(log.count("round"))}
    assert set(lab.minio.objects(bucket)) == small | {"large", "upload"}
    assert lab.get("CSINode", NODE_NAME) == csinode  # Its resourceVersion included.


def kill_cgroup(lab, agent):
    """Kill every process that any hierarchy counts as the agent's pod."""
    pod = agent.pod()
    lists = lab.path("/sys/fs/cgroup").glob(f"**/pod{pod['metadata']['uid']}/**/cgroup.procs")
    inside = ["/" + str(path.relative_to(lab.path("/"))) for path in lists]
    pids = set(lab.run("cat", *inside).stdout.split())
    assert len(pids) >= 2, "the pause container and the agent"
    lab.run("kill", "-KILL", *pids, check=False)  # A short-lived one may be gone already.
    wait_until(lambda: agent.pod()["status"]["containerStatuses"][0]["restartCount"], "a restart")
    agent.wait_ready()


def test_failed_mounts_give_the_reason_and_no_secret(lab, agent):
    bucket, endpoint = lab.minio.bucket(), lab.minio.endpoint
    wrong = Keys(lab.minio.keys.key_id, "not-the-secret-key-0123456789")
    secret = {"name": "wrong-keys", "namespace": "default"}
    cases = {
        "missing-bucket": ({"bucket": "no-such-bucket"}, "NoSuchBucket|not (found|exist)"),
        "wrong-keys": ({"nodePublishSecretRef": secret}, "signature we calculated"),
        "unreachable": ({"endpoint": f"http://{NODE_IP}:9"}, "refused"),
        "unknown-flag": ({"options": ["allow-everything"]}, "allow-everything"),
    }
    lab.apply(objects.keys_secret("wrong-keys", wrong))
    for name, (fault, _) in cases.items():
        lab.apply(*objects.s3_volume(name, **{"bucket": bucket, "endpoint": endpoint} | fault))
        lab.apply(objects.pod(name, claims={"/data": name}))

    for name, (_, reason) in cases.items():
        lab.wait_event(name, "FailedMount", reason)
        assert lab.get("Pod", name)["status"]["phase"] == "Pending"
    public = str(lab.events()) + agent.logs()
    assert lab.minio.keys.access_key not in public
    assert wrong.access_key not in public

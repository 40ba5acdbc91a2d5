"""The real Karpenter replaces a node again and again, under pods that write to S3 volumes.

KARPENTER_DISRUPTIONS says how often. The logs of each old node stay in its test's `tmp_path`.
"""

import os
import shutil
import signal
import time

import pytest

from hack.lab import objects
from hack.lab.gated_node import taint
from tests.support import real_karpenter
from tests.support.fleet import failed_mounts, stateful_set, wait_writing

pytestmark = real_karpenter.required

DISRUPTIONS = int(os.environ.get("KARPENTER_DISRUPTIONS", "2"))
POOL = {"pool": "writers"}
MODES = ("direct", "staged")
# kubelet can ask for a claim before the API server's node authorizer has seen the pod. It is
# refused before it calls any driver, and tries again.
AUTHORIZER_LAG = "no relationship found between node"
# It writes numbered files until it is told to end. Its last write says how many there are.
WRITER = """
write() { for mode in direct staged; do echo $2 | cat >/$mode/$NODE.$(hostname).$1; done; }
trap 'ending=1' TERM
count=0
until [ $ending ]; do
  count=$((count + 1)); write $count $count
  [ $count = 1 ] && echo started
  sleep 0.5
done
write last $count
"""


@pytest.fixture(scope="module")
def karpenter(lab, agent):
    with real_karpenter.RealKarpenter(lab) as karpenter:
        yield karpenter


@pytest.fixture(scope="module")
def pods(lab, karpenter):
    """Writers on the pool's first node. Each volume's bucket is named after its write mode."""
    for mode in MODES:
        bucket, attributes = lab.minio.bucket(mode), {"writeMode": mode}
        lab.apply(*objects.s3_volume(mode, bucket, lab.minio.endpoint, attributes=attributes))
    claims = {f"/{mode}": mode for mode in MODES}
    pods = stateful_set(lab, "writer", WRITER, claims, replicas=2, **POOL)
    join(karpenter, "first")
    wait_writing(lab, "first", pods)
    assert mount_failures(lab, "first") == []
    return pods


def join(karpenter, name):
    karpenter.launch(name, [taint()], labels=POOL)
    karpenter.register(name)


def mount_failures(lab, node):
    return [(pod, text) for pod, text in failed_mounts(lab, node) if AUTHORIZER_LAG not in text]


def lost_writes(lab, bucket, writer):
    """The keys that a writer which has ended wrote, and that the bucket lacks or has wrong."""
    if not (last := lab.minio.get(bucket, f"{writer}.last")):
        return [f"{bucket}/{writer}.last"]
    wanted = {f"{writer}.{number}": b"%d\n" % number for number in range(1, int(last) + 1)}
    return [f"{bucket}/{key}" for key in wanted if lab.minio.get(bucket, key) != wanted[key]]


@pytest.mark.parametrize("number", range(1, DISRUPTIONS + 1))
def test_a_disruption_loses_no_write_and_fails_no_mount(lab, karpenter, pods, number, tmp_path):
    (old,), new = lab.workers, f"replacement-{number}"
    karpenter.disrupt(old)
    join(karpenter, new)
    karpenter.drain(old)
    kept = lab.machine.folder / old  # As links, so as not to put off the power cut.
    lab.run("cp", "-al", lab.workers[old].machine.logs, kept, check=False)
    karpenter.terminate(old)
    shutil.move(kept, tmp_path)
    wait_writing(lab, new, pods)

    lost = [key for mode in MODES for pod in pods for key in lost_writes(lab, mode, f"{old}.{pod}")]
    failures = mount_failures(lab, new)
    assert lost == failures == [], f"Lost writes: {lost}. FailedMount: {failures}."


def test_a_disruption_waits_for_a_large_last_file_while_the_store_pauses(lab, karpenter, pods):
    (old,), size = lab.workers, 50_000_000
    script = f"""
    trap 'head -c {size} /dev/zero >/staged/$NODE.large; echo written; exit' TERM
    echo started; sleep 9999 & wait
    """
    [pod] = stateful_set(lab, "saver", script, {"/staged": "staged"}, replicas=1, **POOL)
    wait_writing(lab, old, [pod])
    lab.kubectl("delete", "statefulset", "writer", "--cascade=foreground")
    karpenter.disrupt(old)
    lab.minio.process.signal(signal.SIGSTOP)
    try:
        join(karpenter, "last")
        lab.wait_event(pod, "UploadsPending")
        time.sleep(25)
        assert lab.get("Node", old)
    finally:
        lab.minio.process.signal(signal.SIGCONT)
    karpenter.drain(old)
    karpenter.terminate(old)
    assert lab.minio.get("staged", f"{old}.large") == bytes(size)

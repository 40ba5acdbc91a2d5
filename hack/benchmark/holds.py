"""What it costs to hold pods' ends, beside the last release, which holds none."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

import psutil

from agent.linux.cgroups import Cgroups
from hack.benchmark.bare import on_a_bare_node
from hack.benchmark.rows import MIB, Row
from hack.lab import objects, released
from hack.lab.agent import AgentRelease
from hack.lab.bare_node import BareNode, until
from hack.lab.cluster import Lab, start_lab
from hack.lab.front import Front
from hack.lab.options import Options
from hack.lab.waiting import wait_until
from hack.paths import REPO

_MODES = ("direct", "staged")
_ROUNDS, _HELD = 12, 100
_SCRIPT = "grep -q x /data/small && echo read && sleep 1.{tenths} && echo done"


def measure(options) -> Iterator[Row]:
    samples = defaultdict(list)
    with start_lab(Options()) as lab:
        bucket = lab.minio.bucket()
        lab.minio.put(bucket, "small", "x")
        for mode in _MODES:
            attributes = {"writeMode": mode}
            lab.apply(*objects.s3_volume(mode, bucket, lab.minio.endpoint, attributes=attributes))
        earlier = released.source()
        for tree in (earlier, REPO, REPO, earlier):  # So that drift favours neither.
            AgentRelease(lab).install(tree=tree)
            for mode in _MODES:
                half = math.ceil((options.rounds or _ROUNDS) / 2)
                samples[tree is REPO, mode] += [_job(lab, mode) for _ in range(1 + half)][1:]
    last = f"release {released.LAST}"
    for mode in _MODES:
        read, end = map(list, zip(*samples[True, mode], strict=True))
        read_before, end_before = map(list, zip(*samples[False, mode], strict=True))
        yield Row(f"Pod created to its first read, {mode}", "ms", read, last, read_before, 1)
        name = f"A pod's last command to Succeeded, {mode}, with nothing pending"
        yield Row(name, "ms", end, last, end_before)
        later = [now - before for now, before in zip(sorted(end), sorted(end_before), strict=True)]
        yield Row(f"{name}: later by", "ms", later, at_most=500)
    yield from on_a_bare_node(_memory)


def _job(lab: Lab, claim: str) -> tuple[float, float]:
    """The milliseconds from a pod's creation to its read, and from its last command to its end."""
    script = _SCRIPT.format(tenths=random.randrange(10))  # So as not to keep step with kubelet.
    pod = objects.pod("job", script, claims={"/data": claim}, restartPolicy="Never")
    time.sleep(random.random())
    created = time.time()
    lab.apply(pod)
    wait_until(lambda: lab.get("Pod", "job")["status"]["phase"] == "Succeeded", interval=0.03)
    succeeded = time.time()
    lines = lab.logs("job", timestamps="true").splitlines()
    read, done = (datetime.fromisoformat(line.split()[0]).timestamp() for line in lines)
    lab.delete("Pod", "job")
    return (read - created) * 1000, (succeeded - done) * 1000


def _memory(node: BareNode) -> Iterator[Row]:
    """The holder's memory, and what the agent takes on top of serving the same pods unheld."""

    def used(pid: int) -> int:
        return psutil.Process(pid).memory_full_info().pss

    with Front(node.minio) as store:
        bucket, options = node.start().minio.bucket(), {"writeMode": "staged", "sandbox": True}
        pods = [node.pod(bucket, store.option, **options).publish() for _ in range(_HELD)]
        before = used(node.process.pid)
        with store.silence(when=lambda request: request.method == "PUT"):
            for number, pod in enumerate(pods):
                pod.run(f"echo >{number}").wait()
            for pod in pods:
                pod.sandbox.stop()
            until(lambda: node.metric("s3_held_pods") == _HELD, interval=0.5)
            cgroups, name = Cgroups(None), node.layout.holder_cgroup
            holder = sum(map(used, cgroups.pids(name)))
            total = holder + max(0, used(node.process.pid) - before)
        until(lambda: all(pod.sandbox.has_stopped() for pod in pods))
    yield Row(f"Memory for {_HELD} held pods", "MiB", [total / MIB], at_most=10)

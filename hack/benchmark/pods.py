"""What a user waits for: the time from creating a pod to its first read."""

import itertools
import random
import time
from collections.abc import Iterator
from datetime import datetime

from hack.benchmark.rows import Row
from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.api import Object
from hack.lab.cluster import Lab, start_lab
from hack.lab.options import STARTUP_TAINT, Options
from hack.lab.waiting import wait_until

_AT_ONCE, _ROUNDS = 10, 12
_SCRIPT = "trap exit TERM; {read} && echo read; sleep 9999 & wait"
_BASELINE = "with only an emptyDir"
_WITH_AGENT = {"storage": "agent"}
_numbers = itertools.count()


def measure(options) -> Iterator[Row]:
    with start_lab(Options(max_pods=_AT_ONCE + 5)) as lab:
        AgentRelease(lab).install({"s3": {"maxVolumes": _AT_ONCE + 2}})
        bucket, new = lab.minio.bucket(), [f"new-{number}" for number in range(_AT_ONCE)]
        lab.minio.put(bucket, "small", "x")
        for name in (*new, "shared"):
            lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint))
        lab.apply(objects.pod("sharer", claims={"/data": "shared"}))
        lab.wait_running("sharer")
        wait_until(lambda: all(_is_bound(lab, claim) for claim in new), "the claims")

        first, shared, plain = _rounds(lab, options.rounds or _ROUNDS, new[:1], ["shared"], [None])
        name = "Pod created to its first read"
        yield Row(f"{name}, on a first volume", "ms", first, _BASELINE, plain, 1.2)
        yield Row(f"{name}, on a shared volume", "ms", shared, _BASELINE, plain, 1.2)
        ours, plain = _rounds(lab, max(1, (options.rounds or _ROUNDS) // 3), new, [None] * _AT_ONCE)
        name = f"{_AT_ONCE} pods with a new volume each, created at once, to the last first read"
        yield Row(name, "ms", ours, _BASELINE, plain, 1.3)


def with_a_secret(options) -> Iterator[Row]:
    """Only kubelet's call brings a volume's Secret, so its daemon gets no head start."""
    with start_lab(Options()) as lab:
        AgentRelease(lab).install()
        bucket, secret = lab.minio.bucket(), {"name": "keys", "namespace": "default"}
        lab.minio.put(bucket, "small", "x")
        lab.apply(
            objects.keys_secret("keys", lab.minio.user("tenant", bucket)),
            *objects.s3_volume("keyed", bucket, lab.minio.endpoint, nodePublishSecretRef=secret),
        )
        wait_until(lambda: _is_bound(lab, "keyed"), "the claim")
        ours, plain = _rounds(lab, options.rounds or _ROUNDS, ["keyed"], [None])
        name = "Pod created to its first read, on a volume with a Secret"
        yield Row(name, "ms", ours, _BASELINE, plain, 1.3)


def on_a_new_node(options) -> Iterator[Row]:
    """A pod waits, and a node joins for it: gated and with the agent, or with neither."""
    with start_lab(Options()) as lab:
        AgentRelease(lab).install({"nodeSelector": _WITH_AGENT}, wait=False)
        bucket = lab.minio.bucket()
        lab.minio.put(bucket, "small", "x")
        lab.apply(*objects.s3_volume("first", bucket, lab.minio.endpoint))
        wait_until(lambda: _is_bound(lab, "first"), "the claim")
        count = max(1, (options.rounds or _ROUNDS) // 3)
        rounds = [(_join(lab, "first"), _join(lab, None)) for _ in range(count)]
    ours, plain = map(list, zip(*rounds, strict=True))
    name = "A new node's kubelet started to its first pod's read"
    yield Row(name, "s", ours, f"{_BASELINE}, no gate and no agent", plain)
    yield Row(f"{name}: later by", "s", [gated - bare for gated, bare in rounds], at_most=3)


def _join(lab: Lab, volume: str | None) -> float:
    """The seconds from starting a kubelet, whose images are there, until its pod has read."""
    name = f"joined-{next(_numbers)}"
    pod, labels = _pod(name, volume), {"pool": name}
    pod["spec"]["nodeSelector"] = labels
    lab.apply(pod)
    if volume:
        node = lab.add_node(name, labels=labels | _WITH_AGENT, taints=(STARTUP_TAINT,))
    else:
        node = lab.add_node(name, labels=labels, preload=())
    started = (node.machine.folder / "kubelet.json").stat().st_mtime  # Written just before.
    seconds = _last_read(lab, [name]) - started
    lab.remove_node(name)
    return seconds


def _rounds(lab: Lab, count: int, *cases: list[str | None]) -> Iterator[list[float]]:
    """The samples of each case, which has a pod for each volume. The cases take turns."""
    rounds = [[_until_all_have_read(lab, volumes) for volumes in cases] for _ in range(count)]
    return map(list, zip(*rounds, strict=True))


def _until_all_have_read(lab: Lab, volumes: list[str | None]) -> float:
    """The milliseconds from creating the pods until the last one has read."""
    pods = {(name := f"pod-{next(_numbers)}"): _pod(name, volume) for volume in volumes}
    time.sleep(random.random())  # So that no case keeps step with one of kubelet's loops.
    created = time.time()
    lab.apply(*pods.values())
    time.sleep(1.2 + 0.3 * len(pods))
    last = _last_read(lab, list(pods))
    lab.delete("Pod", *pods)
    return (last - created) * 1000


def _last_read(lab: Lab, pods: list[str]) -> float:
    """When the last pod read. The runtime stamps each line, so it does not matter when we look."""
    lab.wait_running(*pods)
    lines = [wait_until(lambda pod=pod: lab.logs(pod, timestamps="true")) for pod in pods]
    assert all(line.split()[1:] == ["read"] for line in lines), lines
    return max(datetime.fromisoformat(line.split()[0]) for line in lines).timestamp()


def _pod(name: str, volume: str | None) -> Object:
    if volume:
        script = _SCRIPT.format(read="grep -q x /data/small")
        return objects.pod(name, script, claims={"/data": volume})
    pod = objects.pod(name, _SCRIPT.format(read="ls /data"), claims={"/data": "empty"})
    pod["spec"]["volumes"] = [{"name": "empty", "emptyDir": {}}]
    return pod


def _is_bound(lab: Lab, claim: str) -> bool:
    return lab.get("PersistentVolumeClaim", claim)["status"]["phase"] == "Bound"

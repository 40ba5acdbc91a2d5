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
from hack.lab.options import Options
from hack.lab.waiting import wait_until

_AT_ONCE = 10
_SCRIPT = "trap exit TERM; {read} && echo read; sleep 9999 & wait"
_BASELINE = "with only an emptyDir"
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

        first, shared, plain = _rounds(lab, options.rounds, new[:1], ["shared"], [None])
        name = "Pod created to its first read"
        yield Row(f"{name}, on a first volume", "ms", first, _BASELINE, plain, 1.2)
        yield Row(f"{name}, on a shared volume", "ms", shared, _BASELINE, plain, 1.2)
        ours, plain = _rounds(lab, max(1, options.rounds // 3), new, [None] * _AT_ONCE)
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
        ours, plain = _rounds(lab, options.rounds, ["keyed"], [None])
        name = "Pod created to its first read, on a volume with a Secret"
        yield Row(name, "ms", ours, _BASELINE, plain, 1.3)


def _rounds(lab: Lab, count: int, *cases: list[str | None]) -> Iterator[list[float]]:
    """The samples of each case, which has a pod for each volume. The cases take turns."""
    rounds = [[_until_all_have_read(lab, volumes) for volumes in cases] for _ in range(count)]
    return map(list, zip(*rounds, strict=True))


def _until_all_have_read(lab: Lab, volumes: list[str | None]) -> float:
    """The milliseconds from creating the pods until the last one has read.

    The runtime stamps each pod's line, so nothing has to poll while they start.
    """
    pods = {(name := f"pod-{next(_numbers)}"): _pod(name, volume) for volume in volumes}
    time.sleep(random.random())  # So that no case keeps step with one of kubelet's loops.
    created = time.time()
    lab.apply(*pods.values())
    time.sleep(1.2 + 0.3 * len(pods))
    lab.wait_running(*pods)
    lines = [wait_until(lambda pod=pod: lab.logs(pod, timestamps="true")) for pod in pods]
    assert all(line.split()[1:] == ["read"] for line in lines), lines
    lab.delete("Pod", *pods)
    last = max(datetime.fromisoformat(line.split()[0]) for line in lines)
    return (last.timestamp() - created) * 1000


def _pod(name: str, volume: str | None) -> Object:
    if volume:
        script = _SCRIPT.format(read="grep -q x /data/small")
        return objects.pod(name, script, claims={"/data": volume})
    pod = objects.pod(name, _SCRIPT.format(read="ls /data"), claims={"/data": "empty"})
    pod["spec"]["volumes"] = [{"name": "empty", "emptyDir": {}}]
    return pod


def _is_bound(lab: Lab, claim: str) -> bool:
    return lab.get("PersistentVolumeClaim", claim)["status"]["phase"] == "Bound"

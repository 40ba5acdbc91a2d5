"""How many open files survive when all of a full node's daemons die at once."""

import math
import os
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import replace

from hack.benchmark.bare import on_a_bare_node
from hack.benchmark.rows import Row
from hack.lab import released
from hack.lab.bare_node import BareNode, Pod, is_running, until
from hack.paths import REPO

# It joins the pod, opens the file and reads none of it until told, so no cache can answer.
_HOLDER = 'echo 0 >"$0/cgroup.procs" && exec 3<"$1" && echo && read _ && exec cat <&3'


def measure(options) -> Iterator[Row]:
    count = options.daemons
    [before] = on_a_bare_node(_survivors, count=count, source=str(released.source()))
    [now] = on_a_bare_node(_survivors, count=count, source=str(REPO))
    baseline = {"baseline_name": f"release {released.LAST}", "baseline": before.samples}
    yield replace(now, **baseline, at_least=math.ceil(0.95 * count), absolute=True)


def _survivors(node: BareNode, count: int, source: str) -> Iterator[Row]:
    """Each pod has a volume and one open file, which it reads as soon as its daemon is dead."""
    with_default_hold = ("env", "--unset=CSI_NODE_AGENT_MOUNT_HOLD", f"--chdir={source}")
    node.start(f"--max-volumes={count}", "--mount-budget=8Gi", wrapper=with_default_hold)
    bucket = node.pod().seed().bucket
    pods = [node.pod(bucket, volume=f"v{n}", read_only=True).publish() for n in range(count)]
    holders = [_hold_a_file(pod) for pod in pods]
    pids = [daemon["pid"] for daemon in node.daemons()]
    assert len(pids) == count
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, pids)), "the daemons to die")
    for holder in holders:
        holder.stdin.write(b"\n")
    read = [holder.communicate(timeout=600)[0] for holder in holders]
    assert set(read) <= {bucket.encode(), b""}, "a reader got wrong bytes"
    name = f"Open files that survive when {count} daemons die at once"
    yield Row(name, "files", [read.count(bucket.encode())])


def _hold_a_file(pod: Pod) -> subprocess.Popen:
    file = pod.container().root / "data/seed"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    holder = subprocess.Popen(["sh", "-c", _HOLDER, pod.cgroup, file], **pipes)
    assert holder.stdout.readline(), "the file did not open"
    return holder

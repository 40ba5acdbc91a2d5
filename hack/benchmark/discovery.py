"""What finding the drivers costs a new node in a cluster with many DaemonSets, and an idle one."""

import time
from collections.abc import Iterator
from pathlib import Path

from hack.benchmark.gate import NO_KUBELET
from hack.benchmark.rows import MIB, Row
from hack.lab import objects, released
from hack.lab.agent import AgentProcess
from hack.lab.api import Object
from hack.lab.cluster import Lab, start_lab
from hack.lab.gated_node import GatedNode, entry, taint
from hack.lab.options import Options
from hack.lab.waiting import wait_until
from hack.paths import REPO

_DAEMONSETS, _PLUGINS, _ROUNDS = 200, 5, 12
_RELEASE = "0.3.0"


def measure(options) -> Iterator[Row]:
    """There is no kubelet and no S3 driver, so no wait for either hides the agent's own time."""
    old = released.source(_RELEASE)
    with start_lab(Options(**NO_KUBELET)) as lab, GatedNode(lab, lab.machine.folder) as node:
        drivers = [f"driver-{number}.example.com" for number in range(_PLUGINS)]
        lab.apply(*map(objects.csi_driver, drivers), *map(_daemonset, range(_DAEMONSETS)))
        node.set_entries(*(entry(driver, 25) for driver in drivers))
        count = 1 + (options.rounds or _ROUNDS)  # The first round compiles both.
        rounds = [(*_open(lab, node, REPO), *_open(lab, node, old)) for _ in range(count)][1:]
        seconds, memory, old_seconds, old_memory = map(list, zip(*rounds, strict=True))
        name = f"Agent's start to taint gone, with {_DAEMONSETS} DaemonSets"
        yield Row(name, "s", seconds, _RELEASE, old_seconds)
        later = [ours - theirs for ours, theirs in zip(seconds, old_seconds, strict=True)]
        yield Row(f"{name}: later by", "s", later, at_most=0.2)
        yield Row("The agent's peak memory until then", "MiB", memory, _RELEASE, old_memory)

        with _start(lab, node, REPO) as agent:
            node.wait_taints()
            assert node.status()["gate"]["found"] == drivers
            time.sleep(10)  # Until the condition and the Events have been written.
            before = agent.metric("csi_node_agent_api_requests_total")
            time.sleep(options.idle)
            sent = agent.metric("csi_node_agent_api_requests_total") - before
        name = f"Idle API requests with {_PLUGINS} found drivers, watches too"
        yield Row(name, "a minute", [sent / options.idle * 60], at_most=2)


def _start(lab: Lab, node: GatedNode, source: Path) -> AgentProcess:
    node.set_taints(taint())
    flags = ["--no-s3", f"--kubelet-dir={node.kubelet_dir}"]
    flags.append(f"--control-socket={lab.machine.folder}/control.sock")
    return AgentProcess(lab, *flags, node=node.name, env={"PYTHONPATH": str(source)})


def _open(lab: Lab, node: GatedNode, source: Path) -> tuple[float, float]:
    """The seconds until a new agent has lifted the taint, and its peak memory in MiB."""
    with _start(lab, node, source) as agent:
        started = time.perf_counter()
        wait_until(lambda: not node.taints(), "the taint to go", interval=0.02)
        seconds = time.perf_counter() - started
        status = Path(f"/proc/{agent.process.pid}/status").read_text()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MIB


def _daemonset(number: int) -> Object:
    """About the size of a real chart's. The first few run a plugin, and are meant for the node."""
    env = [{"name": f"SETTING_{n}", "value": f"the value of setting {n}"} for n in range(12)]
    mounts = [{"name": f"volume-{n}", "mountPath": f"/mnt/{n}"} for n in range(6)]
    containers = [
        {"name": f"part-{n}", "image": "example.com/part:1", "env": env, "volumeMounts": mounts}
        for n in range(3)
    ]
    spec = {
        "containers": containers,
        "volumes": [{"name": m["name"], "hostPath": {"path": m["mountPath"]}} for m in mounts],
        "tolerations": [{"operator": "Exists"}],
    }
    if number < _PLUGINS:
        socket = f"/var/lib/kubelet/plugins/driver-{number}.example.com/csi.sock"
        containers[0]["args"] = [f"--kubelet-registration-path={socket}"]
    else:
        spec["nodeSelector"] = {"pool": f"pool-{number}"}
    return objects.daemonset(f"set-{number}", spec)

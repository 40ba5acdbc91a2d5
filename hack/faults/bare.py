"""Several faults a second on a node with no Kubernetes. This process makes kubelet's calls."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import ClassVar, NamedTuple

import grpc
import psutil

from agent.linux.cgroups import TOP
from agent.report.control import ControlError, ask
from hack.faults import hog
from hack.faults.run import SUBPATH, Chaos
from hack.lab import tools
from hack.lab.bare_node import MEMORY, BareNode, Pod, until
from hack.lab.event_sink import EventSink
from hack.lab.readers import READERS, Readers
from hack.lab.writers import WRITERS, install_busybox


class Volume(NamedTuple):
    steady_pods: tuple[tuple[str, ...], ...]
    """The kinds that run in each. A passing pod runs the readers and one of the writers."""
    writers: tuple[str, ...] = ()
    attributes: Mapping[str, str] = {}


# The shell has a pod of its own, so that no Event about another writer can excuse its losses.
_SHELL = "shell_writer"
_VOLUMES = {
    "writable": Volume(((*READERS, *(w for w in WRITERS if w != _SHELL)), (_SHELL,)), WRITERS),
    "read-only": Volume((READERS,)),
}
_VOLUMES["staged"] = _VOLUMES["writable"]._replace(attributes={"writeMode": "staged"})
_PASSING_PODS = 2
_BUDGET = 768 << 20
_ALARM = re.compile("Traceback|WARNING finding reason=PodNeedsRestart")


class _Workload(NamedTuple):
    pod: Pod
    volume: str
    prefix: str
    readers: Readers


class BareChaos(Chaos):
    """Run it in a sandbox. `without` are the writers to leave out, and `volumes` default to all.

    Every volume gets the mount options in `options`.
    """

    VOLUMES: ClassVar = _VOLUMES
    ROUND: ClassVar = {
        "kill_daemon": 7,
        "replace_daemon": 6,
        "kill_relay": 3,
        "kill_draining": 2,
        "rotate_keys": 2,
        "replace_pod": 2,
        "freeze_daemon": 1,
        "slow_store": 1,
        "memory_pressure": 1,
        "kill_agent": 1,
        "roll_out": 1,
    }
    LONGEST_PAUSE = 0.2

    def __init__(
        self,
        node: BareNode,
        seed: int,
        without: Collection[str] = (),
        volumes: Collection[str] = (),
        options: Collection[str] = (),
    ) -> None:
        super().__init__(node.minio, volumes or self.VOLUMES, seed)
        self._node, self._workloads = node, []
        self._without, self._options = without, options
        self._steady_pods = 0
        self._before = set(psutil.pids())
        self._sink = EventSink(node)
        for volume, bucket in self.buckets.items():
            self.keys[volume] = self.minio.user(f"user-of-{bucket}", bucket)

    def run(self, faults: int, only: Collection[str] = ()) -> list[str]:
        with self._sink:
            return super().run(faults, only)

    def start(self) -> None:
        flags = f"--mount-budget={_BUDGET}", "--max-volumes=16"
        self._node.start(*flags, env={"FAULT_UNPACED_EVENTS": "1"})
        for name in self.buckets:
            for kinds in filter(None, map(self._wanted, self.VOLUMES[name].steady_pods)):
                self._add_pod(name, "plain", kinds)
        self._steady_pods = len(self._workloads)
        for workload in self._workloads:
            workload.readers.wait_for_calls()

    def finish(self) -> None:
        for workload in self._workloads:
            workload.readers.wait_for_calls()
        while self._workloads:
            self._remove_pod(self._workloads.pop())
        self.problems += (line for line in self._node.logs().splitlines() if _ALARM.search(line))

    def daemons(self) -> list[dict]:
        return self._node.daemons()

    def send(self, pid: int, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    def ask_to_replace(self, volume: str) -> str:
        try:
            answer = ask(self._node.control, "replace", volumes=[volume], outdated=False, all=False)
        except ControlError as error:
            return str(error)
        return "; ".join(each["problem"] for each in answer["daemons"] if not each["replaced"])

    def hand_over_keys(self, volume: str) -> None:
        self._publish(volume, *(each.pod for each in self._workloads if each.volume == volume))

    def leftovers(self) -> list[str]:
        agent, found = self._node.process.pid, self._node.leftovers()
        for pid in set(psutil.pids()) - self._before - {agent}:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                found.append(f"process {pid} ({process.status()}) {process.cmdline()}")
        for descriptor in os.scandir(f"/proc/{agent}/fd"):
            with suppress(FileNotFoundError):
                if os.readlink(descriptor) == "/dev/fuse":
                    found.append(f"FUSE descriptor {descriptor.name} in the agent")
        return found

    def events(self) -> list[dict]:
        return self._sink.events

    def memory_pressure(self) -> str | None:
        """One daemon fills the budget until the agent acts or, every other time, the kernel."""
        how = ("overflow", "fill")[self.injected["memory_pressure"] % 2]
        volume = self.random.choice(list(self.buckets))
        pids = {str(d["pid"]) for d in self.daemons() if d["volume"] == volume}
        for members in (MEMORY.path / TOP).glob("*/cgroup.procs"):
            with suppress(OSError):  # The cgroup has just gone.
                for pid in pids.intersection(members.read_text().split()):
                    command = [sys.executable, "-S", hog.__file__, members.parent, pid]
                    run = partial(
                        subprocess.run, [*command, str(_BUDGET), how], capture_output=True
                    )
                    return f"{pid} of {volume}, {how}" if self.meanwhile("memory", run) else None
        return None

    def kill_agent(self) -> str:
        return self._restart_agent(signal.SIGKILL)

    def roll_out(self) -> str:
        return self._restart_agent(signal.SIGTERM)

    def replace_pod(self) -> str:
        if len(self._workloads) >= self._steady_pods + _PASSING_PODS:
            self._remove_pod(self._workloads.pop(self._steady_pods))
        volume, shape = map(self.random.choice, ([*self.buckets], ("plain", "subPath", "slave")))
        writers = self._wanted(self.VOLUMES[volume].writers)
        writer = self.random.sample(writers, bool(writers))
        pod = self._add_pod(volume, shape, (*READERS, *writer))
        return ", ".join([f"{pod.name} of {volume}", shape, *writer])

    def _wanted(self, kinds: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(kind for kind in kinds if kind not in self._without)

    def _restart_agent(self, number: signal.Signals) -> str:
        """One time in three, a daemon dies too while no agent runs."""
        pids = [daemon["pid"] for daemon in self.daemons() if daemon["pid"]]
        victims = pids[:1] if self.random.random() < 1 / 3 else []
        self._node.stop(number)
        for pid in victims:
            self.send(pid, signal.SIGKILL)
        self._node.start()
        return "".join(f"and daemon {pid}" for pid in victims)

    def _publish(self, volume: str, *pods: Pod) -> None:
        """Like kubelet, it lets no pod wait for another: new keys count once all have them."""
        keys = self.keys[volume]
        for pod in pods:
            pod.request.secrets.update(key_id=keys.key_id, access_key=keys.access_key)
        for pod in [pod for pod in pods if not _is_published(pod)]:
            until(pod.publish, f"{pod.name} to be published", ignore=grpc.RpcError, interval=0.1)

    def _add_pod(self, volume: str, shape: str, kinds: tuple[str, ...]) -> Pod:
        """A container that meets a dead mount does not start. A new pod then takes its place."""
        spec = self.VOLUMES[volume]
        settings = {"volume": volume, "read_only": not spec.writers, **spec.attributes}

        def attempt() -> _Workload:
            pod = self._node.pod(self.buckets[volume], *self._options, **settings)
            self._publish(volume, pod)
            try:
                mount = {"source": pod.subpath(SUBPATH)} if shape == "subPath" else {}
                mount["propagation"] = "slave" if shape == "slave" else "private"
                container = pod.container(mount)
            except OSError:
                self._unpublish(pod)
                raise
            install_busybox(container.root, tools.tool("busybox"))
            running = Readers(container.process.pid, kinds=kinds, pause=0.15, hold=2)
            return _Workload(pod, volume, f"{SUBPATH}/" if shape == "subPath" else "", running)

        self._workloads.append(until(attempt, "a container to start"))
        return self._workloads[-1].pod

    def _remove_pod(self, workload: _Workload) -> None:
        pod = workload.pod
        self.stop_readers(pod.name, workload.readers, pod.bucket, workload.prefix)
        self._unpublish(pod)

    def _unpublish(self, pod: Pod) -> None:
        what = f"{pod.name} to be unpublished"
        until(lambda: pod.unpublish() is None, what, ignore=grpc.RpcError, interval=0.1)


def _is_published(pod: Pod) -> bool:
    try:
        pod.publish()
    except grpc.RpcError:
        return False
    return True

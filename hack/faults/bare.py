"""Several faults a second on a node with no Kubernetes. This process makes kubelet's calls."""

import os
import re
import signal
from contextlib import suppress
from typing import ClassVar, NamedTuple

import grpc
import psutil

from agent.report.control import ControlError, ask
from hack.faults.run import SUBPATH, Chaos
from tests.support.bare_node import BareNode, Pod, until
from tests.support.readers import READERS, WRITER, Readers

_VOLUMES = ("writable", "read-only")
_PASSING_PODS = 2
_ALARM = re.compile("Traceback|WARNING finding reason=PodNeedsRestart")


class _Workload(NamedTuple):
    pod: Pod
    volume: str
    prefix: str
    readers: Readers


class BareChaos(Chaos):
    """Run it in a sandbox."""

    ROUND: ClassVar = {
        "kill_daemon": 7,
        "replace_daemon": 6,
        "kill_relay": 3,
        "kill_draining": 2,
        "rotate_keys": 2,
        "replace_pod": 2,
        "freeze_daemon": 1,
        "kill_agent": 1,
        "roll_out": 1,
    }
    LONGEST_PAUSE = 0.2

    def __init__(self, node: BareNode, seed: int) -> None:
        super().__init__(node.minio, _VOLUMES, seed)
        self._node, self._workloads = node, []
        self._before = set(psutil.pids())
        for volume, bucket in self.buckets.items():
            self.keys[volume] = self.minio.user(f"user-of-{bucket}", bucket)

    def start(self) -> None:
        self._node.start("--mount-budget=4Gi", "--max-volumes=16")
        for volume in _VOLUMES:
            self._add_pod(volume, "plain")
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

    def kill_agent(self) -> str:
        return self._restart_agent(signal.SIGKILL)

    def roll_out(self) -> str:
        return self._restart_agent(signal.SIGTERM)

    def replace_pod(self) -> str:
        if len(self._workloads) >= len(_VOLUMES) + _PASSING_PODS:
            self._remove_pod(self._workloads.pop(len(_VOLUMES)))
        volume, shape = map(self.random.choice, (_VOLUMES, ("plain", "subPath", "slave")))
        return f"{self._add_pod(volume, shape).name} of {volume}, {shape}"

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

    def _add_pod(self, volume: str, shape: str) -> Pod:
        """A container that meets a dead mount does not start. A new pod then takes its place."""
        writable = volume == "writable"

        def attempt() -> _Workload:
            pod = self._node.pod(self.buckets[volume], volume=volume, read_only=not writable)
            self._publish(volume, pod)
            try:
                mount = {"source": pod.subpath(SUBPATH)} if shape == "subPath" else {}
                mount["propagation"] = "slave" if shape == "slave" else "private"
                container = pod.container(mount)
            except OSError:
                self._unpublish(pod)
                raise
            kinds = (*READERS, WRITER) if writable else READERS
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

"""Faults under a real kubelet, with the chart's DaemonSet and real pods."""

import itertools
import signal
from typing import ClassVar

from hack.faults.run import Chaos
from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.cluster import Lab
from hack.lab.leftovers import leftovers
from hack.lab.readers import Readers
from hack.lab.waiting import wait_until
from hack.paths import say

# A write is acknowledged only when dd has seen its close succeed.
_WRITER = """
trap exit TERM
while :; do
  name=$(cat /proc/sys/kernel/random/uuid)
  head -c $((1 + RANDOM * 8)) /dev/urandom >/tmp/next
  dd if=/tmp/next of=/data/$name bs=64k status=none 2>/dev/null &&
    echo ack $name $(md5sum </tmp/next)
  sleep 0.3
done
"""
_WRITABLE = ("first", "second")
_WITH_SECRET = ("second", "read-only")
_STEADY_PODS = 3


class ClusterChaos(Chaos):
    ROUND: ClassVar = {
        "kill_daemon": 3,
        "replace_daemon": 2,
        "replace_pod": 2,
        "kill_relay": 2,
        "kill_draining": 1,
        "rotate_keys": 1,
        "freeze_daemon": 1,
        "kill_agent": 1,
        "roll_out": 1,
        "restart_kubelet": 1,
    }
    LONGEST_PAUSE = 1.0

    def __init__(self, lab: Lab, seed: int) -> None:
        super().__init__(lab.minio, (*_WRITABLE, "read-only"), seed)
        self._lab, self._agent = lab, AgentRelease(lab)
        self._numbers = itertools.count()
        self._pods: dict[str, tuple[str, str]] = {}  # Writers by name: the bucket and the subPath.
        self._readers: dict[str, Readers] = {}  # By volume.
        self._failed_starts = 0

    def start(self) -> None:
        lab = self._lab
        self._agent.install({"s3": {"maxVolumes": 8}, "extraArgs": ["--mount-max-backoff=1s"]})
        for name, bucket in self.buckets.items():
            settings = {"writable": name in _WRITABLE}
            if name in _WITH_SECRET:
                self.keys[name] = self.minio.user(f"user-of-{name}", bucket)
                self.hand_over_keys(name)
                settings["nodePublishSecretRef"] = {"name": name, "namespace": "default"}
            lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint, **settings))
        for _ in range(_STEADY_PODS):
            self._add_pod()
        read = {volume: f"reader-{volume}" for volume in ("first", "read-only")}
        lab.apply(*(objects.pod(pod, claims={"/data": volume}) for volume, pod in read.items()))
        for volume, pod in read.items():
            pid = lab.container_pid(pod)
            self._readers[volume] = Readers(pid, pause=0.3, hold=10, wrap=lab.machine.wrap)
        self._wait_for_writes()

    def finish(self) -> None:
        self._agent.wait_ready()
        self._wait_for_writes()
        for volume, running in self._readers.items():
            running.wait_for_calls()
            self.stop_readers(f"reader-{volume}", running, self.buckets[volume])
        for pod in list(self._pods):
            self._remove_pod(pod)
        self._lab.delete_pods()
        for event in self._lab.events(reason="PodNeedsRestart"):
            self.problems.append(f"{event['involvedObject']['name']}: {event['message']}")
        say(f"{self._failed_starts} containers met a dead mount before they had started.")

    def daemons(self) -> list[dict]:
        return wait_until(self._agent.daemons, "the agent to list its daemons", ignore=Exception)

    def send(self, pid: int, number: signal.Signals) -> None:
        self._lab.run("kill", f"-{number}", str(pid), check=False)

    def ask_to_replace(self, volume: str) -> str:
        self.daemons()  # Until an agent answers.
        result = self._agent.cli("replace", volume, check=False)
        return " ".join((result.stdout + result.stderr).split()) if result.returncode else ""

    def hand_over_keys(self, volume: str) -> None:
        """A change to a pod makes kubelet publish again now, and not within a minute or two."""
        self._lab.apply(objects.keys_secret(volume, self.keys[volume]))
        note = {"metadata": {"annotations": {"rotation": str(self.injected.total())}}}
        for pod in self._lab.items("Pod"):
            meta, claims = pod["metadata"], {each["name"] for each in pod["spec"]["volumes"]}
            if volume in claims and "deletionTimestamp" not in meta:
                self._lab.patch("Pod", meta["name"], note)

    def leftovers(self) -> list[str]:
        return leftovers(self._lab)

    def events(self) -> list[dict]:
        return [e for e in self._lab.events() if "csi-node-agent" in e.get("source", {}).values()]

    def kill_agent(self) -> str:
        """The lab has its own PID namespace, so only its agent can match."""
        search = ("pgrep", "--oldest", "--full", "bin/csi-node-agent run")
        pid = wait_until(lambda: self._lab.run(*search, check=False).stdout.strip(), "the agent")
        self.send(int(pid), signal.SIGKILL)
        return pid

    def roll_out(self) -> str:
        self._agent.restart()
        return ""

    def restart_kubelet(self) -> str:
        self._lab.restart_kubelet()
        return ""

    def replace_pod(self) -> str:
        passing = list(self._pods)[_STEADY_PODS:]
        if len(passing) >= 2:
            self._remove_pod(passing[0])
        return self._add_pod()

    def _add_pod(self) -> str:
        number = next(self._numbers)
        name, volume = f"writer-{number}", _WRITABLE[number % len(_WRITABLE)]
        pod = objects.pod(name, _WRITER, claims={"/data": volume})
        [mount] = pod["spec"]["containers"][0]["volumeMounts"]
        mount |= [{}, {"subPath": name}, {"mountPropagation": "HostToContainer"}][number % 3]
        self._lab.apply(pod)
        self._pods[name] = self.buckets[volume], f"{name}/" if "subPath" in mount else ""
        return name

    def _acks(self, pod: str) -> list[list[str]]:
        lines = (line.split() for line in self._lab.logs(pod).splitlines())
        return [words[1:3] for words in lines if len(words) == 4 and words[0] == "ack"]

    def _wait_for_writes(self) -> None:
        self._lab.wait_running(*self._pods)
        for pod in self._pods:
            before = len(wait_until(lambda pod=pod: self._acks(pod), pod, ignore=Exception))
            wait_until(lambda p=pod, n=before: len(self._acks(p)) > n, f"{pod} to write again")

    def _remove_pod(self, pod: str) -> None:
        bucket, prefix = self._pods.pop(pod)
        for status in self._lab.get("Pod", pod)["status"].get("containerStatuses", []):
            ended = status.get("lastState", {}).get("terminated", {})
            if ended.get("reason") == "StartError":
                self._failed_starts += 1
            elif status["restartCount"]:
                self.problems.append(f"{pod} was restarted: {ended}")
            if "running" in status["state"]:
                acks = wait_until(lambda: [self._acks(pod)], f"{pod}'s log", ignore=Exception)[0]
                self.acknowledged |= {(bucket, prefix + name): md5 for name, md5 in acks}
        self._lab.api.delete("Pod", pod, "default")

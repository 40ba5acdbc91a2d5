"""What `hack/chaos` runs: seeded faults against pods that write without pause."""

import argparse
import hashlib
import itertools
import random
import time
from collections import Counter

from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.cluster import Lab, start_lab
from hack.lab.diagnostics import diagnostics
from hack.lab.leftovers import leftovers
from hack.lab.options import QUICK_RESTARTS, Options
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
_VOLUMES = ("first", "second")
_STEADY_PODS = 3


class Chaos:
    def __init__(self, lab: Lab, seed: int) -> None:
        self._lab, self._random = lab, random.Random(seed)
        self._agent = AgentRelease(lab).install({"extraArgs": ["--mount-max-backoff=1s"]})
        self._buckets = {name: lab.minio.bucket() for name in _VOLUMES}
        for name, bucket in self._buckets.items():
            lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint))
        self._numbers = itertools.count()
        self._pods: dict[str, tuple[str, str]] = {}  # By name: its bucket and its subPath.
        self._acknowledged: dict[tuple[str, str], str] = {}
        self._problems: list[str] = []
        self._failed_starts = 0

    def run(self, faults: int) -> list[str]:
        """Returns what went wrong. Faults overlap: the next does not wait for a recovery."""
        for _ in range(_STEADY_PODS):
            self._add_pod()
        self._wait_for_writes()
        kinds = [self.kill_daemon, self.freeze_daemon, self.kill_agent, self.roll_out]
        kinds += [self.restart_kubelet, self.replace_pod, self.kill_daemon, self.replace_pod]
        rounds = (self._random.sample(kinds, len(kinds)) for _ in itertools.count())
        injected: Counter[str] = Counter()
        for number, fault in enumerate(
            itertools.islice(itertools.chain.from_iterable(rounds), faults)
        ):
            say(f"{number + 1}/{faults} {fault.__name__.replace('_', ' ')}")
            fault()
            injected[fault.__name__] += 1
            time.sleep(self._random.random())
        self._agent.wait_ready()
        self._wait_for_writes()
        pods = list(self._pods)
        for pod in pods:
            self._remove_pod(pod)
        self._lab.delete_pods()
        self._verify()
        say(f"Faults: {dict(injected)}")
        say(f"{len(self._acknowledged)} acknowledged writes checked against the buckets.")
        say(f"{self._failed_starts} containers met a dead mount before they had started.")
        return self._problems

    def kill_daemon(self) -> None:
        self._signal("-KILL", "-u", "1000")

    def freeze_daemon(self) -> None:
        self._signal("-STOP", "-u", "1000")

    def kill_agent(self) -> None:
        self._signal("-KILL", "-f", "bin/csi-node-agent run")

    def roll_out(self) -> None:
        self._agent.restart()

    def restart_kubelet(self) -> None:
        self._lab.restart_kubelet()

    def replace_pod(self) -> None:
        passing = list(self._pods)[_STEADY_PODS:]
        if len(passing) >= 2:
            self._remove_pod(passing[0])
        self._add_pod()

    def _signal(self, signal: str, *which: str) -> None:
        """The lab has its own PID namespace, so only its processes can match."""
        choice = self._random.random()
        pids = wait_until(lambda: self._lab.run("pgrep", *which, check=False).stdout.split())
        self._lab.run("kill", signal, pids[int(choice * len(pids))], check=False)

    def _add_pod(self) -> None:
        number = next(self._numbers)
        name, volume = f"writer-{number}", _VOLUMES[number % len(_VOLUMES)]
        pod = objects.pod(name, _WRITER, claims={"/data": volume})
        [mount] = pod["spec"]["containers"][0]["volumeMounts"]
        mount |= [{}, {"subPath": name}, {"mountPropagation": "HostToContainer"}][number % 3]
        self._lab.apply(pod)
        self._pods[name] = self._buckets[volume], f"{name}/" if "subPath" in mount else ""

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
                self._problems.append(f"{pod} was restarted: {ended}")
            if "running" in status["state"]:
                acks = wait_until(lambda: [self._acks(pod)], f"{pod}'s log", ignore=Exception)[0]
                self._acknowledged |= {(bucket, prefix + name): md5 for name, md5 in acks}
        self._lab.api.delete("Pod", pod, "default")

    def _verify(self) -> None:
        for (bucket, key), md5 in self._acknowledged.items():
            body = self._lab.minio.get(bucket, key)
            if body is None or hashlib.md5(body).hexdigest() != md5:
                self._problems.append(f"{bucket}/{key} is {'damaged' if body else 'lost'}")
        for event in self._lab.events(reason="PodNeedsRestart"):
            self._problems.append(f"{event['involvedObject']['name']}: {event['message']}")
        try:
            wait_until(lambda: not leftovers(self._lab), timeout=90)
        except TimeoutError:
            self._problems += (f"leaked {item}" for item in leftovers(self._lab))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hack/chaos",
        description="Mixes daemon kills and freezes, agent kills, rollouts, kubelet restarts and "
        "pod churn. Passes if every acknowledged write is in its bucket, no pod was restarted "
        "and nothing leaked. Needs root.",
    )
    parser.add_argument("--faults", type=int, default=200, help="how many (default: 200)")
    parser.add_argument("--seed", type=int, default=1, help="picks their order (default: 1)")
    options = parser.parse_args(arguments)
    with start_lab(Options(**QUICK_RESTARTS)) as lab:
        try:
            problems = Chaos(lab, options.seed).run(options.faults)
        except TimeoutError as error:
            problems = [str(error)]
        for title, text in diagnostics(lab) if problems else ():
            print(f"--- {title}\n{text}")
    for problem in problems:
        say(f"FAILED: {problem}")
    if not problems:
        say("No write was lost, no pod was restarted and nothing leaked.")
    return int(bool(problems))

"""The agent as a process beside a real kubelet, on a node that fills up with real pods."""

import os
import random
import signal
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from agent.report.control import ask
from hack.benchmark.by_hand import OWN_CGROUP
from hack.benchmark.rows import MIB, Row, milliseconds
from hack.lab import images, objects, released
from hack.lab.agent import CHART, AgentProcess
from hack.lab.bare_node import call_driver, publish_request, unpublish_request
from hack.lab.cluster import Lab, start_lab
from hack.lab.options import Options
from hack.lab.waiting import wait_until
from hack.paths import REPO

_IMPORTS = (  # protobuf loads its runtime only with a first message.
    "import click, google.protobuf.wrappers_pb2, grpc, kubernetes, prometheus_client, psutil, "
    "tenacity"
)
_OBJECT_MIB = 256
_USUAL, _FULL = (11, 3, 100), (110, 32, 1000)
"""Pods, volumes and extra processes."""


@contextmanager
def _cluster() -> Iterator[Lab]:
    quicker = {"kubeAPIQPS": 200, "kubeAPIBurst": 400}
    with start_lab(Options(max_pods=120, kubelet_config=quicker)) as lab:
        csi_driver = lab.helm("template", CHART, "--show-only=templates/csidriver.yaml")
        lab.kubectl("apply", "--filename=-", input=csi_driver)
        yield lab


def usual(options) -> Iterator[Row]:
    with _cluster() as lab:
        yield _start_up(lab)
        yield from _Node(lab, _USUAL).idle(options.idle, most_cpu=0.3)


def reads(_options) -> Iterator[Row]:
    with _cluster() as lab:
        node = _Node(lab, _USUAL)
        yield from node.sequential_read()
        yield node.heal_of_twenty()


def full(options) -> Iterator[Row]:
    with _cluster() as lab:
        node = _Node(lab, _USUAL)
        before = node.costs()
        node.grow(*_FULL)
        yield from node.memory()
        yield from node.idle(options.idle, most_cpu=1.2)
        for (name, unit), samples in node.costs().items():
            title = f"{name} at ten times the size"
            yield Row(title, unit, samples, "usual size", before[name, unit], 10)


def upgrade(options) -> Iterator[Row]:
    """Measure the idle cost of the last release and then of this one, on the same volumes."""
    volumes, sources, costs = _FULL[1], (released.source(), REPO), []
    with _cluster() as lab:
        node = _Node(lab, (volumes, volumes, 0), sources[0])
        for source in sources:
            node.restart_agent(source)
            costs.append(([node.idle_rates(options.idle)[0]], [node.resident()]))
    names = (("Idle CPU", "% of a core"), ("Memory", "MiB"))
    for (name, unit), before, now in zip(names, *costs, strict=True):
        title = f"{name} after an upgrade, with {volumes} volumes"
        yield Row(title, unit, now, f"release {released.LAST}", before, 1)


def _agent(lab: Lab, source: Path = REPO) -> AgentProcess:
    flags = [f"--s3-backend={images.default_backend()}", "--max-volumes=40"]
    env = _keys(lab) | {"PYTHONPATH": str(source)}
    return AgentProcess(lab, *flags, "--mount-max-backoff=1ms", env=env)


def _keys(lab: Lab) -> dict[str, str]:
    keys = lab.minio.keys
    return {"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key}


def _start_up(lab: Lab) -> Row:
    def start() -> None:
        agents.append(agent := _agent(lab))
        wait_until(lambda: agent.http("/readyz")[0] == 200, ignore=OSError, interval=0.01)

    def imports() -> None:
        lab.spawn(sys.executable, "-c", f"{_IMPORTS}, os; os._exit(0)").wait()

    agents, ours, theirs = [], [], []
    for _ in range(16):
        ours.append(milliseconds(start))
        agents.pop().process.stop()
        theirs.append(milliseconds(imports))
    # The first start also copies the backend and waits for kubelet, which looks once a second.
    return Row("Process start to ready", "ms", ours[1:], "importing the dependencies", theirs, 2)


class _Node:
    def __init__(self, lab: Lab, size: tuple[int, int, int], source: Path = REPO) -> None:
        self._lab, self._agent = lab, None
        self.restart_agent(source)
        self._control = lab.path("/run/csi-node-agent/control.sock")
        self._bucket = lab.minio.bucket()
        lab.minio.put(self._bucket, "small", "x")
        self._pods = self._volumes = self._processes = 0
        self.grow(*size)

    def restart_agent(self, source: Path) -> None:
        if self._agent:
            self._agent.process.stop()
        self._agent = _agent(self._lab, source)
        self._agent.wait_ready()
        self._process = psutil.Process(self._agent.process.pid)

    def resident(self) -> float:
        return self._process.memory_info().rss / MIB

    def grow(self, pods: int, volumes: int, processes: int) -> None:
        """Fill the node up to these numbers.

        Each volume has one pod, and the other pods have none.
        """
        lab = self._lab
        for number in range(self._volumes, volumes):
            lab.apply(*objects.s3_volume(f"volume-{number}", self._bucket, lab.minio.endpoint))
            self._add_pod(f"volume-{number}")
        for _ in range(pods - self._pods):
            self._add_pod()
        many = (
            f"for n in $(seq {processes - self._processes}); do sleep 9999 & done >/dev/null 2>&1"
        )
        lab.run("sh", "-c", many)
        self._volumes, self._processes = volumes, processes
        wait_until(
            lambda: not lab.items("Pod", fields="status.phase!=Running"), timeout=900, interval=2
        )
        time.sleep(15)  # Until kubelet has settled.

    def costs(self) -> dict[tuple[str, str], list[float]]:
        def times(action) -> list[float]:
            return [milliseconds(action) for _ in range(15)]

        return {
            ("Memory", "MiB"): [self.resident()],
            ("A scrape", "ms"): times(lambda: self._agent.http("/metrics")),
            ("`explain`", "ms"): times(lambda: ask(self._control, "explain")),
            ("A heal", "ms"): [self._heal("volume-0", ["pod-0"]) for _ in range(7)],
        }

    def idle(self, seconds: float, most_cpu: float) -> Iterator[Row]:
        cpu, requests = self.idle_rates(seconds)
        size = f"with {self._pods} pods and {self._volumes} volumes"
        yield Row(f"Idle CPU {size}", "% of a core", [cpu], at_most=most_cpu)
        yield Row(f"Idle API requests {size}", "a minute", [requests], at_most=2)

    def idle_rates(self, seconds: float) -> tuple[float, float]:
        """Percent of a core and API requests a minute, with the probes and kubelet's calls."""

        def requests() -> float:
            name = "csi_node_agent_api_requests_total"
            return self._agent.metric(name) - self._agent.metric(name, verb="WATCH")

        def cpu() -> float:
            return sum(self._process.cpu_times()[:4])

        time.sleep(30)  # Until the last Events have been posted.
        sent, used = requests(), cpu()
        time.sleep(seconds)
        return (cpu() - used) / seconds * 100, (requests() - sent) / seconds * 60

    def memory(self) -> Iterator[Row]:
        script = f"{_IMPORTS}; print(psutil.Process().memory_info().rss)"
        bare = [int(self._lab.run(sys.executable, "-c", script).stdout) / MIB]
        used, name = [self.resident()], "Memory with 110 pods and 32 volumes"
        yield Row(name, "MiB", used, "the dependencies imported", bare, 1.3)
        yield Row("The same", "MiB", used, at_most=80)

    def sequential_read(self) -> Iterator[Row]:
        """Measure a sequential read against mounts made by hand.

        The store competes for the cores here, so it matters how the kernel groups a daemon.
        """

        def speed(file: Path) -> float:
            with file.open("rb", buffering=0) as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                buffer, started = bytearray(MIB), time.perf_counter()
                while stream.readinto(buffer):
                    pass
                return _OBJECT_MIB / (time.perf_counter() - started)

        lab = self._lab
        lab.minio.put(self._bucket, "large", random.randbytes(MIB) * _OBJECT_MIB)
        argv = self._daemon("volume-1").cmdline()
        by_hand = {
            "/run/by-hand": "mounted by hand",
            f"/run/{OWN_CGROUP}": "mounted by hand in a CPU cgroup of its own, as under systemd",
        }
        for path in by_hand:
            command = [sys.executable, "-m", "hack.benchmark.by_hand", path, *argv]
            lab.spawn(*command, env=_keys(lab)).wait()
        files = [self._root_of("pod-1") / "data/large", *(lab.path(f"{p}/large") for p in by_hand)]
        wait_until(files[0].exists)
        speeds = {file: [] for file in files}
        for _ in range(30):
            files.append(files.pop(0))
            for file in files:
                speeds[file].append(speed(file))
        lab.run("umount", *by_hand)
        ours, *baselines = speeds.values()
        for name, theirs in zip(by_hand.values(), baselines, strict=True):
            yield Row("Sequential read in a pod", "MiB/s", ours, name, theirs, at_least=0.97)

    def heal_of_twenty(self) -> Row:
        pods = ["pod-0", *(self._add_pod("volume-0") for _ in range(19))]
        self._lab.wait_running(*pods)
        time.sleep(15)
        first, heals = [], []
        for _ in range(12):
            heals.append(self._heal("volume-0", pods))
            first.append(self._first_publish())
        self._lab.delete("Pod", *pods[1:])
        self._pods -= len(pods[1:])
        name = "Daemon killed to the last of 20 pods reading"
        return Row(name, "ms", heals, "a first publish", first, 2)

    def _first_publish(self) -> float:
        lab, folder = self._lab, f"/var/lib/kubelet/bench-{uuid.uuid4()}"
        lab.path(folder).mkdir()
        socket = lab.path(f"/var/lib/kubelet/plugins/{objects.S3_DRIVER}/csi.sock")
        request = publish_request(f"{folder}/mount", "bench", self._bucket, lab.minio.endpoint)
        took = milliseconds(lambda: call_driver(socket, "NodePublishVolume", request))
        call_driver(socket, "NodeUnpublishVolume", unpublish_request(request))
        return took

    def _heal(self, volume: str, pods: list[str]) -> float:
        """The milliseconds from killing a daemon until its last pod reads again.

        Containers are healed in the order of their PIDs, so the highest is the last to read.
        """
        roots = sorted(map(self._root_of, pods), key=lambda root: int(root.parts[2]))
        daemon, device = self._daemon(volume), (roots[-1] / "data").stat().st_dev

        def reads_again() -> bool:
            with (roots[-1] / "data/small").open() as file:
                return os.fstat(file.fileno()).st_dev != device and file.read() == "x"

        daemon.send_signal(signal.SIGKILL)
        took = milliseconds(lambda: wait_until(reads_again, ignore=OSError, interval=0.003))
        time.sleep(4.5)  # Until the heal's last look for dead mounts is over.
        assert all((root / "data/small").read_text() == "x" for root in roots)
        return took

    def _add_pod(self, volume: str = "") -> str:
        name = f"pod-{self._pods}"
        self._pods += 1
        script = f"exec sh -c 'sleep 99999; :' {name}"
        self._lab.apply(objects.pod(name, script, claims={"/data": volume} if volume else {}))
        return name

    def _root_of(self, pod: str) -> Path | None:
        """A running container's own view of the files."""
        for process in psutil.Process(self._lab.machine.pid).children(recursive=True):
            try:
                if process.name() == "sh" and process.cmdline()[-1] == pod:
                    return Path(f"/proc/{process.pid}/root")
            except (psutil.Error, IndexError):
                continue
        return None

    def _daemon(self, volume: str) -> psutil.Process:
        """A volume's daemon, as seen from outside the lab's PID namespace."""
        daemons = ask(self._control, "status")["s3"]["daemons"]
        pid = next(daemon["pid"] for daemon in daemons if daemon["volume"] == volume)
        return next(
            child
            for child in self._process.children()
            if f"\t{pid}\nNSpgid" in Path(f"/proc/{child.pid}/status").read_text()
        )

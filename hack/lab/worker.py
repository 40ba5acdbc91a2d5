"""A further node: a machine of its own, with one cable to the lab's first."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from hack.lab.images import Image
from hack.lab.machine import Machine
from hack.lab.network import NODE_IP, SERVICE_RANGE, worker_addresses
from hack.lab.node import Node
from hack.lab.options import Options
from hack.lab.process import run
from hack.lab.reaper import is_running


class Worker:
    """Reaches the first node, and so the API server, DNS and the stores, and nothing else."""

    def __init__(self, first: Machine, name: str, number: int) -> None:
        self.name, self._first, self._link = name, first, f"worker{number}"
        self.ip, self._pod_range = worker_addresses(number)
        self.machine = machine = Machine.start()
        self.run, self.spawn, self.path = machine.run, machine.spawn, machine.path
        record = first.folder / "workers" / name
        record.parent.mkdir(exist_ok=True)
        record.unlink(missing_ok=True)  # An earlier node had this name.
        record.symlink_to(machine.folder)

    def boot(
        self, options: Options, kubeconfig: Path, labels: Mapping[str, str], images: Iterable[Image]
    ) -> None:
        self.run("sysctl", "-w", f"kernel.hostname={self.name}")
        self._connect()
        self.node = Node(self.machine, self.ip, self._pod_range)
        for image in images:
            self.node.load(image)
        self.node.join(options, kubeconfig, labels)

    @property
    def running(self) -> bool:
        return self.machine.folder.exists()

    def shut_down(self) -> None:
        """Cut the power: every process dies at once, and the Node object stays."""
        if self.running:
            self.machine.stop()

    def _connect(self) -> None:
        cable = ["ip", "link", "add", self._link, "type", "veth", "peer", "name", "eth0"]
        with self._first.network():  # From outside, where the other machine's PID has a meaning.
            run([*cable, "netns", str(self.machine.pid)], env=self._first.env)
        there = [
            f"link set {self._link} up",
            f"route add {self.ip}/32 dev {self._link} src {NODE_IP}",
            f"route add {self._pod_range} via {self.ip} src {NODE_IP}",
        ]
        here = [
            f"address add {self.ip}/32 dev eth0",
            "link set eth0 up",
            f"route add {NODE_IP}/32 dev eth0",
            f"route add {SERVICE_RANGE} via {NODE_IP}",
        ]
        self.run("ip", "-batch", "-", input="\n".join(here))
        self._first.run("ip", "-batch", "-", input="\n".join(there))


def running_workers(first: Machine) -> dict[str, Machine]:
    """The other machines of a lab that any process started, by node name."""
    records = sorted(first.folder.glob("workers/*"))
    return {path.name: Machine(path.resolve()) for path in records if is_running(path)}

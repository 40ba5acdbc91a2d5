"""The lab: a machine with a Kubernetes cluster and MinIO on it."""

import itertools
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hack import apt
from hack.lab import dns, images, tools
from hack.lab.api import Object
from hack.lab.control_plane import ControlPlane
from hack.lab.machine import Machine
from hack.lab.minio import Minio
from hack.lab.network import API_SERVICE_IP, DNS_IP, NODE_IP, NODE_NAME
from hack.lab.node import Node
from hack.lab.options import Options
from hack.lab.waiting import wait_until
from hack.lab.worker import Worker
from hack.paths import REPO

_EXAMPLES_IMAGE = "docker.io/library/busybox:1.37"


@contextmanager
def start_lab(options: Options | None = None) -> Iterator["Lab"]:
    """Start a lab for the length of the block.

    Until the block ends, the calling thread is on the lab's network and on no other.
    """
    apt.install("openssl")
    with Machine.start() as machine, machine.network(), ExitStack() as others:
        yield Lab(machine, options or Options(), others)


class Lab:
    def __init__(self, machine: Machine, options: Options, others: ExitStack) -> None:
        """`others` stops the further nodes' machines."""
        tools.require("kubectl", "helm", "rclone")
        self.machine, self.options = machine, options
        self.run, self.spawn, self.path = machine.run, machine.spawn, machine.path
        self.kubeconfig = machine.folder / "admin.conf"
        machine.env |= client_environment(machine)
        self.workers: dict[str, Worker] = {}
        self._others, self._node_numbers = others, itertools.count(2)
        self._minio_ports = itertools.count(9000)
        # The API's Service address is local, so no kube-proxy is needed.
        links = ["link add br0 type bridge", "link set br0 up"]
        links += [f"address add {ip}/32 dev br0" for ip in (NODE_IP, API_SERVICE_IP, DNS_IP)]
        self.run("ip", "-batch", "-", input="\n".join(links))
        if options.node:
            dns.start(machine)
            self.node = Node(machine)
        self.control_plane = ControlPlane(machine, options)
        self.api = api = self.control_plane.api
        self.apply, self.get, self.items, self.patch = api.apply, api.get, api.items, api.patch
        if options.node:
            self.node.join(options, machine.folder / "kubelet.conf", {})
        if options.minio:
            self.minio = self.start_minio(env=options.minio_env)
        wait_until(lambda: self.get("ServiceAccount", "default"), "the controller manager")
        if options.node:
            wait_until(lambda: self._is_up(NODE_NAME, self.node), "the node to be ready")
        for number in range(options.workers):
            self.add_node(f"node{number + 2}")

    def add_node(
        self,
        name: str,
        *,
        labels: Mapping[str, str] | None = None,
        preload: Iterable[images.Image] | None = None,
        **changes: Any,
    ) -> Worker:
        """Boot one more node, and wait until it is Ready.

        It has the first node's images, unless `preload` names others. `changes` replace the lab's
        options for its kubelet, such as `taints` and `max_pods`.
        """
        if name == NODE_NAME or name in self.workers:
            raise ValueError(f"The lab already has a node {name}")
        options = replace(self.options, **changes)
        worker = self.workers[name] = Worker(self.machine, name, next(self._node_numbers))
        self._others.callback(worker.shut_down)
        kubeconfig = self.control_plane.kubelet_kubeconfig(name)
        preload = self.node.images if preload is None else preload
        worker.boot(options, kubeconfig, labels or {}, preload)
        wait_until(lambda: self._is_up(name, worker.node), f"node {name} to be ready")
        return worker

    def remove_node(self, name: str) -> None:
        """Shut an added node down, with no drain, and delete its Node and its pods."""
        self.workers.pop(name).shut_down()
        self.delete("Node", name)
        for pod in self.pods_on(name):  # The garbage collector would take a minute.
            self.api.delete("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"], grace=0)

    def pods_on(self, node: str) -> list[Object]:
        return self.items("Pod", None, fields=f"spec.nodeName={node}")

    def load(self, image: images.Image) -> images.Image:
        """Put an image on every node that runs."""
        for node in self._nodes():
            node.load(image)
        return image

    def start_minio(
        self, *, env: Mapping[str, str] | None = None, tls_names: tuple[str, ...] = ()
    ) -> Minio:
        """Start one more store, on the next port."""
        port = next(self._minio_ports)
        folder = self.machine.folder / f"minio-{port}"
        return Minio(
            folder, machine=self.machine, host=NODE_IP, port=port, env=env, tls_names=tls_names
        )

    def keep(self) -> str:
        """Leave the lab running after this process ends. Returns how to use it."""
        if self.options.node:  # With no registry, daemonset/examples would not run as written.
            for node in self._nodes():
                node.tag(images.busybox(), _EXAMPLES_IMAGE)
        for machine in (self.machine, *(w.machine for w in self.workers.values() if w.running)):
            machine.keep()
        self._others.pop_all()
        name, cli = self.machine.folder.name, REPO / "hack/labctl"
        lines = [
            "The cluster is still running. As root:",
            f"  {cli} run {name} kubectl get pods -A",
            f"  {cli} run {name} bash",
            f"  {cli} down {name}",
        ]
        if self.options.minio:
            keys = self.minio.keys
            self.minio.mc("alias", "set", "lab", self.minio.endpoint, keys.key_id, keys.access_key)
            lines.append(f"MinIO is at {self.minio.endpoint}; in there, try `mc ls lab`.")
        return "\n".join(lines)

    def kubectl(self, *arguments: str | Path, **options: Any) -> str:
        return self.run("kubectl", *arguments, **options).stdout

    def helm(self, *arguments: str | Path, **options: Any) -> str:
        return self.run("helm", *arguments, **options).stdout

    def kubeconfig_for(self, account: str, namespace: str = "default") -> Path:
        """A kubeconfig with the rights of a service account."""
        token = self.kubectl("create", "token", account, "-n", namespace).strip()
        return self.control_plane.write_kubeconfig(f"{namespace}.{account}", token)

    def stop_apiserver(self) -> None:
        self.control_plane.apiserver.kill()

    def start_apiserver(self) -> None:
        self.control_plane.apiserver.start()
        self.control_plane.wait_ready()

    def restart_kubelet(self) -> None:
        self.node.kubelet.restart()
        health = f"/api/v1/nodes/{NODE_NAME}/proxy/healthz"
        wait_until(lambda: self.api.request("GET", health), "kubelet", ignore=Exception)

    def delete(self, kind: str, *names: str, namespace: str = "default") -> None:
        """Delete objects and wait until they are gone. `api.delete` does not wait."""
        for name in names:
            self.api.delete(kind, name, namespace)
        wait_until(
            lambda: not any(self.get(kind, name, namespace) for name in names),
            f"{kind} {', '.join(names)} to go",
        )

    def delete_pods(self) -> None:
        """Delete every pod in the default namespace."""
        self.delete("Pod", *(pod["metadata"]["name"] for pod in self.items("Pod")))

    def taints(self, node: str = NODE_NAME) -> list[str]:
        """The node's taints, as KEY:EFFECT."""
        taints = self.get("Node", node)["spec"].get("taints", [])
        return [f"{taint['key']}:{taint['effect']}" for taint in taints]

    def csi_drivers(self, node: str = NODE_NAME) -> dict[str, Object]:
        """The entries of the node's CSINode, by driver name."""
        found = self.get("CSINode", node)
        return {entry["name"]: entry for entry in (found and found["spec"]["drivers"]) or []}

    def events(self, name: str = "", *, reason: str = "") -> list[Object]:
        """Events in any namespace, about objects of that name and with that reason."""
        wanted = {"involvedObject.name": name, "reason": reason}
        fields = ",".join(f"{field}={value}" for field, value in wanted.items() if value)
        return self.items("Event", None, fields=fields)

    def wait_running(self, *pods: str, namespace: str = "default") -> None:
        for pod in pods:
            wait_until(lambda pod=pod: is_ready(self.get("Pod", pod, namespace)), f"pod {pod}")

    def wait_event(self, name: str, reason: str, pattern: str = "") -> str:
        """Wait for a matching Event, and return its message.

        kubelet may post one of its own before the driver's.
        """

        def said() -> str | None:
            messages = [event["message"] for event in self.events(name, reason=reason)]
            return next((text for text in messages if re.search(pattern, text)), None)

        return wait_until(said, f"{reason} for {name} with {pattern!r}")

    def exec(
        self, pod: str, script: str, *, namespace: str = "default", container: str = "", **options
    ) -> subprocess.CompletedProcess:
        """Run a shell script in a pod. It raises if the script fails, unless `check=False`."""
        where = [pod, f"--namespace={namespace}", f"--container={container}"]
        return self.run("kubectl", "exec", *where, "--", "sh", "-c", script, **options)

    def logs(self, pod: str, namespace: str = "default", **query: str) -> str:
        path = f"/api/v1/namespaces/{namespace}/pods/{pod}/log"
        return self.api.request("GET", path, params=query).content.decode(errors="replace")

    def container_pid(self, pod: str, namespace: str = "default") -> int:
        """The node's PID of the main process of a pod's first container, once that runs."""
        self.wait_running(pod, namespace=namespace)
        status = self.get("Pod", pod, namespace)["status"]["containerStatuses"][0]
        search = 'grep -ls "$1" /proc/[0-9]*/cgroup'
        found = self.run("sh", "-c", search, "-", status["containerID"][-64:], check=False).stdout
        return min(map(int, re.findall(r"\d+", found)))

    def mounts(self) -> list[str]:
        """The lines of the node's mount table."""
        return Path(f"/proc/{self.machine.pid}/mountinfo").read_text(errors="replace").splitlines()

    def _nodes(self) -> list[Node]:
        return [self.node, *(worker.node for worker in self.workers.values() if worker.running)]

    def _is_up(self, name: str, node: Node) -> bool:
        if node.kubelet.poll() is not None:
            raise RuntimeError(f"kubelet exited:\n{node.kubelet.output()[-2000:]}")
        return is_ready(self.get("Node", name)) and not any(
            taint.startswith("node.kubernetes.io/not-ready") for taint in self.taints(name)
        )


def is_ready(item: Object | None) -> bool:
    """Whether a Pod or Node exists and has the Ready condition."""
    conditions = (item or {}).get("status", {}).get("conditions", [])
    return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


def client_environment(machine: Machine) -> dict[str, str]:
    """Points kubectl and helm at the lab, and away from the user's own files."""
    folder = machine.folder
    return {
        "KUBECONFIG": f"{folder}/admin.conf",
        "MC_CONFIG_DIR": f"{folder}/minio-9000/mc",
        "KUBECACHEDIR": f"{folder}/kubectl",
        **{f"HELM_{kind}_HOME": f"{folder}/helm" for kind in ("CACHE", "CONFIG", "DATA")},
    }

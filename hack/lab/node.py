"""containerd and kubelet."""

import json
from collections.abc import Mapping
from pathlib import Path

from hack import apt
from hack.lab import images, tools
from hack.lab.archives import archives
from hack.lab.images import Image
from hack.lab.machine import Machine
from hack.lab.network import DNS_IP, NODE_IP, POD_RANGE, SERVICE_RANGE, host_network
from hack.lab.options import Options
from hack.lab.waiting import wait_until

KUBELET_DIR = "/var/lib/kubelet"

# Without CAP_SYS_RESOURCE nothing may lower its OOM score, hence restrict_oom_score_adj.
_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{pause}"
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "{programs}"
  conf_dir = "{networks}"
[plugins."io.containerd.internal.v1.opt"]
  path = "/run/containerd-opt"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "50Mi"},
    "imageGCHighThresholdPercent": 100,
    "volumePluginDir": "/run/flex",
    "resolvConf": "",
    "clusterDNS": [DNS_IP],
    "clusterDomain": "cluster.local",
}


def _network(pod_range: str) -> str:
    routes = [{"dst": f"{NODE_IP}/32"}, {"dst": SERVICE_RANGE}]
    addresses = {"type": "host-local", "subnet": pod_range, "routes": routes}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": addresses}
    return json.dumps({"cniVersion": "0.4.0", "name": "lab", "plugins": [bridge]})


class Node:
    def __init__(self, machine: Machine, ip: str = NODE_IP, pod_range: str = POD_RANGE) -> None:
        """Start the container runtime. The node joins the cluster on `join`."""
        with host_network():
            apt.install("iptables", "libseccomp2")
        tools.require("containerd", "containerd-shim-runc-v2", "ctr", "runc", "kubelet")
        self._machine, self._ip = machine, ip
        self.images: list[Image] = []
        self._loaded: set[Path] = set()
        networks, config = machine.folder / "cni", machine.folder / "containerd.toml"
        networks.mkdir()
        (networks / "lab.conflist").write_text(_network(pod_range))
        pause, programs = images.pause(), tools.tool("bridge").parent
        config.write_text(_CONTAINERD.format(pause=pause, programs=programs, networks=networks))
        # In memory: imports are quicker, and overlayfs works whatever the host's disk holds.
        machine.path("/var/lib/containerd").mkdir()
        machine.run("mount", "-t", "tmpfs", "tmpfs", "/var/lib/containerd")
        self.containerd = machine.spawn("containerd", f"--config={config}")
        wait_until(machine.path("/run/containerd/containerd.sock").exists, "containerd")
        self.load(pause)
        self.load(images.busybox())

    def load(self, image: Image) -> Image:
        for archive in archives(image):
            if archive not in self._loaded:
                self._machine.run("ctr", "-n", "k8s.io", "images", "import", archive)
                self._loaded.add(archive)
        if image not in self.images:
            self.images.append(image)
        return image

    def tag(self, image: Image, name: str) -> None:
        self._machine.run("ctr", "-n", "k8s.io", "images", "tag", str(image), name)

    def join(self, options: Options, kubeconfig: Path, labels: Mapping[str, str]) -> None:
        folder = self._machine.folder
        config = _KUBELET | {"maxPods": options.max_pods} | options.kubelet_config
        (folder / "kubelet.json").write_text(json.dumps(config))
        self.kubelet = self._machine.spawn(
            "kubelet",
            f"--config={folder}/kubelet.json",
            f"--kubeconfig={kubeconfig}",
            f"--node-ip={self._ip}",
            *(f"--node-labels={key}={value}" for key, value in labels.items()),
            f"--register-with-taints={','.join(options.taints)}",
            "-v=2",
            *options.gate_flags,
        )

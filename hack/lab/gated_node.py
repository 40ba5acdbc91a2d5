"""A node with no kubelet: the test writes its Node and CSINode, and runs its plugins and agent."""

import uuid
from contextlib import ExitStack
from pathlib import Path

from agent.report.control import ask
from hack.lab import objects
from hack.lab.agent import AgentProcess
from hack.lab.api_proxy import ApiProxy
from hack.lab.csi_plugin import Behaviour, Plugin
from hack.lab.waiting import wait_until

KEY = "csi-node-agent/not-ready"


def taint(key: str = KEY, effect: str = "NoSchedule", **more: str) -> dict:
    return {"key": key, "effect": effect, **more}


def entry(name: str, limit: int | None = None) -> dict:
    count = {} if limit is None else {"allocatable": {"count": limit}}
    return {"name": name, "nodeID": Behaviour.node_id, **count}


class GatedNode(ExitStack):
    def __init__(self, lab, folder: Path) -> None:
        super().__init__()
        self._lab, self._folder = lab, folder
        self.name = f"node-{uuid.uuid4().hex[:8]}"
        self.kubelet_dir = folder / "kubelet"
        (self.kubelet_dir / "plugins_registry").mkdir(parents=True)
        self.proxy = self.enter_context(ApiProxy(lab.kubeconfig, folder))
        lab.apply(objects.resource("Node", self.name))
        self.callback(lab.api.delete, "Node", self.name)
        self.set_taints()

    def plugin(self, name: str, socket: Path | None = None, **behaviour) -> Plugin:
        self._lab.apply(objects.csi_driver(name))
        plugin = Plugin(name, self.kubelet_dir, self._folder / name, socket)
        plugin.set(**behaviour)
        plugin.start()
        self.callback(plugin.stop)
        return plugin

    def daemonset(self, daemonset: dict) -> None:
        """It lasts as long as this node. With no kubelet here, its pod is never placed."""
        metadata = daemonset["metadata"]
        self._lab.apply(daemonset)
        self.callback(self._lab.api.delete, "DaemonSet", metadata["name"], metadata["namespace"])

    def label(self, labels: dict[str, str]) -> None:
        self._lab.patch("Node", self.name, {"metadata": {"labels": labels}})

    def start_agent(self, *flags: str) -> AgentProcess:
        self.agent = AgentProcess(
            self._lab,
            *("--no-s3", f"--kubelet-dir={self.kubelet_dir}"),
            f"--control-socket={self._folder}/control.sock",
            *("--gate-debounce=0", "--driver-probe-interval=200ms", *flags),
            node=self.name,
            kubeconfig=self.proxy.kubeconfig,
        )
        self.enter_context(self.agent).wait_ready("/livez")
        return self.agent

    def read(self) -> dict:
        return self._lab.get("Node", self.name)

    def taints(self) -> list[dict]:
        return self.read()["spec"].get("taints", [])

    def set_taints(self, *taints: dict) -> None:
        self._lab.patch("Node", self.name, {"spec": {"taints": list(taints)}})

    def wait_taints(self, *taints: dict) -> None:
        wait_until(lambda: self.taints() == list(taints), f"taints {taints}", interval=0.05)

    def annotate(self, key: str, value: str | None) -> None:
        self._lab.patch("Node", self.name, {"metadata": {"annotations": {key: value}}})

    def set_entries(self, *entries: dict) -> None:
        """A CSINode that is there already keeps its entries' counts: remove an entry first."""
        spec = {"drivers": list(entries) or None}
        if self._lab.get("CSINode", self.name):
            self._lab.patch("CSINode", self.name, {"spec": spec})
        else:
            csinode = objects.resource("CSINode", self.name, api="storage.k8s.io/v1", spec=spec)
            self._lab.api.request("POST", "/apis/storage.k8s.io/v1/csinodes", json=csinode)

    def condition(self) -> dict:
        conditions = self.read()["status"].get("conditions", [])
        return next((each for each in conditions if each["type"] == "StorageReady"), {})

    def status(self) -> dict:
        return ask(self._folder / "control.sock", "status")

    def wait_finding(self, reason: str, subject: str = "", text: str = "") -> str:
        """Its message, once it contains `text`."""

        def message() -> str | None:
            for finding in self.status()["findings"]:
                said = f"{finding['evidence']} {finding['next_step']}"
                if finding["reason"] == reason and subject in finding["subject"] and text in said:
                    return said
            return None

        return wait_until(message, f"the finding {reason}", interval=0.05, ignore=Exception)

    def wait_event(self, reason: str) -> str:
        return self._lab.wait_event(self.name, reason)

    def wait_resyncs(self, count: int = 3) -> None:
        """Long enough for the agent to have done anything that it was going to."""

        def reads() -> int:
            path = f"/csinodes/{self.name}"
            return sum(request.path.endswith(path) for request in self.proxy.requests)

        goal = reads() + count
        wait_until(lambda: reads() >= goal, "the agent to look again", interval=0.05)

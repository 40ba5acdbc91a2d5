"""The agent in the lab: installed from the chart, or run as a plain process."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hack.lab import images, objects
from hack.lab.api import Object
from hack.lab.cluster import Lab, is_ready
from hack.lab.network import NODE_IP, NODE_NAME
from hack.lab.scrape import fetch, sample_values
from hack.lab.waiting import wait_until
from hack.paths import REPO

CHART = REPO / "daemonset/chart"
PORT = 9807


class Agent:
    """What can be asked of an agent, however it runs."""

    def url(self) -> str:
        raise NotImplementedError

    def cli(self, *arguments: str, **options: Any) -> Any:
        """Run `csi-node-agent ARGUMENTS` beside the agent."""
        raise NotImplementedError

    def http(self, path: str) -> tuple[int, str]:
        return fetch(self.url() + path, timeout=30)

    def metric(self, name: str, **labels: str) -> float | None:
        """The sum of the samples that have these labels, or None if there are none."""
        values = sample_values(self.http("/metrics")[1], name, labels)
        return sum(values) if values else None

    def status(self) -> Object:
        return json.loads(self.cli("status", "-o", "json").stdout)

    def daemons(self) -> list[Object]:
        return self.status()["s3"]["daemons"]


class AgentProcess(Agent):
    """`csi-node-agent run` on the node, from the working tree unless `program` names another."""

    def __init__(
        self,
        lab: Lab,
        *flags: str,
        node: str = NODE_NAME,
        port: int = PORT,
        kubeconfig: Path | None = None,
        env: Mapping[str, str] | None = None,
        program: Path | None = None,
    ) -> None:
        self._lab, self._port = lab, port
        self._program = program or Path(sys.executable).with_name("csi-node-agent")
        self._env = dict(env or {})
        if lab.options.minio and env is None:
            keys = lab.minio.keys
            self._env = {"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key}
        usual = [f"--kubeconfig={kubeconfig or lab.kubeconfig}", f"--node-name={node}"]
        usual.append(f"--listen=:{port}")
        self.process = lab.spawn(self._program, "run", *usual, *flags, name="agent", env=self._env)

    def __enter__(self) -> "AgentProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stop()

    def url(self) -> str:
        return f"http://{NODE_IP}:{self._port}"

    def cli(self, *arguments: str, **options: Any) -> Any:
        return self._lab.run(self._program, *arguments, env=self._env, **options)

    def logs(self) -> str:
        return self.process.output()

    def wait_ready(self, path: str = "/readyz") -> None:
        def ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"The agent exited:\n{self.logs()}")
            return self.http(path)[0] == 200

        wait_until(ready, f"the agent's {path}", ignore=OSError)


class AgentRelease(Agent):
    """The chart, with an image built from the working tree and MinIO's keys as the driver's."""

    def __init__(self, lab: Lab, name: str = "csi-node-agent", namespace: str = "kube-system"):
        self._lab, self.name, self.namespace = lab, name, namespace
        self._selector = f"app.kubernetes.io/instance={name},app.kubernetes.io/component=agent"

    def install(
        self,
        values: Object | None = None,
        *,
        backend: str = "",
        wait: bool = True,
        tree: Path = REPO,
    ) -> "AgentRelease":
        """Install or upgrade. Values of an earlier call are not kept. `tree` may be a release's."""
        lab, values = self._lab, dict(values or {})
        self.backend = backend or values.get("s3", {}).get("backend") or images.default_backend()
        image = lab.load(images.agent(self.backend, tree))
        if self.backend == "mountpoint" and not images.real_mount_s3():
            extras = [f"--s3-backend-extra={path}" for path in images.STAND_IN_EXTRAS]
            values["extraArgs"] = [*extras, *values.get("extraArgs", [])]
        no_metadata = {"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}
        if no_metadata not in values.get("extraEnv", []):
            values["extraEnv"] = [no_metadata, *values.get("extraEnv", [])]
        if lab.options.minio and not lab.get("Secret", "aws-secret", self.namespace):
            lab.apply(objects.keys_secret("aws-secret", lab.minio.keys, self.namespace))
        chart = tree / CHART.relative_to(REPO)
        lab.helm(
            *("upgrade", "--install", self.name, chart, f"--namespace={self.namespace}"),
            "--values=-",
            f"--set-string=image.repository={image.repository},image.tag={image.tag}",
            f"--set-string=image.pullPolicy=Never,s3.backend={self.backend}",
            input=json.dumps(values),
        )
        if wait:
            self.wait_ready()
        return self

    def uninstall(self) -> None:
        self._lab.helm("uninstall", self.name, f"--namespace={self.namespace}")
        wait_until(lambda: not self._pods(), "the agent's pod to go")

    def restart(self) -> None:
        """Roll the DaemonSet out again, and wait for the new pod."""
        name = self._daemonset()["metadata"]["name"]
        self._lab.kubectl("rollout", "restart", f"daemonset/{name}", "-n", self.namespace)
        self.wait_ready()

    def wait_ready(self) -> None:
        def rolled_out() -> bool:
            notes = self._daemonset()["metadata"]["annotations"]
            generation = notes["deprecated.daemonset.template.generation"]
            pods = self._pods()
            return bool(pods) and all(
                is_ready(pod)
                and "deletionTimestamp" not in pod["metadata"]
                and pod["metadata"]["labels"]["pod-template-generation"] == generation
                for pod in pods
            )

        wait_until(rolled_out, "the agent's pod to be ready", timeout=180)

    def pod(self) -> Object:
        return wait_until(self._pods, "the agent's pod")[0]

    def url(self) -> str:
        return f"http://{self.pod()['status']['podIP']}:{PORT}"

    def cli(self, *arguments: str, **options: Any) -> Any:
        where = [self.pod()["metadata"]["name"], f"--namespace={self.namespace}"]
        return self._lab.run(
            "kubectl", "exec", *where, "--", "csi-node-agent", *arguments, **options
        )

    def logs(self) -> str:
        return self._lab.logs(self.pod()["metadata"]["name"], self.namespace)

    def _daemonset(self) -> Object:
        return self._lab.items("DaemonSet", self.namespace, labels=self._selector)[0]

    def _pods(self) -> list[Object]:
        return self._lab.items("Pod", self.namespace, labels=self._selector)

"""etcd, the API server, the controller manager and the scheduler."""

import json
import secrets
from pathlib import Path

import requests

from hack.lab import certificates, tools
from hack.lab.api import Api, ApiError, Object
from hack.lab.machine import Machine
from hack.lab.network import API_SERVICE_IP, NODE_IP, NODE_NAME, SERVICE_RANGE
from hack.lab.options import Options
from hack.lab.process import run
from hack.lab.waiting import wait_until

ISSUER = "https://kubernetes.default.svc"
_USERS = {
    "admin": ("admin", "system:masters"),
    "controllers": ("lab-controllers", "system:masters"),
    "kubelet": (f"system:node:{NODE_NAME}", "system:nodes"),
}


class ControlPlane:
    def __init__(self, machine: Machine, options: Options) -> None:
        tools.require("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
        self._folder = folder = machine.folder
        self._tokens: dict[str, str] = {}
        self._write_credentials()
        self.api = Api(folder / "admin.conf")
        # Slow heartbeats: a single member needs none, and they are most of an idle etcd's work.
        pace = ["--heartbeat-interval=500", "--election-timeout=2500"]
        self.etcd = machine.spawn("etcd", "--data-dir=/run/etcd", *pace)
        self.apiserver = machine.spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--secure-port=443",
            f"--advertise-address={NODE_IP}",
            f"--tls-cert-file={folder}/api.crt",
            f"--tls-private-key-file={folder}/api.key",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            f"--service-account-key-file={folder}/tokens.key",
            f"--service-account-signing-key-file={folder}/tokens.key",
            f"--service-account-issuer={ISSUER}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--kubelet-preferred-address-types=InternalIP",
            *(self._audit_flags() if options.audit else []),
            *options.gate_flags,
            *options.apiserver_flags,
        )
        self.wait_ready()
        shared = [f"--kubeconfig={folder}/controllers.conf", "--leader-elect=false"]
        shared += ["--secure-port=0", *options.gate_flags]
        self.controller_manager = machine.spawn(
            "kube-controller-manager",
            *shared,
            f"--root-ca-file={folder}/ca.crt",
            f"--service-account-private-key-file={folder}/tokens.key",
            "--flex-volume-plugin-dir=/run/flex",
            "--kube-api-qps=200",
            "--pvclaimbinder-sync-period=1s",  # A claim seen before its volume waits this long.
            # With no kubelet to send heartbeats, this one would taint every Node as unreachable.
            *([] if options.node else ["--controllers=*,-node-lifecycle-controller"]),
            *options.controller_flags,
        )
        # A pod that is tried just as its claim becomes bound can miss that, and wait five minutes.
        retry = "--pod-max-in-unschedulable-pods-duration=5s"
        self.scheduler = machine.spawn("kube-scheduler", *shared, retry)

    def wait_ready(self) -> None:
        def ready() -> bool:
            if self.apiserver.poll() is not None:
                raise RuntimeError(f"The API server exited:\n{self.apiserver.output()[-2000:]}")
            return self.api.request("GET", "/readyz").ok

        wait_until(ready, "the API server", ignore=(ApiError, requests.RequestException))

    def audit_events(self) -> list[Object]:
        """Every request so far. A watch appears when it starts, and again when it ends."""
        lines = (self._folder / "audit.jsonl").read_text().split("\n")
        return [json.loads(line) for line in lines[:-1]]

    def kubelet_kubeconfig(self, node: str) -> Path:
        """A kubeconfig with the identity system:node:NODE, and only its rights.

        The API server reads its tokens once, so a node that comes later is impersonated.
        """
        identity = {"as": f"system:node:{node}", "as-groups": ["system:nodes"]}
        return self.write_kubeconfig(f"kubelet-{node}", self._tokens["admin"], identity)

    def write_kubeconfig(self, name: str, token: str, identity: Object | None = None) -> Path:
        cluster = {
            "server": f"https://{NODE_IP}",
            "certificate-authority": f"{self._folder}/ca.crt",
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token, **(identity or {})}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        }
        path = self._folder / f"{name}.conf"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def _write_credentials(self) -> None:
        folder = self._folder
        names = ["127.0.0.1", NODE_IP, API_SERVICE_IP, "kubernetes.default.svc"]
        certificates.issue(folder / "api.crt", folder / "api.key", names)
        run(["openssl", "genrsa", "-out", folder / "tokens.key", "2048"])
        (folder / "tokens.csv").touch(0o600)
        with (folder / "tokens.csv").open("w") as tokens:
            for name, (user, group) in _USERS.items():
                token = self._tokens[name] = secrets.token_hex(16)
                print(token, user, user, group, sep=",", file=tokens)
                self.write_kubeconfig(name, token)

    def _audit_flags(self) -> list[str]:
        policy = {
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata"}],
        }
        (self._folder / "audit-policy.json").write_text(json.dumps(policy))
        return [
            f"--audit-policy-file={self._folder}/audit-policy.json",
            f"--audit-log-path={self._folder}/audit.jsonl",
        ]

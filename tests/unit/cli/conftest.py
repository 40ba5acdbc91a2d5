"""A laptop with a kubeconfig, and a cluster whose objects each test writes."""

import json
import os
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from agent.cli import cli
from agent.kube.claims import BoundClaim
from agent.kube.leases import Lease, Purpose
from agent.kube.volumes import VolumeId
from tests.support.fake_api_server import AGENT_LABELS, FakeApiServer

DISK = "disk.csi.test"


class Laptop:
    def __init__(self, server, folder):
        self.server, self.folder, self.add = server, folder, server.add
        self.env = {"KUBECONFIG": self.kubeconfig("prod")}
        subjects = [{"kind": "ServiceAccount", "name": "agent", "namespace": "storage"}]
        labels = {"labels": AGENT_LABELS}
        self.add("clusterrolebindings", "agent", metadata=labels, subjects=subjects)
        template = {"spec": {"containers": [{}], "tolerations": [{"operator": "Exists"}]}}
        self.add("daemonsets", "agent", "storage", metadata=labels, spec={"template": template})
        self.add("csidrivers", DISK, spec={"attachRequired": True})

    def kubeconfig(self, name, *, server=None, **user):
        context = {"cluster": name, "user": name, "namespace": "team"}
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": context}],
            "clusters": [{"name": name, "cluster": {"server": server or self.server.url}}],
            "users": [{"name": name, "user": user or {"token": name}}],
        }
        (self.folder / name).write_text(json.dumps(config))
        return str(self.folder / name)

    def run(self, arguments):
        return CliRunner().invoke(cli, arguments, env=self.env, catch_exceptions=False)

    def json(self, arguments):
        return json.loads(self.run(f"{arguments} -o json").stdout)

    def first_line(self, arguments):
        return self.run(arguments).output.splitlines()[0]

    def node(self, name, *series, taints=(), storage="", labels=None, limit=None, pods="110"):
        """A node with an agent, whose metrics have `series`. `storage` is why it is not ready."""
        conditions = [
            {"type": "Ready", "status": "True"},
            {"type": "StorageReady", "status": str(not storage), "message": storage},
        ]
        entry = {"name": DISK} | ({"allocatable": {"count": limit}} if limit else {})
        self.add("csinodes", name, spec={"drivers": [entry]})
        self.agent(name, "storage", *series)
        return self.add(
            "nodes",
            name,
            metadata={"labels": labels or {}},
            spec={"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]},
            status={"conditions": conditions, "allocatable": {"pods": pods}},
        )

    def agent(self, node, namespace, *series):
        name, lines = f"{namespace}-{node}", ('build_info{version="1"} 1.0', *series)
        self.server.metrics[name] = "".join(f"csi_node_agent_{line}\n" for line in lines)
        container = {"name": "agent", "ports": [{"name": "http", "containerPort": 9807}]}
        return self.add(
            "pods",
            name,
            namespace,
            metadata={"labels": AGENT_LABELS},
            spec={"nodeName": node, "containers": [container]},
            status={"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        )

    def claim(self, name, *, driver=DISK, mode="ReadWriteOnce", **spec):
        """A bound claim in namespace `team`, with its PV `pv-NAME`."""
        spec |= {"csi": {"driver": driver, "volumeHandle": name}, "accessModes": [mode]}
        spec |= {"claimRef": {"namespace": "team", "name": name}}
        self.add("persistentvolumes", f"pv-{name}", spec=spec)
        wish = {"volumeName": f"pv-{name}", "accessModes": [mode]}
        return self.add(
            "persistentvolumeclaims", name, "team", spec=wish, status={"phase": "Bound"}
        )

    def pod(self, name, *claims, node=None, state="running", scheduler="", owner="", **spec):
        """A pod in namespace `team`. With no node it is not scheduled, and `scheduler` says why."""
        spec["volumes"] = [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims]
        spec |= {"containers": [{"name": "main"}]} | ({"nodeName": node} if node else {})
        status = {"phase": "Running" if node and state != "waiting" else "Pending"}
        if node:
            status["containerStatuses"] = [{"name": "main", "state": {state: {}}}]
        else:
            refusal = {"type": "PodScheduled", "status": "False", "message": scheduler}
            status["conditions"] = [refusal]
        owners = {"ownerReferences": [{"kind": "ReplicaSet", "name": owner}] if owner else []}
        return self.add("pods", name, "team", metadata=owners, spec=spec, status=status)

    def attachment(self, claim, node, *, driver=DISK, metadata=None, **status):
        name = VolumeId(driver, claim).attachment_name(node)
        source = {"persistentVolumeName": f"pv-{claim}"}
        spec = {"attacher": driver, "nodeName": node, "source": source}
        self.add("volumeattachments", name, metadata=metadata, spec=spec, status=status)
        return name

    def late_files(self, claim, node):
        bound = BoundClaim("team", claim, f"uid-{claim}", f"pv-{claim}", f"uid-pv-{claim}")
        lease = Lease(Purpose.LATE_FILES, bound, node, f"uid-{node}", uid="1").as_json()
        lease["spec"]["acquireTime"] = "2020-01-01T00:00:00.000000Z"
        self.server.objects.append(("leases", lease))

    def event(self, about, reason, message, *, host="a", by="csi-node-agent", kind="Pod", **rest):
        names = {key: about["metadata"].get(key) for key in ("name", "namespace", "uid")}
        body = {"type": "Warning", "lastTimestamp": datetime.now(UTC).isoformat()} | rest
        self.add(
            "events",
            f"event-{len(self.server.objects)}",
            names["namespace"] or "default",
            involvedObject=names | {"kind": kind},
            source={"component": by, "host": host},
            reason=reason,
            message=message,
            **body,
        )


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "100")
    with FakeApiServer() as server:
        yield Laptop(server, tmp_path)
        server.shutdown()

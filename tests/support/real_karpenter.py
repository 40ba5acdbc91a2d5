"""The real Karpenter, if it is on PATH: the `kwok` program of kubernetes-sigs/karpenter.

Karpenter decides, and the test is its cloud. It boots a machine for a NodeClaim when it calls
`launch`, and cuts the power when it calls `terminate`. Other NodeClaims get no machine.
"""

import functools
import mmap
import os
import shutil
import uuid
from pathlib import Path

import pytest

from hack.lab import objects
from hack.lab.waiting import wait_until
from tests.support.karpenter import DISRUPTED, UNREGISTERED, Karpenter

_POOL = "lab"
_CLASS = {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": _POOL}


@functools.cache
def program() -> Path | None:
    """Karpenter's `kwok`. The KWOK project has another program of that name."""
    for folder in os.get_exec_path():
        if found := shutil.which("kwok", path=folder):
            with open(found) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
                if content.find(b"sigs.k8s.io/karpenter/kwok") >= 0:
                    return Path(found)
    return None


def describe() -> str:
    if program():
        return f"Karpenter is the real one at {program()}."
    return "Karpenter is not on PATH, so the tests play its part."


required = pytest.mark.skipif(not program(), reason="needs Karpenter's `kwok` program on PATH")


class RealKarpenter(Karpenter):
    """It has one NodePool, which takes its labels and startup taints from `launch`."""

    def __init__(self, lab) -> None:
        super().__init__(lab)
        self._provider_ids: dict[str, str] = {}
        crds = program().with_name("crds")
        if not crds.is_dir():
            pytest.fail(f"Karpenter needs its CRDs. Link {crds} to kwok/charts/crds in its source.")
        lab.kubectl("apply", "--server-side", "-f", crds.resolve())
        lab.kubectl("wait", "--for=condition=Established", "--timeout=120s", "-f", crds.resolve())
        # Otherwise it makes up a Node at once. Here kubelet registers one, as in a cloud.
        never = {"nodeRegistrationDelay": "1000h"}
        api = f"{_CLASS['group']}/v1alpha1"
        lab.apply(objects.resource(_CLASS["kind"], _POOL, api=api, spec=never))
        settings = {"SYSTEM_NAMESPACE": "kube-system", "DISABLE_LEADER_ELECTION": "true"}
        self._process = lab.spawn(program(), name="karpenter", env=settings)

    def __exit__(self, *_) -> None:
        self._process.kill()
        for kind in ("Node", "NodeClaim"):
            for item in self._lab.items(kind):
                name = item["metadata"]["name"]
                self._lab.patch(kind, name, {"metadata": {"finalizers": None}})
        super().__exit__()
        self._lab.kubectl("delete", "nodeclaims,nodepools", "--all")

    def claims(self) -> list[dict]:
        """The NodeClaims: one for each node that Karpenter wants."""
        assert self._process.poll() is None, self._process.output()
        return self._lab.items("NodeClaim")

    def launch(self, name, startup_taints=(), **options):
        """Wait until Karpenter wants a node, for pending pods or as a replacement, and boot it."""

        def wanted():
            ids = {claim.get("status", {}).get("providerID") for claim in self.claims()}
            return min(ids - {None, *self._provider_ids.values()}, default=None)

        self._lab.apply(_node_pool(options.get("labels", {}), startup_taints))
        self._provider_ids[name] = wait_until(wanted, f"Karpenter to launch {name}")
        return super().launch(name, startup_taints, **options)

    def register(self, name) -> None:
        """Give the Node its provider ID, as a cloud's controller does. Karpenter does the rest."""
        self._lab.patch("Node", name, {"spec": {"providerID": self._provider_ids[name]}})
        wait_until(lambda: not self._has(name, UNREGISTERED), f"Karpenter to register {name}")

    def disrupt(self, name) -> None:
        """Change the NodePool, so that its node has drifted and Karpenter replaces it."""
        template = {"metadata": {"annotations": {"revision": uuid.uuid4().hex}}}
        self._lab.patch("NodePool", _POOL, {"spec": {"template": template}})
        wait_until(lambda: self._has(name, DISRUPTED), f"Karpenter to disrupt {name}")

    def drain(self, name) -> None:
        """Karpenter drains once the replacement is ready, and then lets the Node go."""
        wait_until(lambda: not self._lab.get("Node", name), f"Karpenter to drain {name}")

    def _has(self, node: str, taint: dict) -> bool:
        return f"{taint['key']}:{taint['effect']}" in self._lab.taints(node)


def _node_pool(labels: dict, startup_taints) -> dict:
    linux = {"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}
    node = {"nodeClassRef": _CLASS, "requirements": [linux], "startupTaints": list(startup_taints)}
    spec = {
        "template": {"metadata": {"labels": labels}, "spec": node},
        "disruption": {"consolidateAfter": "Never", "budgets": [{"nodes": "100%"}]},
    }
    return objects.resource("NodePool", _POOL, api="karpenter.sh/v1", spec=spec)

"""What can be chosen about a lab."""

from dataclasses import dataclass, field
from typing import Any

from hack.lab.tools import MINOR

STARTUP_TAINT = "csi-node-agent/not-ready:NoSchedule"
# Otherwise kubelet waits up to five minutes before it restarts a container that we keep killing.
QUICK_RESTARTS = {
    "feature_gates": {"KubeletCrashLoopBackOffMax": True},
    "kubelet_config": {"crashLoopBackOff": {"maxContainerRestartPeriod": "1s"}},
}
if MINOR < 32:  # It has no such setting yet.
    QUICK_RESTARTS = {}


@dataclass(frozen=True, kw_only=True)
class Options:
    node: bool = True
    """False: only the control plane, for which a Node and a CSINode object are node enough."""
    workers: int = 0
    """Nodes besides the first, called node2, node3 and so on. `Lab.add_node` adds more later."""
    minio: bool = True
    minio_env: dict[str, str] = field(default_factory=dict)
    max_pods: int = 20
    taints: tuple[str, ...] = ()
    """Each node registers with these, written as KEY[=VALUE]:EFFECT."""
    audit: bool = False
    feature_gates: dict[str, bool] = field(default_factory=dict)
    """For every Kubernetes component."""
    apiserver_flags: tuple[str, ...] = ()
    controller_flags: tuple[str, ...] = ()
    kubelet_config: dict[str, Any] = field(default_factory=dict)

    @property
    def gate_flags(self) -> list[str]:
        return [f"--feature-gates={name}={on}" for name, on in self.feature_gates.items()]

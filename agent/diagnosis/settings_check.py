"""Findings about settings that do not fit this node."""

from collections.abc import Collection, Iterator
from pathlib import Path

from agent.base.units import format_duration
from agent.diagnosis.facts import Facts
from agent.diagnosis.inventory.pacing import Stopwatch
from agent.diagnosis.placement import driver_behind
from agent.report.findings import Finding


class SettingsCheck:
    """`gated` are the drivers that the gate waits for. It reports on their taints itself."""

    def __init__(self, kubelet_dir: Path, gated: Collection[str]) -> None:
        self._kubelet_dir = kubelet_dir
        self._gated = gated
        self._tainted: Stopwatch[str] = Stopwatch()

    def findings(self, facts: Facts) -> Iterator[Finding]:
        yield from self._kubelet_dir_wrong(facts)
        keys = facts.snapshot.node.taint_keys
        left = [key for key in keys if driver_behind(key) not in (None, *self._gated)]
        for key, age in self._tainted.update(left).items():
            if age >= facts.patience:
                yield Finding(
                    "DriverTaintStays",
                    key,
                    f"Taint {key} has kept pods off this node for {format_duration(age)}. Driver "
                    f"{driver_behind(key)} has not removed it, and is not in gate.drivers.",
                    "Add the driver to the chart's gate.drivers (--driver). The agent then says "
                    "what the driver lacks, and removes the taint once it is ready.",
                )

    def _kubelet_dir_wrong(self, facts: Facts) -> Iterator[Finding]:
        """kubelet has a folder for each running pod. A static pod's has another UID."""
        uids = [pod.ref.uid for pod in facts.snapshot.pods if pod.running and not pod.static]
        if uids and not any((self._kubelet_dir / "pods" / uid).exists() for uid in uids):
            yield Finding(
                "KubeletDirWrong",
                "kubeletDir",
                f"{self._kubelet_dir}/pods has none of this node's running pods, so kubelet uses "
                "another folder. It cannot find the agent's drivers, nor the agent its volumes.",
                "Set the chart's kubeletDir (--kubelet-dir) to kubelet's --root-dir.",
            )

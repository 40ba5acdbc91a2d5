"""While a node drains: each volume that is still here, and what holds it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from agent.diagnosis.facts import Facts, some
from agent.diagnosis.inventory.model import KubeNode, Pod
from agent.diagnosis.signals import is_spared
from agent.kube.volumes import VolumeId
from agent.report.findings import Finding


@dataclass(frozen=True)
class RemainingVolume:
    volume: str
    driver: str
    held_by: str
    blocking: bool
    """False when only pods that the drain spares use it."""


def holds(facts: Facts) -> list[RemainingVolume]:
    if facts.drained_by is None:
        return []
    snapshot, node = facts.snapshot, facts.snapshot.node
    users: dict[VolumeId, list[Pod]] = defaultdict(list)
    for pod in snapshot.pods:
        for volume in pod.volume_ids if pod.holds_volumes else ():
            users[volume].append(pod)
    mounted = {local.id for local in snapshot.local if local.mounted and not local.inline}
    found = []
    for volume in sorted({*users, *mounted, *node.in_use, *node.attached}):
        pods = sorted(users[volume], key=lambda pod: (is_spared(pod, node), pod.ref.name))
        if finding := facts.held_for_files(volume):
            held_by = f"files that are not in the bucket ({finding.reason})"
        elif pods:
            held_by = some(_describe(pod, node) for pod in pods)
        elif volume in mounted:
            held_by = "a mount that kubelet has yet to remove"
        elif volume in node.in_use:
            held_by = "kubelet, which still lists it in volumesInUse"
        else:
            held_by = f"attachment {facts.attachment_name(volume)}"
        blocking = not pods or not is_spared(pods[0], node)
        found.append(RemainingVolume(facts.label(volume), volume.driver, held_by, blocking))
    listed = set(map(facts.attachment_name, node.attached))
    strays = (stray for stray in facts.strays if stray.name not in listed)
    return found + [
        RemainingVolume(s.pv or s.name, s.driver, f"attachment {s.name}", True) for s in strays
    ]


def _describe(pod: Pod, node: KubeNode) -> str:
    if pod.deadline is not None:
        return f"pod {pod.ref} (terminating)"
    state = "stays, does not block" if is_spared(pod, node) else "not evicted yet"
    return f"pod {pod.ref} ({state})"


def drain_findings(by: str | None, held: list[RemainingVolume]) -> Iterator[Finding]:
    if blocking := [hold for hold in held if hold.blocking]:
        listed = some((f"{hold.volume} is held by {hold.held_by}" for hold in blocking), 5, "; ")
        yield Finding(
            "NodeDraining",
            "node",
            f"The node is draining ({by}) and volumes remain: {listed}.",
            "If one stays, a warning about it or its pod says why.",
            warning=False,
        )

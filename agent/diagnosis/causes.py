"""Why a pod or a claim waits, as far as API objects tell. A laptop and an agent both ask this."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from functools import cached_property

from agent.diagnosis import placement
from agent.diagnosis.attachments import PATH as ATTACHMENTS
from agent.diagnosis.attachments import Attachment
from agent.diagnosis.inventory.slots import slots_needed, too_many_volumes
from agent.diagnosis.verdict import explain_command
from agent.kube import scheduling
from agent.kube.claims import Use, VolumeLookup, claim_names, volume_id_of
from agent.kube.client import Api, Json, segment
from agent.kube.fields import condition, is_finished, volume_limits
from agent.kube.trim import trim_node
from agent.report.events import PodRef
from agent.report.findings import Finding

Trying = Callable[[str], AbstractContextManager[None]]
"""Opens a block that a failed request ends, and notes that the named thing was not checked."""

_ABOUT_VOLUMES = re.compile(r"volume|storage", re.IGNORECASE)
_MOST_NAMED = 3


def ref_of(pod: Json) -> PodRef:
    return PodRef(pod["metadata"]["namespace"], pod["metadata"]["name"], pod["metadata"]["uid"])


def awaits_volumes(pod: Json) -> bool:
    """Whether kubelet may still be mounting. It makes the pod's sandbox only after that."""
    starting = (
        pod["status"].get("phase") == "Pending" and "deletionTimestamp" not in pod["metadata"]
    )
    return starting and condition(pod, "PodReadyToStartContainers").get("status") != "True"


def container_errors(pod: Json) -> Iterator[tuple[Json, str]]:
    """Each container that kubelet or the runtime could not start, with their words."""
    spec, status = pod["spec"], pod["status"]
    containers = {c["name"]: c for c in (*(spec.get("initContainers") or ()), *spec["containers"])}
    for key in ("initContainerStatuses", "containerStatuses"):
        for seen in status.get(key) or ():
            state = seen.get("state") or {}
            last = {} if "running" in state else seen.get("lastState") or {}
            states = (state.get("waiting"), state.get("terminated"), last.get("terminated"))
            for each in filter(None, states):
                if re.fullmatch(r"(\w+Container\w*|Start)Error", each.get("reason", "")):
                    yield containers[seen["name"]], each.get("message", "")
                    break


def csidriver_missing(volume: str, driver: str, pod: PodRef) -> Finding:
    return Finding(
        "CSIDriverMissing",
        volume,
        f"The cluster has no CSIDriver object {driver}, so Kubernetes waits for volume {volume} to "
        "be attached, and nothing attaches it.",
        "Create that object, usually by installing the driver's chart again, and delete the pod if "
        "it still waits. Only if the driver has an attacher, check that its controller runs.",
        pod,
    )


def ownership_change(pod: Json, *, is_certain: bool) -> Finding | None:
    """The finding for a pod that may wait for kubelet to apply its fsGroup, if it has one."""
    context = pod["spec"].get("securityContext") or {}
    if context.get("fsGroup") is None:
        return None
    step = "Set `fsGroupChangePolicy: OnRootMismatch` in the pod's securityContext, so that it is"
    step += " done only once."
    if context.get("fsGroupChangePolicy") == "OnRootMismatch":
        step = "Let it finish. With the pod's policy, OnRootMismatch, it is done only once."
    return Finding(
        "OwnershipChanging",
        str(ref_of(pod)),
        f"kubelet {'is' if is_certain else 'may be'} giving every file of the pod's volumes to "
        f"fsGroup {context['fsGroup']}, and starts the pod only after that.",
        step,
        ref_of(pod),
        warning=is_certain,
    )


def user_namespace_findings(
    pod: PodRef, item: Json, uses: list[Use], own_driver: str | None
) -> Iterator[Finding]:
    for use in uses if item["spec"].get("hostUsers") is False else ():
        if own_driver and use.driver == own_driver:
            yield Finding(
                "UserNamespaceUnsupported",
                use.label,
                f"The pod has hostUsers: false, so the runtime needs an idmapped mount of volume "
                f"{use.label}. Mountpoint has no idmapped mounts, and neither has rclone, so its "
                "containers cannot start.",
                "Remove hostUsers: false from the pod.",
                pod,
            )


def startup_taints(node: Json, gate_keys: Collection[str]) -> list[str]:
    """The keys of the node's taints that wait for storage: the gate's, and drivers' own."""
    keys = (taint["key"] for taint in node["spec"].get("taints") or ())
    return [key for key in keys if key in gate_keys or placement.driver_behind(key)]


def node_held(node: Json, keys: list[str], pod: PodRef | None = None) -> Finding:
    """The finding for a node whose startup taints `keys` keep pods away."""
    name, storage = node["metadata"]["name"], condition(node, "StorageReady")
    why = storage.get("message") or "No agent has reported on this node."
    step = "On a new node, wait. If it lasts, check that driver's pod on the node."
    if not storage:
        step = "Check that the agent's DaemonSet selects the node, and that its pod runs there."
    elif storage["status"] == "True" and (driver := placement.driver_behind(keys[0])):
        why, step = f"Driver {driver} has not removed it.", placement.way_past(keys[0])
    elif storage["status"] == "True":
        step = f"Ask the agent why it stays: {explain_command(f'--node {name}')}."
    evidence = f"Taint {', '.join(keys)} keeps {'the pod' if pod else 'pods'} off node {name}."
    return Finding("NodeStaysTainted", name, f"{evidence} {why}", step, pod)


class Causes:
    """Reads each object at most once, so make a new one for each answer."""

    def __init__(self, api: Api, lookup: VolumeLookup, trying: Trying) -> None:
        self._api = api
        self._lookup = lookup
        self._trying = trying
        self._pods: dict[str, list[Json]] = {}

    def pods_of(self, namespace: str, claim: str) -> list[Json]:
        """The pods that have the claim, finished ones too. Raises ApiError."""
        if namespace not in self._pods:
            pods = self._api.items(f"/api/v1/namespaces/{segment(namespace)}/pods")
            self._pods[namespace] = [pod for pod in pods if claim_names(pod)]
        return [pod for pod in self._pods[namespace] if claim in claim_names(pod)]

    def users(self, namespace: str, claim: str) -> list[Json]:
        return [pod for pod in self.pods_of(namespace, claim) if not is_finished(pod)]

    def of_claim(self, namespace: str, name: str) -> Iterator[Finding]:
        """Why no new pod can use the claim."""
        with self._trying(f"claim {namespace}/{name}"):
            if fault := self._claim_fault(self._lookup.claim(namespace, name)):
                label = f"{namespace}/{name}"
                yield Finding("ClaimUnusable", label, f"Claim {label} {fault[0]}.", fault[1])

    def of_starting_pod(
        self, pod: Json, claims: Collection[str], *, is_multi_attach: bool
    ) -> Iterator[Finding]:
        """Why a pod that has a node lacks the volumes of `claims`.

        `is_multi_attach` is the word of an Event, which serves those who may not read PVs.
        """
        namespace = pod["metadata"]["namespace"]
        for name in claims:
            yield from self.of_claim(namespace, name)
            is_attached_once = is_multi_attach
            with self._trying("the volumes' drivers"):
                pv = self._pv_of(namespace, name)
                if pv and (volume := volume_id_of(pv)):
                    declared = self._lookup.csidriver(volume.driver)
                    is_attached_once = not declared or declared["spec"].get("attachRequired", True)
                    attachment = volume.attachment_name(pod["spec"].get("nodeName", ""))
                    if not declared and self._is_unanswered(attachment):
                        yield csidriver_missing(pv["metadata"]["name"], volume.driver, ref_of(pod))
            if is_attached_once:
                yield from self._rivals(pod, name, "ReadWriteOnce")

    def of_unscheduled_pod(
        self,
        pod: Json,
        claims: Collection[str],
        gate_keys: Callable[[], Collection[str]],
        is_ours: Callable[[str], bool],
    ) -> Iterator[Finding]:
        """Why storage keeps a pod from every node. `is_ours` knows the built-in driver's name."""
        said = condition(pod, "PodScheduled").get("message") or ""
        found: list[Finding] = []
        for name in claims:
            found += self.of_claim(pod["metadata"]["namespace"], name)
            found += self._rivals(pod, name, "ReadWriteOncePod")
        if "taint" in said or _ABOUT_VOLUMES.search(said):
            with self._trying("the nodes"):
                found += self._of_nodes(pod, claims, gate_keys(), said)
        if "max volume count" in said:
            with self._trying("the nodes' volume limits"):
                found[:0] = self._over_every_limit(pod, is_ours)
        if not found and _ABOUT_VOLUMES.search(said):
            step = "Correct what that names."
            if "max volume count" in said:
                step = "Add a node, or free a slot: see `kubectl csi-node-agent status --slots`."
            ref = ref_of(pod)
            found.append(
                Finding("PodUnschedulable", str(ref), f"The scheduler says: {said}", step, ref)
            )
        yield from found

    def _claim_fault(self, claim: Json | None) -> tuple[str, str] | None:
        if claim is None:
            return "does not exist", "Create it, or correct its name in the pod."
        phase, pv = claim.get("status", {}).get("phase"), claim["spec"].get("volumeName")
        if "deletionTimestamp" in claim["metadata"]:
            return "is being deleted", "It goes when its last pod has gone. Then create it again."
        if phase == "Lost":
            return f"has lost its PV {pv}", "Create the PV again, with the same volumeHandle."
        if phase != "Pending":
            return None
        if pv or not (name := claim["spec"].get("storageClassName")):
            return (
                f"is not bound to PV {pv}" if pv else "has no StorageClass, and matches no PV",
                "It needs a free PV with the same storageClassName and access modes, and enough "
                "capacity.",
            )
        if not (kind := self._lookup.storage_class(name)):
            return (
                f"is not bound, and StorageClass {name} does not exist",
                "Create that class, or create the claim again with another.",
            )
        has_node = "volume.kubernetes.io/selected-node" in claim["metadata"].get("annotations", {})
        if kind.get("volumeBindingMode") == "WaitForFirstConsumer" and not has_node:
            return None
        return (
            f"waits for provisioner {kind['provisioner']} to make its volume",
            "Check that its controller runs.",
        )

    def _pv_of(self, namespace: str, claim: str) -> Json | None:
        name = (self._lookup.claim(namespace, claim) or {}).get("spec", {}).get("volumeName")
        return self._lookup.pv(name) if name else None

    def _is_unanswered(self, attachment: str) -> bool:
        item = self._api.find(f"{ATTACHMENTS}/{attachment}")
        return item is not None and Attachment.parse(item).is_unanswered

    def _rivals(self, pod: Json, name: str, mode: str) -> Iterator[Finding]:
        """The finding for a claim that has only access mode `mode`, and that another pod has."""
        ref, node = ref_of(pod), pod["spec"].get("nodeName")
        with self._trying("the claims' other pods"):
            spec = (self._lookup.claim(ref.namespace, name) or {}).get("spec", {})
            for other in (
                self.users(ref.namespace, name) if spec.get("accessModes") == [mode] else ()
            ):
                there = other["spec"].get("nodeName")
                if there and there != node and not (node and awaits_volumes(other)):
                    yield Finding(
                        "VolumeUsedByAnotherPod",
                        spec.get("volumeName") or name,
                        f"Claim {ref.namespace}/{name} is {mode}, and pod {ref_of(other)} uses it "
                        f"on node {there}.",
                        _way_past_rival(pod, other),
                        ref,
                    )
                    return

    @cached_property
    def _nodes(self) -> list[Json]:
        return [trim_node(node) for node in self._api.items("/api/v1/nodes")]

    def _of_nodes(
        self, pod: Json, claims: Collection[str], gate_keys: Collection[str], said: str
    ) -> Iterator[Finding]:
        """What stands between the pod and the nodes that it would run on but for storage."""
        spec, ref = pod["spec"], ref_of(pod)

        def keeping_away(node: Json) -> set[str]:
            return {taint["key"] for taint in scheduling.untolerated(spec, node)}

        nodes = [
            node
            for node in self._nodes
            if scheduling.selects(spec, node)
            and all(
                key in gate_keys or scheduling.is_startup_taint(key) for key in keeping_away(node)
            )
        ]
        for pv in filter(None, (self._pv_of(ref.namespace, name) for name in claims)):
            reachable = [node for node in nodes if scheduling.reaches(pv, node)]
            if nodes and not reachable:
                yield _out_of_reach(pv, nodes, ref)
            nodes = reachable
        held = [(n, keeping_away(n).intersection(startup_taints(n, gate_keys))) for n in nodes]
        yield from [node_held(node, sorted(keys), ref) for node, keys in held if keys][:_MOST_NAMED]
        if "max volume count" in said:
            yield from self._slots_of_leaving_volumes(pod, {n["metadata"]["name"] for n in nodes})

    def _slots_of_leaving_volumes(self, pod: Json, nodes: Collection[str]) -> Iterator[Finding]:
        drivers = slots_needed(self._lookup.volumes(pod))
        attachments = map(Attachment.parse, self._api.items(ATTACHMENTS))
        leaving = [a for a in attachments if a.deleted and a.node in nodes and a.driver in drivers]
        for each in sorted(leaving, key=lambda a: a.deleted or 0)[:_MOST_NAMED]:
            error = f" That fails with: {each.detach_error}." if each.detach_error else ""
            yield Finding(
                "SlotHeldByAttachment",
                each.name,
                f"No node has a free volume slot for the pod. On node {each.node}, attachment "
                f"{each.name} of volume {each.pv} keeps one until it is detached.{error}",
                "The pod is scheduled when the detach ends. If it does not, read the log of "
                f"driver {each.driver}'s controller. Do not remove the attachment's finalizer.",
                ref_of(pod),
            )

    def _over_every_limit(self, pod: Json, is_ours: Callable[[str], bool]) -> Iterator[Finding]:
        """A finding for each driver of which the pod has more volumes than any node allows."""
        highest: dict[str, float] = {}
        for csinode in self._api.items("/apis/storage.k8s.io/v1/csinodes"):
            for driver, limit in volume_limits(csinode).items():
                highest[driver] = max(math.inf if limit is None else limit, highest.get(driver, 0))
        for driver, count in sorted(slots_needed(self._lookup.volumes(pod)).items()):
            if count > highest.get(driver, math.inf):
                rest = too_many_volumes(count, driver, driver if is_ours(driver) else None)
                evidence = f"It fits on no node, as the highest limit is {highest[driver]}: {rest}"
                yield Finding("TooManyVolumes", driver, evidence, "", ref_of(pod))


def _way_past_rival(pod: Json, other: Json) -> str:
    ref = ref_of(other)
    if "deletionTimestamp" in other["metadata"]:
        command = explain_command(f"pod/{ref.name}", ref.namespace)
        return f"That pod is terminating, so wait. If it stays, {command} says why."
    if condition(other, "Ready").get("status") == "False" and not any(container_errors(other)):
        node = explain_command(f"node/{other['spec']['nodeName']}")
        check = f" It is not ready: see whether its node is up, with {node}."
    else:
        check = ""
    ours, theirs = _replica_set(pod), _replica_set(other)
    deployment = ours.rpartition("-")[0]
    if deployment and ours != theirs and deployment == theirs.rpartition("-")[0]:
        patch = '{"spec":{"strategy":{"type":"Recreate","rollingUpdate":null}}}'
        return (
            "Waiting will not help: a rolling update keeps the old pod until the new one is ready. "
            f"Use the strategy Recreate: `kubectl -n {ref.namespace} patch deployment {deployment} "
            f"-p '{patch}'`.{check}"
        )
    return (
        "Waiting will not help while that pod runs. Stop it, or give each pod a claim of its own, "
        f"as a StatefulSet does.{check}"
    )


def _replica_set(pod: Json) -> str:
    owners = pod["metadata"].get("ownerReferences") or ()
    return next((owner["name"] for owner in owners if owner["kind"] == "ReplicaSet"), "")


def _out_of_reach(pv: Json, nodes: list[Json], pod: PodRef) -> Finding:
    name, wanted = pv["metadata"]["name"], scheduling.topology(pv)
    labels = [node["metadata"].get("labels") or {} for node in nodes]

    def describe(values: Callable[[str], Collection[str]]) -> str:
        return ", ".join(f"{key}={'|'.join(sorted(values(key))[:5])}" for key in wanted)

    offered = describe(lambda key: {each[key] for each in labels if key in each} or {"(none)"})
    return Finding(
        "VolumeOutOfReach",
        name,
        f"Volume {name} needs a node with {describe(wanted.__getitem__)}, but the nodes that the "
        f"pod may run on have {offered}.",
        "Add a node where the volume is, or let the pod run on one by its nodeSelector, affinity "
        "and tolerations. To move the data, restore a snapshot to a new claim.",
        pod,
    )

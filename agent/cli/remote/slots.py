"""The answer to `status --slots`, counted from the scheduler's own objects. No agent is asked."""

from collections import defaultdict
from dataclasses import asdict

from agent.cli.remote.reader import Reader
from agent.diagnosis.attachments import PATH as ATTACHMENTS
from agent.diagnosis.causes import awaits_volumes
from agent.diagnosis.inventory.model import KubeNode, Pod, Snapshot
from agent.diagnosis.inventory.slots import Usage, count_slots
from agent.kube.claims import VolumeLookup, volume_id_of
from agent.kube.client import Json, segment
from agent.kube.fields import is_finished, volume_limits
from agent.kube.volumes import VolumeId
from agent.report.control import SCHEMA_VERSION

_CSINODES = "/apis/storage.k8s.io/v1/csinodes"


class _ListedVolumes:
    """Finds claims and PVs in one list of each, so that a fleet's pods cost no request each."""

    def __init__(self, reader: Reader) -> None:
        self._api = reader.api
        self._objects: dict[str, Json] = {}
        for resource in ("persistentvolumeclaims", "persistentvolumes"):
            for item in reader.items(f"/api/v1/{resource}"):
                about = item["metadata"]
                scope = f"/namespaces/{about['namespace']}" if "namespace" in about else ""
                kept = {key: about[key] for key in ("labels", "annotations") if key in about}
                path = f"/api/v1{scope}/{resource}/{segment(about['name'])}"
                self._objects[path] = {"metadata": kept, "spec": item["spec"]}

    def find(self, path: str) -> Json | None:
        return self._objects.get(path) if path.startswith("/api/v1/") else self._api.find(path)


def fleet_slots(reader: Reader) -> Json:
    """Raises ApiError without the lists that the counts rest on."""
    nodes = {
        (name := n["metadata"]["name"]): KubeNode.parse(name, n)
        for n in reader.items("/api/v1/nodes")
    }
    csinodes = {item["metadata"]["name"]: item for item in reader.items(_CSINODES)}
    lookup = VolumeLookup(_ListedVolumes(reader))
    pods: dict[str, list[Pod]] = defaultdict(list)
    mounted: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for item in reader.items("/api/v1/pods", fieldSelector="spec.nodeName!="):
        if not is_finished(item):
            pods[node := item["spec"]["nodeName"]].append(Pod.parse(item, lookup.volumes(item)))
            mounted[node] |= _mounted(item, lookup)
    attached: dict[str, list[VolumeId]] = defaultdict(list)
    with reader.trying("the slots of attachments that have no pod"):
        for item in reader.items(ATTACHMENTS):
            pv = lookup.pv(item["spec"]["source"].get("persistentVolumeName", ""))
            if pv and "csi" in pv["spec"] and (volume := volume_id_of(pv)):
                attached[item["spec"]["nodeName"]].append(volume)
    rows = [
        _row(
            Snapshot(node, tuple(pods[name]), volume_limits(csinodes.get(name))),
            attached[name],
            mounted[name],
        )
        for name, node in nodes.items()
    ]
    return {
        "schemaVersion": SCHEMA_VERSION,
        "slots": sorted(rows, key=lambda row: (-_fullness(row), row["node"])),
        "couldNotCheck": reader.gaps,
    }


def _mounted(pod: Json, lookup: VolumeLookup) -> set[tuple[str, str]]:
    """The driver and the name of each CSI volume of a pod that has started."""
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    return {
        (use.driver, use.volume.claim or f"{namespace}/{name}:{use.name}")
        for use in (() if awaits_volumes(pod) else lookup.uses(pod))
        if use.driver
    }


def _row(snapshot: Snapshot, attached: list[VolumeId], mounted: set[tuple[str, str]]) -> Json:
    slots = count_slots(snapshot, attached)
    drivers = [
        {"name": driver}
        | asdict(slots.volumes.get(driver, Usage(0, None)))
        | {"mounted": sorted(name for of, name in mounted if of == driver)}
        for driver in sorted({*slots.volumes, *(driver for driver, _ in mounted)})
    ]
    return {"node": snapshot.node.name, "pods": asdict(slots.pods), "drivers": drivers}


def _fullness(row: Json) -> float:
    """The share that is taken of the node's scarcest kind of slot."""
    limited = (each for each in (row["pods"], *row["drivers"]) if each["limit"] is not None)
    return max(
        (each["used"] / each["limit"] if each["limit"] else 1 for each in limited), default=0
    )

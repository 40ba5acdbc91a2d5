"""The answer to `explain NAMESPACE/POD` with a kubeconfig. Only the pod itself must be readable."""

import math
from collections.abc import Iterator

from agent.cli.remote.overview import overview
from agent.cli.remote.reader import Reader, condition, flag_of, name_of, pod_path, time_of
from agent.controller.address import ANNOTATION, address_of
from agent.diagnosis.inventory.slots import slots_needed, too_many_volumes
from agent.kube.claims import Lookup, claim_names
from agent.kube.client import Json, segment
from agent.report.control import SCHEMA_VERSION
from agent.settings.option import options_of
from agent.settings.s3 import VolumeSettings

_MOST_EVENTS = 20
_DRIVER_NAME = options_of(VolumeSettings)["driver_name"]


def explain_pod(reader: Reader, namespace: str, name: str) -> Json:
    """Raises ApiError if the pod cannot be read."""
    pod = reader.api.get(pod_path(f"{namespace}/{name}"))
    scope, node = f"/api/v1/namespaces/{segment(namespace)}", pod["spec"].get("nodeName")
    owners, volumes = [pod], []
    for claim_name in claim_names(pod):
        volumes.append(volume := _volume(claim=claim_name))
        with reader.trying("the pod's claims"):
            claim = reader.api.find(f"{scope}/persistentvolumeclaims/{segment(claim_name)}")
            volume |= _bound(reader, claim) if claim else {"state": "Missing"}
            owners += [claim] if claim and volume["state"] != "Bound" else []
    for entry in pod["spec"].get("volumes") or ():
        if csi := entry.get("csi"):
            where = {"driver": csi["driver"], "address": address_of({"csi": csi})}
            volumes.append(_volume(volume=entry["name"], state="Inline", **where))

    events: list[Json] = []
    with reader.trying("Events"):
        for uid in (owner["metadata"]["uid"] for owner in owners):
            events += reader.items(f"{scope}/events", fieldSelector=f"involvedObject.uid={uid}")
    attention, obstacles = [], []
    scheduler = condition(pod, "PodScheduled").get("message")
    if "max volume count" in (scheduler or ""):
        with reader.trying("the nodes' volume limits"):
            obstacles = list(_over_every_limit(reader, pod, volumes))
    if node:
        with reader.trying(f"node {node} and its agent"):
            reader.api.find(f"/api/v1/nodes/{segment(node)}")  # One gap, if rights end here.
            attention = overview(reader, node)["attention"]
    return {
        "schemaVersion": SCHEMA_VERSION,
        "pod": name_of(pod["metadata"]),
        "node": node,
        "phase": "Terminating"
        if "deletionTimestamp" in pod["metadata"]
        else pod["status"]["phase"],
        "scheduler": scheduler,
        "obstacles": obstacles,
        "volumes": volumes,
        "events": _telling(events),
        "attention": attention,
        "couldNotCheck": reader.gaps,
    }


def _over_every_limit(reader: Reader, pod: Json, volumes: list[Json]) -> Iterator[str]:
    """A sentence for each driver of which the pod alone has more volumes than any node allows."""
    highest: dict[str, float] = {}
    for csinode in reader.items("/apis/storage.k8s.io/v1/csinodes"):
        for entry in csinode["spec"].get("drivers") or ():
            limit = (entry.get("allocatable") or {}).get("count", math.inf)
            highest[entry["name"]] = max(limit, highest.get(entry["name"], 0))
    ours = {volume["driver"] for volume in volumes if volume["address"]}
    for driver, count in sorted(slots_needed(Lookup(reader.api).volumes(pod)).items()):
        if count > highest.get(driver, math.inf):
            if driver not in ours:  # A claim that waits for its first pod has no address yet.
                with reader.trying("the S3 driver's name"):
                    ours |= {flag_of(spec, _DRIVER_NAME) for spec in reader.templates()}
            rest = too_many_volumes(count, driver, driver if driver in ours else None)
            yield f"It fits on no node, as the highest limit is {highest[driver]}: {rest}"


def _volume(**known: str | None) -> Json:
    return dict.fromkeys(("claim", "volume", "driver", "state", "address")) | known


def _bound(reader: Reader, claim: Json) -> Json:
    """The PV is believed before the claim's annotations, which its owner can edit."""
    notes, name = claim["metadata"].get("annotations") or {}, claim["spec"].get("volumeName")
    found = {
        "volume": name,
        "state": claim["status"].get("phase"),
        "driver": notes.get("volume.kubernetes.io/storage-provisioner"),
        "address": notes.get(ANNOTATION),
    }
    with reader.trying("the claims' PVs"):
        if pv := name and reader.api.find(f"/api/v1/persistentvolumes/{segment(name)}"):
            driver = pv["spec"].get("csi", {}).get("driver")
            found |= {"driver": driver, "address": address_of(pv["spec"])}
    return found


def _telling(events: list[Json]) -> list[Json]:
    """The latest warnings, and the good news from the agent and about claims, oldest first."""
    told = [
        {
            "time": time_of(event),
            "warning": event.get("type") == "Warning",
            "reason": event.get("reason"),
            "about": "{kind} {name}".format_map(event["involvedObject"]),
            "message": event.get("message"),
        }
        for event in sorted(events, key=time_of)
        if event.get("type") == "Warning"
        or event["source"].get("component") == "csi-node-agent"
        or event["involvedObject"]["kind"] != "Pod"
    ]
    return told[-_MOST_EVENTS:]

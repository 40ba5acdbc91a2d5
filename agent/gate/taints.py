"""Which taints the Node should have, and a patch that cannot undo anyone else's change."""

from dataclasses import dataclass

from agent.gate.model import OPEN_ANNOTATION, Mode
from agent.kube.client import ApiError, Json


@dataclass(frozen=True)
class Storage:
    """What the checks say, as far as taints go."""

    ready: frozenset[str]
    """The required drivers that are ready."""
    all_ready: bool
    down: bool
    """Some driver's failure counts, even if it has just begun to work again."""
    reregistering: bool
    """A registration is about to be dropped and made again."""
    restart_time: str | None = None
    """The time to put on the taint, if a driver's restart is what closes the node."""


def driver_taint_key(driver: str) -> str:
    return f"{driver}/agent-not-ready"


def taints_of(node: Json) -> list[Json]:
    return (node.get("spec") or {}).get("taints") or []


def has_taint(node: Json, key: str) -> bool:
    return any(taint["key"] == key for taint in taints_of(node))


def has_restart_taint(node: Json, key: str) -> bool:
    """Whether an agent added the taint for a restart. A new node's taint has no time on it."""
    return any(taint["key"] == key and "timeAdded" in taint for taint in taints_of(node))


def is_open(node: Json) -> bool:
    annotations = node["metadata"].get("annotations") or {}
    return bool(annotations.get(OPEN_ANNOTATION, "").strip().lower() == "open")


def wanted_taints(node: Json, storage: Storage, mode: Mode, key: str) -> list[Json]:
    """The taints that the Node should have. Other taints keep their order and every field."""
    taints = taints_of(node)
    if mode is Mode.OBSERVE:
        return taints
    close = not is_open(node) and (
        storage.reregistering or (mode is Mode.CONTINUOUS and storage.down)
    )
    # The agent's key may be one driver's own. That taint then still waits for every driver.
    lifted = {driver_taint_key(driver) for driver in storage.ready} - {key}
    if is_open(node) or (storage.all_ready and not close):
        lifted.add(key)
    kept = [taint for taint in taints if taint["key"] not in lifted]
    closed = any(t["key"] == key and t["effect"] != "PreferNoSchedule" for t in kept)
    if close and not closed and not storage.all_ready:
        mark = {"timeAdded": storage.restart_time} if storage.restart_time else {}
        kept.append({"key": key, "effect": "NoSchedule"} | mark)
    return kept


def taint_patch(node: Json, taints: list[Json]) -> list[Json]:
    """A JSON patch that applies only while the Node's taints are the ones in `node`.

    Testing the list, not the version, loses no race to the many other writes to a new Node.
    """
    if before := taints_of(node):
        guard = {"op": "test", "path": "/spec/taints", "value": before}
    else:
        version = node["metadata"]["resourceVersion"]
        guard = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
    uid = node["metadata"].get("uid")  # A Node that is made again has the same name and taints.
    same_node = [{"op": "test", "path": "/metadata/uid", "value": uid}] if uid else []
    return [guard, *same_node, {"op": "add", "path": "/spec/taints", "value": taints}]


def is_lost_race(error: BaseException | None) -> bool:
    """Whether a patch lost to another writer. A stale version is a 409, and a failed test a 422."""
    return isinstance(error, ApiError) and error.status in (409, 422)

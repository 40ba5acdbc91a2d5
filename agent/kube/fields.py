"""The fields of API objects that the gate, the diagnosis and the commands all read or write."""

from datetime import UTC, datetime

from agent.kube.client import Json


def condition(item: Json, kind: str) -> Json:
    """A Node's or a pod's condition, or an empty one."""
    conditions = (item.get("status") or {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] == kind), {})


def is_finished(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def volume_limits(csinode: Json | None) -> dict[str, int | None]:
    """The limit of each driver that has registered. None is no limit."""
    entries = ((csinode or {}).get("spec") or {}).get("drivers") or ()
    return {entry["name"]: (entry.get("allocatable") or {}).get("count") for entry in entries}


def api_time() -> str:
    """The present moment, as the API writes a time."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

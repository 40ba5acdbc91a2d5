"""Which of a pod's Events are still true. An Event stays for an hour after its cause has gone."""

from collections.abc import Collection, Iterator

from agent.cli.remote.overview import NodeReport
from agent.cli.remote.reader import time_of
from agent.diagnosis.causes import awaits_volumes, is_finished, ownership_change, ref_of
from agent.diagnosis.verdict import HOLDS
from agent.kube.client import Json
from agent.report.findings import Finding

_MOST_SHOWN = 20
_MOUNT_FAILURES = ("FailedMount", "FailedAttachVolume", "FailedMapVolume")
_AFTER_MOUNTING = ("Pulling", "Pulled", "FailedCreatePodSandBox")
_OWNERSHIP = "VolumePermissionChangeInProgress"
_RETRIES = "Correct what that names. Kubernetes tries again at least every 2 minutes."


def is_ending(pod: Json) -> bool:
    """Whether the pod has been deleted or its containers have ended, yet it is not finished."""
    states = [each["state"] for each in pod["status"].get("containerStatuses") or ()]
    has_ended = bool(states) and all("terminated" in state for state in states)
    return not is_finished(pod) and (has_ended or "deletionTimestamp" in pod["metadata"])


def is_mounting(pod: Json, events: list[Json]) -> bool:
    """Whether kubelet is at the pod's volumes. The pod's status lags while images are pulled."""
    return awaits_volumes(pod) and not any(e.get("reason") in _AFTER_MOUNTING for e in events)


def is_agents_warning(event: Json) -> bool:
    return event.get("type") == "Warning" and event["source"].get("component") == "csi-node-agent"


def latest_first(events: list[Json]) -> list[Json]:
    """The last Event of each reason."""
    last = {event.get("reason"): event for event in sorted(events, key=time_of)}
    return sorted(last.values(), key=time_of, reverse=True)


def current_findings(
    pod: Json, volumes: Collection[str], events: list[Json], report: NodeReport
) -> Iterator[Finding]:
    """The pod's warnings that its state, or its node's open findings, show to be still true."""
    ref, mounting = ref_of(pod), is_mounting(pod, events)
    still_open = {
        row.reason for row in report.rows if not row.volumes or set(row.volumes) & set(volumes)
    }
    for event in latest_first(events):
        reason, message = event.get("reason") or "", event.get("message") or ""
        subject = next((volume for volume in volumes if volume in message), str(ref))
        if is_agents_warning(event):
            state_fits = mounting or (is_ending(pod) and reason in (*HOLDS, "PodStuckTerminating"))
            if reason in still_open if report.is_heard else state_fits:
                yield Finding(reason, subject, message, "", ref)
        elif mounting and reason in _MOUNT_FAILURES:
            yield Finding(reason, subject, f"{message.rstrip('.')}.", _RETRIES, ref)
        elif mounting and reason == _OWNERSHIP and (slow := ownership_change(pod, is_certain=True)):
            yield slow


def worth_showing(events: list[Json]) -> list[Json]:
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
    return told[-_MOST_SHOWN:]

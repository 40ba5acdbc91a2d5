"""Which of a pod's Events are still true. An Event stays for an hour after its cause has gone."""

import re
from collections.abc import Collection, Iterator

from agent.cli.remote.overview import NodeReport
from agent.cli.remote.reader import time_of
from agent.cli.remote.text import age_of
from agent.diagnosis.causes import awaits_volumes, ownership_change, ref_of
from agent.diagnosis.verdict import HOLDS, explain_command
from agent.kube.client import Json
from agent.kube.fields import is_finished
from agent.report.findings import Finding

_MOST_SHOWN = 20
_MOUNT_FAILURES = ("FailedMount", "FailedAttachVolume", "FailedMapVolume")
_AFTER_MOUNTING = ("Pulling", "Pulled", "FailedCreatePodSandBox")
_OWNERSHIP = "VolumePermissionChangeInProgress"
_RETRIES = "Correct what that names. Kubernetes tries again at least every 2 minutes."


def _is_held(pod: Json) -> bool:
    """Whether the pod's containers have ended for good, yet it is not finished."""
    states = [each["state"] for each in pod["status"].get("containerStatuses") or ()]
    has_ended = bool(states) and all("terminated" in state for state in states)
    will_restart = (
        pod["spec"].get("restartPolicy") == "Always" and "deletionTimestamp" not in pod["metadata"]
    )
    return has_ended and not will_restart and not is_finished(pod)


def is_ending(pod: Json) -> bool:
    return _is_held(pod) or ("deletionTimestamp" in pod["metadata"] and not is_finished(pod))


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


def is_only_about(event: Json, others: list[str], volumes: list[str]) -> bool:
    """Whether the Event names one of the volumes `others`, and none of `volumes`."""
    words = set(re.findall(r"[-a-z0-9.]*[a-z0-9]", event.get("message") or ""))
    return not words.isdisjoint(others) and words.isdisjoint(volumes)


def ask_agent(pod: Json) -> str:
    """The command that asks the agent of the pod's node about it."""
    ref = ref_of(pod)
    return explain_command(f"pod/{ref.name} --node {pod['spec']['nodeName']}", ref.namespace)


def doubt(pod: Json, events: list[Json], report: NodeReport) -> str:
    """Why a pod on a node may have a problem that no finding shows, or nothing."""
    if is_mounting(pod, events):
        slow = ownership_change(pod, is_certain=False)
        maybe = f" If it lasts: {slow.message}" if slow else ""
        return f"Pod {ref_of(pod)} is starting, and nothing has failed yet.{maybe}"
    warning = next(filter(is_agents_warning, latest_first(events)), None)
    if warning and not report.is_heard:
        return (
            f"Its agent was not heard, and said {age_of(time_of(warning))} ago: "
            f"{warning.get('message')} To see if that lasts, run {ask_agent(pod)}."
        )
    if _is_held(pod):
        return f"Pod {ref_of(pod)} is ending, and nothing has failed yet."
    return ""

"""Keeps pods until their staged files are in the bucket, and says what is pending and why."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from prometheus_client.core import GaugeMetricFamily, Metric

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.base.units import format_bytes, format_duration
from agent.kube.claims import BoundClaim, VolumeLookup, bound_claim
from agent.kube.client import Api, ApiError
from agent.report.control import ControlError
from agent.report.events import Events, PodRef
from agent.report.findings import Finding, Findings
from agent.report.metrics import INLINE
from agent.s3.layout import parse_target
from agent.s3.model import VolumeRequest
from agent.s3.staged.folder import NoAnswer, Pending, StagingFolder, folders_in
from agent.s3.staged.late_files import late_folders
from agent.s3.volume.parse import is_inline

log = Log(__name__)

_EVERY, _IDLE = 2.0, 3600.0
_RESUME_EVERY, _ASK_SILENT_EVERY = 10.0, 3.0
_WAIT_FOR_UPLOADS = 100.0  # kubelet gives a call two minutes, and waits longer after each failure.
_WAIT_IF_FAILING = 5.0  # During a call kubelet mounts the volume for no pod, which may bring keys.
_HELD_TOO_LONG, _TELL_AGAIN = 5.0, 600.0
_NAMES_SHOWN, _LONGEST_TEXT = 3, 300


class _Leaving(NamedTuple):
    folder: StagingFolder
    pod_uid: str
    since: float
    """When its pod began to wait."""


class Daemons(Protocol):
    """What the backlog needs of the node's daemons."""

    def has_daemon(self, folder: StagingFolder) -> bool: ...

    def resume(self, folder: StagingFolder, request: VolumeRequest) -> str:
        """Start a daemon with no pod. Returns why that failed, or nothing."""

    def release(self, folder: StagingFolder) -> None:
        """Remove an empty folder, and its daemon, unless a pod uses them."""

    def redact(self, folder: StagingFolder, text: str) -> str: ...


class Backlog:
    def __init__(
        self,
        root: Path,
        daemons: Daemons,
        api: Api,
        findings: Findings,
        events: Events,
        is_ready: Callable[[], bool],
    ) -> None:
        """Until `is_ready`, the last agent's daemons may not have been adopted."""
        self._root = root
        self._daemons = daemons
        self._api = api
        self._findings = findings
        self._events = events
        self._is_ready = is_ready
        self._leaving: dict[str, _Leaving] = {}
        """By target."""
        self._silent_until: dict[StagingFolder, float] = {}
        self._resumed: dict[StagingFolder, tuple[float, str]] = {}
        self._refused: dict[StagingFolder, float | None] = {}
        self._seen: list[dict[str, Any]] = []
        self.loop = Loop("s3-uploads", self._step, stuck_after=_IDLE)

    def let_go(self, path: str) -> str:
        """Wait for a target's files. Returns why its pod must stay, or nothing."""
        folder = next((each for each in folders_in(self._root) if each.has_target(path)), None)
        if not folder:
            return ""
        began, (pod_uid, _) = time.monotonic(), parse_target(path) or ("", "")
        while pending := self._awaited_by(folder, path, pod_uid):
            is_failing = pending.failure or not pending.served
            if time.monotonic() - began > (_WAIT_IF_FAILING if is_failing else _WAIT_FOR_UPLOADS):
                return _evidence(self._describe(folder, pending), pending)
            time.sleep(0.1 + min(1, (time.monotonic() - began) / 10))
        self._pass_on_notices(folder)
        folder.remove_target(path)
        return ""

    def has_stored(self, folder: StagingFolder, path: str, pod_uid: str) -> bool:
        """Whether the bucket has all the files of a target whose pod's containers have ended."""
        if self._silent_until.get(folder, 0) > time.monotonic() and not folder.is_empty():
            return False
        pending = self._awaited_by(folder, path, pod_uid)
        if pending and not pending.served:  # Each question may take seconds, and other pods wait.
            self._silent_until[folder] = time.monotonic() + _ASK_SILENT_EVERY
        return not pending

    def _awaited_by(self, folder: StagingFolder, path: str, pod_uid: str) -> Pending | None:
        """What is pending, if some of it keeps this target's pod from ending."""
        since = self._leaving.setdefault(path, _Leaving(folder, pod_uid, time.monotonic())).since
        # What other pods write from now on, or keep open, is theirs to wait for. Even an empty
        # folder's daemon is asked, since it may not have taken the pod's last release yet.
        pending = folder.pending(since if len(folder.pods()) > 1 else math.inf, pod_uid)
        if pending.holding_up:
            return pending
        self._leaving.pop(path, None)
        return None

    def status(self) -> list[dict[str, Any]]:
        return [self._describe(each, each.pending()) for each in folders_in(self._root)]

    def discard(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Answer `csi-node-agent discard`. Without `confirmed` it only lists the files."""
        volume = arguments.get("volume")
        folders = [f for f in folders_in(self._root) if volume in _volumes_of(f)]
        if len(folders) > 1 and not arguments.get("folder"):
            names = ", ".join(folder.path.name for folder in folders)
            raise ControlError(
                f"volume {volume} has a folder for each of several identities; see "
                f"`status -o json`, and name one with --folder: {names}"
            )
        folder = next((f for f in folders if arguments.get("folder") in (None, f.path.name)), None)
        if not folder:
            raise ControlError(f"volume {volume} has no such staged files on this node")
        is_confirmed, pods = bool(arguments.get("confirmed")), folder.pods()
        try:
            discarded = folder.discard(really=is_confirmed)
        except NoAnswer as error:
            raise ControlError(f"volume {volume} may keep its files: {error}") from error
        files, pods = discarded.sizes, _among(pods, discarded.pod_uids)
        if not is_confirmed:
            return {"files": files}
        message = (
            f"Volume {volume}: an operator discarded what the bucket did not have: "
            f"{_some(sorted(files), len(files))}; {format_bytes(sum(files.values()))}B in all."
        )
        log.warning("staged files discarded", volume=volume, detail=message)
        for pod in dict.fromkeys([*pods, None]) if files else ():
            self._events.warning("UploadsDiscarded", message, pod)
        self.loop.wake()
        return {"files": files}

    def collect(self) -> Iterator[Metric]:
        seen = [(INLINE if each["inline"] else each["volume"], each) for each in self._seen]
        for name, field, merge, about in (
            ("files", "files", sum, "Staged files that the bucket does not have yet."),
            ("bytes", "bytes", sum, "Their size."),
            ("seconds", "unsavedSeconds", max, "The age of the oldest bytes in them."),
        ):
            name = f"csi_node_agent_s3_pending_{name}"
            family = GaugeMetricFamily(name, about, labels=["volume"])
            for label in sorted({label for label, _ in seen}):
                family.add_metric([label], merge(each[field] for of, each in seen if of == label))
            yield family

    def _step(self) -> float:
        if not self._is_ready():
            return _IDLE
        folders, seen, found = folders_in(self._root), [], list[Finding]()
        for folder in folders:
            if folder.is_empty():
                self._daemons.release(folder)
            elif not self._daemons.has_daemon(folder):
                self._resume(folder)
            pending = folder.pending()
            seen.append(described := self._describe(folder, pending))
            found += self._judge(folder, pending, described)
            self._tell_of_no_room(folder, pending)
            if pending.served:
                self._pass_on_notices(folder)
        self._seen = seen
        self._resumed = {f: last for f, last in self._resumed.items() if f in folders}
        self._silent_until = {f: at for f, at in self._silent_until.copy().items() if f in folders}
        self._refused = {f: last for f, last in self._refused.items() if f in folders}
        self._findings.set("s3/uploads", found)
        return _EVERY if folders else _IDLE

    def _resume(self, folder: StagingFolder) -> None:
        about, (last, _) = folder.about(), self._resumed.get(folder, (-math.inf, ""))
        if about and not about.needs_pod and time.monotonic() - last > _RESUME_EVERY:
            problem = self._daemons.resume(folder, about.request)
            self._resumed[folder] = time.monotonic(), problem

    def _describe(self, folder: StagingFolder, pending: Pending) -> dict[str, Any]:
        about = folder.about()
        if not pending.files or pending.served:
            why = self._daemons.redact(folder, pending.failure)[-_LONGEST_TEXT:]
        elif self._daemons.has_daemon(folder):
            why = "its daemon is down, or does not answer"
        elif about and about.needs_pod:
            why = "their credentials went with the node's restart, and only a pod brings new ones"
        else:
            why = self._resumed.get(folder, (0, ""))[1] or "it has no daemon"
        return {
            "volume": _volume_of(folder),
            "inline": bool(about and is_inline(about.request)),
            "folder": folder.path.name,
            "files": pending.files,
            "openFiles": pending.open,
            "bytes": pending.bytes,
            "waitSeconds": pending.seconds,
            "unsavedSeconds": max(pending.unsaved_seconds, pending.seconds),
            "problem": why,
            "pods": sorted(str(pod) for pod in folder.pods() if pod),
        }

    def _judge(
        self, folder: StagingFolder, pending: Pending, described: dict[str, Any]
    ) -> Iterator[Finding]:
        held = {
            each.pod_uid
            for each in self._leaving.copy().values()
            if each.folder == folder and time.monotonic() - each.since > _HELD_TOO_LONG
        }
        is_late = bool(late_folders([described], (), leaving=False))
        if not pending.files or not (held or is_late):
            return
        volume = described["volume"]
        step = "A pod that wrote them does not end until they are in it."
        if described["problem"]:
            step += (
                " Check the store. For new credentials, start a pod with this volume and service "
                "account on this node. To give the files up, run `kubectl "
                f"csi-node-agent discard {volume}`."
            )
        evidence, inline = _evidence(described, pending), described["inline"]
        cause = described["problem"]
        for pod in _audience(folder):
            if is_late or not pod or pod.uid in held:
                yield Finding(
                    "UploadsPending", volume, evidence, step, pod, inline=inline, cause=cause
                )

    def _pass_on_notices(self, folder: StagingFolder) -> None:
        """A conflict also goes on the claim, whose Events outlast the pod."""
        for notice in folder.take_notices():
            text = self._daemons.redact(folder, notice["text"])[-2 * _LONGEST_TEXT :].rstrip(".")
            message = f"Volume {_volume_of(folder)}: {_some([notice['key']], 1)} {text}."
            pods = _among(folder.pods(), notice["pods"]) or [None]
            if notice["reason"] != "WriteConflict":
                for pod in pods:
                    self._events.warning("StoreRefusedCall", message, pod)
                continue
            log.warning("two writers changed one file", detail=message)
            for subject in (*pods, *self._claims_of(folder)):
                self._events.warning("WriteConflict", message, subject)

    def _claims_of(self, folder: StagingFolder) -> Iterator[BoundClaim]:
        for volume in _volumes_of(folder):
            with suppress(ApiError):
                if claim := bound_claim(VolumeLookup(self._api).pv(volume)):
                    yield claim

    def _tell_of_no_room(self, folder: StagingFolder, pending: Pending) -> None:
        last, now = self._refused.get(folder), pending.refused
        if now and (not last or now - last > _TELL_AGAIN) and time.monotonic() - now < _TELL_AGAIN:
            self._refused[folder] = now
            message = (
                f"Volume {_volume_of(folder)} refused a write with ENOSPC: its staged files would "
                "pass its stagingSize, or the node's disk is nearly full. Raise stagingSize to "
                "hold all files that are open for writing at once."
            )
            for pod in _audience(folder):
                self._events.warning("WriteRefused", message, pod)


def _evidence(described: dict[str, Any], pending: Pending) -> str:
    why = (described["problem"] or "").rstrip(".")
    return (
        f"Volume {described['volume']} has files that are not in the bucket after "
        f"{format_duration(pending.seconds)}: {_some(pending.names, pending.files)}; "
        f"{format_bytes(pending.bytes)}B in all. "
    ) + (f"They are not being uploaded: {why}." if why else "They are being uploaded.")


def _volume_of(folder: StagingFolder) -> str:
    return about.request.name if (about := folder.about()) else folder.path.name


def _volumes_of(folder: StagingFolder) -> set[str]:
    return {_volume_of(folder), *(each.volume for each in folder.target_terms())}


def _among(pods: list[PodRef | None], uids: list[str]) -> list[PodRef | None]:
    """Those of the pods that have one of the UIDs. Empty text stands for any."""
    return [pod for pod in dict.fromkeys(pods) if "" in uids or (pod and pod.uid in uids)]


def _audience(folder: StagingFolder) -> list[PodRef | None]:
    return list(dict.fromkeys(folder.pods())) or [None]


def _some(names: list[str], count: int) -> str:
    """A few of the names. They are users' text, so each is quoted and cut."""
    shown = [ascii(name[-_LONGEST_TEXT // 3 :]) for name in names[:_NAMES_SHOWN]]
    more = count - len(shown)
    return ", ".join(shown + ([f"{more} more"] if more > 0 else []))

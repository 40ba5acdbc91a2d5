"""Holds each pod that can write to a volume, and lets it end once the bucket has its files."""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.kube.client import Json
from agent.kube.watch import Watched
from agent.linux import runtime
from agent.linux.mountinfo import read_mountinfo
from agent.report.findings import Finding, Findings
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.pool import Pool
from agent.s3.holds.decision import Ending, may_end, may_succeed
from agent.s3.holds.holder import Holder
from agent.s3.recovery.losses import Losses
from agent.s3.recovery.unstored import Outcome, forget_pod
from agent.s3.staged.backlog import Backlog
from agent.s3.stored import Target

log = Log(__name__)

# The seconds between two looks at a pod that is about to start or end, and at any other.
_CLOSELY, _CALMLY, _IDLE = 0.05, 1.0, 3600.0
_CLOSELY_FOR = 5.0
_NO_SANDBOX_YET, _CANNOT_BE_HELD = 0.2, 10.0
_TELL_AFTER = 5.0
_CATCH_UP_SECONDS = 3.0


class _Pause(NamedTuple):
    """A held sandbox's process. The holder keeps this as its note, for the next agent."""

    pid: int
    since: float
    """When the pod was first held, by the wall clock."""


@dataclass
class _Hold:
    """One writable target. It has no `pause` until it is held, and no `ended` while that runs."""

    path: str
    daemon: Daemon
    target: Target
    pause: _Pause | None = None
    ended: float | None = None
    deleted: float | None = None
    """When its pod was first seen to be deleted, after it had ended."""
    due: float = 0
    since: float = field(default_factory=time.time)
    watched_until: float = field(default_factory=lambda: time.monotonic() + _CLOSELY_FOR)
    containers: object = None
    """Their states when last seen. A change may be the pod's start or its end."""
    misses: int = 0
    """How many looks in a row have found no sandbox, and no sign that one will come."""
    cgroup: str | None = None
    finding: Finding | None = None


class Holds:
    """Only `loop` changes the holds. Wake it when a target or a pod has changed."""

    def __init__(
        self,
        pool: Pool,
        holder: Holder,
        backlog: Backlog,
        losses: Losses,
        pods: Watched,
        findings: Findings,
        has_adopted: Callable[[], bool],
    ) -> None:
        """Until `has_adopted`, the targets of the last agent's daemons are not all known."""
        self._has_adopted = has_adopted
        self._pool = pool
        self._holder = holder
        self._backlog = backlog
        self._losses = losses
        self._pods = pods
        self._findings = findings
        self._holds: dict[str, _Hold] = {}
        self._next_check = 0.0
        self._pod_cgroups: dict[str, str] = {}
        """By UID. One search serves all the holds of a pass."""
        self._followed = threading.Event()
        """The next pass sets it, once it has seen which targets there are."""
        self.loop = Loop("s3-holds", self._step)

    def catch_up(self) -> None:
        """Return once the targets that have gone have no hold, and the last has left no holder."""
        followed = self._followed
        self.loop.wake()
        followed.wait(_CATCH_UP_SECONDS)

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "pod": str(hold.target.pod or hold.target.pod_uid),
                "volume": hold.daemon.record.volume,
                "state": "waiting" if hold.ended else "ready" if hold.pause else "none",
            }
            for hold in self._holds.values()
        ]

    def collect(self) -> Iterator[Metric]:
        waiting = {hold.target.pod_uid for hold in self._holds.values() if hold.ended}
        about = "Pods whose containers have ended, and which wait for their files."
        yield GaugeMetricFamily("csi_node_agent_s3_held_pods", about, len(waiting))

    def _step(self) -> float:
        if not self._has_adopted():
            return _NO_SANDBOX_YET
        followed, self._followed = self._followed, threading.Event()
        self._follow_targets()
        followed.set()
        self._pod_cgroups = {}
        pods = {pod["metadata"]["uid"]: pod for pod in self._pods.items()}
        for hold in self._holds.values():
            pod = pods.get(hold.target.pod_uid)
            if pod and hold.containers != pod["status"]["containerStatuses"]:
                hold.containers, hold.due = pod["status"]["containerStatuses"], 0
                hold.watched_until = time.monotonic() + _CLOSELY_FOR
            if hold.due <= time.monotonic():
                hold.due = _due_after(self._tend(hold, pod))
        self._findings.set("s3/holds", (h.finding for h in self._holds.values() if h.finding))
        due = min((hold.due for hold in self._holds.values()), default=math.inf)
        return max(0, min(due - time.monotonic(), _CALMLY if self._holds else _IDLE))

    def _follow_targets(self) -> None:
        """Have one hold for each writable target, and agree with the holder on which are held."""
        before = self._holds
        holds = {
            path: hold
            if (hold := before.get(path)) and hold.daemon is daemon
            else _Hold(path, daemon, target)
            for daemon in self._pool.all()
            if not daemon.record.recipe.read_only
            for path, target in daemon.record.targets.items()
            if target.pod_uid and not target.read_only
        }
        changed = [h for h in holds.values() if before.get(h.path) is not h]
        changed += (gone := [h for h in before.values() if holds.get(h.path) is not h])
        if not changed and self._next_check and (not holds or self._next_check > time.monotonic()):
            return
        notes = self._holder.notes()
        for path in notes.keys() - holds.keys():
            self._holder.release(path)
        for hold in holds.values():
            if hold.path in notes:
                hold.pause = _Pause(*json.loads(notes[hold.path]))
            elif hold.pause:
                log.warning("a hold has ended with its holder", pod=hold.target.pod)
                hold.pause, hold.ended, hold.finding, hold.due = None, None, None, 0
        for daemon in {hold.daemon for hold in changed}:
            own = (hold for hold in holds.values() if hold.daemon is daemon)
            daemon.mode.note_writers({hold.target.pod_uid for hold in own})
        for hold in gone:
            forget_pod(hold.daemon, hold.target.pod_uid)
        if not holds:
            self._holder.stop()
        self._holds, self._next_check = holds, time.monotonic() + 5 * _CALMLY

    def _tend(self, hold: _Hold, pod: Json | None) -> float:
        """Move one hold on, and return the seconds until its next look."""
        now = time.monotonic()
        is_close = now < hold.watched_until or bool(pod and "deletionTimestamp" in pod["metadata"])
        if not hold.pause:
            wait = self._place(hold)
            return min(wait, _CLOSELY) if now < hold.watched_until else wait
        if not hold.ended and not runtime.has_ended(hold.pause.pid):
            return _CLOSELY if is_close else _CALMLY
        hold.ended = hold.ended or now
        if not self._may_end(hold, hold.pause, hold.ended, pod):
            return min(_CALMLY, _CLOSELY + (now - hold.ended) / 10)
        self._holder.release(hold.path)
        log.debug("pod released", pod=hold.target.pod, seconds=round(now - hold.ended, 2))
        # kubelet may give the pod another sandbox.
        hold.pause, hold.ended, hold.finding, hold.watched_until = None, None, None, 0
        return _NO_SANDBOX_YET

    def _place(self, hold: _Hold) -> float:
        """Hold the pod's sandbox if it has one, and return the seconds until the next look."""
        uid = hold.target.pod_uid
        if not hold.cgroup:
            self._pod_cgroups = self._pod_cgroups or self._pool.cgroups.of_pods()
            hold.cgroup = self._pod_cgroups.get(uid)
            if hold.cgroup:
                with suppress(OSError):  # `hold` tries again, and that failure is reported.
                    self._holder.start()  # So that the hold is in place before the first container.
        containers = runtime.containers_in(hold.cgroup) if hold.cgroup else {}
        # A sandbox with more processes is a virtual machine's, or is still being set up.
        for pid in (pids[0] for pids in containers.values() if len(pids) == 1):
            try:
                if runtime.is_pause(pid, lambda: read_mountinfo(1)):
                    pause = _Pause(int(pid), hold.since)
                    with ExitStack() as stack:
                        locks = hold.daemon.mode.locks_for_hold(uid, stack)
                        self._holder.hold(hold.path, pause.pid, json.dumps(pause), locks)
                    hold.pause, hold.finding = pause, None
                    log.debug("pod held", pod=hold.target.pod, pause=pid)
                    return _CLOSELY
            except (FileNotFoundError, ProcessLookupError, BlockingIOError):
                return _CLOSELY
            except OSError as error:
                hold.finding = _not_held(hold, error)
                return _CALMLY
        # A pod can wait long for its cgroup, as for a new node's network, and then start at once.
        is_to_come = not containers and (hold.cgroup or hold.containers is not None)
        hold.misses = 0 if is_to_come else hold.misses + 1
        return min(_CANNOT_BE_HELD, _NO_SANDBOX_YET * (1 + hold.misses**2))

    def _may_end(self, hold: _Hold, pause: _Pause, ended: float, pod: Json | None) -> bool:
        daemon, uid, now = hold.daemon, hold.target.pod_uid, time.monotonic()
        if folder := daemon.mode.folder:
            daemon.stop_awaiting_keys_of({uid})  # kubelet brings this pod no new keys any more.
            return self._backlog.has_stored(folder, hold.path, uid)
        knows_all_pods = self._pods.synced.is_set() and not self._pods.error
        is_gone = "deletionTimestamp" in pod["metadata"] if pod else knows_all_pods
        hold.deleted = hold.deleted or (now if is_gone else None)
        ending = Ending(
            self._losses.outcome_for(daemon, uid, pause.since),
            now - ended,
            hold.deleted and now - hold.deleted,
            may_succeed=not pod or may_succeed(pod),
            is_alone=daemon.pod_uids() == {uid},
        )
        # kubelet takes a moment to say whether the pod has failed by itself.
        hold.finding = _held(hold, ending) if ending.seconds > _TELL_AFTER else None
        return may_end(ending)


def _due_after(seconds: float) -> float:
    """Calm looks fall on the same ticks, so that one pass serves all pods."""
    now = time.monotonic()
    return now + seconds - (now % _CALMLY if seconds == _CALMLY else 0)


def _held(hold: _Hold, ending: Ending) -> Finding:
    volume, pod = hold.daemon.record.volume, hold.target.pod
    if ending.outcome is Outcome.LOST:
        evidence = (
            f"The pod's containers have ended, but the bucket of volume {volume} lacks all or "
            "part of a file that they wrote. The pod is kept from becoming Succeeded."
        )
        step = "Its earlier Events name the file. Delete the pod, and run its work again."
        return Finding("PodHeld", volume, evidence, step, pod)
    evidence = f"The pod's containers have ended, and volume {volume} is still uploading its files."
    return Finding("UploadsPending", volume, evidence, "If this lasts, check the store.", pod)


def _not_held(hold: _Hold, error: OSError) -> Finding:
    volume = hold.daemon.record.volume
    evidence = f"The pod's end cannot be held for the files of volume {volume}: {error}."
    step = "The agent keeps trying. Look for a denial by a security module in the node's log."
    return Finding("PodNotHeld", volume, evidence, step, hold.target.pod)

"""Tells pods what the end of a process, or a failed upload, has cost them.

A dead daemon's relay knows that best, because every caller waits for it. So a death stays open
until the relay has reported, or until it is clear that none will.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.helpers.relay import report
from agent.helpers.relay.report import LOST, WRITING, Loss
from agent.linux.mounts import closing, mounted_device
from agent.linux.openfiles import Search
from agent.linux.writes import requests_under_way
from agent.report.events import Events
from agent.report.findings import Finding, Findings
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.run import Role, Run
from agent.s3.recovery import unstored
from agent.s3.stored import Target

log = Log(__name__)

_SHOWN_SECONDS, _MOST_SHOWN = 3600.0, 100
_UPLOAD_SECONDS = 600.0
_POSTING_SECONDS = 5.0
_BETWEEN_FAILED_UPLOADS, _MOST_FAILED = 5.0, 1000
_SEARCH_SECONDS = 1.0
_PATH_CHARACTERS, _PATHS_BYTES = 120, 600


@dataclass
class _Death:
    how: str
    source: str
    device: int | None
    """None if its number may be another mount's by now."""
    targets: dict[str, Target]
    """As they were then: a pod may leave before it is told."""
    awaits_relay: bool = True
    had_writers: bool = True
    """False if the process itself has said that it had none."""
    is_noted: bool = False
    """Its losses are among the notes of `unstored` already."""


@dataclass
class _Untold:
    """What is still to be said about one daemon."""

    deaths: dict[str, _Death | None] = field(default_factory=dict)
    """By the path of its report. None once it has been told."""
    told: set[str] = field(default_factory=set)
    """The pods that have heard of a loss since the serving process died."""
    healed: list[Target] = field(default_factory=list)
    left: dict[tuple[str, Run], tuple[Target, float]] = field(default_factory=dict)
    """The targets that left while an upload may have been under way, and until when it counts."""
    failed: list[Loss] = field(default_factory=list)
    """The uploads that a living daemon has failed, and the targets that it had then."""
    failed_for: dict[str, Target] = field(default_factory=dict)
    quiet_until: float = 0

    def targets_that_left(self) -> dict[str, Target]:
        return {path: target for (path, _), (target, _) in self.left.copy().items()}


class Losses:
    """Its methods only take notes, and `loop` does the telling. `on_lost` gets a count of files."""

    def __init__(
        self,
        events: Events,
        findings: Findings,
        on_lost: Callable[[int], None],
    ) -> None:
        self._events = events
        self._findings = findings
        self._on_lost = on_lost
        self._lock = threading.RLock()
        self._cases: dict[Daemon, _Untold] = {}
        self._shown: dict[Finding, float] = {}
        self._spent: dict[str, float] = {}
        """Reports stay a little, so that the next agent repeats an Event that was not posted."""
        self.loop = Loop("s3-losses", self._step)

    def after_adoption(self, daemon: Daemon) -> None:
        """Note what ended while no agent ran, and what the last agent has not told."""
        folder, live = daemon.folder, {run.source for run in daemon.runs()}
        how = "ended while no agent was watching"
        for path in folder.path.glob(f"*{WRITING}"):
            if (source := str(path.with_suffix(""))) not in live:
                self._note(daemon, f"its relay {how}", source, None, WRITING)
        earlier = {folder.source(n) for n in folder.generations() if n < daemon.record.generation}
        untold = {str(path.with_suffix("")) for path in folder.path.glob(f"*{LOST}")}
        for source in untold | (earlier - live):
            self._note(daemon, f"its daemon {how}", source, mounted_device(source))
        for loss in report.read(str(folder.failed_uploads)) or ():
            self.at_failed_upload(daemon, loss.path)

    def at_death(self, daemon: Daemon) -> None:
        """Note that the serving process has died. Repeating it is harmless."""
        record = daemon.record
        source = daemon.folder.source(record.generation)
        with self._lock:
            if record.process and source + LOST not in self._case(daemon).deaths:
                self._case(daemon).told.clear()
                self._note(daemon, "its daemon died", source, mounted_device(source))

    def at_failed_upload(self, daemon: Daemon, path: str) -> None:
        if daemon.mode.keeps_failed_uploads:
            return
        with self._lock:
            case = self._case(daemon)
            case.failed[_MOST_FAILED:] = [
                Loss(path=path if len(case.failed) < _MOST_FAILED else "")
            ]
            case.failed_for |= case.targets_that_left() | daemon.record.targets
            if unstored.unwitnessed_runs(daemon) or not daemon.runs():
                for target in daemon.record.targets.values():
                    unstored.note_lost(daemon, target.pod_uid, path)
            file = str(daemon.folder.failed_uploads)  # In case the agent ends before it has told.
            self._spent.pop(file, None)
            with suppress(OSError), closing(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
                report.write(fd, [Loss(path=path), *(report.read(file) or ())])
        self._wake()

    def outcome_for(self, daemon: Daemon, pod_uid: str, since: float) -> unstored.Outcome:
        """What has become of the files of a pod that has ended, and that began at `since`."""
        was_telling = self._has_losses_to_note(daemon)
        outcome = unstored.outcome_for(daemon, pod_uid, since)
        is_sure = not was_telling and not self._has_losses_to_note(daemon)
        return outcome if is_sure else unstored.Outcome.BUSY

    def _has_losses_to_note(self, daemon: Daemon) -> bool:
        deaths = case.deaths.copy() if (case := self._cases.get(daemon)) else {}
        return any(death and not death.is_noted for death in deaths.values())

    def before_leaving(self, daemon: Daemon, path: str) -> None:
        """Remember a pod that leaves before all that it wrote is known to be stored."""
        target = daemon.record.targets.get(path)
        can_lose = target and not (target.read_only or daemon.mode.keeps_failed_uploads)
        for run in daemon.runs() if can_lose else ():
            if target and (run.process.wait(0) or requests_under_way(run.device)):
                with self._lock:
                    self._case(daemon).left[path, run] = target, time.monotonic() + _UPLOAD_SECONDS
                # If the last pod leaves a dead daemon, no heal follows, so record the death here.
                if run is daemon.run and run.process.wait(0):
                    self.at_death(daemon)
                self._wake()

    def after_heal(self, daemon: Daemon, unhealed: Collection[str]) -> None:
        """Have each pod hear that its volume works again, unless it hears of a loss.

        `unhealed` are the targets that keep an old mount.
        """
        with self._lock:
            targets = daemon.record.targets.items()
            self._case(daemon).healed = [target for path, target in targets if path not in unhealed]
        self._wake()

    def after_quiet_exit(self, daemon: Daemon, run: Run) -> None:
        """Note that a staged daemon has exited on request, with no file open for writing."""
        targets = daemon.record.targets
        death = _Death(
            "its daemon was replaced", run.source, run.device, targets, had_writers=False
        )
        with self._lock:
            self._case(daemon).deaths[run.source + LOST] = death
        self._wake()

    def after_earlier_ended(self, daemon: Daemon, run: Run, role: Role) -> None:
        """Note the end of a replaced daemon or a relay, which had the role `role`."""
        how = run.process.describe_exit()
        if role is Role.RELAY:
            has_reports = os.path.exists(run.source + WRITING) and not run.process.exit_code
            device = None if has_reports else run.device
            self._note(daemon, f"its relay {how}", run.source, device, WRITING)
        elif run.process.exit_code or mounted_device(run.source) == run.device:
            self._note(daemon, f"its replaced daemon {how}", run.source, run.device)

    def _case(self, daemon: Daemon) -> _Untold:
        return self._cases.setdefault(daemon, _Untold())

    def _note(
        self, daemon: Daemon, how: str, source: str, device: int | None, kind: str = LOST
    ) -> None:
        with self._lock:
            case = self._case(daemon)
            death = _Death(how, source, device, case.targets_that_left() | daemon.record.targets)
            death.is_noted = kind == LOST and unstored.is_witnessed(daemon, source)
            case.deaths.setdefault(source + kind, death)
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop has been started already.
            self.loop.start()
        self.loop.wake()

    def _step(self) -> float:
        now = time.monotonic()
        waiting = [self._tend(daemon, case, now) for daemon, case in self._cases.copy().items()]
        with self._lock:
            for path in [path for path, until in self._spent.items() if until <= now]:
                del self._spent[path]
                with suppress(OSError):
                    os.unlink(path)
        self._shown = {f: at for f, at in list(self._shown.items())[-_MOST_SHOWN:] if at > now}
        self._findings.set("s3/losses", self._shown)
        if any(waiting):
            return 0.05
        return (
            1 if self._spent or any(c.left or c.failed for c in self._cases.copy().values()) else 60
        )

    def _tend(self, daemon: Daemon, case: _Untold, now: float) -> bool:
        """Tell what can be told by now. Returns whether a death is still open."""
        for (path, run), (_, until) in case.left.copy().items():
            has_ended, is_stopping = run.process.wait(0), daemon.state is State.STOPPING
            if is_stopping and (run.process.exit_code or 0) < 0:
                self._note(daemon, f"its daemon {run.process.describe_exit()}", run.source, None)
            is_noted = any(key.startswith(f"{run.source}.") for key in case.deaths.copy())
            is_over = is_noted or is_stopping
            # Other pods can keep the daemon busy for ever.
            is_late = now > until and not is_stopping
            if is_late or (is_over if has_ended else not requests_under_way(run.device)):
                daemon.output.forward()  # The daemon's log may say that the upload has failed.
                del case.left[path, run]
        if case.failed and (now >= case.quiet_until or daemon.state is State.STOPPING):
            with self._lock:
                failed, targets = case.failed, case.failed_for
                case.failed, case.failed_for = [], {}
                self._spent[str(daemon.folder.failed_uploads)] = now + _POSTING_SECONDS
            case.quiet_until = now + _BETWEEN_FAILED_UPLOADS
            self._tell(daemon, _Death("an upload failed", "", None, targets, is_noted=True), failed)
        for path, death in case.deaths.copy().items():
            if death and (losses := _losses(daemon, path, death)) is not None:
                losses = [loss for loss in losses if death.had_writers or not loss.written]
                case.told |= self._tell(daemon, death, losses)
                case.deaths[path], self._spent[path] = None, now + _POSTING_SECONDS
        with self._lock:
            if any(case.deaths.values()):
                return True
            healed, case.healed = case.healed, []
            if daemon.state is State.STOPPING and not case.left and not case.failed:
                del self._cases[daemon]
        for target in healed:
            if target.pod_uid not in case.told:
                message = f"Volume {daemon.record.volume} works again."
                self._events.normal("MountHealed", message, target.pod)
        return False

    def _tell(self, daemon: Daemon, death: _Death, losses: list[Loss]) -> set[str]:
        """Post the losses, and return the UIDs of the pods that were told.

        A loss of no known pod's goes to each one that could have had it.
        """
        volume, targets = daemon.record.volume, death.targets.values()
        pods, told = {target.pod_uid: target.pod for target in targets}, set()
        writers = {target.pod_uid for target in targets if not target.read_only}
        if death.is_noted and (losers := unstored.pods_with_losses(daemon)) and "" not in losers:
            writers &= losers
        self._on_lost(len({loss.path for loss in losses if loss.written and loss.path}))
        for uid, pod in pods.items():
            strays = (loss for loss in losses if loss.pod_uid not in pods)
            own = [loss for loss in losses if loss.pod_uid == uid]
            own += (loss for loss in strays if uid in writers or not loss.written)
            for loss in own if not (death.is_noted or daemon.mode.keeps_failed_uploads) else ():
                if loss.written:
                    unstored.note_lost(daemon, uid, loss.path)
            if own:
                told.add(uid)
                when = time.strftime("%H:%M:%S UTC", time.gmtime())
                what, step = _describe(own)
                evidence = f"Volume {volume}: {death.how} (seen at {when}). {what}"
                finding = Finding("OpenFilesLost", volume, evidence, step, pod, event=False)
                self._shown[finding] = time.monotonic() + _SHOWN_SECONDS
                self._events.warning(finding.reason, finding.message, pod)
                paths = json.dumps(sorted({loss.path for loss in own if loss.path}))
                log.warning("open files lost", volume=volume, pod=pod, paths=paths, detail=evidence)
        return told


def _losses(daemon: Daemon, path: str, death: _Death) -> list[Loss] | None:
    """What a death has cost, given the path of its report. None while a relay may yet report."""
    reported = report.read(path)
    if path.endswith(WRITING):
        return _held(death) if reported is None else [*reported, Loss(written=False)]
    if reported is not None:
        # Where the writer is an earlier relay, that one knows whom it writes for.
        relayed = (report.read(run.source + WRITING) or () for run in daemon.earlier)
        owners = {loss.path: loss for losses in relayed for loss in losses if loss.path}
        return [owners.get(loss.path, loss) for loss in reported]
    # Two looks must miss the run, since it is in neither place while it changes its role.
    awaited = death.awaits_relay
    death.awaits_relay = any(run.source == death.source for run in daemon.runs())
    if awaited or death.awaits_relay:
        return None
    return _held(death) + ([] if daemon.record.recipe.read_only else [Loss()])


def _held(death: _Death) -> list[Loss]:
    """What processes still hold on a mount that no relay serves."""
    if death.device is None:
        return []
    search = Search(death.device, {t.pod_uid for t in death.targets.values()}, other_pods=True)
    return [Loss(held.pod_uid, held.path, held.writing) for held in search.look(_SEARCH_SECONDS)]


def _describe(losses: list[Loss]) -> tuple[str, str]:
    """What one pod has lost and what it should do, in words of a bounded length."""
    paths = sorted({loss.path for loss in losses if loss.path})
    names: list[str] = []
    for path in paths:
        short = path if len(path) <= _PATH_CHARACTERS else f"...{path[-_PATH_CHARACTERS:]}"
        name = json.dumps(os.fsencode(short).decode(errors="replace"), ensure_ascii=False)
        if len(", ".join([*names, name]).encode()) <= _PATHS_BYTES:
            names.append(name)
    if len(names) < len(paths):
        names.append(f"{len(paths) - len(names)} more in the agent's log")
    said, steps = [], []
    if paths:
        said.append(f"Files that were open for writing are lost or incomplete: {', '.join(names)}.")
    if any(loss.written and not loss.path for loss in losses):
        said.append(f"{'Other f' if paths else 'F'}iles that were being written may be lost.")
    if said:
        steps.append("Check them in the bucket, and write them again.")
    if not all(loss.written for loss in losses):
        said.append("Open files and working directories may fail.")
        steps.append("Open those again, or restart the pod.")
    return " ".join(said), " ".join(steps)

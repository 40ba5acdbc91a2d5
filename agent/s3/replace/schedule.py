"""When a daemon's replacement is asked for: an outdated one's unasked, and any on request."""

import errno
import secrets
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.helpers.probes import MountProber, Probe
from agent.report.control import ControlError
from agent.report.findings import Finding, Findings
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import REPLACEMENTS_AT_ONCE, State, Urgency
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.work import Busy
from agent.s3.recovery.remount import RemountResult
from agent.s3.replace.outdated import Assessor, Cause, Outdated, is_replaced_unasked
from agent.s3.replace.swap import NotReplaced, Replacer

log = Log(__name__)

_IDLE, _BUSY = 60.0, 1.0
_PROBE_AFTER = (0, 10, 20)
_FIRST_RETRY, _LONGEST_RETRY = 10.0, 600.0
_WAIT_FOR_PUBLISH = 120.0
_AFTER_A_FAILURE = "The agent tries again. Check the new keys, role or certificates, and the store."


@dataclass
class _Pursuit:
    """What is known about one outdated daemon. It ends when the reason changes."""

    outdated: Outdated
    since: float = field(default_factory=time.monotonic)
    refused: bool = False
    probes: list[Probe] = field(default_factory=list)
    retry_at: float = 0
    failures: int = 0

    def urgency(self) -> Urgency:
        return Urgency.REFUSED if self.refused else Urgency.ROUTINE


class Schedule:
    def __init__(
        self,
        pool: Pool,
        assessor: Assessor,
        replacer: Replacer,
        prober: MountProber,
        findings: Findings,
        policy: str,
        is_refused: Callable[[Daemon], bool],
        is_starting: Callable[[], bool],
    ) -> None:
        self._is_starting = is_starting
        self._is_refused = is_refused
        self._pool = pool
        self._assessor = assessor
        self._replacer = replacer
        self._prober = prober
        self._findings = findings
        self._policy = policy
        self._pursuits: dict[str, _Pursuit] = {}
        self._asked: dict[str, Future[RemountResult]] = {}
        """The unasked replacements that wait in the queue, or run."""
        self._assessed: dict[str, float] = {}
        """When each daemon was last assessed, unless there has been news of it since."""
        self.loop = Loop("s3-rollout", self._step)

    def reassess(self, daemon: Daemon | None = None) -> None:
        """Say that one daemon, or any, may have become outdated."""
        if daemon:
            self._assessed.pop(daemon.id, None)
        else:
            self._assessed.clear()
        self.loop.wake()

    def _step(self) -> float:
        daemons, pause = self._serving(), _IDLE
        ids = {daemon.id for daemon in daemons}
        self._pursuits = {
            name: pursuit for name, pursuit in self._pursuits.copy().items() if name in ids
        }
        for name, at in self._assessed.copy().items():
            if name not in ids or time.monotonic() - at >= _IDLE:
                self._assessed.pop(name, None)
        for daemon in daemons:
            pursuit = self._pursuits.get(daemon.id)
            if daemon.id not in self._assessed and daemon.id not in self._asked:
                pursuit = self._assess(daemon)
            if pursuit:
                pause = min(pause, self._pursue(daemon, pursuit))
        return pause

    def _serving(self) -> list[Daemon]:
        waiting = (State.STARTING, State.STOPPING)
        return [d for d in self._pool.all() if d.state not in waiting and d.record.targets]

    def _assess(self, daemon: Daemon) -> _Pursuit | None:
        # Note the time first, so that news that comes during the assessment is not lost.
        self._assessed[daemon.id] = time.monotonic()
        try:
            outdated = self._assessor.assess(daemon)
        except OSError:  # It has just been removed.
            return None
        daemon.set_outdated(outdated.words if outdated else "")
        pursuit = self._pursuits.get(daemon.id)
        if not outdated:
            if self._pursuits.pop(daemon.id, None):
                self._findings.set(f"s3/replace/{daemon.id}", ())
            return None
        if not pursuit or pursuit.outdated != outdated:
            pursuit = self._pursuits[daemon.id] = _Pursuit(outdated)
        return pursuit

    def _pursue(self, daemon: Daemon, pursuit: _Pursuit) -> float:
        """Ask for the daemon's replacement if it is time to. Returns when to look again."""
        outdated, now, recipe = pursuit.outdated, time.monotonic(), daemon.record.recipe
        pause = self._watch_for_refusal(daemon, pursuit) if outdated.cause is Cause.KEYS else _IDLE
        if daemon.id in self._asked or not is_replaced_unasked(
            outdated.cause,
            self._policy,
            read_only=recipe.read_only,
            refused=pursuit.refused,
            keeps_folders=recipe.backend == "rclone",
        ):
            return pause
        if outdated.needs_plan and not daemon.requests:
            return _IDLE  # kubelet's next publish wakes the loop.
        if self._is_starting():  # No daemon could start yet, and that is no failure to report.
            return _BUSY
        if now < pursuit.retry_at:
            return min(_IDLE, pursuit.retry_at - now)
        successor = partial(self._assessor.successor, daemon)
        asked = self._replacer.ask(daemon, successor, outdated.words, pursuit.urgency)
        self._asked[daemon.id] = asked
        asked.add_done_callback(partial(self._after_unasked, daemon, pursuit))
        return pause

    def _watch_for_refusal(self, daemon: Daemon, pursuit: _Pursuit) -> float:
        """Note whether the store refuses its keys. An idle volume is made to ask, three times."""
        age, run = time.monotonic() - pursuit.since, daemon.run
        answers = {probe.errno for probe in pursuit.probes if probe.done.is_set()}
        is_mute = "--no-log" in daemon.record.recipe.argv
        fails = self._is_refused(daemon) or answers & {errno.EIO, errno.EACCES, errno.EPERM}
        if is_mute or not run or fails:
            pursuit.refused = True
        elif len(pursuit.probes) < sum(age >= after for after in _PROBE_AFTER):
            name = f"{run.source}/.csi-node-agent-{secrets.token_hex(8)}"
            pursuit.probes.append(self._prober.probe([name])[name])
        return _BUSY if age < _PROBE_AFTER[-1] + 10 else _IDLE

    def _after_unasked(
        self, daemon: Daemon, pursuit: _Pursuit, asked: Future[RemountResult]
    ) -> None:
        try:
            asked.result()
            self._after_replacement(daemon)
            cause = pursuit.outdated.cause
            if cause in (Cause.RELEASE, Cause.UNSAFE) and daemon.outdated == pursuit.outdated.words:
                pursuit.retry_at = float("inf")  # Another replacement would not cure it either.
                if cause is Cause.UNSAFE:
                    why = "its PV or its defaults have changed since it was mounted"
                    self._report(daemon, pursuit.outdated, why, "Restart the pod.")
            else:
                self._pursuits.pop(daemon.id, None)
        except Exception as error:
            if not isinstance(error, NotReplaced | Busy | CancelledError | FileNotFoundError):
                log.exception("replacement failed", daemon=daemon.id)
            delay = min(_FIRST_RETRY * 2 ** min(pursuit.failures, 10), _LONGEST_RETRY)
            pursuit.retry_at, pursuit.failures = time.monotonic() + delay, pursuit.failures + 1
            if not asked.cancelled():
                self._report(daemon, pursuit.outdated, str(error), _AFTER_A_FAILURE)
        finally:
            self._assessed.pop(daemon.id, None)
            del self._asked[daemon.id]
            self.loop.wake()

    def _report(self, daemon: Daemon, outdated: Outdated, why: str, step: str) -> None:
        volume = daemon.record.volume
        evidence = f"Volume {volume} keeps its daemon although {outdated.words}: {why}."
        found = [Finding("ReplacementFailed", volume, evidence, step, pod) for pod in daemon.pods()]
        self._findings.set(f"s3/replace/{daemon.id}", found if daemon in self._serving() else ())

    def _after_replacement(self, daemon: Daemon) -> None:
        self._findings.set(f"s3/replace/{daemon.id}", ())
        outdated = self._assessor.assess(daemon)
        daemon.set_outdated(outdated.words if outdated else "")

    def command(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Answer `csi-node-agent replace`, once each of the daemons is swapped or has failed."""
        daemons, named = self._serving(), arguments.get("volumes") or []
        mounted = {daemon.record.volume for daemon in daemons}
        if unknown := [name for name in named if name not in mounted]:
            raise ControlError(
                f"volume {unknown[0]} has no daemon on this node, which has "
                f"{', '.join(sorted(mounted)) or 'none'}. Nothing was replaced."
            )
        if not (named or arguments.get("outdated") or arguments.get("all")):
            raise ControlError("name a volume, or pass --outdated or --all")
        chosen = [daemon for daemon in daemons if not named or daemon.record.volume in named]
        if arguments.get("outdated"):
            chosen = [daemon for daemon in chosen if self._assessor.assess(daemon)]
        deadline = time.monotonic() + _WAIT_FOR_PUBLISH
        with ThreadPoolExecutor(REPLACEMENTS_AT_ONCE) as threads:
            return {"daemons": list(threads.map(lambda d: self._on_request(d, deadline), chosen))}

    def _on_request(self, daemon: Daemon, deadline: float) -> dict[str, Any]:
        outdated, before = self._assessor.assess(daemon), daemon.record.replacements
        if outdated and outdated.needs_plan:
            _wait(lambda: bool(daemon.requests or not daemon.record.targets), deadline)
        if (asked := self._asked.get(daemon.id)) and not asked.cancel():
            _wait(asked.done, deadline)
        problem, left = "", dict[str, str]()
        try:
            # Otherwise the daemon has just been replaced unasked.
            if daemon.record.replacements == before:
                successor = partial(self._assessor.successor, daemon)
                outcome = self._replacer.replace(daemon, successor, "an operator asked for one")
                left = outcome.failures
                self._after_replacement(daemon)
                self.reassess(daemon)
        except (NotReplaced, OSError) as error:
            problem = str(error)
        record, run = daemon.record, daemon.run
        return {
            "id": daemon.id,
            "volume": record.volume,
            "replaced": not problem,
            "problem": problem,
            "pid": run.process.id.pid if run else None,
            "version": record.recipe.version,
            "podsLeft": {
                str(target.pod or target.pod_uid): left[path]
                for path, target in record.targets.items()
                if path in left
            },
        }


def _wait(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)

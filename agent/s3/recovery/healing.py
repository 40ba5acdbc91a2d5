"""From a daemon's death to its pods reading again. Every method needs the daemon's turn."""

import time
from collections.abc import Callable
from contextlib import suppress

from agent.base.logs import Log
from agent.linux.cgroups import Cgroups
from agent.report.events import Events
from agent.report.findings import Finding, Findings
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import State, Step
from agent.s3.daemons.planning import preflight_of
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.removal import remove_unit
from agent.s3.daemons.run import Role, Run
from agent.s3.daemons.runner import Runner, StartError
from agent.s3.recovery.draining import Drainer
from agent.s3.recovery.losses import Losses
from agent.s3.recovery.relays import PreparedRelay, Relays
from agent.s3.recovery.remount import SETTLE_SECONDS, Remount, RemountResult
from agent.s3.stored import Record

log = Log(__name__)

_SECOND_LOOK = 0.5
_SLOW_RETRY = 30.0


class Healer:
    def __init__(
        self,
        pool: Pool,
        runner: Runner,
        cgroups: Cgroups,
        events: Events,
        findings: Findings,
        *,
        timeout: float,
        max_backoff: float,
        on_death: Callable[[str], None],
        on_heal: Callable[[float], None],
        hold: float,
        drain: float,
        on_oom: Callable[[Daemon], None],
        losses: Losses,
    ) -> None:
        self._pool = pool
        self.work = pool.work
        self._runner = runner
        self._cgroups = cgroups
        self._events = events
        self._findings = findings
        self._timeout = timeout
        self._max_backoff = max_backoff
        self._on_death = on_death
        self._on_heal = on_heal
        self._on_oom = on_oom
        self._hold = hold
        self._relays = Relays(cgroups, hold)
        self._losses = losses
        self._drainer = Drainer(cgroups, grace=drain, hold=hold, losses=losses)

    def tend(self, daemon: Daemon) -> None:
        """Do whatever the daemon needs next, and set when to come back."""
        if daemon.state is State.STOPPING:
            return
        self._drainer.reap(daemon)
        step, run = daemon.next_step(), daemon.run
        if step is Step.SETTLE and run:
            self.remount(daemon, run)
        elif step is Step.RETIRE:
            self._pool.retire(daemon)
        elif step is Step.RESTART:
            with suppress(StartError):
                self.restart(daemon)
        elif step is Step.NOTE_DEATH:
            death = self._note_death(daemon)
            if daemon.next_step() is Step.RESTART:
                with suppress(StartError):
                    self.restart(daemon, first=death)
            else:
                self._announce(daemon, *death)

    def remount(self, daemon: Daemon, run: Run) -> RemountResult:
        """Move the daemon's pods, and its relays, from its earlier mounts to `run`'s."""
        with self._relays.preparing(daemon) as prepared:
            # The last healer still waits for the store, and a second one would only wait too.
            if run.healer and not run.healer.wait(0):
                daemon.look_again(SETTLE_SECONDS)
                return RemountResult(0, daemon.unhealed, settled=False)
            remount = self._survey(daemon) if daemon.dead_sources() else None
            return self._swap(daemon, run, remount, prepared)

    def _survey(self, daemon: Daemon) -> Remount:
        return Remount(daemon, self._pool.helper_cgroups())

    def _swap(
        self, daemon: Daemon, run: Run, remount: Remount | None, prepared: list[PreparedRelay]
    ) -> RemountResult:
        def relay() -> None:
            for waiting_relay in prepared:
                try:
                    waiting_relay.complete(run)
                except OSError as error:
                    log.warning("a relay did not start", daemon=daemon.id, error=error)

        if daemon.state is State.RUNNING:
            self._findings.set(f"s3/daemon/{daemon.id}", ())
        self._relays.point_at(daemon, run)
        for waiting_relay in prepared:
            waiting_relay.bring_back_writers(run)
        if remount:
            held = (r.connection.seconds_left for r in daemon.earlier if r.connection)
            outcome = remount.finish(run, self._timeout, relay, min(held, default=0) / 2)
        else:
            relay()
            outcome = RemountResult(0, {}, settled=not daemon.dead_sources())
        # If this run has died too, the next heal begins at once and does the following up.
        if daemon.live_run() is run:
            self._follow_up(daemon, outcome)
        return outcome

    def _note_death(self, daemon: Daemon) -> tuple[str, str]:
        run = daemon.run
        if run:
            daemon.saw_exit(run, self._hold)
        # A child may still hold the FUSE descriptor.
        self._cgroups.kill(daemon.record.unit or daemon.id)
        oom = self._runner.was_oom_killed(daemon)
        if run and run.killed_because:
            cause, detail = "replaced", f"the daemon {run.killed_because}"
        elif run or oom:
            cause = "oom" if oom else "exited"
            detail = self._runner.explain_exit(daemon, run.process if run else None)
        else:
            cause, detail = "exited", "the daemon ended while no agent was running"
        self._losses.at_death(daemon)
        daemon.died(detail, self._max_backoff)
        self._on_death(cause)
        if cause == "oom":
            self._on_oom(daemon)
        log.warning("daemon died", volume=daemon.record.volume, daemon=daemon.id, reason=detail)
        message = f"Volume {daemon.record.volume}: {detail}. The agent is restarting it."
        return "MountDaemonOOMKilled" if cause == "oom" else "MountDaemonDied", message

    def _announce(self, daemon: Daemon, reason: str, message: str) -> None:
        for pod in daemon.pods():
            self._events.warning(reason, message, pod)

    def restart(
        self, daemon: Daemon, successor: Record | None = None, first: tuple[str, str] | None = None
    ) -> RemountResult:
        """Start a new process for a daemon that is down, and move the pods to it.

        Raises StartError. `first` is the Event about the death. Posting it waits, to leave the CPU
        to the heal.
        """
        volume, began = daemon.record.volume, daemon.down_since or time.monotonic()
        try:
            outcome = self._start_anew(daemon, successor, daemon.count_restart)
        finally:
            if first:
                self._announce(daemon, *first)
        seconds = time.monotonic() - began
        self._on_heal(seconds)
        log.info("healed", volume=volume, mounts=outcome.replaced, seconds=round(seconds, 3))
        self._losses.after_heal(daemon, outcome.failures)
        return outcome

    def succeed(self, daemon: Daemon, old: Run, successor: Record) -> RemountResult:
        """Like `restart`, for a process that has just exited on request. Raises StartError."""
        daemon.saw_exit(old, self._hold)
        daemon.died("it is being replaced", max_backoff=0)
        with suppress(OSError):  # The collector tries again.
            remove_unit(daemon.folder, self._cgroups, old.unit)
        self._losses.after_quiet_exit(daemon, old)
        return self._start_anew(daemon, successor, lambda: None)

    def _start_anew(
        self, daemon: Daemon, successor: Record | None, count: Callable[[], None]
    ) -> RemountResult:
        remount = self._survey(daemon)
        try:
            with self._relays.preparing(daemon) as prepared:
                # A staged daemon has files to keep, and callers who wait, whatever the store says.
                is_tried = successor and not daemon.mode.checks_store
                preflight = preflight_of(successor) if successor and is_tried else None
                run = self._runner.start(daemon, preflight, successor)
                try:
                    return self._swap(daemon, run, remount, prepared)
                finally:
                    count()
        except StartError as error:
            self._stay_down(daemon, error)
            raise
        finally:
            remount.cancel()

    def _stay_down(self, daemon: Daemon, error: StartError) -> None:
        daemon.start_failed(str(error), self._max_backoff)
        if daemon.state is State.DOWN:
            volume = daemon.record.volume
            evidence = f"Volume {volume} is down, and its daemon does not start: {error}."
            step = "The agent keeps trying. Check the bucket, the endpoint and the credentials."
            down = (Finding("MountDown", volume, evidence, step, pod) for pod in daemon.pods())
            self._findings.set(f"s3/daemon/{daemon.id}", down)

    def _follow_up(self, daemon: Daemon, outcome: RemountResult) -> None:
        """Look again soon, and name a pod only when it has stayed dead: most failures are races."""
        now = time.monotonic()
        age = now - max(daemon.dead_since.values(), default=now)
        young = age < SETTLE_SECONDS
        pauses = [self._drainer.drain(daemon)]
        if any(run.role is Role.WAITING for run in daemon.earlier):
            pauses.append(_SECOND_LOOK)
        if not outcome.settled and young:
            pauses.append(_SECOND_LOOK if age < _SECOND_LOOK else SETTLE_SECONDS - age)
        elif not outcome.settled:
            pauses.append(min(age, _SLOW_RETRY))
        daemon.look_again(min((pause for pause in pauses if pause is not None), default=None))
        if young and outcome.failures:
            return
        daemon.set_unhealed(outcome.failures)
        volume, targets = daemon.record.volume, daemon.record.targets
        self._findings.set(
            f"s3/pods/{daemon.id}",
            (
                Finding(
                    "PodNeedsRestart",
                    volume,
                    f"Volume {volume} has a new daemon, but this pod keeps the old mount ({why}).",
                    "Restart the pod.",
                    targets[path].pod,
                )
                for path, why in outcome.failures.items()
                if path in targets
            ),
        )

"""From a daemon's death to its pods reading again. Every method needs the daemon's lock."""

import time
from collections.abc import Callable

from agent.base.logs import Log
from agent.host.cgroups import Cgroups
from agent.report.events import Events
from agent.report.findings import Finding, Findings
from agent.s3.daemons.daemon import Daemon, Run, State
from agent.s3.daemons.decisions import STEADY_AFTER, restart_delay
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.remount import SETTLE_SECONDS, Outcome, Remount
from agent.s3.daemons.runner import Runner, StartError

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
    ) -> None:
        self._pool = pool
        self._runner = runner
        self._cgroups = cgroups
        self._events = events
        self._findings = findings
        self._timeout = timeout
        self._max_backoff = max_backoff
        self._on_death = on_death
        self._on_heal = on_heal

    def tend(self, daemon: Daemon) -> None:
        """Do whatever the daemon needs next, and set when to come back."""
        if run := daemon.live_run():
            self.remount(daemon, run)
        elif not daemon.record.targets:
            self._pool.retire(daemon)
        elif daemon.state is State.DOWN:
            self._restart(daemon)
        else:
            death = self._note_death(daemon)
            if daemon.due is not None and daemon.due <= time.monotonic():
                self._restart(daemon, first=death)
            else:
                self._announce(daemon, *death)

    def remount(self, daemon: Daemon, run: Run) -> Outcome:
        """Replace the dead mounts that the daemon's pods still have."""
        outcome = Remount(daemon, self._pool.helper_cgroups()).finish(run, self._timeout)
        self._follow_up(daemon, outcome)
        return outcome

    def _note_death(self, daemon: Daemon) -> tuple[str, str]:
        run, now = daemon.run, time.monotonic()
        self._cgroups.kill(daemon.id)  # A child may still hold the FUSE descriptor.
        oom = self._runner.was_oom_killed(daemon)
        if run and run.killed_because:
            cause, detail = "replaced", f"the daemon {run.killed_because}"
        elif run or oom:
            cause = "oom" if oom else "exited"
            detail = self._runner.explain_exit(daemon, run.process if run else None)
        else:
            cause, detail = "exited", "the daemon ended while no agent was running"
        if run and now - run.started > STEADY_AFTER:
            daemon.quick_deaths = 0
        daemon.run, daemon.down_since = None, now
        self._back_off(daemon, detail)
        self._on_death(cause)
        log.warning("daemon died", volume=daemon.record.volume, daemon=daemon.id, reason=detail)
        message = f"Volume {daemon.record.volume}: {detail}. The agent is restarting it."
        return "MountDaemonOOMKilled" if cause == "oom" else "MountDaemonDied", message

    def _announce(self, daemon: Daemon, reason: str, message: str) -> None:
        for pod in daemon.pods():
            self._events.warning(reason, message, pod)

    def _back_off(self, daemon: Daemon, detail: str) -> None:
        daemon.set_state(State.DOWN, detail)
        daemon.quick_deaths += 1
        daemon.due = time.monotonic() + restart_delay(daemon.quick_deaths, self._max_backoff)

    def _restart(self, daemon: Daemon, first: tuple[str, str] | None = None) -> None:
        """`first` is the Event about the death. Posting it waits, to leave the CPU to the heal."""
        volume = daemon.record.volume
        remount = Remount(daemon, self._pool.helper_cgroups())
        try:
            run = daemon.run = self._runner.start(daemon)
        except StartError as error:
            remount.cancel()
            self._back_off(daemon, str(error))
            if first:
                self._announce(daemon, *first)
            evidence = f"Volume {volume} is down, and its daemon does not start: {error}."
            step = "The agent keeps trying. Check the bucket, the endpoint and the credentials."
            down = (Finding("MountDown", volume, evidence, step, pod) for pod in daemon.pods())
            self._findings.set(f"s3/daemon/{daemon.id}", down)
            return
        outcome = remount.finish(run, self._timeout)
        seconds = time.monotonic() - (daemon.down_since or run.started)
        daemon.set_state(State.RUNNING)
        daemon.save(restarts=daemon.record.restarts + 1)
        self._findings.set(f"s3/daemon/{daemon.id}", ())
        self._follow_up(daemon, outcome)
        self._on_heal(seconds)
        log.info("healed", volume=volume, mounts=outcome.replaced, seconds=round(seconds, 3))
        if first:
            self._announce(daemon, *first)
        message = (
            f"Volume {volume} works again. Files that were open must be reopened, and uploads "
            "that were under way are lost."
        )
        for path, target in daemon.record.targets.items():
            if path not in outcome.failures:
                self._events.normal("MountHealed", message, target.pod)

    def _follow_up(self, daemon: Daemon, outcome: Outcome) -> None:
        """Look again soon, and name a pod only when it has stayed dead: most failures are races."""
        now = time.monotonic()
        age = now - max(daemon.dead_since.values(), default=0)
        young = age < SETTLE_SECONDS
        if outcome.settled:
            daemon.due = None
        elif young:
            daemon.due = now + (_SECOND_LOOK if age < _SECOND_LOOK else SETTLE_SECONDS - age)
        else:
            daemon.due = now + min(age, _SLOW_RETRY)
        if young and outcome.failures:
            return
        daemon.unhealed = outcome.failures
        volume, targets = daemon.record.volume, daemon.record.targets
        self._findings.set(
            f"s3/pods/{daemon.id}",
            (
                Finding(
                    "PodNeedsRestart",
                    volume,
                    f"Volume {volume} has a new daemon, but this pod keeps a dead mount ({why}).",
                    "Restart the pod.",
                    targets[path].pod,
                )
                for path, why in outcome.failures.items()
            ),
        )

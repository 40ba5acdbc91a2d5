"""Watches every daemon's processes from one thread, and keeps the work queue moving."""

import os
import select
import time
from weakref import WeakKeyDictionary

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.helpers.probes import MountProber
from agent.linux.mounts import DISCONNECTED
from agent.report.findings import Finding, Findings
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.killing import kill, kill_if_quiet
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.run import Role, Run
from agent.s3.recovery.healing import Healer
from agent.s3.recovery.signs import Health, LifeSigns, judge

log = Log(__name__)

_TICK = 3.0
_IDLE = 60.0
_WHILE_WORK_WAITS = 0.25


class Supervisor:
    def __init__(
        self,
        pool: Pool,
        healer: Healer,
        prober: MountProber,
        findings: Findings,
        *,
        probe_interval: float,
        replace_after: float,
        hold: float,
    ) -> None:
        self._pool = pool
        self._healer = healer
        self._prober = prober
        self._findings = findings
        self._probe_interval = probe_interval
        self._replace_after = replace_after
        self._hold = hold
        self._lapses: WeakKeyDictionary[Daemon, float] = WeakKeyDictionary()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._next_tick = 0.0
        self._next_probe = time.monotonic() + probe_interval
        self.loop = Loop("s3-supervisor", self._step, stuck_after=2 * _IDLE)

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def _step(self) -> float:
        now = time.monotonic()
        waiting = (State.STARTING, State.STOPPING)
        daemons = [daemon for daemon in self._pool.all() if daemon.state not in waiting]
        if now >= self._next_tick:
            self._next_tick = now + min(_TICK, self._probe_interval)
            self._inspect(daemons, now)

        for daemon in filter(self._lapsed, daemons):
            self._pool.ask_to_retire(daemon)
        until = self._next_tick if daemons else now + _IDLE
        if self._pool.work.dispatch():
            until = min(until, now + _WHILE_WORK_WAITS)
        # A daemon that was due before the dispatch already has its step running or queued.
        until = min([until, *(d.due for d in daemons if d.due is not None and d.due > now)])

        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        watched = {r.process.pidfd: (d, r) for d in daemons for r in d.runs() if not r.ended}
        for pidfd in watched:
            poller.register(pidfd, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(max(0, until - time.monotonic()) * 1000)}
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        try:
            for daemon, run in (watched[fd] for fd in ready & watched.keys()):
                daemon.saw_exit(run, self._hold)
        except RuntimeError as error:
            log.warning("no thread could start; trying again", error=error)
            return _WHILE_WORK_WAITS
        # Start any heal at once, since the next pass may begin with a slow inspection.
        self._pool.work.dispatch()
        return 0

    def _lapsed(self, daemon: Daemon) -> bool:
        """Whether its lingering has just ended.

        It is true only once. If a subPath keeps the daemon, the collector goes on.
        """
        until = self._pool.lingers_until(daemon)
        if until is None or until > time.monotonic() or self._lapses.get(daemon) == until:
            return False
        self._lapses[daemon] = until
        return True

    def tend(self, daemon: Daemon) -> None:
        """Remove the daemon if it is unused, and otherwise take its next step."""
        if not self._pool.ask_to_retire(daemon):
            self._healer.tend(daemon)

    def _inspect(self, daemons: list[Daemon], now: float) -> None:
        for daemon in daemons:
            for run in daemon.runs():
                # A new run is inspected too, to clear the findings about the run before it.
                is_new = now - run.started < 2 * _TICK
                in_doubt = is_new or run.probe or run.stopped_since or self._is_stopped(run)
                if in_doubt and run.role is not Role.WAITING:
                    self._act(daemon, run, now)
            daemon.output.forward()
        runs = {daemon: serving for daemon in daemons if (serving := daemon.run)}
        if runs and now >= self._next_probe:
            self._next_probe = now + self._probe_interval
            probes = self._prober.probe(run.source for run in runs.values())
            for daemon, run in runs.items():
                daemon.set_probe(run, probes[run.source])

    def _is_stopped(self, run: Run) -> bool:
        """A relay gets no probe that would show it to be frozen, so its cgroup is read."""
        is_frozen = run.role is Role.RELAY and self._pool.cgroups.is_frozen(run.unit)
        return is_frozen or run.process.is_stopped()

    def _act(self, daemon: Daemon, run: Run, now: float) -> None:
        # Read this first, so that an answer that comes during the verdict is not dropped unseen.
        answered = run.probe is not None and run.probe.done.is_set()
        daemon.saw_stopped(run, now if self._is_stopped(run) else None)
        signs = _signs(run, now)
        verdict = judge(signs, slow_after=self._probe_interval, replace_after=self._replace_after)
        if verdict is Health.STOPPED:
            if not kill_if_quiet(daemon, run, verdict.value):
                log.warning("a stopped process may be writing, and is resumed", daemon=daemon.id)
            self._pool.cgroups.resume(run.unit)  # On cgroup v1 even a kill waits for the thaw.
        elif verdict in (Health.DISCONNECTED, Health.SILENT):
            kill(daemon, run, verdict.value)
        if run is not daemon.run:
            return
        if verdict in (Health.SLOW, Health.FINE):
            slow = verdict is Health.SLOW
            if daemon.set_responsive(not slow):
                self._findings.set(f"s3/daemon/{daemon.id}", _unresponsive(daemon) if slow else ())
        if run.probe is None or run.probe.done.is_set():
            unchecked = [_unchecked(daemon, run)] if verdict is Health.UNCHECKED else []
            self._findings.set(f"s3/probe/{daemon.id}", unchecked)
        if verdict is Health.FINE and answered:
            daemon.set_probe(run, None)


def _signs(run: Run, now: float) -> LifeSigns:
    probe = run.probe
    disconnected = probe is not None and probe.errno in DISCONNECTED
    return LifeSigns(
        alive=not run.process.wait(0),
        stopped_for=now - (run.stopped_since or now),
        disconnected=disconnected,
        silent_for=now - probe.started if probe and not probe.done.is_set() else 0,
        probe_failed=probe is not None and probe.done.is_set() and probe.errno != 0,
    )


def _unresponsive(daemon: Daemon) -> list[Finding]:
    volume = daemon.record.volume
    evidence = f"The daemon of volume {volume} runs but does not answer; the store may be slow."
    step = (
        "It is left alone so that its uploads can finish. Check the endpoint; "
        "--mount-replace-after has such a daemon replaced."
    )
    return [Finding("MountUnresponsive", volume, evidence, step, pod) for pod in daemon.pods()]


def _unchecked(daemon: Daemon, run: Run) -> Finding:
    volume, code = daemon.record.volume, run.probe.errno if run.probe else None
    cause = f"it answered '{os.strerror(code)}'" if code else "the probe's helper process died"
    step = "The agent tries again at the next probe. See the agent's log if this lasts."
    evidence = f"The agent could not check the mount of volume {volume}: {cause}."
    return Finding("MountNotChecked", volume, evidence, step)

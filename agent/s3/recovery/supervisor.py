"""Watches every daemon from one thread, and hands slow work to a thread per daemon."""

import os
import select
import signal
import threading
import time
from weakref import WeakKeyDictionary

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.host.mounts import DISCONNECTED
from agent.host.probes import Prober
from agent.report.findings import Finding, Findings
from agent.s3.daemons.daemon import Daemon, Run, State
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.run import Role
from agent.s3.recovery.healing import Healer
from agent.s3.recovery.signs import Health, Signs, judge

log = Log(__name__)

_TICK = 3.0
_IDLE = 60.0
_RETRY_AFTER_CRASH = 5.0


class Supervisor:
    def __init__(
        self,
        pool: Pool,
        healer: Healer,
        prober: Prober,
        findings: Findings,
        *,
        probe_interval: float,
        replace_after: float,
        hold: float = 0,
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
        self._busy: set[str] = set()
        self._next_tick = 0.0
        self._next_probe = time.monotonic() + probe_interval
        self.loop = Loop("s3-supervisor", self._step, stuck_after=2 * _IDLE)
        pool.changed = lambda: os.eventfd_write(self._wakeup, 1)

    def _step(self) -> float:
        now = time.monotonic()
        waiting = (State.STARTING, State.STOPPING)
        daemons = [daemon for daemon in self._pool.all() if daemon.state not in waiting]
        if now >= self._next_tick:
            self._next_tick = now + min(_TICK, self._probe_interval)
            self._inspect(daemons, now)

        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        until = self._next_tick if daemons else now + _IDLE
        watched = {}
        for daemon in daemons:
            for run in daemon.runs():  # Of a busy daemon too: its callers' wait has a deadline.
                if not run.ended:
                    poller.register(run.process.pidfd, select.POLLIN)
                    watched[run.process.pidfd] = daemon, run
            if daemon.id not in self._busy:
                due = now if daemon.needs_tending(now) else daemon.due
                until = until if due is None else min(until, due)
        ready = {fd for fd, _ in poller.poll(max(0, until - time.monotonic()) * 1000)}
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        for daemon, run in (watched[fd] for fd in ready & watched.keys()):
            daemon.saw_exit(run, self._hold)

        now = time.monotonic()
        for daemon in daemons:
            if daemon.id not in self._busy and (daemon.needs_tending(now) or self._lapsed(daemon)):
                self._busy.add(daemon.id)
                threading.Thread(target=self._tend, args=(daemon,), daemon=True).start()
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

    def _tend(self, daemon: Daemon) -> None:
        try:
            if not self._pool.retire_if_unused(daemon):
                with daemon.turn():
                    self._healer.tend(daemon)
        except Exception:
            log.exception("heal failed", daemon=daemon.id)
            time.sleep(_RETRY_AFTER_CRASH)
            daemon.look_again(0)
        finally:
            self._busy.discard(daemon.id)
            self._pool.changed()

    def _inspect(self, daemons: list[Daemon], now: float) -> None:
        for daemon in daemons:
            for run in daemon.runs():
                is_new = now - run.started < 2 * _TICK  # The last one's findings are to clear.
                in_doubt = is_new or run.probe or run.stopped_since or run.process.is_stopped()
                if in_doubt and run.role is not Role.WAITING:
                    self._act(daemon, run, now)
            daemon.output.forward()
        runs = [serving for daemon in daemons if (serving := daemon.run)]
        if runs and now >= self._next_probe:
            self._next_probe = now + self._probe_interval
            probes = self._prober.probe(run.source for run in runs)
            for run in runs:
                run.probe = probes[run.source]

    def _act(self, daemon: Daemon, run: Run, now: float) -> None:
        answered = run.probe is not None and run.probe.done.is_set()  # First: it may come now.
        signs = _signs(run, now)
        verdict = judge(signs, slow_after=self._probe_interval, replace_after=self._replace_after)
        if verdict in (Health.STOPPED, Health.DISCONNECTED, Health.SILENT):
            run.killed_because = verdict.value
            run.process.signal(signal.SIGKILL)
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
            run.probe = None


def _signs(run: Run, now: float) -> Signs:
    stopped = run.process.is_stopped()
    run.stopped_since = (run.stopped_since or now) if stopped else None
    probe = run.probe
    disconnected = probe is not None and probe.errno in DISCONNECTED
    return Signs(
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

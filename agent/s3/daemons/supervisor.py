"""Watches every daemon from one thread, and hands slow work to a thread per daemon."""

import os
import select
import signal
import threading
import time

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.host.mounts import DISCONNECTED
from agent.host.probes import Prober
from agent.report.findings import Finding, Findings
from agent.s3.daemons.daemon import Daemon, Run, State
from agent.s3.daemons.decisions import Signs, Verdict, judge
from agent.s3.daemons.healing import Healer
from agent.s3.daemons.pool import Pool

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
    ) -> None:
        self._pool = pool
        self._healer = healer
        self._prober = prober
        self._findings = findings
        self._probe_interval = probe_interval
        self._replace_after = replace_after
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._busy: set[str] = set()
        self._next_tick = 0.0
        self._next_probe = time.monotonic() + probe_interval
        self.loop = Loop("s3-supervisor", self._step)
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
            if daemon.id in self._busy:
                continue
            run, due = daemon.run, daemon.due
            if run:
                poller.register(run.process.pidfd, select.POLLIN)
                watched[run.process.pidfd] = daemon, run
            if due is not None:
                until = min(until, due)
        ready = {fd for fd, _ in poller.poll(max(0, until - time.monotonic()) * 1000)}
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)

        dead = {watched[fd][0] for fd in ready & watched.keys()}
        now = time.monotonic()
        for daemon in daemons:
            is_due = daemon.due is not None and daemon.due <= now
            if daemon.id not in self._busy and (daemon in dead or is_due):
                self._busy.add(daemon.id)
                threading.Thread(target=self._tend, args=(daemon,), daemon=True).start()
        return 0

    def _tend(self, daemon: Daemon) -> None:
        try:
            with daemon.lock:
                if daemon.state is not State.STOPPING:
                    self._healer.tend(daemon)
        except Exception:
            log.exception("heal failed", daemon=daemon.id)
            time.sleep(_RETRY_AFTER_CRASH)
            daemon.due = time.monotonic()
        finally:
            self._busy.discard(daemon.id)
            self._pool.changed()

    def _inspect(self, daemons: list[Daemon], now: float) -> None:
        runs = [(daemon, run) for daemon in daemons if (run := daemon.run)]
        for daemon, run in runs:
            self._act(daemon, run, _signs(run, now))
            daemon.output.forward()
        if runs and now >= self._next_probe:
            self._next_probe = now + self._probe_interval
            probes = self._prober.probe(run.source for _, run in runs)
            for _, run in runs:
                run.probe = probes[run.source]

    def _act(self, daemon: Daemon, run: Run, signs: Signs) -> None:
        verdict = judge(signs, slow_after=self._probe_interval, replace_after=self._replace_after)
        if verdict in (Verdict.STOPPED, Verdict.DISCONNECTED, Verdict.SILENT):
            # No lock: whoever holds it may be waiting on this very daemon.
            run.killed_because = verdict.value
            run.process.signal(signal.SIGKILL)
        elif verdict is Verdict.SLOW:
            self._change(daemon, State.RUNNING, State.UNRESPONSIVE)
        elif verdict is Verdict.FINE:
            self._change(daemon, State.UNRESPONSIVE, State.RUNNING)

    def _change(self, daemon: Daemon, before: State, after: State) -> None:
        if daemon.state is not before or not daemon.lock.acquire(blocking=False):
            return
        try:
            if daemon.state is before:
                slow = after is State.UNRESPONSIVE
                daemon.set_state(after, "the daemon runs but does not answer" if slow else "")
                self._findings.set(f"s3/daemon/{daemon.id}", _unresponsive(daemon) if slow else ())
        finally:
            daemon.lock.release()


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
    )


def _unresponsive(daemon: Daemon) -> list[Finding]:
    volume = daemon.record.volume
    evidence = f"The daemon of volume {volume} runs but does not answer; the store may be slow."
    step = (
        "It is left alone so that its uploads can finish. Check the endpoint; "
        "--mount-replace-after has such a daemon replaced."
    )
    return [Finding("MountUnresponsive", volume, evidence, step, pod) for pod in daemon.pods()]

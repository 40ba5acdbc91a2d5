"""The node's one queue for slow work on daemons.

Other parts only ask. `lifecycle.next_step` picks each daemon's next step from what has happened to
it and what was asked, and `lifecycle.admit` picks the daemons whose steps start now.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agent.base.logs import Log
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import Job, State, Step, Urgency, admit

log = Log(__name__)

_T = TypeVar("_T")
_SLOTS = max(4, len(os.sched_getaffinity(0)))
_RETRY_AFTER_CRASH = 5.0


class Busy(Exception):
    """Work that was asked for did not begin: its daemon stopped, or other work came first."""


class TryAgain(Exception):
    """Work that raises this stays asked for."""


@dataclass(eq=False)
class _AskedStep:
    step: Step
    work: Callable[[], Any]
    urgency: Callable[[], Urgency]
    result: Future[Any] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)


class WorkQueue:
    """Runs each step in a thread that has the daemon's turn."""

    def __init__(
        self,
        daemons: Callable[[], list[Daemon]],
        changed: Callable[[], None],
        tend: Callable[[Daemon], None],
    ) -> None:
        """`tend` does the steps that nobody asks for, such as those after a death."""
        self._daemons = daemons
        self._changed = changed
        self._lock = threading.Lock()
        self._asked: dict[Daemon, list[_AskedStep]] = {}
        self._running: dict[Daemon, Job] = {}
        self._tend = tend

    def ask(
        self,
        daemon: Daemon,
        step: Step,
        work: Callable[[], _T],
        urgency: Callable[[], Urgency] = lambda: Urgency.ROUTINE,
    ) -> Future[_T]:
        """Have `work` run when `step` is the daemon's next. It ends in Busy if the daemon stops."""
        request = _AskedStep(step, work, urgency)
        with self._lock:
            self._asked.setdefault(daemon, []).append(request)
        if self.dispatch():
            self._changed()
        return request.result

    def has_work(self, daemon: Daemon) -> bool:
        """Whether one of the daemon's steps runs, or has been asked for."""
        with self._lock:
            return daemon in self._running or bool(self._asked.get(daemon))

    def dispatch(self) -> bool:
        """Start what may start. Returns whether anything waits, and so needs another call soon."""
        with self._lock:
            now, given_up = time.monotonic(), self._take_pointless()
            waiting = {}
            for daemon in {*self._asked, *(d for d in self._daemons() if d.needs_tending(now))}:
                if daemon not in self._running and (found := self._next(daemon)):
                    waiting[found[0]] = daemon, found[1]
            draining = {d.id for d in self._daemons() if d.began_draining(now)} if waiting else ()
            for job in admit(waiting, self._running.values(), draining, _SLOTS, now):
                if self._start(job, *waiting[job]):
                    del waiting[job]
            for job, (daemon, _) in waiting.items():
                if job.urgency <= Urgency.DEATH:
                    daemon.prolong_holds()
        for daemon, request in given_up:  # Outside the lock, since this runs the asker's callbacks.
            if _claim(request.result):
                request.result.set_exception(Busy(f"its daemon is {daemon.state}"))
        return bool(waiting)

    def _take_pointless(self) -> list[tuple[Daemon, _AskedStep]]:
        """Remove the requests that were withdrawn, and those that a daemon's stop has overtaken."""
        taken = []
        for daemon, requests in list(self._asked.items()):
            for request in list(requests):
                overtaken = daemon.state is State.STOPPING and request.step is not Step.RETIRE
                if overtaken or request.result.cancelled():
                    requests.remove(request)
                    taken.append((daemon, request))
            if not requests:
                del self._asked[daemon]
        return taken

    def _next(self, daemon: Daemon) -> tuple[Job, _AskedStep | None] | None:
        asked = self._asked.get(daemon, [])
        step = daemon.next_step(frozenset(request.step for request in asked))
        if step is Step.NOTHING:
            return None
        request = next((request for request in asked if request.step is step), None)
        urgency = min(daemon.urgency(), request.urgency() if request else Urgency.ROUTINE)
        return Job(daemon.id, step, urgency, request.since if request else daemon.due or 0), request

    def _start(self, job: Job, daemon: Daemon, request: _AskedStep | None) -> bool:
        try:
            threading.Thread(target=self._run, args=(daemon, request), daemon=True).start()
        except RuntimeError as error:
            log.warning("no thread could start; trying again", daemon=daemon.id, error=error)
            return False
        self._running[daemon] = job._replace(since=time.monotonic())
        if request:
            self._asked[daemon].remove(request)
        return True

    def _run(self, daemon: Daemon, request: _AskedStep | None) -> None:
        try:
            if request:
                self._answer(daemon, request)
            else:
                with daemon.turn:
                    self._tend(daemon)
        except Exception:
            log.exception("heal failed", daemon=daemon.id)
            time.sleep(_RETRY_AFTER_CRASH)
            daemon.look_again(0)
        finally:
            with self._lock:
                del self._running[daemon]
            self.dispatch()
            self._changed()

    def _answer(self, daemon: Daemon, request: _AskedStep) -> None:
        if not _claim(request.result):
            return
        try:
            with daemon.turn:
                result = request.work()
        except TryAgain:
            with self._lock:
                self._asked.setdefault(daemon, []).append(request)
        except Exception as error:
            request.result.set_exception(error)
        else:
            request.result.set_result(result)


def result_of(asked: Future[_T], patience: float) -> _T:
    """Wait for work to end. If it has not begun in `patience` seconds, withdraw it: Busy."""
    try:
        asked.exception(patience)
    except TimeoutError:
        if asked.cancel():
            raise Busy("its daemon, or the node, is busy with other work") from None
    return asked.result()


def _claim(result: Future[Any]) -> bool:
    """Whether the request still stands. From now on it cannot be withdrawn."""
    return result.running() or result.set_running_or_notify_cancel()

"""A long-lived thread that runs one step whenever it is woken or its delay has passed."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from agent.base.logs import Log

log = Log(__name__)

_DELAY_AFTER_CRASH = 5.0
_FAILING_AFTER = 3


class OutsideError(Exception):
    """A failure of something that the agent calls. Restarting the agent would not cure it."""


class Loop:
    """A thread that repeats `step`, which returns the seconds until its next run.

    Wake-ups during a step are not lost. From the third pass in a row that raises, `on_failing` is
    told why after each one, so that the loop's owner can withdraw the last good result.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], float],
        *,
        stuck_after: float = 300,
        on_failing: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.name = name
        self._step = step
        self._stuck_after = stuck_after
        self._on_failing = on_failing
        self._crashes: str | None = None
        self.failures = 0
        """How many passes have raised."""
        self._wake = threading.Event()
        self._awaited: list[threading.Event] = []
        self._stopped = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def run_once_more(self, patience: float) -> None:
        """Wait for a whole pass that begins from now on, but for at most `patience` seconds."""
        self._awaited.append(done := threading.Event())
        self.wake()
        done.wait(patience)

    def stop(self) -> None:
        """Start no further step. One that is under way is not waited for."""
        self._stopped = True
        self._wake.set()

    def problem(self) -> str | None:
        """Why this loop is not turning, for the liveness check."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > self._stuck_after:
            return f"one pass has run for more than {self._stuck_after:g}s"
        if self._thread.ident is not None and not self._thread.is_alive() and not self._stopped:
            return "its thread has ended"
        return self._crashes

    def _run(self) -> None:
        last_crash, in_a_row = "", 0
        while True:
            self._wake.clear()
            if self._stopped:
                return
            self._busy_since = time.monotonic()
            awaited = [self._awaited.pop() for _ in range(len(self._awaited))]
            try:
                delay = self._step()
                last_crash, in_a_row, self._crashes = "", 0, None
            except Exception as error:
                if repr(error) != last_crash:
                    log.exception("loop pass failed", loop=self.name)
                delay, last_crash = _DELAY_AFTER_CRASH, repr(error)
                self.failures += 1
                in_a_row += 1
                if in_a_row >= _FAILING_AFTER:
                    self._report(error)
            self._busy_since = None
            for done in awaited:
                done.set()
            self._wake.wait(delay)

    def _report(self, error: Exception) -> None:
        """Record that the loop keeps failing, and tell its owner.

        Only the error's type is named: its text may name a pod, and the health routes are open.
        """
        why = f"every pass of loop {self.name} ends in {type(error).__name__}"
        self._crashes = None if isinstance(error, OutsideError) else why
        with suppress(Exception):  # Most likely the fault that has just been logged.
            self._on_failing(why)

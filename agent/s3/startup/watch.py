"""Watches one start of a daemon, and ends it when its store or its time rules it out."""

import errno
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from agent.helpers import enter_host_namespace
from agent.helpers.probes import MountProber
from agent.s3.startup.inquiry import Inquiry, StoreAnswer, StoreState
from agent.s3.startup.store import ABSENT_NAME, Store


@dataclass(frozen=True)
class StartTimes:
    """Seconds from the daemon's start. The pod's owner is to know the cause within 15."""

    head_start: float = 2.0
    """A daemon that serves by then has cost the store no request about its reach."""
    give_up: float = 7.0
    """From then on, a store that has failed twice in a row ends the start."""
    overdue: float = 11.0
    """A store or a resolver that is only slow is reported, and waited for."""
    pause: float = 0.5
    """Between tries, and the longest that a daemon which serves waits for the bucket check."""


class StartWatch:
    """Watches a start during a `with` block, in which the caller waits for the daemon to serve.

    `abort` must end that wait. With `check_bucket`, the store is asked for the bucket while the
    daemon starts. AWS needs no such check, and with no `store` only the time is watched.
    """

    def __init__(
        self,
        store: Store | None,
        timeout: float,
        *,
        check_bucket: bool,
        abort: Callable[[], None],
        on_slow: Callable[[str], None],
        pace: StartTimes | None = None,
    ) -> None:
        self._timeout, self._pace = timeout, pace or StartTimes()
        self._abort, self._on_slow = abort, on_slow
        self._store = store
        self._check_bucket = bool(check_bucket and store and not store.is_aws)
        self._asks_for_bucket = bool(
            self._check_bucket and store and (store.keys or store.anonymous)
        )
        self._inquiry = store and Inquiry(store, for_bucket=self._asks_for_bucket)
        self._began = time.monotonic()
        self._over, self._answered = threading.Event(), threading.Event()
        self._lock, self._first_to_ask = threading.Lock(), threading.Lock()
        self._latest: StoreAnswer | None = None
        self._failures = 0
        self.ended_by = ""
        """The store's fault, if that made this watch abort the start."""
        self.timed_out = False

    def __enter__(self) -> Self:
        if self._asks_for_bucket:
            self._start_asking()
        threading.Thread(target=self._watch, name="start-watch", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:  # An abort is either over by now, or never comes.
            self._over.set()
        if self._inquiry:
            self._inquiry.cancel()

    def missing_bucket(self, source: str, output: Callable[[], str]) -> str:
        """A message if the daemon at `source` is known to have no bucket, or else empty.

        The agent cannot sign as a role, so a daemon that has one is made to ask the store itself.
        """
        if self._asks_for_bucket:
            self._answered.wait(self._pace.pause)
            is_missing = self._latest is not None and self._latest.verdict is StoreState.NO_BUCKET
        else:
            is_prompt = self._check_bucket and self._age() < self._pace.head_start
            fails = is_prompt and _lookup_fails(source, self._pace.head_start)
            is_missing = fails and "bucket does not exist" in output()
        return self._store.no_bucket if is_missing and self._store else ""

    def about_the_store(self) -> str:
        """What the store of a failed daemon does, or empty if that is not known."""
        self._start_asking()
        if self._inquiry and not self.timed_out:
            self._answered.wait(self._pace.head_start)
        outcome = self._known()
        return outcome.words if outcome else ""

    def _age(self) -> float:
        return time.monotonic() - self._began

    def _known(self) -> StoreAnswer | None:
        """The best that is known about the store.

        An earlier failure is stale if the try after it is being kept waiting.
        """
        if self._latest and (not self._failures or self._age() < self._pace.give_up):
            return self._latest
        return self._inquiry.so_far if self._inquiry else None

    def _start_asking(self) -> None:
        if self._inquiry and self._first_to_ask.acquire(blocking=False):
            arguments = (self._inquiry,)
            threading.Thread(target=self._ask, args=arguments, name="inquiry", daemon=True).start()

    def _ask(self, inquiry: Inquiry) -> None:
        with suppress(PermissionError):  # Only this thread moves. The chart's pod is there already.
            enter_host_namespace("net")
        while True:
            outcome = inquiry.ask()
            self._failures = self._failures + 1 if outcome.verdict is StoreState.UNREACHABLE else 0
            self._latest = outcome
            self._answered.set()
            if self._failures > 1 and self._age() >= self._pace.give_up:
                self._end(outcome.words)
            is_settled = outcome.verdict in (StoreState.ANSWERS, StoreState.NO_BUCKET)
            if is_settled or self._over.wait(self._pace.pause):
                return

    def _watch(self) -> None:
        pace, told = self._pace, False
        pause = pace.head_start
        while not self._over.wait(min(pause, self._timeout - self._age())):
            self._start_asking()
            age, known, pause = self._age(), self._known(), pace.pause
            if age >= self._timeout:
                self._end("")
            elif known and age >= pace.overdue and not told:
                told = True
                self._on_slow(known.words)

    def _end(self, fault: str) -> None:
        with self._lock:
            if not self._over.is_set():
                self._over.set()
                self.ended_by, self.timed_out = fault, not fault
                self._abort()


def _lookup_fails(source: str, patience: float) -> bool:
    """Whether looking up an absent name gives an error other than "not found".

    It runs in a helper, which can be left waiting if the store is slow.
    """
    path = f"{source}/{ABSENT_NAME}"
    probe = MountProber(list).probe([path])[path]
    return probe.done.wait(patience) and probe.errno not in (None, 0, errno.ENOENT)

"""Pacing for work that a loop repeats between its other jobs, and so cannot sleep for."""

import random
import time
from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class Backoff:
    """Says when repeated work is due.

    The first turn is at once. The jittered gap then doubles from `first` up to `longest`.
    """

    def __init__(self, first: float, longest: float) -> None:
        self._gap = first
        self._longest = max(first, longest)
        self._due = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def take_turn(self) -> bool:
        if not self.due:
            return False
        self._due = time.monotonic() + self._gap * random.uniform(0.75, 1.25)
        self._gap = min(self._longest, self._gap * 2)
        return True


class Stopwatch(Generic[_Key]):
    """How long each of a set of states has lasted without a break."""

    def __init__(self) -> None:
        self._since: dict[_Key, float] = {}

    def running(self) -> Collection[_Key]:
        """The states of the last update."""
        return self._since.keys()

    def update(self, current: Iterable[_Key]) -> dict[_Key, float]:
        now = time.monotonic()
        self._since = {key: self._since.get(key, now) for key in current}
        return {key: now - since for key, since in self._since.items()}

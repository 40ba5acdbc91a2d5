"""One fact about an API object, asked for when a pod mounts and remembered for an outage."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

_FRESH_FOR = 5.0
_MOST_ANSWERS = 512


@dataclass
class _Answer:
    text: str | None = None
    """None before the first answer."""
    time: float = float("-inf")
    lock: threading.Lock = field(default_factory=threading.Lock)


class Answers:
    """A cache of answers, by key.

    Pods that start together share one request. A slow one delays only those with its key.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._answers: dict[Hashable, _Answer] = {}

    def get(self, key: Hashable, read: Callable[[str | None], str]) -> str:
        """A fresh answer, or else what `read` returns when it is given the last one."""
        answer = self._entry(key)
        with answer.lock:
            if answer.text is None or self._clock() - answer.time > _FRESH_FOR:
                answer.text = read(answer.text)
                answer.time = self._clock()
            return answer.text

    def _entry(self, key: Hashable) -> _Answer:
        with self._lock:
            answer = self._answers[key] = self._answers.pop(key, _Answer())
            if len(self._answers) > _MOST_ANSWERS:
                del self._answers[next(iter(self._answers))]
            return answer

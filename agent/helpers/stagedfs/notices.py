"""What a pod should be told, beyond the error number of a call. The agent posts it as an Event."""

import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import TypedDict

_KEPT, _ALIKE = 100, 3


class Notice(TypedDict):
    reason: str
    key: str
    text: str
    """A sentence's end that follows the file's name. It may quote the store, unredacted."""
    pods: list[str]
    """The UIDs of the pods that it concerns. Empty text stands for a caller in no known pod."""


class Notices:
    def __init__(self) -> None:
        self._untold: deque[Notice] = deque(maxlen=_KEPT)

    def add(self, reason: str, key: str, text: str, pods: Iterable[str]) -> None:
        notice = Notice(reason=reason, key=key, text=text, pods=sorted(pods))
        alike = sum(each["text"] == text for each in self._untold)
        if notice not in self._untold and alike < _ALIKE:
            self._untold.append(notice)
            with suppress(OSError):  # The log is full.
                print(f"{reason}: {key!a} {text}", file=sys.stderr)

    def take(self) -> list[Notice]:
        notices = list(self._untold)
        self._untold.clear()
        return notices

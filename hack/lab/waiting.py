"""Waiting for a condition, in place of sleeping."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Stretches every deadline, for an emulated machine.
SLOWDOWN = float(os.environ.get("TEST_SLOWDOWN", "1"))


def wait_until(
    check: Callable[[], T | None],
    what: str = "",
    *,
    timeout: float = 120,
    interval: float = 0.25,
    ignore: type[Exception] | tuple[type[Exception], ...] = (),
) -> T:
    """Return the first true result of `check`. Exceptions in `ignore` mean "not yet"."""
    timeout *= SLOWDOWN
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := check():
                return result
            last = repr(result)
        except ignore as error:
            last = repr(error)
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what or check}; last saw {last}")
        time.sleep(interval if SLOWDOWN == 1 else max(interval, 0.4))

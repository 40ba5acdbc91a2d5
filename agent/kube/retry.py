"""Trying again after a failed request, for callers that can sleep."""

from collections.abc import Callable
from typing import Any

import tenacity

from agent.kube.client import ApiError

Wait = Callable[[ApiError, tenacity.RetryCallState], float]
"""Is told of each failure, and returns the seconds until the next attempt."""


def retrying(wait: Wait, **options: Any) -> tenacity.Retrying:
    """Repeats a call while it raises ApiError. `options` are tenacity's."""

    def after_failure(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        assert isinstance(error, ApiError)
        return wait(error, state)

    retry = tenacity.retry_if_exception_type(ApiError)
    return tenacity.Retrying(retry=retry, wait=after_failure, **options)

"""The IAM role that a service account is annotated with."""

import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from agent.s3.model import IdentityUnavailable, VolumeError

if TYPE_CHECKING:
    from agent.kube.client import Api

ROLE_ANNOTATION = "eks.amazonaws.com/role-arn"

_FRESH_FOR = 5.0
_MOST_ACCOUNTS = 512
_ARN = re.compile(r"arn:[!-~]{1,2044}")


@dataclass
class _Answer:
    role: str | None = None
    """Empty for an account with no role, and None before the first answer."""
    time: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


class ServiceAccountRoles:
    """Asked only for new targets, so an idle node sends nothing.

    Pods that start together share one request, and the last answer covers an API outage.
    """

    def __init__(self, api: "Api", clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._clock = clock
        self._lock = threading.Lock()
        self._answers: dict[tuple[str, str], _Answer] = {}

    def __call__(self, namespace: str, account: str) -> str | None:
        with self._lock:
            answer = self._answers.pop((namespace, account), None) or _Answer()
            self._answers[namespace, account] = answer
            if len(self._answers) > _MOST_ACCOUNTS:
                del self._answers[next(iter(self._answers))]
        with answer.lock:  # A slow request delays only the pods of its own account.
            if answer.role is None or self._clock() - answer.time > _FRESH_FOR:
                answer.role = self._read(namespace, account, last=answer.role)
                answer.time = self._clock()
            role = answer.role
        if role and not _ARN.fullmatch(role):
            raise VolumeError(
                f"annotation {ROLE_ANNOTATION} of service account {namespace}/{account} is not "
                "an ARN; write it like arn:aws:iam::111122223333:role/NAME"
            )
        return role or None

    def _read(self, namespace: str, account: str, last: str | None) -> str:
        # Imported here because `check` uses this package without the Kubernetes client.
        from agent.kube.client import ApiError, segment

        path = f"/api/v1/namespaces/{segment(namespace)}/serviceaccounts/{segment(account)}"
        try:
            annotations = self._api.get(path)["metadata"].get("annotations") or {}
        except ApiError as error:
            if last is not None and error.status not in (403, 404):
                return last
            raise IdentityUnavailable(
                f"cannot read service account {namespace}/{account} for its role: {error}"
            ) from error
        return str(annotations.get(ROLE_ANNOTATION, "")).strip()

"""The IAM role that a service account is annotated with."""

import re
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from agent.s3.model import IdentityUnavailable, VolumeError

if TYPE_CHECKING:
    from agent.kube.client import Api

ROLE_ANNOTATION = "eks.amazonaws.com/role-arn"

_FRESH_FOR = 5.0
_MOST_ACCOUNTS = 512
_ARN = re.compile(r"arn:[!-~]{1,2044}")


class ServiceAccountRoles:
    """Asked only for new targets, so an idle node sends nothing.

    Pods that start together share one request, and the last answer covers an API outage.
    """

    def __init__(self, api: "Api", clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._clock = clock
        self._lock = threading.Lock()
        self._known: dict[tuple[str, str], tuple[float, str]] = {}

    def __call__(self, namespace: str, account: str) -> str | None:
        with self._lock:
            asked_at, role = self._known.get((namespace, account), (None, None))
            if asked_at is None or self._clock() - asked_at > _FRESH_FOR:
                role = self._read(namespace, account, last=role)
                self._known.pop((namespace, account), None)
                self._known[namespace, account] = (self._clock(), role)
                if len(self._known) > _MOST_ACCOUNTS:
                    del self._known[next(iter(self._known))]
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

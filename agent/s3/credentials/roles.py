"""The IAM role that a service account is annotated with."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from agent.s3.credentials.answers import Answers
from agent.s3.credentials.providers import checked_role
from agent.s3.model import IdentityUnavailable

if TYPE_CHECKING:
    from agent.kube.client import Api

ROLE_ANNOTATION = "eks.amazonaws.com/role-arn"


class ServiceAccountRoles:
    """Looks up a service account's role.

    It is asked only for new targets, so an idle node sends nothing. Pods that start together share
    one request, and the last answer covers an API outage.
    """

    def __init__(self, api: "Api", clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._answers = Answers(clock)

    def __call__(self, namespace: str, account: str) -> str | None:
        role = self._answers.get((namespace, account), partial(self._read, namespace, account))
        setting = f"annotation {ROLE_ANNOTATION} of service account {namespace}/{account}"
        return checked_role(role, setting) if role else None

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

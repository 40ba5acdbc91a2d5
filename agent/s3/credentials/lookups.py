"""What the API server knows about a new target's identity: its role, and the Secret it names."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from agent.s3.credentials.providers import checked_role
from agent.s3.model import IdentityUnavailable, VolumeError, VolumeRequest
from agent.s3.volume import Authentication, Volume
from agent.s3.volume.attributes import proper_name
from agent.s3.volume.parse import KUBELET_PREFIX

if TYPE_CHECKING:
    from agent.kube.client import Api, Json

ROLE_ANNOTATION = "eks.amazonaws.com/role-arn"
STAGE_SECRET_ONLY = (
    "the Secret in nodeStageSecretRef never reaches the agent, so the volume would have the "
    "driver's identity; name it in nodePublishSecretRef (in a class, node-publish-secret), or set "
    "authenticationSource"
)
_FRESH_FOR = 5.0
_MOST_ANSWERS = 512


@dataclass
class _Answer:
    text: str | None = None
    """None before the first answer."""
    time: float = float("-inf")
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Answers:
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


class ServiceAccountRoles:
    """Looks up a service account's role.

    It is asked only for new targets, so an idle node sends nothing. Pods that start together share
    one request, and the last answer covers an API outage.
    """

    def __init__(self, api: "Api", clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._answers = _Answers(clock)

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


def depends_on_reference(request: VolumeRequest, volume: Volume) -> bool:
    """Whether the volume has its identity only because no Secret's keys came with it."""
    given = (name for name, value in request.context.items() if value.strip())
    is_named = "authenticationSource" in map(proper_name, given)
    return not is_named and volume.authentication in (Authentication.DRIVER, Authentication.POD)


class SecretReferences:
    """Reads which Secret a volume names: from the PV, or from the pod for an inline volume.

    kubelet sends an empty Secret just as it sends none, so only the API server can tell them apart.
    """

    def __init__(self, api: "Api", clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._answers = _Answers(clock)

    def check(self, request: VolumeRequest, volume: Volume) -> None:
        """Raise VolumeError if a new target would get another identity in place of its Secret's.

        Raises IdentityUnavailable while that is not known. An earlier answer does not count, as
        the PV may have been made again since.
        """
        if depends_on_reference(request, volume):
            read = partial(self._refusal, request, volume.authentication)
            if refusal := self._answers.get((request.name, request.volume_id), lambda _: read()):
                raise VolumeError(refusal)

    def _refusal(self, request: VolumeRequest, identity: Authentication) -> str:
        # Only an inline volume gets the pod's identity unasked.
        source = self._csi_source(request, inline=identity is Authentication.POD)
        if reference := source.get("nodePublishSecretRef"):
            secret = "/".join(filter(None, map(reference.get, ("namespace", "name"))))
            return (
                f"nodePublishSecretRef names Secret {secret}, which is empty; add key_id and "
                f"access_key to it, or set authenticationSource: {identity} to mount with the "
                f"{identity}'s identity"
            )
        return STAGE_SECRET_ONLY if source.get("nodeStageSecretRef") else ""

    def _csi_source(self, request: VolumeRequest, *, inline: bool) -> "Json":
        # Imported here because `check` uses this package without the Kubernetes client.
        from agent.kube.client import ApiError, segment

        namespace, pod = (
            segment(request.context.get(f"{KUBELET_PREFIX}pod.{part}", ""))
            for part in ("namespace", "name")
        )
        try:
            if inline:
                found = pod and self._api.find(f"/api/v1/namespaces/{namespace}/pods/{pod}")
                volumes = found["spec"].get("volumes", ()) if found else ()
                spec = next((item for item in volumes if item["name"] == request.name), None)
            else:
                found = self._api.find(f"/api/v1/persistentvolumes/{segment(request.name)}")
                spec = found and found["spec"]
            if spec:
                return dict(spec.get("csi") or {})
            why = "the API server does not have it"
        except ApiError as error:
            why = str(error)
        raise IdentityUnavailable(
            f"the mount waits until the {'pod' if inline else 'PV'} can be read, to see whether it "
            f"names an empty Secret: {why}. A volume with authenticationSource does not wait"
        )

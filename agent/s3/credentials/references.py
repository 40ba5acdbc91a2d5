"""Refuses a volume whose Secret is empty, which kubelet sends just as if it named no Secret."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from agent.base.logs import Log
from agent.s3.credentials.answers import Answers
from agent.s3.model import VolumeError, VolumeRequest
from agent.s3.volume import Authentication, Volume
from agent.s3.volume.attributes import proper_name
from agent.s3.volume.parse import KUBELET_PREFIX

if TYPE_CHECKING:
    from agent.kube.client import Api, Json

log = Log(__name__)


class SecretReferences:
    """Reads `nodePublishSecretRef` from the PV, or from the pod for an inline volume.

    An API outage stops no mount: what was last known of the volume stands.
    """

    def __init__(self, api: "Api", clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._answers = Answers(clock)

    def check(self, request: VolumeRequest, volume: Volume) -> None:
        """Raise VolumeError if an empty Secret gave a new target another identity."""
        if volume.authentication is Authentication.ANONYMOUS or _names_its_identity(request):
            return
        key = (request.name, request.volume_id)
        if volume.authentication is Authentication.SECRET:
            self._answers.assume(key, "a Secret")
            return
        inline = volume.authentication is Authentication.POD  # No PV gets that unasked.
        if secret := self._answers.get(key, partial(self._read, request, inline)):
            raise VolumeError(
                f"nodePublishSecretRef names {secret}, which is empty; add key_id and access_key "
                f"to it, or set authenticationSource: {volume.authentication} to mount with the "
                f"{volume.authentication}'s identity"
            )

    def _read(self, request: VolumeRequest, inline: bool, last: str | None) -> str:
        """The Secret in words for a message, or empty if the volume names none."""
        # Imported here because `check` uses this package without the Kubernetes client.
        from agent.kube.client import ApiError, segment

        namespace, pod = (
            segment(request.context.get(f"{KUBELET_PREFIX}pod.{part}", ""))
            for part in ("namespace", "name")
        )
        try:
            if not inline:
                pv = self._api.find(f"/api/v1/persistentvolumes/{segment(request.name)}")
                return _secret_of(pv["spec"]) if pv else ""
            found = pod and self._api.find(f"/api/v1/namespaces/{namespace}/pods/{pod}")
        except ApiError as error:
            if last is None:
                log.warning(
                    "could not look for a volume's Secret", volume=request.name, error=error
                )
            return last or ""
        volumes = found["spec"].get("volumes", ()) if found else ()
        return next((_secret_of(item) for item in volumes if item["name"] == request.name), "")


def _names_its_identity(request: VolumeRequest) -> bool:
    given = (name for name, value in request.context.items() if value.strip())
    return "authenticationSource" in map(proper_name, given)


def _secret_of(source: "Json") -> str:
    reference = source.get("csi", {}).get("nodePublishSecretRef")
    if not reference:
        return ""
    return "Secret " + "/".join(filter(None, map(reference.get, ("namespace", "name"))))

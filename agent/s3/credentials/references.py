"""Refuses a volume that names a Secret whose keys did not arrive.

kubelet sends an empty Secret just as it sends none, so only the API server can tell them apart.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from agent.s3.credentials.answers import Answers
from agent.s3.model import IdentityUnavailable, VolumeError, VolumeRequest
from agent.s3.volume import Authentication, Volume
from agent.s3.volume.attributes import proper_name
from agent.s3.volume.parse import KUBELET_PREFIX

if TYPE_CHECKING:
    from agent.kube.client import Api, Json

STAGE_SECRET_ONLY = (
    "the Secret in nodeStageSecretRef never reaches the agent, so the volume would have the "
    "driver's identity; name it in nodePublishSecretRef (in a class, node-publish-secret), or set "
    "authenticationSource"
)


def depends_on_reference(request: VolumeRequest, volume: Volume) -> bool:
    """Whether the volume has its identity only because no Secret's keys came with it."""
    given = (name for name, value in request.context.items() if value.strip())
    is_named = "authenticationSource" in map(proper_name, given)
    return not is_named and volume.authentication in (Authentication.DRIVER, Authentication.POD)


class SecretReferences:
    """Reads which Secret a volume names: from the PV, or from the pod for an inline volume."""

    def __init__(self, api: "Api", clock: Callable[[], float] = time.monotonic) -> None:
        self._api = api
        self._answers = Answers(clock)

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

"""Where a volume's data is. A claim's owner may not read its PV, so the claim says it too."""

from agent.base.logs import Log
from agent.kube.client import STRATEGIC_PATCH, Api, ApiError, Json, segment
from agent.s3.volume.attributes import proper_name
from agent.s3.volume.options import typed_values
from agent.s3.volume.storageclass import Claim

log = Log(__name__)

ANNOTATION = "csi-node-agent/address"


def address_of(spec: Json) -> str | None:
    """The s3:// address in a PV's spec, unchecked. None if it names no bucket."""
    given = spec.get("csi", {}).get("volumeAttributes") or {}
    attributes = {proper_name(name): value.strip() for name, value in given.items()}
    if not (bucket := attributes.get("bucketName")):
        return None
    options = [*(spec.get("mountOptions") or ()), *attributes.get("mountOptions", "").split("\n")]
    path = bucket.split("://", 1)[-1].rstrip("/")
    return f"s3://{path}/{next(iter(typed_values('prefix', options)), '')}"


def annotate(api: Api, claim: Claim, address: str) -> None:
    """Write the address on the claim. A failure is only logged: the volume works without it."""
    scope = f"/api/v1/namespaces/{segment(claim.namespace)}"
    patch = {"metadata": {"annotations": {ANNOTATION: address}}}
    try:
        api.patch(f"{scope}/persistentvolumeclaims/{segment(claim.name)}", patch, STRATEGIC_PATCH)
    except ApiError as error:
        log.warning("could not write its address on a claim", volume=claim.volume, error=error)

"""Asks the cluster's PVs whether anything still needs a folder that is about to be deleted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from agent.kube.client import Api, Json
from agent.s3.claims.handle import Handle
from agent.s3.volume.attributes import proper_name
from agent.s3.volume.storageclass import PREFIX_OPTION


@dataclass(frozen=True)
class Verdict:
    listed: bool
    """Whether the cluster has the PV that the handle was made for."""
    objection: str
    """Why the folder must stay, or nothing."""


def persistent_volumes(api: Api) -> Iterator[Json]:
    for page in api.pages("/api/v1/persistentvolumes"):
        yield from page["items"]


def judge(handle: Handle, volumes: Iterable[Json]) -> Verdict:
    """Whether the handle's folder may go.

    Anyone who can make a PV can copy a handle into it, and DeleteVolume does not say which PV it
    is for. A PV of a parent folder, such as a backup's, only looks on and does not object.
    """
    listed, text, folder = False, str(handle), f"{handle.bucket}/{handle.prefix}"
    for volume in volumes:
        name, spec = volume["metadata"]["name"], volume["spec"]
        same_handle = (spec.get("csi") or {}).get("volumeHandle") == text
        if same_handle and name == handle.name:
            listed = True
            if volume.get("status", {}).get("phase") not in ("Released", "Failed"):
                return Verdict(True, f"its PV {name} has not been released")
            if spec.get("persistentVolumeReclaimPolicy") != "Delete":
                return Verdict(True, f"its PV {name} has the reclaim policy Retain")
        elif same_handle or _folder_of(spec).startswith(folder):
            return Verdict(listed, f"PV {name} uses it too; remove that PV first")
    return Verdict(listed, "")


def _folder_of(spec: Json) -> str:
    """BUCKET/PREFIX, read leniently: a PV that this agent would refuse may suit another driver."""
    attributes = (spec.get("csi") or {}).get("volumeAttributes") or {}
    named = (value for name, value in attributes.items() if proper_name(name) == "bucketName")
    address: str = next(named, "").strip()
    bucket, _, prefix = address.split("://", 1)[-1].partition("/")
    for entry in spec.get("mountOptions") or ():
        if option := PREFIX_OPTION.search(entry):
            prefix = entry[option.end() :].strip()
    return f"{bucket}/{prefix}"

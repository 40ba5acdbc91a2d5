"""Asks the cluster's PVs whether a folder would show, or its deletion take, another's data."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from agent.controller.handle import VolumeHandle
from agent.controller.volumes import Neighbour, NewVolume, path_of
from agent.s3.volume.storageclass import Claim
from agent.s3.volume.values import same_endpoint


@dataclass(frozen=True)
class Clearance:
    """What the cluster's PVs say about deleting a folder."""

    listed: bool
    """Whether the cluster has the PV that the handle was made for."""
    objection: str
    """Why the folder must stay, or nothing."""


def judge(handle: VolumeHandle, volumes: Iterable[Neighbour]) -> Clearance:
    """Whether the handle's folder may go.

    Anyone who can make a PV can copy a handle into it, and DeleteVolume does not say which PV it
    is for. A PV of a parent folder, such as a backup's, only looks on and does not object.
    """
    listed, text, folder = False, str(handle), path_of(handle.bucket, handle.prefix)
    for volume in volumes:
        name, same_handle = volume.name, volume.handle_text == text
        if same_handle and name == handle.name:
            listed = True
            if not volume.is_released:
                return Clearance(True, f"its PV {name} has not been released")
            if volume.is_retained:
                return Clearance(True, f"its PV {name} has the reclaim policy Retain")
        elif same_handle and volume.is_released:
            # As after a restore. The call may be for this very PV.
            return Clearance(
                listed,
                f"PV {name} has the handle of PV {handle.name}, and only that one can delete the "
                f"data. Set the reclaim policy of PV {name} to Retain and delete it; if the data "
                "is then still there and not wanted, empty the folder yourself",
            )
        elif same_handle or _is_within(volume, folder):
            return Clearance(listed, f"PV {name} uses it too; remove that PV first")
    return Clearance(listed, "")


def overlap(new: NewVolume, volumes: Iterable[Neighbour]) -> str:
    """Why a new volume may not have its folder, or nothing.

    It looks ahead to deletions, for which `judge` comes too late: a PV can go and leave its data.
    """
    own = new.as_neighbour()
    for other in volumes:
        if (name := other.name) == own.name:
            continue
        if other.deletes and own.folder.startswith(other.deletes):
            return f"in the folder that is deleted with PV {name}"
        if new.handle.prefix and _is_within(other, own.folder):
            return f"around the folder of PV {name}, which onDelete: delete would remove"
        if where := _exposure(new, own, other):
            return f"{where} the folder of PV {name}, and one claim would see the other's files"
    return ""


def _exposure(new: NewVolume, own: Neighbour, other: Neighbour) -> str:
    """Where the new folder lies in relation to another claim's, if they meet by chance.

    Claims meet on purpose if the pattern gives both the same folder, or if they are of one
    namespace and the outer folder is not just one claim's.
    """
    folder, theirs = own.folder, other.folder
    if not (other.handle and theirs and (folder.startswith(theirs) or theirs.startswith(folder))):
        return ""
    if own.endpoint and other.endpoint and not same_endpoint(own.endpoint, other.endpoint):
        return ""
    claim = Claim(
        other.namespace or own.namespace, other.claim_name or own.claim_name, other.handle.name
    )
    if folder == theirs:
        return "" if new.storage_class.shares(new.claim, claim) else "on"
    if theirs.startswith(folder):
        where, is_shared = "around", new.storage_class.shares(new.claim, claim)
    else:
        where, is_shared = "inside", not _is_named_after(theirs, claim)
    return "" if is_shared and claim.namespace == new.claim.namespace else where


def _is_named_after(folder: str, claim: Claim) -> bool:
    """Whether a folder is one claim's own. A PV does not say which pattern it came from."""
    rest = folder.partition("/")[2].replace(claim.namespace, "", 1)
    names = "|".join(map(re.escape, (claim.name, claim.volume)))
    return bool(re.search(rf"(?<![a-z0-9])(?:{names})(?![a-z0-9])", rest))


def _is_within(volume: Neighbour, folder: str) -> bool:
    return any(reading.startswith(folder) for reading in volume.readings)

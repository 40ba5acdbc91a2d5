"""Which folder, and so which daemon, a staged volume has on this node.

There is one for each destination and identity, whatever a PV's name and tuning or a pod's fsGroup.
So a PV that is edited or made again finds the files that are pending, in one queue.
"""

import hashlib
import json
from pathlib import Path

from agent.s3.credentials import Identity
from agent.s3.credentials.types import CA_FILE
from agent.s3.model import VolumeRequest
from agent.s3.staged.folder import StagingFolder, folders_in
from agent.s3.volume import Authentication, Volume
from agent.s3.volume.parse import is_inline

_OF_THE_DESTINATION = ("prefix", "sse", "sse-kms-key-id", "storage-class", "expected-bucket-owner")


def folder_for(
    root: Path, request: VolumeRequest, volume: Volume, identity: Identity
) -> StagingFolder:
    """Its name stays the same when keys, tokens or the agent's release change."""
    if (earlier := root / name_before_journals(volume.key, identity.owner)).exists():
        return StagingFolder(earlier)
    own, *shared = aliases_of(request, volume, identity)
    if shared and not (root / own).exists():
        folders = folders_in(root)
        joined = (each for each in folders if each.has_alias(own))
        alike = (each for each in folders if each.has_alias(shared[0]) and each.has_keys(identity))
        pending = (each for each in alike if not each.is_empty())
        return next(joined, None) or next(pending, StagingFolder(root / own))
    return StagingFolder(root / own)


def aliases_of(request: VolumeRequest, volume: Volume, identity: Identity) -> list[str]:
    """The name of the volume's own folder and, if it has a Secret, a name for its destination.

    kubelet does not say which Secret it read, and keys change. So each PV with a Secret has a
    folder of its own, and joins another PV's only while that has files pending with the same keys.
    """
    endpoint = volume.value("endpoint-url").rstrip("/").lower()
    destination = [endpoint, volume.bucket, *map(volume.value, _OF_THE_DESTINATION)]
    who = [identity.owner, volume.role_arn, volume.external_id, str(CA_FILE in identity.files)]
    if volume.authentication is Authentication.POD:
        who += [volume.sts_region, volume.value("region")]
    if is_inline(request):  # Its author must not reach a PV's stagingSize.
        return [_digest(json.dumps([*destination, *who, request.volume_id]))]
    if volume.authentication is not Authentication.SECRET:
        return [_digest(json.dumps([*destination, *who]))]
    return [_digest(json.dumps([*destination, *who, *end])) for end in ([request.volume_id], [])]


def name_before_journals(volume_key: str, owner: str) -> str:
    """Such a folder is named after the whole PV. It serves that PV for as long as it lasts."""
    return _digest(f"{volume_key}:{owner}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]

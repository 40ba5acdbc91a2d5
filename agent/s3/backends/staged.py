"""Our own daemon for staged volumes, `agent.helpers.stagedfs`. Its options are mount-s3's."""

from collections.abc import Mapping

from agent.base import buckets
from agent.s3.backends.base import Backend, as_flags, modes_of
from agent.s3.credentials.providers import for_mount_s3
from agent.s3.model import CA_BUNDLE, DAEMON_UID, Command, VolumeError
from agent.s3.stored import Staging
from agent.s3.volume import Volume

_FOR_THE_STORE = frozenset(
    {"prefix", "region", "endpoint-url", "force-path-style", "dual-stack", "transfer-acceleration"}
    | {"no-sign-request", "requester-pays", "expected-bucket-owner", "debug"}
    | {"storage-class", "sse", "sse-kms-key-id", "upload-checksums"}
)
_UNDERSTOOD = _FOR_THE_STORE | frozenset(
    {"allow-delete", "allow-overwrite", "metadata-ttl", "max-cache-size"}
    | {"allow-other", "allow-root", "uid", "gid", "dir-mode", "file-mode"}
    | {"infer-content-type", "bucket-type"}  # It always does, and the bucket's name tells.
)
_TTL_SECONDS = {"minimal": 1, "indefinite": 87600 * 3600}
_INSTEAD = "remove it, or set writeMode: direct"


class Staged(Backend):
    program = "stagedfs"
    source_name = "rclone"  # Every release knows its staged mounts by this.

    def command(
        self,
        volume: Volume,
        *,
        identity_environment: Mapping[str, str],
        memory_limit: int,
        help_text: str,
    ) -> Command:
        staging = staging_of(volume)
        _, identity = for_mount_s3(identity_environment)
        environment = {"AWS_CA_BUNDLE": CA_BUNDLE, **dict(volume.environment), **identity}
        flags = as_flags(option for option in volume.options if option[0] in _FOR_THE_STORE)
        return Command((*flags, "--", volume.bucket), environment, staging=staging)

    def _reason(self, lines: list[str]) -> str:
        reason = next((line for line in reversed(lines) if line.startswith("Error: ")), "")
        if "NoSuchBucket" in reason:
            return "the bucket does not exist (NoSuchBucket)"
        is_a_fault = any(line.startswith("Traceback") for line in lines)
        return reason.removeprefix("Error: ") or (lines[-1] if is_a_fault else "")


def staging_of(volume: Volume) -> Staging:
    """The terms on which a pod has the volume. Raises VolumeError if it cannot be staged."""
    for name, _ in volume.options:
        if name not in _UNDERSTOOD:
            raise VolumeError(f"a staged volume does not have mount option {name}; {_INSTEAD}")
    if volume.resources.cache:
        raise VolumeError(f"a staged volume's cache is part of its stagingSize; {_INSTEAD}")
    if volume.value("upload-checksums") == "crc64nvme":
        raise VolumeError("a staged volume's upload-checksums is crc32c or off; without it, MD5")
    if volume.bucket.startswith("arn:") and not buckets.access_point(volume.bucket):
        raise VolumeError("a staged volume's bucketName is a name, or one region's access point")
    region = volume.value("region")
    if region and not volume.has("endpoint-url") and not buckets.is_public_region(region):
        raise VolumeError(f"a staged volume in region {region} needs the mount option endpoint-url")
    if volume.has("allow-root") and volume.value("uid") not in ("", str(DAEMON_UID)):
        raise VolumeError("mount option uid needs allow-other too, or that user cannot enter")
    ttl, (folder_mode, file_mode) = volume.value("metadata-ttl") or "minimal", modes_of(volume)
    return Staging(
        size=volume.staging_bytes,
        ttl=max(1, _TTL_SECONDS.get(ttl) or int(ttl)),
        uid=int(volume.value("uid")) if volume.has("uid") else None,
        gid=int(volume.value("gid")),
        folder_mode=folder_mode,
        file_mode=file_mode,
        read_only=volume.read_only,
        allow_delete=volume.has("allow-delete"),
        allow_overwrite=volume.has("allow-overwrite"),
    )

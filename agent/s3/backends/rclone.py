"""rclone, for where mount-s3 cannot be installed. It refuses what it cannot do faithfully."""

import re
from collections.abc import Mapping

from agent.s3.backends.base import MOUNT_POINT, Backend, as_flags, cache_mib, modes_of
from agent.s3.model import CA_BUNDLE, CACHE_DIR, DAEMON_UID, Command, VolumeError
from agent.s3.volume import Volume
from agent.s3.volume.types import Option

_RENAMED = {
    "region": "s3-region",
    "endpoint-url": "s3-endpoint",
    "storage-class": "s3-storage-class",
    "requester-pays": "s3-requester-pays",
}
_UNDERSTOOD = frozenset(
    {*_RENAMED, "prefix", "force-path-style", "no-sign-request", "debug"}
    | {"allow-delete", "allow-overwrite", "metadata-ttl", "max-cache-size"}
    | {"allow-other", "allow-root", "uid", "gid", "dir-mode", "file-mode"}
)
_DIRECTORY_TTL = {"minimal": "1s", "indefinite": "87600h"}
# Listing a folder that is not there proves the keys and the bucket in one small request.
_ABSENT_FOLDER = ".csi-node-agent-preflight/"
_FAIL_FAST = ("--retries=1", "--low-level-retries=1", "--contimeout=5s", "--timeout=15s")
# For one request, Go's collector and threads only take CPU from the daemon that is starting.
_SHORT_LIVED = {"GOGC": "off", "GOMAXPROCS": "1"}
_LOG_PREFIX = re.compile(r"^(?:[\d/]+ [\d:]+ )?(?:[A-Z]+ *: )?")
_ROUTINE = re.compile(r"[\d/]+ [\d:]+ (?:DEBUG|INFO|NOTICE) *:")
_REQUEST_IDS = re.compile(r"(?:RequestID|HostID): [^,]*, ")


class Rclone(Backend):
    program = source_name = "rclone"

    def command(
        self,
        volume: Volume,
        *,
        identity_environment: Mapping[str, str],
        memory_limit: int,
        help_text: str,
    ) -> Command:
        _refuse_what_it_cannot_do(volume)
        if volume.resources.cache and not volume.read_only:
            raise VolumeError(
                "the rclone backend would confirm cached writes before they reach the bucket; "
                "remove the cache, or make the volume read-only"
            )
        environment = _environment(volume, identity_environment)
        store = as_flags(_store(volume, environment.get("AWS_REGION")))
        mount = as_flags(_mount(volume) + _ownership(volume) + _cache(volume))
        if attempts := environment.pop("AWS_MAX_ATTEMPTS", None):
            mount.append(f"--low-level-retries={attempts}")
        return Command(
            arguments=("mount2", *store, *mount, "--", _remote(volume), MOUNT_POINT),
            environment=environment,
            preflight=_preflight(volume, store, environment),
        )

    def _reason(self, lines: list[str]) -> str:
        marked = [line for line in lines if re.search(r"CRITICAL|ERROR|Failed|Fatal|^Error", line)]
        if not marked and _ROUTINE.match(lines[-1]):
            return ""
        reason = _REQUEST_IDS.sub("", _LOG_PREFIX.sub("", (marked or lines)[-1]))
        reason = re.sub(r"^Failed to lsf.*?error in ListJSON: ", "", reason)
        if reason == "directory not found":
            return "the bucket does not exist (directory not found)"
        return reason


def _remote(volume: Volume) -> str:
    return f":s3:{volume.bucket}/{volume.value('prefix')}"


def _environment(volume: Volume, identity_environment: Mapping[str, str]) -> dict[str, str]:
    environment = {**dict(volume.environment), **identity_environment, "HOME": "/tmp"}
    # rclone's HTTP client fails with AWS_CA_BUNDLE set; Go itself reads SSL_CERT_FILE.
    environment["SSL_CERT_FILE"] = environment.pop("AWS_CA_BUNDLE", CA_BUNDLE)
    return environment


def _preflight(volume: Volume, store: list[str], environment: dict[str, str]) -> Command:
    arguments = ("lsf", *store, *_FAIL_FAST, "--", _remote(volume) + _ABSENT_FOLDER)
    return Command(arguments, environment | _SHORT_LIVED)


def _refuse_what_it_cannot_do(volume: Volume) -> None:
    what, instead = "the rclone backend", "run the agent with --s3-backend mountpoint"
    for name, _ in volume.options:
        if name not in _UNDERSTOOD:
            raise VolumeError(f"{what} does not have mount option {name}; remove it, or {instead}")
    if volume.bucket.startswith("arn:"):
        raise VolumeError(f"{what} needs a bucket's name in bucketName, not an ARN")
    if {"", ".", ".."} & set(volume.value("prefix").split("/")[:-1]):
        raise VolumeError(
            "mount option prefix: rclone would read an empty, '.' or '..' part as a path, and "
            "serve another folder; remove that part"
        )
    if volume.has("allow-root") and volume.value("uid") not in ("", str(DAEMON_UID)):
        raise VolumeError("mount option uid needs allow-other too, or that user cannot enter")
    if not volume.read_only and not (volume.has("allow-delete") and volume.has("allow-overwrite")):
        raise VolumeError(
            f"{what} cannot forbid deleting or overwriting; add the mount options "
            "allow-delete and allow-overwrite, or make the volume read-only"
        )


def _store(volume: Volume, default_region: str | None) -> list[Option]:
    options: list[Option] = [
        ("config", ""),
        ("s3-provider", "Other" if volume.has("endpoint-url") else "AWS"),
        ("s3-no-check-bucket", None),  # Or a write would create a missing bucket.
    ]
    if not volume.has("no-sign-request"):
        options.append(("s3-env-auth", None))
    if default_region and not volume.has("region"):
        options.append(("s3-region", default_region))
    return options + [(_RENAMED[name], value) for name, value in volume.options if name in _RENAMED]


def _mount(volume: Volume) -> list[Option]:
    """The general mount options.

    Metadata is cached as briefly as mount-s3 does, so that other writers' changes show.
    """
    ttl = volume.value("metadata-ttl") or ("60" if volume.resources.cache else "minimal")
    options: list[Option] = [
        ("allow-non-empty", None),
        ("s3-directory-markers", None),
        ("dir-cache-time", _DIRECTORY_TTL.get(ttl, f"{ttl}s")),
        ("poll-interval", "0"),
        ("use-server-modtime", None),  # Or a listing costs one more request per object.
    ]
    if volume.read_only:
        options.append(("read-only", None))
    if volume.has("debug"):
        options.append(("log-level", "DEBUG"))
    return options


def _ownership(volume: Volume) -> list[Option]:
    folders, files = modes_of(volume)
    return [
        ("uid", volume.value("uid") or str(DAEMON_UID)),
        ("gid", volume.value("gid")),
        ("umask", "000"),
        ("dir-perms", f"{folders:04o}"),
        ("file-perms", f"{files:04o}"),
    ]


def _cache(volume: Volume) -> list[Option]:
    size = cache_mib(volume)
    if not size:
        return []
    return [
        ("cache-dir", CACHE_DIR),
        ("vfs-cache-mode", "full"),
        ("vfs-cache-max-size", f"{size}M"),
        ("vfs-cache-poll-interval", "5s"),
    ]

"""The cluster's default mount options, and which of them a volume gets."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from agent.s3.model import Policy, VolumeError
from agent.s3.volume import catalog
from agent.s3.volume.options import parse_options
from agent.s3.volume.types import Option

TUNING = frozenset(
    {"max-threads", "maximum-throughput-gbps", "memory-target", "aws-max-attempts"}
    | {"part-size", "read-part-size", "write-part-size", "metadata-ttl", "negative-metadata-ttl"}
    | {"debug", "debug-crt", "log-metrics", "no-log", "otlp-endpoint", "otlp-export-interval"}
)
"""Defaults that stay out of a volume's key, so that a change can reach its running daemon.

Any other default could move a running pod's files to another store, or change the rights to them.
"""

NOT_FOR_STAGED = TUNING - {"metadata-ttl", "aws-max-attempts", "debug"} | {"cache"}
"""Defaults that only tune mount-s3. A staged volume goes without them, and is not refused."""

_NEVER = {
    "prefix": "it would move the files of every volume that has none",
    "no-sign-request": "it would take the place of every volume's identity",
}
_EXCLUSIVE = (*catalog.CONFLICTS, ("allow-other", "allow-root"))
_OF_FS_GROUP = ("gid", "dir-mode", "file-mode", "allow-root")
_CACHE_SIZES = ("cacheEmptyDirSizeLimit", "cacheEphemeralStorageResourceRequest")


def parse_defaults(entries: Sequence[str], allowed: frozenset[str]) -> tuple[Option, ...]:
    """Check the operator's options, as a PV's are checked. Raises VolumeError."""
    policy = Policy(extra_options=allowed | catalog.RULES.keys())
    options, warnings = parse_options(list(_rejoined(entries)), policy, inline=False)
    for name, _ in options:
        if name in _NEVER:
            raise VolumeError(f"mount option {name} cannot be a default: {_NEVER[name]}")
    if warnings:
        raise VolumeError(warnings[0])
    return tuple(options)


def _rejoined(entries: Sequence[str]) -> Iterator[str]:
    """The entries, with each option joined to its value again.

    The flag's environment twin is split at spaces, also at the one in `region eu-west-1`.
    """
    rest = list(entries)
    while rest:
        entry = rest.pop(0)
        rule = catalog.RULES.get(entry.removeprefix("--"))
        is_value = rest and rest[0].removeprefix("--").partition("=")[0] not in catalog.RULES
        yield f"{entry}={rest.pop(0)}" if rule and rule.check and is_value else entry


def default_options(
    defaults: Sequence[Option],
    own: Mapping[str, str | None],
    declined: Collection[str],
    attributes: Mapping[str, str],
    *,
    bucket: str,
    fs_group: str,
    inline: bool,
) -> list[Option]:
    """The defaults that the volume does not set, decline, or contradict in some other way."""
    left_out = {*own, *declined}
    for pair in _EXCLUSIVE:
        left_out.update(pair if own.keys() & pair else ())
    left_out.update(_OF_FS_GROUP if fs_group else ())
    left_out.update(catalog.NOT_WITH_ARN if bucket.startswith("arn:") else ())
    if own.get("sse") == "AES256":
        left_out.add("sse-kms-key-id")
    if "mountpointContainerResourcesLimitsMemory" in attributes:
        left_out.add("memory-target")
    if inline or "cache" in attributes:
        left_out.add("cache")
    given = dict(defaults)
    has_cache = "cache" in own or ("cache" in given and "cache" not in left_out)
    has_cache = has_cache or attributes.get("cache", "disabled").lower() != "disabled"
    if not has_cache or attributes.keys() & _CACHE_SIZES:
        left_out.add("max-cache-size")
    chosen = [(name, value) for name, value in defaults if name not in left_out]
    halves = {"read-part-size", "write-part-size"}
    # The default part size still holds for the other direction.
    if "part-size" in given and own.keys() & halves:
        chosen += [(name, given["part-size"]) for name in halves - own.keys()]
    return chosen

"""volumeAttributes: their names, and the ones that size a daemon and its cache."""

import math
from collections.abc import Iterable, Mapping

from agent.base.units import GIB, MIB, format_bytes, parse_bytes, parse_quantity
from agent.s3.model import Resources, VolumeError
from agent.s3.volume import values

DEFAULT_CACHE_BYTES = {"disk": 2 * GIB, "memory": 256 * MIB}
DEFAULT_STAGING_BYTES = 10 * GIB
CACHE_FILL = 0.95
"""The share of a cache's room that the daemon is told to use; its accounting is approximate."""

PROXY_PREFIX = "mountpointEnv."
_RESOURCES = "mountpointContainerResources"
_FOR_IDENTITY = ("authenticationSource", "stsRegion", "roleArn", "externalId")
_FOR_STAGING = ("writeMode", "stagingSize")
_FOR_INLINE = ("bucketName", *_FOR_IDENTITY, "mountOptions", "storeSupports", *_FOR_STAGING)
_CACHE_KINDS = ("emptyDir", "ephemeral", "enabled", "disabled")
_CACHE_SETTINGS = {
    "cacheEmptyDirSizeLimit": "emptyDir",
    "cacheEmptyDirMedium": "emptyDir",
    "cacheEphemeralStorageClassName": "ephemeral",
    "cacheEphemeralStorageResourceRequest": "ephemeral",
}
KNOWN = (
    *_FOR_INLINE,
    "cache",
    *_CACHE_SETTINGS,
    f"{PROXY_PREFIX}HTTPS_PROXY",
    f"{PROXY_PREFIX}NO_PROXY",
    "mountpointPodServiceAccountName",
    *(_RESOURCES + kind + what for kind in ("Requests", "Limits") for what in ("Cpu", "Memory")),
)
_MOST_ATTRIBUTES = 64
_LONGEST_VALUE = 8192
_LEAST_MEMORY = 32 * MIB
_LEAST_CPU_MILLIS = 10  # The kernel's smallest quota is 1 ms in each period of 100 ms.
_MOST_CPU_MILLIS = 4096 * 1000
_IMPLAUSIBLE_CACHE_MIB = 32 * MIB
"""32Ti. Such a max-cache-size was most likely meant in bytes."""
_BY_FOLDED = {values.folded(name): name for name in KNOWN}


def proper_name(typed: str) -> str | None:
    return _BY_FOLDED.get(values.folded(typed))


def read_attributes(
    given: Iterable[tuple[str, str]], *, inline: bool
) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """The known attributes that have a value, by their proper names, and the stray ones."""
    known: dict[str, str] = {}
    strays = []
    for count, (typed, value) in enumerate(given, start=1):
        if count > _MOST_ATTRIBUTES or len(value) > _LONGEST_VALUE:
            raise VolumeError(
                f"volumeAttributes is too long: the limit is {_MOST_ATTRIBUTES} attributes of "
                f"{_LONGEST_VALUE} characters"
            )
        name, value = proper_name(typed), value.strip()
        if name is None or (name == "mountOptions" and not inline):
            _refuse_misspelt_identity(typed, value)
            strays.append((typed, value))
        elif inline and name not in _FOR_INLINE:
            raise VolumeError(f"attribute {name} is not allowed in an inline volume; use a PV")
        elif value and known.setdefault(name, value) != value:
            raise VolumeError(f"attribute {name} is given in two spellings; keep one")
    return known, strays


def _refuse_misspelt_identity(typed: str, value: str) -> None:
    """Raises VolumeError for an unknown attribute that is about the identity or the environment."""
    name = values.shown(typed)
    if typed.lower().startswith(PROXY_PREFIX.lower()):
        raise VolumeError(f"attribute {name} is refused: only HTTPS_PROXY and NO_PROXY can be set")
    meant = values.likely(typed, KNOWN)
    if meant == "authenticationSource" or values.folded(typed).startswith("auth"):
        raise VolumeError(f"attribute {name} is not known; did you mean authenticationSource?")
    names_a_role = meant == "roleArn" or values.folded(typed).endswith(("role", "rolearn"))
    if names_a_role and value.lower().startswith("arn:"):
        raise VolumeError(f"attribute {name} is not known; did you mean roleArn?")


def checked(attributes: Mapping[str, str], name: str, check: values.Check) -> str:
    """An attribute's value after `check`, or empty if the attribute is absent."""
    try:
        return check(attributes[name]) if name in attributes else ""
    except ValueError as error:
        raise VolumeError(f"attribute {name}: {error}") from None


def read_staging(attributes: Mapping[str, str], most: int | None) -> int:
    """How much the volume may stage, or 0 if its writes are direct.

    `most` is the operator's limit for an inline volume, and None for a PV.
    """
    size = _bytes(attributes, "stagingSize", MIB)
    if checked(attributes, "writeMode", values.one_of("direct", "staged")) != "staged":
        if size:
            raise VolumeError("attribute stagingSize needs writeMode: staged; add it, or remove it")
        return 0
    if most == 0:
        raise VolumeError(
            "inline volumes may not have writeMode: staged; use a PV, or ask the operator to "
            "allow it with --s3-inline-staging-size"
        )
    if most and size and size > most:
        raise VolumeError(
            f"attribute stagingSize is more than the {format_bytes(most)} that the agent's "
            "--s3-inline-staging-size allows an inline volume"
        )
    return size or min(most or DEFAULT_STAGING_BYTES, DEFAULT_STAGING_BYTES)


def largest_memory_cache(memory_limit: int) -> int:
    """The largest cache in memory that a daemon with this limit may have.

    A cache in memory counts against the daemon's limit, and must leave it room to work.
    """
    return max(memory_limit // 2, memory_limit - GIB)


def read_resources(
    attributes: Mapping[str, str], *, cache_option: bool, max_cache_mib: int | None
) -> tuple[Resources, list[str]]:
    cache, cache_bytes, warnings = _cache(attributes, cache_option, max_cache_mib)
    if "mountpointPodServiceAccountName" in attributes:
        warnings.append(
            "attribute mountpointPodServiceAccountName is ignored: the daemon is a process on "
            "the node, not a pod, and authenticationSource decides its identity"
        )
    memory_limit = _bytes(attributes, f"{_RESOURCES}LimitsMemory", _LEAST_MEMORY)
    memory_request = _bytes(attributes, f"{_RESOURCES}RequestsMemory", 1)
    cpu_limit = _millis(attributes, f"{_RESOURCES}LimitsCpu")
    cpu_request = _millis(attributes, f"{_RESOURCES}RequestsCpu")
    pairs = (("Memory", memory_request, memory_limit), ("Cpu", cpu_request, cpu_limit))
    for what, request, limit in pairs:
        if request and limit and request > limit:
            raise VolumeError(
                f"attribute {_RESOURCES}Requests{what} is more than {_RESOURCES}Limits{what}"
            )
    resources = Resources(
        memory_limit=memory_limit,
        memory_request=memory_request,
        cpu_limit_millis=cpu_limit and max(cpu_limit, _LEAST_CPU_MILLIS),
        cpu_request_millis=cpu_request,
        cache=cache,
        cache_bytes=cache_bytes,
    )
    return resources, warnings


def _cache(
    attributes: Mapping[str, str], cache_option: bool, max_cache_mib: int | None
) -> tuple[str, int | None, list[str]]:
    kind = checked(attributes, "cache", values.one_of(*_CACHE_KINDS))
    if kind and cache_option:
        raise VolumeError("cache is both a mount option and an attribute; keep the attribute")
    kind = "emptyDir" if cache_option or kind == "enabled" else kind
    warnings = [
        f"attribute {name} is ignored without cache: {needed}"
        for name, needed in _CACHE_SETTINGS.items()
        if name in attributes and kind != needed
    ]
    if kind == "disabled":
        if max_cache_mib is not None:
            warnings.append("mount option max-cache-size is ignored with cache: disabled")
        return "", None, warnings
    if not kind:
        if max_cache_mib is not None:
            raise VolumeError("mount option max-cache-size needs the attribute cache: emptyDir")
        return "", None, warnings

    if kind == "ephemeral":
        medium, size_name = "disk", "cacheEphemeralStorageResourceRequest"
        warnings.append(
            "cache: ephemeral needs a pod to claim the volume, and the daemon is not a pod; "
            "the cache is kept on the node's disk instead"
        )
    else:
        in_memory = checked(attributes, "cacheEmptyDirMedium", values.one_of("Memory"))
        medium, size_name = "memory" if in_memory else "disk", "cacheEmptyDirSizeLimit"

    if max_cache_mib and max_cache_mib >= _IMPLAUSIBLE_CACHE_MIB:
        warnings.append(
            f"mount option max-cache-size counts MiB, so it asks for "
            f"{format_bytes(max_cache_mib * MIB)}; if bytes were meant, write "
            f"{format_bytes(max_cache_mib)}"
        )
    room = _bytes(attributes, size_name, 2 * MIB)
    if room is None and max_cache_mib is not None:
        room = math.ceil(max(max_cache_mib, 1) / CACHE_FILL) * MIB
    elif room is None:
        room = DEFAULT_CACHE_BYTES[medium]
        warnings.append(
            f"the cache has no size and is capped at {format_bytes(room)}; set {size_name}"
        )
    elif max_cache_mib is not None and max_cache_mib * MIB > room:
        excess = (
            f"mount option max-cache-size ({max_cache_mib} MiB) is more than attribute "
            f"{size_name} ({format_bytes(room)})"
        )
        if kind != "ephemeral":  # An ephemeral cache's size is only a request.
            raise VolumeError(f"{excess}; lower it or leave it out")
        warnings.append(f"{excess}, so the cache keeps to the attribute")
    return medium, room, warnings


def _bytes(attributes: Mapping[str, str], name: str, least: int) -> int | None:
    """A size attribute in bytes, or None. Zero is no setting, as in a pod's spec."""

    def check(value: str) -> str:
        size = parse_bytes(value[:80])
        if 0 < size < least:
            raise ValueError(f"{values.shown(value)} is less than {format_bytes(least)}")
        return str(size)

    return int(checked(attributes, name, check) or 0) or None


def _millis(attributes: Mapping[str, str], name: str) -> int | None:
    def check(value: str) -> str:
        millis = math.ceil(parse_quantity(value[:80]) * 1000)
        if millis > _MOST_CPU_MILLIS:
            raise ValueError(f"{values.shown(value)} is too many cores; write it like 500m or 2")
        return str(millis)

    return int(checked(attributes, name, check) or 0) or None

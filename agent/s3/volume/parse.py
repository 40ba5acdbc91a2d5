"""From one publish request to a Volume."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from agent.base.buckets import fits_host_name
from agent.s3.model import AccessMode, Policy, VolumeError, VolumeRequest
from agent.s3.volume import catalog, values
from agent.s3.volume.attributes import (
    PROXY_PREFIX,
    checked,
    proper_name,
    read_attributes,
    read_resources,
    read_staging,
)
from agent.s3.volume.defaults import NOT_FOR_STAGED, TUNING, default_options
from agent.s3.volume.options import check_together, parse_options, swallowed_by, switched_off
from agent.s3.volume.ownership import with_ownership
from agent.s3.volume.proxies import default_proxy, proxy_for
from agent.s3.volume.secret_settings import secret_options, settings_in
from agent.s3.volume.stores import declaration
from agent.s3.volume.strays import (
    Attributes,
    InForce,
    address_in_handle,
    stray_refusals,
    stray_warnings,
)
from agent.s3.volume.types import Authentication, Option, Volume

KUBELET_PREFIX = "csi.storage.k8s.io/"
CA_KEY = "ca.crt"

_NOT_ATTRIBUTES = (KUBELET_PREFIX, "storage.kubernetes.io/")
_READ_ONLY_MODES = (AccessMode.SINGLE_NODE_READER_ONLY, AccessMode.MULTI_NODE_READER_ONLY)
_INLINE_HANDLE = re.compile(r"csi-[0-9a-f]{64}")
# Both are one word, which cannot add a setting to the profile that they are written to.
_ROLE_ARN = values.matching(r"arn:[!-~]{1,2044}", "an ARN, like arn:aws:iam::111122223333:role/a")
_EXTERNAL_ID = values.matching(r"[A-Za-z0-9_+=,.@:/-]{2,1224}", "2 to 1224 of A-Za-z0-9_+=,.@:/-")
_MOST_REFUSALS = 3
_ACTED_ON_BY_AGENT = ("read-only", "cache", "aws-max-attempts")


@dataclass(frozen=True)
class _Spec:
    """The part of a request that is the same at every republish, and holds no credential."""

    name: str
    handle: str
    attributes: tuple[tuple[str, str], ...]
    mount_flags: tuple[str, ...]
    read_only: bool
    fs_group: str
    inline: bool
    secret_keys: frozenset[str]
    secret_settings: tuple[tuple[str, str], ...] = field(repr=False)


def parse_volume(request: VolumeRequest, policy: Policy) -> Volume:
    """The checked volume that a request asks for.

    Raises VolumeError, with the cause and the fix, if the volume cannot work as written. One that
    could work but would do harm is returned with a `refusal`, since it may be mounted already.
    """
    attributes = (
        item for item in request.context.items() if not item[0].startswith(_NOT_ATTRIBUTES)
    )
    spec = _Spec(
        name=request.name,
        handle=request.volume_id,
        attributes=tuple(sorted(attributes)),
        mount_flags=request.mount_flags,
        read_only=request.read_only or request.access_mode in _READ_ONLY_MODES,
        fs_group=request.fs_group,
        inline=is_inline(request),
        secret_keys=frozenset(k for k in request.secrets if not k.startswith(KUBELET_PREFIX)),
        secret_settings=settings_in(request.secrets),
    )
    return _parse(spec, policy)


def is_inline(request: VolumeRequest) -> bool:
    """Whether the request is for an inline volume.

    Without podInfoOnMount a pod's author can forge the context, but never kubelet's handle.
    """
    said = request.context.get(f"{KUBELET_PREFIX}ephemeral") == "true"
    return said or is_inline_handle(request.volume_id)


def is_inline_handle(handle: str) -> bool:
    return bool(_INLINE_HANDLE.fullmatch(handle))


@functools.lru_cache(maxsize=256)  # kubelet repeats every publish about once a minute.
def _parse(spec: _Spec, policy: Policy) -> Volume:
    if spec.inline and not policy.inline_volumes:
        raise VolumeError(
            "inline volumes are off; use a PV, or run the agent with --s3-inline-volumes"
        )
    attributes, strays = read_attributes(spec.attributes, inline=spec.inline)
    entries = [e for e in (*spec.mount_flags, *attributes.get("mountOptions", "").split("\n")) if e]
    own, option_warnings = parse_options(entries, policy, inline=spec.inline)
    swallowed = list(swallowed_by(dict(own).get("prefix") or ""))
    bucket, own = _bucket(attributes, own, strays, spec.handle)
    if spec.inline:
        _check_endpoint(dict(own).get("endpoint-url"), policy)
    of_secret, secret_warnings = secret_options(spec.secret_settings, dict(own), policy)
    staging = read_staging(attributes, policy.inline_staging_bytes if spec.inline else None)
    defaults = default_options(
        policy.default_options,
        dict(own + of_secret),
        {*switched_off(entries), *(NOT_FOR_STAGED if staging else ())},
        attributes,
        bucket=bucket,
        fs_group=spec.fs_group,
        inline=spec.inline,
    )
    options = own + of_secret + defaults
    given = dict(options)
    check_together(given)
    _check_addressing(bucket, given)
    max_cache = given.get("max-cache-size")
    resources, cache_warnings = read_resources(
        attributes,
        cache_option="cache" in given,
        max_cache_mib=None if max_cache is None else int(max_cache),
    )
    environment, proxy_warnings = _environment(attributes, given)
    proxy = default_proxy(policy, environment, declined=_declines_proxy(spec))
    environment |= proxy
    added = _added_to_key(of_secret + defaults, given, environment if proxy else {})
    authentication = _authentication(attributes, spec, anonymous="no-sign-request" in given)
    read_only = spec.read_only or "read-only" in given
    in_force = InForce(
        bucket,
        given | {"read-only": None} if read_only else given,
        authentication is Authentication.DRIVER and "authenticationSource" not in attributes,
    )
    refusals = [*stray_refusals(strays, spec.handle, in_force), *swallowed]
    warnings = [] if refusals else list(stray_warnings(strays, in_force, inline=spec.inline))
    warnings += option_warnings + secret_warnings
    passed_on = [option for option in options if option[0] not in _ACTED_ON_BY_AGENT]
    return Volume(
        key=_key(spec, attributes, own + added, read_only, authentication),
        bucket=bucket,
        read_only=read_only,
        options=tuple(sorted(with_ownership(passed_on, spec.fs_group), key=lambda o: o[0])),
        environment=tuple(environment.items()),
        resources=resources,
        authentication=authentication,
        sts_region=checked(attributes, "stsRegion", values.region),
        role_arn=_role(attributes, authentication),
        external_id=checked(attributes, "externalId", _EXTERNAL_ID),
        warnings=tuple(dict.fromkeys(warnings + cache_warnings + proxy_warnings)),
        refusal=". Also, ".join(list(dict.fromkeys(refusals))[:_MOST_REFUSALS]),
        from_defaults=(*sorted(dict(defaults)), *proxy),
        from_secret=tuple(sorted(dict(of_secret))),
        store_supports=checked(attributes, "storeSupports", declaration),
        staging_bytes=staging,
    )


def _key(
    spec: _Spec,
    attributes: Mapping[str, str],
    options: list[Option],
    read_only: bool,
    authentication: Authentication,
) -> str:
    """The volume's sharing key.

    It is made of what people wrote and no built-in default, so that releases agree on it.
    """
    parts = [spec.name, spec.handle, attributes, options, spec.fs_group, read_only, authentication]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _added_to_key(
    options: list[Option], given: Mapping[str, str | None], proxy: Mapping[str, str]
) -> list[Option]:
    """Those settings from a Secret or the cluster that belong in the volume's sharing key."""
    added = sorted(option for option in options if option[0] not in TUNING)
    endpoint = given.get("endpoint-url")
    if proxy and (not endpoint or proxy_for(endpoint, proxy)):
        address = proxy["HTTPS_PROXY"].rpartition("@")[2]  # A new password changes no route.
        added += [("HTTPS_PROXY", address), ("NO_PROXY", proxy.get("NO_PROXY", ""))]
    return added


def _declines_proxy(spec: _Spec) -> bool:
    """Whether the volume names its proxy at all, even as empty text."""
    return any(proper_name(name) == f"{PROXY_PREFIX}HTTPS_PROXY" for name, _ in spec.attributes)


def _bucket(
    attributes: Mapping[str, str], options: list[Option], strays: Attributes, handle: str
) -> tuple[str, list[Option]]:
    """The bucket, and the options with the prefix that an s3:// address holds."""
    if "bucketName" not in attributes:
        if address := address_in_handle(handle, strays):
            advice = f"for what volumeHandle names, set it to {address[:1024]!r}"
        elif near := values.likely("bucketName", (name for name, _ in strays), cutoff=0.6):
            advice = f"rename {values.shown(near)}"
        else:
            advice = "add it to volumeAttributes"
        raise VolumeError(f"attribute bucketName is missing; {advice}")
    typed = attributes["bucketName"]
    if re.match(r"[\w.-]{3,}/", typed):
        address = values.shown(f"s3://{typed.rstrip('/')}/")
        raise VolumeError(f"attribute bucketName holds a path; write {address}")
    if not typed.lower().startswith("s3://"):
        return checked(attributes, "bucketName", values.bucket), options
    name, _, prefix = typed[len("s3://") :].partition("/")
    bucket = checked({"bucketName": name}, "bucketName", values.bucket)
    if not prefix:
        return bucket, options
    if "prefix" in dict(options):
        raise VolumeError("a prefix is both in bucketName and a mount option; keep one")
    prefix = checked({"bucketName": prefix}, "bucketName", values.prefix)
    return bucket, [*options, ("prefix", prefix)]


def _check_addressing(bucket: str, given: Mapping[str, str | None]) -> None:
    for name in catalog.NOT_WITH_ARN:
        if name in given and bucket.startswith("arn:"):
            raise VolumeError(f"mount option {name} does not work with an ARN in bucketName")
    in_host = fits_host_name(bucket) and "force-path-style" not in given
    if in_host and "_" in (given.get("region") or ""):
        raise VolumeError("mount option region: a name with '_' needs force-path-style too")


def _check_endpoint(endpoint: str | None, policy: Policy) -> None:
    """Refuse an inline volume's endpoint unless the operator allows it.

    Daemons use the node's network, so an endpoint is a way around NetworkPolicy.
    """
    allowed = {*policy.inline_endpoints, dict(policy.default_options).get("endpoint-url") or ""}
    if endpoint and not any(values.same_endpoint(endpoint, ok) for ok in allowed):
        raise VolumeError(
            f"inline volumes may not use endpoint {values.shown(endpoint)}; use a PV, or ask "
            "the operator to allow it with --s3-inline-endpoint"
        )


def _environment(
    attributes: Mapping[str, str], given: Mapping[str, str | None]
) -> tuple[dict[str, str], list[str]]:
    environment = {
        name.removeprefix(PROXY_PREFIX): checked(attributes, name, values.text)
        for name in attributes
        if name.startswith(PROXY_PREFIX)
    }
    if attempts := given.get("aws-max-attempts"):
        environment["AWS_MAX_ATTEMPTS"] = attempts
    warnings = []
    if "@" in environment.get("HTTPS_PROXY", ""):
        warnings.append(
            f"attribute {PROXY_PREFIX}HTTPS_PROXY holds a password, which anyone who can read "
            "the PV or the agent's records on the node can see"
        )
    return environment, warnings


def _role(attributes: Mapping[str, str], authentication: Authentication) -> str:
    role = checked(attributes, "roleArn", _ROLE_ARN)
    if "externalId" in attributes and not role:
        raise VolumeError("attribute externalId needs roleArn; add it, or remove externalId")
    if role and authentication is Authentication.ANONYMOUS:
        raise VolumeError(
            "attribute roleArn needs an identity to assume the role from; remove it, or the "
            "mount option no-sign-request"
        )
    return role


def _authentication(
    attributes: Mapping[str, str], spec: _Spec, *, anonymous: bool
) -> Authentication:
    """Which kind of identity the volume gets.

    A volume gets the driver's identity only if nothing about it suggests another.
    """
    asked = checked(attributes, "authenticationSource", values.one_of("driver", "pod", "secret"))
    if spec.inline and asked == "driver":
        raise VolumeError(
            "inline volumes never get the driver's identity; set authenticationSource: pod, or "
            "name a Secret in nodePublishSecretRef"
        )
    if anonymous:
        return Authentication.ANONYMOUS
    if asked in ("driver", "pod") and spec.secret_keys - {CA_KEY}:
        raise VolumeError(
            f"authenticationSource is {asked}, but nodePublishSecretRef names a Secret with more "
            f"than {CA_KEY} in it; remove one of the two"
        )
    if asked == "secret" and not spec.secret_keys:
        raise VolumeError(
            "authenticationSource is secret, but nodePublishSecretRef names no Secret, or an "
            "empty one; name one with key_id and access_key"
        )
    if asked:
        return Authentication(asked)
    if spec.secret_keys:
        return Authentication.SECRET
    return Authentication.POD if spec.inline else Authentication.DRIVER

"""The endpoint and the region that a Secret made for another S3 driver may hold.

A tenant writes the Secret and daemons use the node's network, so its endpoint counts only if the
operator has allowed it. Messages name a Secret's keys, and never their values.
"""

from collections.abc import Mapping

from agent.s3.model import Policy, VolumeError
from agent.s3.volume import values
from agent.s3.volume.types import Option

_ENDPOINT = "endpoint-url"
_OPTIONS = {
    owner + name: option
    for owner in ("", "s3", "aws", "awss3")
    for option, names in (
        (_ENDPOINT, ("endpoint", "endpoints", "endpointurl", "endpointurls3")),
        ("region", ("region", "defaultregion")),
    )
    for name in names
}
_LONGEST_VALUE = 2048


def is_setting(key: str) -> bool:
    return values.folded(key) in _OPTIONS


def settings_in(secret: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """The Secret's entries that say where its store is."""
    found = ((key, secret[key].strip()) for key in sorted(secret) if is_setting(key))
    return tuple((key, value[:_LONGEST_VALUE]) for key, value in found if value)


def secret_options(
    settings: tuple[tuple[str, str], ...], own: Mapping[str, str | None], policy: Policy
) -> tuple[list[Option], list[str]]:
    """The options that the Secret adds to the volume's `own`, and a warning for any it cannot."""
    taken: dict[str, str | None] = {}
    warnings = []
    for key, value in settings:
        option, what = _OPTIONS[values.folded(key)], f"{values.shown(key)} in the volume's Secret"
        if option in own or option in taken:
            if not _agree(option, value, own.get(option) or taken.get(option) or ""):
                rival = f"mount option {option}" if option in own else "another of its keys"
                warnings.append(f"{what} is ignored, as {rival} says otherwise")
        elif option == "region":
            taken[option] = _region(value, what)
        elif allowed := _allowed(value, policy):
            taken[option] = allowed
        elif values.names_aws(value) and _ENDPOINT not in dict(policy.default_options):
            warnings.append(f"{what} is ignored: the volume uses AWS's endpoint for its region")
        else:
            raise VolumeError(
                f"{what} names an endpoint that Secrets may not use; put endpoint-url in the PV's "
                "mountOptions, or ask the operator to allow it with --s3-secret-endpoint"
            )
    return list(taken.items()), warnings


def _agree(option: str, value: str, other: str) -> bool:
    return values.names_endpoint(value, other) if option == _ENDPOINT else value == other


def _allowed(endpoint: str, policy: Policy) -> str:
    """The endpoint as the operator wrote it, so that nothing of the tenant's text is used."""
    default = dict(policy.default_options).get(_ENDPOINT)
    named = sorted(policy.secret_endpoints | policy.inline_endpoints, reverse=True)  # https first.
    return next((ok for ok in (default, *named) if ok and _agree(_ENDPOINT, endpoint, ok)), "")


def _region(value: str, what: str) -> str:
    try:
        return values.region(value)
    except ValueError:
        raise VolumeError(f"{what} is not a region, like us-east-1") from None

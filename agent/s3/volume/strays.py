"""Judges a volume's stray attributes: those that this driver does not act on.

Most are harmless, and get a warning. One that would narrow the volume under another driver, as a
folder or a read-only flag does, has the volume refused until a mount option says the same. It is
never acted on, because a prefix or an endpoint would move the files of a volume that is in use.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from agent.s3.volume import catalog, values
from agent.s3.volume.attributes import KNOWN

Attributes = Sequence[tuple[str, str]]

_OPTIONS = {values.folded(name): name for name in catalog.RULES if name != "cache"}
# Other drivers' names for an option, as patterns for a folded name. The first that matches counts.
_SYNONYMS = {
    "prefix": r"^(?!.*(cache|te?mp|^log|config|cert|^ca|cred|token|secret|socket|^mount|staging))"
    r".*(prefix|directory|dir|folder|path|root|share)(name)?$",
    "read-only": r"readonly|^ro$",
    "endpoint-url": r"^(?!.*(sts|iam|otlp)).*endpoint(url)?$|^(s3)?(url|host|server)$",
    "sse-kms-key-id": r"kms.*(key|id|arn)",
    "sse": r"encrypt",
    "no-sign-request": r"^anonymous$",
}
_OFTEN_MISSPELT = ("prefix", "readonly", "subpath", "endpoint")
_WITH_BUCKET = re.compile(r"remote|^(bucket|source|location)$")
_LIST = re.compile(r"(options|opts|flags|args)$")
_WRITABLE = re.compile(r"^(is|allow)?(write?able|readwrite|rw|writes?)$")
_ACCESS = re.compile(r"^(access|accessmodes?|mode|permissions?)$")
_OFF = ("", "false", "no", "off", "0", "none")
_OF_CSI_S3 = {"mounter", "options", "capacity"}
_HARM = {
    "prefix": "pods would see files outside that folder",
    "read-only": "the volume would be writable",
    "endpoint-url": "its requests would go to another store",
    "sse": "files would not be encrypted as it asks",
    "sse-kms-key-id": "files would not be encrypted with that key",
    "expected-bucket-owner": "the bucket's owner would not be checked",
    "no-sign-request": "the volume would have an identity",
}
_RIGHTS = ("allow-delete", "allow-overwrite")


@dataclass(frozen=True)
class InForce:
    """What a volume gets, whatever its stray attributes say."""

    bucket: str
    options: Mapping[str, str | None]
    """With the cluster's defaults, and with read-only however it was asked for."""
    has_drivers_identity_unasked: bool


def option_for(attribute: str) -> str:
    """The mount option that does what the attribute's name asks for, or nothing."""
    name = values.folded(attribute)
    if name in _OPTIONS:
        return _OPTIONS[name]
    name = values.likely(name, _OFTEN_MISSPELT, cutoff=0.85) or name
    return next((option for option, known in _SYNONYMS.items() if re.search(known, name)), "")


def address_in_handle(handle: str, strays: Attributes) -> str:
    """The s3:// address that a PV of csi-s3 has as its handle, BUCKET/FOLDER. Else nothing."""
    is_of_csi_s3 = any(values.folded(name) in _OF_CSI_S3 for name, _ in strays)
    is_path = re.match(r"[\w.-]{3,}/.", handle)
    return f"s3://{handle.rstrip('/')}/" if is_of_csi_s3 and is_path else ""


def stray_refusals(strays: Attributes, handle: str, volume: InForce) -> Iterator[str]:
    """Why no new pod may have the volume, each time with the cure."""
    address = address_in_handle(handle, strays)
    if address.startswith(f"s3://{volume.bucket}/") and (harm := _harm("prefix", address, volume)):
        yield f"volumeHandle names a folder, which this driver does not act on, so {harm}"
    for typed, value in strays:
        is_list = _LIST.search(values.folded(typed))
        for name, setting in _listed(value) if is_list else [(typed, value)]:
            if harm := _harm(name, setting, volume):
                yield (
                    f"attribute {values.shown(typed)} is not acted on, so {harm}. If the volume is "
                    "right as it is, make it again without the attribute"
                )


def stray_warnings(strays: Attributes, volume: InForce, *, inline: bool) -> Iterator[str]:
    """A warning for each stray attribute, for a volume that none of them has refused."""
    for typed, value in strays:
        attribute, option = f"attribute {values.shown(typed)}", option_for(typed)
        if _LIST.search(values.folded(typed)):
            yield f"{attribute} is ignored; use {'mountOptions' if inline else 'spec.mountOptions'}"
        elif option in volume.options:
            yield f"{attribute} is ignored, as the volume has {option} already; remove it"
        elif option in _HARM or (option and value.lower() in _OFF):
            yield f"{attribute} is ignored; remove it"
        elif option:
            yield f"{attribute} is ignored; put {option} in mountOptions"
        else:
            meant = values.likely(typed, KNOWN)
            advice = f"; did you mean {meant}?" if meant else ""
            yield f"{attribute} is not known and is ignored{advice}"


def _listed(text: str) -> Iterator[tuple[str, str]]:
    """The names and values in any driver's list of options, like `--prefix a/ -o ro,uid=1`."""
    for word, following in pairwise([*re.findall(r"[^\s,\"'\[\]]+", text), ""]):
        name, equals, value = word.lstrip("-").partition("=")
        if re.fullmatch(r"[\w-]+", name):
            rule = catalog.RULES.get(option_for(name))
            takes_next = rule and rule.check and following[:1] not in ("", "-")
            yield name, value if equals else following if takes_next else "true"


def _harm(name: str, value: str, volume: InForce) -> str:
    """What ignoring a setting would do, and the cure. Empty if it would do no harm."""
    option, is_off = option_for(name), value.lower() in _OFF
    folded = values.folded(name)
    path = value.removeprefix("s3://")
    # In `prefix: data`, a folder may only happen to have the name of the bucket.
    has_bucket = path != value or _WITH_BUCKET.search(folded)
    if has_bucket and f"{path}/".startswith(f"{volume.bucket}/"):
        option, value = "prefix", path.removeprefix(volume.bucket)
    elif _WRITABLE.match(folded):
        option, is_off = "read-only", not value or not is_off
    elif _ACCESS.match(folded):
        option, is_off = "read-only", not re.match(r"(ro|r|read)$|readonly", values.folded(value))

    if option in _RIGHTS and value and is_off and option in volume.options:
        return f"pods would have {option}; put '{option}=false' in mountOptions"
    is_set = value.lower() not in ("true", "false") if option == "prefix" else not is_off
    if option in _HARM and is_set and (entry := _lacks(option, value, volume)):
        return f"{_HARM[option]}; put {entry!r} in mountOptions"
    names_keys = is_set and not option and values.is_about_keys(name)
    if names_keys and volume.has_drivers_identity_unasked:
        return (
            "the volume would have the driver's identity; name a Secret in nodePublishSecretRef, "
            "or set authenticationSource"
        )
    return ""


def _lacks(option: str, value: str, volume: InForce) -> str:
    """The entry of mountOptions that would do what the setting asks, unless the volume does so."""
    present, check = volume.options.get(option) or "", catalog.RULES[option].check
    if not check:
        return "" if option in volume.options else option
    if option == "prefix":
        value = "".join(f"{name}/" for name in value.split("/") if name not in ("", "."))
        is_met = f"/{value}" in f"/{present}"
    elif option == "endpoint-url":
        is_met = values.names_endpoint(value, present) if present else values.names_aws(value)
        value = value if "://" in value else f"https://{value}"
    else:
        is_met = bool(present) and value.lower() in (present.lower(), "true")
    try:
        return "" if is_met else f"{option}={check(value)}"
    except ValueError:  # Such a value is not repeated, as a URL may hold a password.
        return "" if present and option.startswith("sse") else f"{option}=VALUE"

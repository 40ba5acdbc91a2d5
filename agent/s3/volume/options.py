"""Mount options, from the spellings that people type to checked names and values."""

import re
from collections.abc import Iterator, Mapping, Sequence

from agent.base.units import MIB, format_bytes
from agent.s3.model import Policy, VolumeError
from agent.s3.volume import catalog, values
from agent.s3.volume.catalog import Audience, Rule
from agent.s3.volume.types import Option

MOST_OPTIONS = 100
LONGEST_ENTRY = 4096

_NAME = re.compile(r"([^\s=,]*)\s*(=?)\s*")
_SWITCH = {"": True, "true": True, "false": False}


def parse_options(
    entries: Sequence[str], policy: Policy, *, inline: bool
) -> tuple[list[Option], list[str]]:
    """The options in sorted order, each once, and warnings about those that were ignored."""
    if len(entries) > MOST_OPTIONS or any(len(entry) > LONGEST_ENTRY for entry in entries):
        raise VolumeError(
            f"mountOptions is too long: the limit is {MOST_OPTIONS} entries of "
            f"{LONGEST_ENTRY} characters"
        )
    found: dict[str, list[str | None]] = {}
    warnings = []
    for entry in entries:
        for name, typed in _split(entry):
            if name in catalog.IGNORED:
                warnings.append(f"mount option {name} is ignored: {catalog.IGNORED[name]}")
            elif name not in catalog.DROPPED:
                rule = _rule(name, typed, policy, inline=inline)
                if rule.check is not None:
                    _add(found, name, _checked(name, typed, rule.check))
                elif _is_on(name, typed):
                    _add(found, name, None)
    first = {name: given[0] for name, given in found.items()}
    check_together(first, policy.default_options)
    return [(name, value) for name in sorted(found) for value in found[name]], warnings


def switched_off(entries: Sequence[str]) -> set[str]:
    """The switches that are given as `NAME=false`. `rw` says that of read-only."""
    pairs = [pair for entry in entries for pair in _split(entry)]
    off = {name for name, typed in pairs if typed.lower() == "false"}
    return off | {"read-only" for name, _ in pairs if name == "rw"}


def typed_values(option: str, entries: Sequence[str]) -> list[str]:
    """Each value of an option, unchecked, even beside options that would be refused."""
    return [typed for entry in entries for name, typed in _split(entry) if name == option]


def _split(entry: str) -> Iterator[tuple[str, str]]:
    """The names and values in one entry, such as `--region x` or `uid=1000,gid=2000`."""
    rest = entry.strip()
    while rest:
        head = _NAME.match(rest)
        assert head is not None
        name, rest = _canonical(head[1]), rest[head.end() :]
        if name == "prefix":  # Its commas are part of it, or a folder's name could add an option.
            value, rest = rest, ""
        else:
            value, _, rest = rest.partition(",")
        if name or value or head[2]:
            yield name, value.strip()
        rest = rest.strip()


def swallowed_by(prefix: str) -> Iterator[str]:
    """A refusal for each option that was typed into the value of the option `prefix`."""
    for part in prefix.split(",")[1:]:
        name = _canonical(re.split(r"[\s=/]", part.strip())[0])
        if name in catalog.RULES:
            yield (
                f"mount option {name} is read as part of the prefix; give each option an entry of "
                "its own. If the folder really has that name, write it in bucketName, like "
                "s3://BUCKET/FOLDER/"
            )


def _canonical(typed: str) -> str:
    name = typed.lower().replace("_", "-").removeprefix("--")
    if name.startswith("-") and name[1:] in catalog.RULES:
        name = name[1:]
    return catalog.ALIASES.get(name, name)


def _rule(name: str, typed: str, policy: Policy, *, inline: bool) -> Rule:
    if name in catalog.REFUSED:
        raise VolumeError(f"mount option {name} is refused: {catalog.REFUSED[name]}")
    rule = catalog.RULES.get(name)
    if rule is None and name in policy.extra_options:
        rule = Rule(values.text if typed else None, Audience.OPT_IN)
    if rule is None:
        raise VolumeError(_unknown(name, policy))
    if inline and rule.audience is not Audience.ANYONE:
        raise VolumeError(f"mount option {name} is not allowed in an inline volume; use a PV")
    if rule.audience is Audience.OPT_IN and name not in policy.extra_options:
        raise VolumeError(
            f"mount option {name} is not allowed until the agent runs with --s3-allow-option {name}"
        )
    return rule


def _unknown(name: str, policy: Policy) -> str:
    """The error for an unknown option.

    It leaves out the value, which could be a key typed in the wrong place.
    """
    meant = values.likely(name, [*catalog.RULES, *policy.extra_options])
    if values.is_about_keys(name) and not (meant and "kms" in name):
        return (  # The name is left out too, since it can be the key.
            "mountOptions holds keys, which whoever can read the volume can see; put them in a "
            "Secret as key_id and access_key, and name that in nodePublishSecretRef"
        )
    if meant:
        advice = f"did you mean {meant}?"
    elif name.startswith("-") or not name:
        advice = "write options by their long names, like allow-delete or region=us-east-1"
    else:
        advice = "if mount-s3 has it, the operator can allow it with --s3-allow-option"
    return f"mount option {values.shown(name)} is not known; {advice}"


def _checked(name: str, typed: str, check: values.Check) -> str:
    if not typed:
        raise VolumeError(f"mount option {name} needs a value; write it like {name}=VALUE")
    try:
        return check(typed)
    except ValueError as error:
        several = name != "prefix" and len(typed.split()) > 1
        advice = "; give each option an entry of its own" if several else ""
        raise VolumeError(f"mount option {name}: {error}{advice}") from None


def _is_on(name: str, typed: str) -> bool:
    if typed.lower() not in _SWITCH:
        raise VolumeError(
            f"mount option {name} takes no value; give each option an entry of its own"
        )
    return _SWITCH[typed.lower()]


def _add(found: dict[str, list[str | None]], name: str, value: str | None) -> None:
    given = found.setdefault(name, [])
    if value in given:
        return
    if given and name not in catalog.REPEATABLE:
        raise VolumeError(
            f"mount option {name} is given twice, as {values.shown(given[0] or '')} and "
            f"{values.shown(value or '')}; keep one"
        )
    given.append(value)


def _check_read_part(found: Mapping[str, str | None]) -> None:
    """Refuse a part size that does not fit in the memory target.

    mount-s3 keeps some of its target for itself, and one part has to fit in the rest.
    """
    target = int(found.get("memory-target") or 0) * MIB
    room = target - max(128 * MIB, target // 8)
    for name in ("part-size", "read-part-size"):
        if target and int(found.get(name) or 0) > room:
            raise VolumeError(
                f"mount option {name} is more than the {format_bytes(room)} that memory-target "
                "leaves for data; lower the one or raise the other"
            )


def check_together(found: Mapping[str, str | None], defaults: Sequence[Option] = ()) -> None:
    """Raises VolumeError if options conflict, or one needs another that no default provides."""
    for one, other in catalog.CONFLICTS:
        if one in found and other in found:
            raise VolumeError(f"mount options {one} and {other} conflict; keep one")
    for option, needed in catalog.NEEDS:
        if option in found and needed not in found and needed not in dict(defaults):
            raise VolumeError(f"mount option {option} needs {needed} too")
    if "sse-kms-key-id" in found and found.get("sse") == "AES256":
        raise VolumeError("mount option sse-kms-key-id needs sse=aws:kms or sse=aws:kms:dsse")
    _check_read_part(found)

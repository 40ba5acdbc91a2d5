"""Warnings for attributes that other drivers act on, and that here have to be mount options.

Such a volume still mounts, so the warning says what the pod gets in place of what was asked.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from agent.s3.volume import catalog, values

_FOLDERS = frozenset(
    qualifier + noun
    for qualifier in ("", "sub", "base", "root", "key", "bucket", "object", "path", "s3", "only")
    for noun in ("prefix", "directory", "dir", "folder", "path")
)
_OPTIONS = {
    **{values.folded(name): name for name in catalog.RULES if name != "cache"},
    **dict.fromkeys(_FOLDERS, "prefix"),
    "ro": "read-only",
    "endpoint": "endpoint-url",
    "url": "endpoint-url",
}
_LISTS = ("mountoptions", "options")
_OFF = ("", "false", "no", "off", "0")
_HARM = {"prefix": "the whole bucket is exposed", "read-only": "the volume is writable"}


def is_stray(attribute: str) -> bool:
    return values.folded(attribute) in (*_OPTIONS, *_LISTS)


def option_for(attribute: str) -> str:
    """The mount option that does what the attribute's name asks for, or nothing."""
    return _OPTIONS.get(values.folded(attribute), "")


def stray_warnings(
    attributes: Iterable[tuple[str, str]], in_force: Collection[str], *, inline: bool
) -> Iterator[str]:
    """A warning for each attribute that has to be a mount option here.

    `in_force` names the volume's options, with read-only however it was asked for.
    """
    for typed, value in attributes:
        name, value = values.folded(typed), value.strip()
        ignored = f"attribute {values.shown(typed)} is ignored"
        if name in _OPTIONS:
            yield ignored + _instead(_OPTIONS[name], value, in_force)
        elif name in _LISTS and not (inline and name == "mountoptions"):
            listed = {_OPTIONS.get(values.folded(word)) for word in re.split(r"[\s,=]", value)}
            harm = _so(option for option in _HARM if option in listed and option not in in_force)
            yield f"{ignored}{harm}; use {'mountOptions' if inline else 'spec.mountOptions'}"


def _instead(option: str, value: str, in_force: Collection[str]) -> str:
    if option in in_force:
        return f", as the volume has {option} already; remove the attribute"
    is_switch = catalog.RULES[option].check is None
    if not value.strip("/") or (is_switch and value.lower() in _OFF):
        return "; remove it"
    entry = values.shown(f"prefix={value.strip('/')}/") if option == "prefix" else option
    return f"{_so([option])}; put {entry} in mountOptions"


def _so(lost: Iterable[str]) -> str:
    harm = " and ".join(_HARM[option] for option in lost if option in _HARM)
    return harm and f", so {harm}"

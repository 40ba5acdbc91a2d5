"""Settings are dataclass fields. The command line and the reference page are built from them."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

ENV_PREFIX = "CSI_NODE_AGENT_"

Group = TypeVar("Group")


class SettingError(Exception):
    """One line that names the setting."""


@dataclass(frozen=True)
class Option:
    flag: str
    help: str
    parse: Callable[[str], Any]
    """Raises ValueError with the reason. `bool` makes a --flag/--no-flag pair."""
    default: str | bool | None
    """As a user would type it."""
    metavar: str
    repeatable: bool
    other_env: tuple[str, ...]

    @property
    def env(self) -> str:
        return ENV_PREFIX + self.flag.removeprefix("--").replace("-", "_").upper()


def option(
    flag: str,
    help: str,
    parse: Callable[[str], Any] = str,
    default: str | bool | None = None,
    *,
    metavar: str = "TEXT",
    repeatable: bool = False,
    other_env: tuple[str, ...] = (),
    optional: bool = False,
) -> Any:
    """A field whose value is the parsed text, None without a default, or a tuple if repeatable.

    Code that builds the group itself may leave out an `optional` field, which is then unset.
    """
    metadata = {"option": Option(flag, help, parse, default, metavar, repeatable, other_env)}
    if optional:
        return field(default=() if repeatable else None, kw_only=True, metadata=metadata)
    return field(metadata=metadata)


def same_option(group: type[Any], name: str) -> Any:
    """A field that is another group's setting, for a command that needs only part of that group."""
    return field(metadata={"option": options_of(group)[name]})


def options_of(group: type[Any]) -> dict[str, Option]:
    return {entry.name: entry.metadata["option"] for entry in fields(group)}


def defaults_of(group: type[Group]) -> Group:
    """The group with each setting at its default. Every one must have a default to parse."""
    settings = options_of(group).items()
    return group(**{name: entry.parse(str(entry.default)) for name, entry in settings})

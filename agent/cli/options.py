"""Turns groups of settings into flags, and flags back into groups."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import click

from agent.settings.option import Option, SettingError, options_of

_Command = Callable[..., None]


def with_settings(**groups: type[Any]) -> Callable[[_Command], _Command]:
    """Adds each group's flags, and passes the parsed group under its keyword."""

    def decorate(function: _Command) -> _Command:
        @functools.wraps(function)
        def command(**given: Any) -> None:
            for keyword, group in groups.items():
                given[keyword] = group(
                    **{
                        name: _value(option, given.pop(f"{keyword}__{name}"))
                        for name, option in options_of(group).items()
                    }
                )
            function(**given)

        for keyword, group in reversed(groups.items()):
            for name, option in reversed(options_of(group).items()):
                _flag(f"{keyword}__{name}", option)(command)
        return command

    return decorate


def _flag(name: str, option: Option) -> Callable[[_Command], _Command]:
    if option.parse is bool:
        pair = f"{option.flag}/--no-{option.flag.removeprefix('--')}"
        state = "on" if option.default else "off"
        return click.option(pair, name, default=None, help=f"{option.help} Default: {state}.")
    note = " Repeatable." if option.repeatable else ""
    note += f" Default: {option.default}." if option.default else ""
    return click.option(
        option.flag,
        name,
        multiple=option.repeatable,
        metavar=option.metavar,
        help=option.help + note,
    )


def _value(option: Option, given: Any) -> Any:
    """One setting's parsed value.

    The flag wins over its environment twin, and an empty value is no value.
    """
    origin = option.flag
    if given in (None, ()):
        for variable in (option.env, *option.other_env):
            if text := os.environ.get(variable, "").strip():
                origin = f"{option.flag} (from {variable})"
                given = re.split(r"[,\s]+", text) if option.repeatable else text
                break
    try:
        if option.repeatable:
            return tuple(option.parse(text.strip()) for text in given if text.strip())
        if option.parse is bool:
            return option.default if given is None else click.BOOL.convert(given, None, None)
        typed = (given or "").strip() or option.default
        return None if typed is None else option.parse(str(typed))
    except (ValueError, click.BadParameter) as error:
        raise SettingError(f"{origin}: {error}") from error

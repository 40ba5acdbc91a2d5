"""docs/reference/settings.md, written from the command line so that it cannot fall behind."""

import inspect
import re
from collections.abc import Iterable
from typing import get_type_hints

import click

from agent.cli import cli
from agent.settings import Settings
from agent.settings.option import ENV_PREFIX, Option, options_of

_TITLES = {
    "node": "The node",
    "gate": "The gate",
    "s3": "The S3 driver",
    "volumes": "What S3 volumes may ask for",
    "daemons": "Crashes and replacements",
    "drain": "Stuck volumes and repair",
    "process": "The process",
    "control": "The control socket",
}
_INTRODUCTION = f"""<!-- Written by `hack/update settings`. Edit agent/settings/ or agent/cli/. -->
# Commands and settings

The [chart's values](values.md) set the common flags, and `extraArgs` sets the rest.

- Each setting has an environment twin: `--taint-key` is `{ENV_PREFIX}TAINT_KEY`. The flag wins.
  Separate repeated values with commas, and write a switch as `true` or `false`.
- Durations are written like `30s` or `1h30m`, and sizes like `512Mi` or `2Gi`.
- A bad setting prints one line that names it, and exits with 2.
- `csi-node-agent --version` prints the version.
"""


def settings_page() -> str:
    groups = {
        _TITLES[name]: list(options_of(group).values())
        for name, group in get_type_hints(Settings).items()
    }
    context = click.Context(cli, info_name="csi-node-agent")
    parts = [_INTRODUCTION, "## Commands\n"]
    parts += [_command(context, name, groups) for name in cli.list_commands(context)]
    parts.append("## Settings\n")
    for title, options in groups.items():
        parts += [f"### {title}\n", _table(("Flag", "Default", "Meaning"), map(_row, options))]
    return "\n".join(parts)


def _command(parent: click.Context, name: str, groups: dict[str, list[Option]]) -> str:
    command = cli.get_command(parent, name)
    context = click.Context(command, parent, info_name=name)
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    parts = [f"### {name}\n", f"    {usage}\n", inspect.cleandoc(command.help) + "\n"]
    flags = {each.opts[0]: each for each in command.params if isinstance(each, click.Option)}
    links = []
    for title, options in groups.items():
        if all(option.flag in flags for option in options):
            links.append(f"[{title[0].lower()}{title[1:]}](#{title.lower().replace(' ', '-')})")
            for option in options:
                del flags[option.flag]
    if flags:
        records = (flag.get_help_record(context) for flag in flags.values())
        parts.append(_table(("Flag", "Meaning"), ((f"`{a}`", _code(b)) for a, b in records)))
    if len(links) == len(groups):
        links = ["all of them"]
    return "\n".join([*parts, *([f"Settings: {', '.join(links)}.\n"] if links else [])])


def _row(option: Option) -> tuple[str, str, str]:
    meaning, _, derived = option.help.partition(" Default: ")
    if option.parse is bool:
        flag = f"`{option.flag}`, `--no-{option.flag.removeprefix('--')}`"
        default = "on" if option.default else "off"
    else:
        flag = f"`{option.flag} {option.metavar}`"
        default = f"`{option.default}`" if option.default else derived.removesuffix(".")
    meaning += " Repeatable." if option.repeatable else ""
    meaning += "".join(f" Also read from `{name}`." for name in option.other_env)
    return flag, default, _code(meaning)


def _code(text: str) -> str:
    return re.sub(r"(?<![`\w-])--[a-z0-9-]+", r"`\g<0>`", text)


def _table(headers: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [headers, ("---",) * len(headers), *rows]
    return "".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines
    )

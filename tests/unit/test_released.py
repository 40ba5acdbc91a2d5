"""The names that a release's manual shows keep working."""

import json
import re
import sys

import pytest

from hack.lab import released
from hack.lab.process import run
from hack.paths import REPO

LIST_FLAGS = """
import json
from agent.cli import cli

commands = {name: cli.get_command(None, name) for name in cli.list_commands(None)}
print(json.dumps([
    f"{name} {flag} required={param.required} repeatable={param.multiple or param.nargs < 0}"
    for name, command in commands.items()
    for param in command.params
    for flag in param.opts + param.secondary_opts
]))
"""


@pytest.mark.parametrize("release", released.RELEASES)
def test_every_released_command_and_flag_is_still_there(release):
    old, new = (
        set(json.loads(run([sys.executable, "-c", LIST_FLAGS], cwd=root).stdout))
        for root in (released.source(release), REPO)
    )
    assert old
    assert old - new == set()


def names_in(page):
    """The reasons that head its sections, and the names in the first column of its tables."""
    cells = " ".join(re.findall(r"(?m)^\| (.*?) \|", page))
    return {*re.findall(r"(?m)^### (\w+)$", page), *re.findall(r"`([^` ]+)[^`]*`", cells)}


@pytest.mark.parametrize("page", ["metrics", "options", "output", "reasons", "settings", "values"])
def test_every_name_in_the_last_releases_reference_is_still_there(page):
    path = f"docs/reference/{page}.md"
    old, today = names_in(released.text_of(path)), (REPO / path).read_text()
    assert old
    assert {name for name in old if name not in today} == set()

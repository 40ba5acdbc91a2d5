"""Command lines that were written for a release keep working."""

import json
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

"""Code and command lines that were written for the last release keep working."""

import json
import sys

import pytest

from hack.lab import released
from hack.lab.process import run
from hack.paths import REPO
from tests.support.interface import Package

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


def test_every_released_name_and_argument_is_still_there():
    assert list(Package(REPO).breaks(Package(released.source()))) == []


def test_every_released_command_and_flag_is_still_there():
    old, new = (
        set(json.loads(run([sys.executable, "-c", LIST_FLAGS], cwd=root).stdout))
        for root in (released.source(), REPO)
    )
    assert old
    assert old - new == set()


@pytest.mark.parametrize(
    ("old", "new", "want"),
    [
        ("A = 1", "", ["A is gone"]),
        ("def f(a): ...", "def f(a, b=1): ...", []),
        ("def f(a): ...", "def f(a, *, b): ...", ["f now requires b"]),
        ("def f(*, a=1): ...", "def f(): ...", ["f lost the argument a"]),
        ("class C:\n def f(self): ...", "class C:\n f = 1", ["C.f is another kind of thing"]),
        (
            "@dataclass\nclass C:\n a: int = 0",
            "@dataclass\nclass C:\n b: int = 0\n a: int = 0",
            ["C.__init__ takes ['b', 'a'], not ['a']"],
        ),
    ],
)
def test_the_comparison_finds_a_break(tmp_path, old, new, want):
    for name, source in (("old", old), ("new", new)):
        (tmp_path / name / "agent").mkdir(parents=True)
        (tmp_path / name / "agent/__init__.py").write_text(source)
    found = Package(tmp_path / "new").breaks(Package(tmp_path / "old"))
    assert [line.removeprefix("agent.") for line in found] == want

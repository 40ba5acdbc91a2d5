"""Code and command lines that were written for a release keep working."""

import json
import re
import sys

import pytest

from hack.lab import released
from hack.lab.process import run
from hack.paths import REPO
from tests.support.interface import Imported, Package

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
def test_every_released_name_imports_from_its_old_path_and_takes_its_arguments(release):
    assert list(Imported(REPO).breaks(Package(released.source(release)))) == []


def test_no_code_of_ours_uses_an_old_path():
    old = Package(released.source()).modules.keys() - Package(REPO).modules.keys()
    assert old
    for folder in ("agent", "hack", "tests"):
        for file in (REPO / folder).rglob("*.py"):
            used = set(re.findall(r"from (agent[\w.]*) import", file.read_text()))
            assert not used & old, file


@pytest.mark.parametrize("release", released.RELEASES)
def test_every_released_command_and_flag_is_still_there(release):
    old, new = (
        set(json.loads(run([sys.executable, "-c", LIST_FLAGS], cwd=root).stdout))
        for root in (released.source(release), REPO)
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

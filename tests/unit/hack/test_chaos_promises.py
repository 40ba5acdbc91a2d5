"""The judge of a staged volume's bucket passes what a disk holds, and finds each kind of damage."""

import itertools
import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest

from hack.faults.promises import SEEDS, Promises
from hack.lab import savers


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A disk's files after each of three rounds of the programs, and the steps that succeeded."""
    top, states, steps = tmp_path_factory.mktemp("volume"), [], []
    for key, body in SEEDS.items():
        (top / key.partition("/")[0]).mkdir()
        if not key.endswith("/"):
            (top / key).write_bytes(body)
    with pytest.MonkeyPatch.context() as patch:
        clock = Mock(time_ns=itertools.count(10**18, 10**6).__next__, time=float)
        clock.monotonic = itertools.count().__next__
        patch.setattr(savers, "time", clock)
        patch.setattr(savers, "_tell", lambda what, number: steps.append(f"{what}/{number}"))
        programs = savers.Savers(top)
        for _ in range(3):
            for kind in (*savers.SAVERS, *savers.SAVERS_ELSEWHERE):
                with contextmanager(getattr(programs, kind))() as call:
                    assert call()
            files = filter(Path.is_file, top.rglob("*"))
            states.append({str(file.relative_to(top)): file.read_bytes() for file in files})
    return states, steps


def verdict(states, steps):
    promises = Promises()
    for state in states[:-1]:
        promises.look(state, "noon")
    return promises.verdict(states[-1], steps, late=())


def test_what_a_disk_holds_passes(history):
    assert verdict(*history) == []


def half(body):
    return body[: len(body) // 2]


@pytest.mark.parametrize(
    ("keys", "damage", "problem"),
    [
        ("checkpoints/", None, "checkpoints has no whole version"),
        (r"jobs/\d+/\d+", None, "jobs has a marker without its parts"),
        (r"jobs/\d+/\d+", half, "half of a file was stored"),
        ("renamed/state", None, "renamed has no whole version"),
        ("overwritten/state", half, "overwritten has no whole version"),
        ("overwritten/state", lambda _: savers.version(1), "overwritten went back"),
        ("log/", None, "log lacks records that it had"),
        ("shared-log/", lambda body: body[:-1], "shared-log has a torn record"),
        ("shared-log/", lambda body: body * 2, "shared-log has a record twice"),
        ("journal/db", half, "journal has no whole version"),
        ("wal/db", None, "wal went back"),
    ],
)
def test_damage_is_found_even_if_it_is_mended_later(history, keys, damage, problem):
    (first, second, last), steps = history
    damaged = {key: body for key, body in second.items() if not re.match(keys, key)}
    if damage:
        damaged |= {key: damage(body) for key, body in second.items() if key not in damaged}
    assert any(line.startswith(problem) for line in verdict([first, damaged, last], steps))


def test_a_step_that_never_arrives_is_found_in_every_folder(history):
    states, steps = history
    named = {line.split()[0] for line in verdict(states[:-1], steps)}
    assert named >= {key.partition("/")[0] for key in SEEDS}


def test_a_deleted_file_that_comes_back_is_found(history):
    states, steps = history
    [line] = verdict([states[-1] | {"checkpoints/1": savers.version(1)}], steps)
    assert line == "deleted files are still stored: checkpoints/1"

"""A default volume limit rises for a pod, and the next agent keeps it."""

from unittest.mock import Mock

import pytest

from agent.base.units import GIB
from agent.s3.capacity.budget import NO_LIMIT, NodeBudget, plan_budget


def start(folder, max_volumes=None, max_daemons=None):
    planned = plan_budget(4 * GIB, None, max_volumes, max_daemons)
    return NodeBudget(planned, folder / "volume-limit", may_rise=max_volumes is None)


def limits(budget):
    return budget.current.max_volumes, budget.current.max_daemons


def test_a_raised_limit_brings_daemon_slots_and_outlasts_the_agent(tmp_path):
    budget = start(tmp_path)
    budget.subscribe(listener := Mock())
    assert budget.raise_limit(30)
    assert limits(budget) == limits(start(tmp_path)) == (30, 60)
    listener.assert_called_once()


@pytest.mark.parametrize(
    ("settings", "kept"),
    [((8, None), (8, 16)), ((NO_LIMIT, None), (0, 32)), ((None, 20), (16, 20))],
)
def test_the_operators_limits_stand_even_after_a_rise(tmp_path, settings, kept):
    start(tmp_path).raise_limit(30)
    budget = start(tmp_path, *settings)
    assert not budget.raise_limit(31)
    assert limits(budget) == kept


@pytest.mark.parametrize("text", [b"", b"\xff", b"-3", b"9" * 30])
def test_a_damaged_file_leaves_the_default(tmp_path, text):
    (tmp_path / "volume-limit").write_bytes(text)
    assert limits(start(tmp_path)) == (16, 32)


def test_the_limit_rises_no_further_than_the_memory_budget_carries(tmp_path):
    budget = start(tmp_path)
    assert [budget.raise_limit(count) for count in (500, 33, 32)] == [False, False, True]

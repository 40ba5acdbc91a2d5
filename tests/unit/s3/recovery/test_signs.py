from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.base.units import GIB
from agent.linux.cgroups import Hierarchy, Limits, limit_files
from agent.s3.capacity.budget import Budget, plan_budget
from agent.s3.daemons.lifecycle import restart_delay
from agent.s3.recovery.signs import Health, LifeSigns, judge


@pytest.mark.parametrize(
    ("signs", "replace_after", "verdict"),
    [
        pytest.param(LifeSigns(True), 0, Health.FINE, id="answering"),
        pytest.param(LifeSigns(False, silent_for=99), 0, Health.DEAD, id="dead"),
        pytest.param(LifeSigns(True, stopped_for=0.1), 0, Health.FINE, id="paused-by-a-profiler"),
        pytest.param(LifeSigns(True, stopped_for=3), 0, Health.STOPPED, id="stopped"),
        pytest.param(LifeSigns(True, disconnected=True), 0, Health.DISCONNECTED, id="aborted"),
        pytest.param(LifeSigns(True, silent_for=31), 60, Health.SLOW, id="slow-is-reported"),
        pytest.param(LifeSigns(True, silent_for=61), 60, Health.SILENT, id="replaced-on-request"),
    ],
)
def test_judging_a_daemon(signs, replace_after, verdict):
    assert judge(signs, slow_after=30, replace_after=replace_after) is verdict


@given(st.floats(0, 1e9))
def test_silence_alone_never_kills(seconds):
    verdict = judge(LifeSigns(True, silent_for=seconds), slow_after=30, replace_after=0)
    assert verdict in (Health.FINE, Health.SLOW)


@given(st.integers(1, 10**6), st.floats(0.001, 3600))
def test_backoff_starts_at_once_grows_and_is_capped(deaths, longest):
    assert restart_delay(1, longest) == 0
    assert restart_delay(deaths, longest) <= restart_delay(deaths + 1, longest) <= longest
    assert restart_delay(deaths + 20, longest) == longest


@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        pytest.param((None, None, None), Budget(GIB, 16, 32), id="a-quarter-of-a-small-node"),
        pytest.param((GIB // 8, None, None), Budget(GIB // 8, 1, 2), id="never-zero-volumes"),
        pytest.param((None, 20, None), Budget(GIB, 20, 40), id="the-cap-follows-the-limit"),
        pytest.param((None, None, 3), Budget(GIB, 16, 3), id="a-cap-of-its-own"),
    ],
)
def test_the_budget_of_a_4_gib_node(settings, budget):
    assert plan_budget(4 * GIB, *settings) == budget


def test_limits_go_only_to_the_controllers_that_a_hierarchy_has():
    limits = Limits(GIB, memory_request=5, cpu_millis=1, cpu_request_millis=500)
    v2 = Hierarchy(Path("/"), frozenset({"memory", "cpu"}), v2=True)
    assert limit_files(limits, v2) == {
        "memory.max": str(GIB),
        "memory.low": "5",
        "cpu.max": "1000 100000",
        "cpu.weight": "50",
    }
    v1 = Hierarchy(Path("/"), frozenset({"rw", "cpu", "cpuacct"}), v2=False)
    assert limit_files(limits, v1) == {"cpu.cfs_quota_us": "1000", "cpu.shares": "512"}
    assert limit_files(Limits(GIB), v1) == {}

"""The self-test does not take a lack of memory for a denial."""

import errno
from unittest.mock import Mock

import pytest

from agent.s3 import selftest
from agent.s3.daemons.copies import Copy
from agent.s3.layout import Layout

COPY = Copy("mountpoint", "digest", "mount-s3", "1.25.0", "", has_guard=True)


@pytest.fixture
def layout(tmp_path):
    layout = Layout(tmp_path, "driver")
    (layout.backends / COPY.digest).mkdir(parents=True)
    return layout


def test_a_full_budget_is_named_and_no_security_module_is_blamed(layout):
    cgroups = Mock(oom_kills=lambda _: 0)
    cgroups.create.side_effect = OSError(errno.ENOMEM, "Cannot allocate memory")
    problem = selftest.SelfTest(layout, cgroups, Mock()).problem(COPY)
    assert "--mount-budget" in problem
    assert "seLinuxOptions" not in problem


def test_a_guard_whose_daemon_is_killed_for_memory_has_not_failed(layout, monkeypatch):
    failures = {"selftest": None, "launcher": None, "renamer": ["it exited with 1"]}
    monkeypatch.setattr(selftest, "_start", lambda name, *_: name)
    monkeypatch.setattr(selftest, "_failure", lambda name, _: failures[name])
    findings = Mock()
    assert selftest.SelfTest(layout, Mock(oom_kills=lambda _: 1), findings).problem(COPY) is None
    assert not any(list(call.args[1]) for call in findings.set.call_args_list)
    assert not list((layout.backends / COPY.digest).iterdir())

"""A lasting finding gets another Event when its cause changes."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from agent.report.findings import Finding, Findings


def causes_told(monkeypatch, causes):
    """The finding has the next of the causes every two seconds."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("agent.report.findings.time", clock)
    findings = Findings(events := Mock())
    for cause in causes:
        findings.set("source", [Finding("UploadsPending", "data", cause, "", cause=cause)])
        clock.now += 2
    return [call.args[1] for call in events.warning.call_args_list]


@pytest.mark.parametrize(
    ("causes", "told"),
    [
        (["down"] + ["denied"] * 50, ["down", "denied"]),
        (["denied", ""] * 50, ["denied"]),
    ],
)
def test_only_a_new_cause_is_told(monkeypatch, causes, told):
    assert causes_told(monkeypatch, causes) == told


def test_a_cause_that_keeps_changing_is_told_ever_more_rarely(monkeypatch):
    assert len(causes_told(monkeypatch, [f"request {n}" for n in range(1800)])) == 10

"""A failed upload is told even if the agent that heard of it ends first."""

from unittest.mock import Mock

import pytest

from agent.report.findings import Findings
from agent.s3.daemons.output import Output
from agent.s3.recovery import losses
from tests.support.fake_daemons import attach, new_daemon, start


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "Loop", lambda _, step: Mock(step=step))
    daemon = new_daemon(tmp_path / "daemon")
    start(daemon)
    attach(daemon, "/target")
    return daemon


def told_by_the_next_agent(daemon):
    agent = losses.Losses(events := Mock(), Findings(events), Mock())
    agent.after_adoption(daemon)
    agent.loop.step()
    return " ".join(call.args[1] for call in events.warning.call_args_list)


def test_the_next_agent_tells_of_one_that_was_waiting_for_its_event(daemon):
    agent = losses.Losses(Mock(), Mock(), Mock())
    agent.at_failed_upload(daemon, "first")
    agent.loop.step()
    agent.at_failed_upload(daemon, "second")
    agent.loop.step()
    assert '"second"' in told_by_the_next_agent(daemon)


def test_one_that_was_told_long_ago_is_not_repeated(daemon, monkeypatch):
    agent = losses.Losses(Mock(), Mock(), Mock())
    agent.at_failed_upload(daemon, "old")
    agent.loop.step()
    monkeypatch.setattr("time.monotonic", lambda: float("inf"))
    agent.loop.step()
    assert told_by_the_next_agent(daemon) == ""


def test_the_next_agent_reads_the_lines_that_the_last_was_killed_over(tmp_path):
    (tmp_path / "output").write_text("flood\n" * 100_000 + "flush failed\n")
    killed = Output(tmp_path, str)
    killed.listeners.append(Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit):
        killed.forward()
    following = Output(tmp_path, str)
    following.listeners.append(heard := Mock())
    following.forward()
    heard.assert_called_with("flush failed")

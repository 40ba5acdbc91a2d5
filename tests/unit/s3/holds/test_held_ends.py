"""What a held pod's end goes by, where a node test would have to wait for minutes."""

import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from agent.linux import runtime
from agent.s3.holds import decision
from agent.s3.holds.pods import Holds
from agent.s3.recovery.unstored import Outcome, outcome_for
from agent.s3.staged.mode import WriteMode


@pytest.mark.parametrize(("watch_error", "is_released"), [(None, True), ("refused", False)])
def test_a_pod_that_a_stale_cache_lacks_is_not_taken_for_deleted(
    monkeypatch, watch_error, is_released
):
    monkeypatch.setattr(runtime, "has_ended", lambda _: True)
    monkeypatch.setattr(decision, "_AFTER_DELETION", -1)
    daemon = Mock(mode=WriteMode())
    daemon.record.recipe.read_only = False
    daemon.record.targets = {"target": Mock(pod_uid="uid", read_only=False)}
    pool, holder = Mock(all=lambda: [daemon]), Mock(notes=lambda: {"target": "[2, 0]"})
    losses = Mock(outcome_for=lambda *_: Outcome.LOST)
    pods = Mock(items=list, error=watch_error)
    holds = Holds(pool, holder, Mock(), losses, pods, Mock(), lambda: True)
    holds.loop.start()
    holds.loop.run_once_more(patience=60)
    holds.loop.stop()
    assert (holds.loop.failures, holder.release.called) == (0, is_released)


@pytest.mark.parametrize(
    ("notes", "want"),
    [
        (["7.uid"], Outcome.UPLOADING),
        (["7.other", "0.other"], Outcome.STORED),
        (["0."], Outcome.LOST),
        pytest.param(["7."], Outcome.BUSY, id="a-relay-may-keep-a-neighbours-log-open-for-days"),
        pytest.param(["7.", "0.uid"], Outcome.LOST, id="and-that-hides-no-loss"),
    ],
)
def test_whose_notes_count(tmp_path, notes, want):
    run = Mock(source="daemon/source-1")
    run.process.id.pid, run.process.wait = 7, lambda _: False
    daemon = SimpleNamespace(runs=lambda: [run], folder=SimpleNamespace(unstored=tmp_path))
    (tmp_path / "witness.source-1").mkdir()
    for number, note in enumerate(notes):
        (tmp_path / str(number) / note).mkdir(parents=True)
    assert outcome_for(daemon, "uid", time.time() - 60) is want


def test_one_pass_a_second_serves_all_calm_pods_whenever_they_came(monkeypatch):
    clock = SimpleNamespace(now=100.0, time=time.time, monotonic=lambda: clock.now)
    monkeypatch.setattr("agent.s3.holds.pods.time", clock)
    monkeypatch.setattr("agent.s3.holds.pods.Loop", lambda _, step: step)
    monkeypatch.setattr(runtime, "has_ended", lambda _: False)
    daemon = Mock(mode=WriteMode())
    daemon.record.recipe.read_only, daemon.record.targets = False, (targets := {})
    pool = Mock(all=lambda: [daemon])
    holder = Mock(notes=lambda: dict.fromkeys(targets, "[2, 0]"))
    step = Holds(pool, holder, Mock(), Mock(), Mock(items=list), Mock(), lambda: True).loop

    def passes_in(seconds):
        count, end = 0, clock.now + seconds
        while clock.now < end:
            count, clock.now = count + 1, min(end, clock.now + step() + 0.001)
        return count

    for number in range(20):
        targets[str(number)] = Mock(pod_uid=str(number), read_only=False)
        passes_in(0.37)
    passes_in(10)
    assert 10 <= passes_in(10) <= 11

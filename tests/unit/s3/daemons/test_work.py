"""One queue for the node: what goes first, and how much at once."""

import os
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.linux.connection import FuseConnection
from agent.s3.daemons import work
from agent.s3.daemons.lifecycle import REPLACEMENTS_AT_ONCE, Job, Step, Urgency, admit
from agent.s3.daemons.work import Busy, TryAgain, WorkQueue, result_of
from hack.lab.waiting import wait_until
from tests.support.fake_daemons import attach, die, new_daemon, start

JOBS = st.lists(
    st.builds(
        Job, st.uuids().map(str), st.sampled_from(Step), st.sampled_from(Urgency), st.floats(0, 9)
    )
)


@given(JOBS, st.integers(1, 8))
def test_the_bounds_hold_and_nothing_overtakes_a_heal(waiting, slots):
    started = admit(waiting, [], (), slots, 10)
    heals = [job for job in waiting if job.urgency <= Urgency.DEATH]
    assert len(started) <= slots
    assert [job.urgency for job in started] == sorted(job.urgency for job in started)
    assert len(set(started) & set(heals)) == min(slots, len(heals))
    assert bool(started) == bool(waiting)
    replacements = [job for job in set(started) - set(heals) if job.step is Step.REPLACE]
    assert len(replacements) <= REPLACEMENTS_AT_ONCE


def job(name, step=Step.REPLACE, urgency=Urgency.ROUTINE, since=9):
    return Job(name, step, urgency, since)


HEAL = job("x", Step.NOTE_DEATH, Urgency.DEATH)


@pytest.mark.parametrize(
    ("new", "running", "draining", "starts"),
    [
        pytest.param(HEAL, [job("a"), job("b")], "", True, id="a-heal-waits-only-for-heals"),
        pytest.param(HEAL, [HEAL, HEAL], "", False, id="the-slots-are-full"),
        pytest.param(HEAL, [HEAL._replace(since=0)] * 9, "", True, id="those-wait-for-a-store"),
        pytest.param(job("x"), [job(n, since=0) for n in "abc"], "", False, id="memory-binds-on"),
        pytest.param(job("x"), [], "abc", False, id="a-fresh-drain-counts"),
        pytest.param(job("x", urgency=Urgency.REFUSED), [], "abc", True, id="unless-it-fails"),
    ],
)
def test_what_may_start(new, running, draining, starts):
    assert admit([new], running, draining, 2, 10) == [new] * starts


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A queue, and a way to add serving daemons to it. Its heals end when `go` is set."""
    monkeypatch.setattr(work, "_SLOTS", 4)
    monkeypatch.setattr("agent.s3.daemons.lifecycle._NEEDS_CPU_FOR", 1e9)

    class Node:
        def __init__(self):
            self.daemons, self.done, self.go = [], [], threading.Event()
            self.queue = WorkQueue(lambda: self.daemons, lambda: None, self.heal)

        def add(self, count=1):
            for _ in range(count):
                self.daemons.append(daemon := new_daemon(tmp_path / f"d{len(self.daemons):03}"))
                start(daemon)
                attach(daemon, "target")
            return self.daemons[-count:]

        def heal(self, daemon):
            self.work(daemon, "heal")
            daemon.died("killed", 30)
            start(daemon)
            daemon.look_again(None)

        def work(self, daemon, what):
            self.done.append((daemon.id, what))
            assert self.go.wait(60)

        def replace(self, daemon, urgency=Urgency.ROUTINE):
            return self.queue.ask(
                daemon, Step.REPLACE, lambda: self.work(daemon, "replace"), lambda: urgency
            )

    yield (made := Node())
    made.go.set()


def test_new_keys_for_a_full_node_replace_a_few_at_a_time_and_refused_daemons_first(node):
    *others, refused = node.add(32)
    asked = [*map(node.replace, others), node.replace(refused, Urgency.REFUSED)]
    wait_until(lambda: len(node.done) >= 3)
    assert sum(each.running() for each in asked) == 3
    node.go.set()
    assert [each.result(60) for each in asked] == [None] * 32
    assert node.done.index((refused.id, "replace")) < 16


def test_a_mass_death_is_healed_in_turn_with_callers_first_and_the_holds_last(node, monkeypatch):
    daemons = node.add(100)
    called = daemons[70]
    called.run.device = 777
    monkeypatch.setattr("agent.s3.daemons.daemon.requests_under_way", lambda device: device == 777)
    runs = {daemon.id: daemon.run for daemon in daemons}
    for daemon in daemons:
        die(daemon)
    assert node.queue.dispatch()
    wait_until(lambda: len(node.done) == 4)
    assert (called.id, "heal") in node.done
    assert {name for name, run in runs.items() if not run.connection.prolonged} == dict(
        node.done
    ).keys()
    node.go.set()
    wait_until(lambda: all(daemon.live_run() for daemon in daemons))


def test_a_death_comes_before_the_replacement_that_was_waiting(node):
    *others, late = node.add(4)
    asked = [node.replace(daemon) for daemon in (*others, late)]
    die(late)
    node.queue.dispatch()
    wait_until(lambda: (late.id, "heal") in node.done)
    node.go.set()
    asked[-1].result(60)
    assert [what for name, what in node.done if name == late.id] == ["heal", "replace"]


def fail_once(monkeypatch):
    def refuse(_):
        monkeypatch.setattr(threading.Thread, "start", real)
        raise RuntimeError("can't start new thread")

    real = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", refuse)


@pytest.mark.parametrize("what", ["heal", "replace"])
def test_work_whose_thread_does_not_start_is_tried_again(node, monkeypatch, what):
    [daemon] = node.add()
    fail_once(monkeypatch)
    if what == "heal":
        die(daemon)
        assert node.queue.dispatch()
    else:
        node.replace(daemon)
    assert not node.queue.dispatch()
    wait_until(lambda: node.done == [(daemon.id, what)])


def test_a_request_can_be_withdrawn_repeated_or_overtaken_by_the_stop(node):
    first, second = node.add(2)
    node.replace(first)
    with pytest.raises(Busy):
        result_of(node.replace(first), 0)
    overtaken = node.replace(first)
    first.stop()
    removal = node.queue.ask(first, Step.RETIRE, lambda: "removed")
    with pytest.raises(Busy, match="stopping"):
        overtaken.result(60)
    node.go.set()
    assert (removal.result(60), node.done) == ("removed", [(first.id, "replace")])

    answers = [TryAgain(), "second"]

    def twice():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    assert node.queue.ask(second, Step.TIDY, twice).result(60) == "second"


def test_a_hold_whose_timer_does_not_start_gets_one_later_and_is_prolonged_within_a_bound(
    monkeypatch,
):
    connection = FuseConnection(os.eventfd(0))
    fail_once(monkeypatch)
    with pytest.raises(RuntimeError):
        connection.close_after(0.05)
    began = time.monotonic()
    connection.close_after(0.05)
    wait_until(lambda: connection.prolong() or not connection.is_open(), interval=0.001)
    assert time.monotonic() - began >= 0.05

    held = FuseConnection(os.eventfd(0))
    held.close_after(100)
    monkeypatch.setattr(time, "monotonic", lambda: began + 1150)
    held.prolong()
    assert 50 <= held.seconds_left < 99
    held.close()

"""A daemon as a state machine: the pure rules, and the one object that applies them."""

import dataclasses
import random
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.s3.daemons.daemon import NotServing
from agent.s3.daemons.lifecycle import (
    SERVING,
    DaemonChange,
    State,
    Step,
    StepFacts,
    advance,
    next_step,
)
from agent.s3.daemons.run import Role, Run
from agent.s3.recovery.signs import Drain, DrainSigns, judge_drain
from agent.s3.stored import read_record
from hack.paths import REPO
from tests.support.fake_daemons import FakeProcess, attach, die, new_daemon, start


@pytest.mark.parametrize(
    ("state", "change", "after"),
    [
        pytest.param(State.STARTING, DaemonChange.SERVED, State.RUNNING, id="first-start"),
        pytest.param(State.DOWN, DaemonChange.SERVED, State.RUNNING, id="heal"),
        pytest.param(State.UNRESPONSIVE, DaemonChange.SERVED, State.RUNNING, id="replacement"),
        pytest.param(State.UNRESPONSIVE, DaemonChange.DIED, State.DOWN, id="death"),
        pytest.param(State.DOWN, DaemonChange.ANSWERED, None, id="a-late-answer-revives-nothing"),
        pytest.param(State.DOWN, DaemonChange.WENT_SILENT, None, id="the-dead-are-not-slow"),
        pytest.param(State.RUNNING, DaemonChange.START_FAILED, None, id="a-failed-replacement"),
        *((State.STOPPING, change, None) for change in DaemonChange),
    ],
)
def test_advance(state, change, after):
    assert advance(state, change) is after


@pytest.mark.parametrize(
    ("facts", "step"),
    [
        (StepFacts(State.STARTING, alive=False, wanted=False, due=True), Step.NOTHING),
        (StepFacts(State.STOPPING, alive=True, wanted=True, due=True), Step.NOTHING),
        (StepFacts(State.RUNNING, alive=True, wanted=False, due=True), Step.SETTLE),
        (StepFacts(State.RUNNING, alive=False, wanted=False, due=False), Step.RETIRE),
        (StepFacts(State.UNRESPONSIVE, alive=False, wanted=True, due=False), Step.NOTE_DEATH),
        (StepFacts(State.DOWN, alive=False, wanted=True, due=False), Step.NOTHING),
        (StepFacts(State.DOWN, alive=False, wanted=True, due=True), Step.RESTART),
    ],
)
def test_next_step(facts, step):
    assert next_step(facts) is step


@given(
    st.builds(StepFacts, asked=st.frozensets(st.sampled_from(Step)), ended=..., start_failed=...)
)
def test_no_request_overtakes_a_death_or_outlives_the_stop(facts):
    step = next_step(facts)
    if step in (Step.SHRINK, Step.TAKE_OVER, Step.REPLACE, Step.TIDY):
        assert step in facts.asked
        assert facts.state not in (State.STARTING, State.STOPPING)
        is_last_hope = (step, facts.state, facts.start_failed) == (Step.REPLACE, State.DOWN, True)
        assert (facts.alive and not facts.ended and not facts.due) or is_last_hope
    if facts.state in SERVING and facts.wanted and not facts.alive:
        assert step is Step.NOTE_DEATH


REQUESTS = (Step.SHRINK, Step.TAKE_OVER, Step.REPLACE, Step.TIDY)


class Life:
    """Whatever the order of events and requests, the record tells the next agent the truth.

    `step` does to the daemon what the real work would, with fake processes.
    """

    def __init__(self, folder, dice, reached):
        self.dice, self.reached = dice, reached
        self.daemon, self.targets, self.stopped = new_daemon(folder), set(), False
        self.asked = set()
        start(self.daemon)
        self.publish()

    def a_process_ends(self):
        if live := [run for run in self.daemon.runs() if run.process.alive]:
            die(self.daemon, self.dice.choice(live))
            assert self.daemon.needs_tending(0)
            assert self.daemon.next_step(frozenset(self.asked)) not in REQUESTS[:2]

    def the_holds_run_out(self):
        for run in self.daemon.runs():
            if run.ended:
                run.let_go()

    def ask(self):
        self.asked.add(self.dice.choice(REQUESTS))

    def step(self):
        daemon, starts = self.daemon, self.dice.random() < 0.7
        step = daemon.next_step(frozenset(self.asked))
        self.reached.add(step)
        self.asked.discard(step)
        for run in daemon.earlier if step is not Step.NOTHING else ():
            if run.ended:
                daemon.earlier_ended(run)
        if step is Step.NOTE_DEATH:
            daemon.died("killed", 0)
        elif step is Step.SHRINK:
            die(daemon)
        elif step is Step.RETIRE:
            daemon.stop()
            self.stopped = True
        elif step in (Step.RESTART, Step.REPLACE) and not starts:
            daemon.start_failed("it does not start", 0)
        elif step in (Step.RESTART, Step.REPLACE):
            before = daemon.run
            start(daemon)
            assert before is None or before.role is Role.DRAINING
        if daemon.live_run() and step in (Step.RESTART, Step.REPLACE, Step.SETTLE):
            for run in (run for run in daemon.earlier if run.role is Role.WAITING):
                relay = Run(FakeProcess(-run.device % 999), run.source, run.device, role=Role.RELAY)
                relay.generation = run.generation
                daemon.relayed(relay)
            daemon.look_again(None)

    def probe(self):
        self.daemon.set_responsive(self.dice.random() < 0.5)

    def publish(self):
        path = self.dice.choice("abc")
        if self.daemon.state in SERVING and not self.daemon.live_run():
            return  # It would wait for the heal.
        if self.daemon.state in SERVING:
            assert attach(self.daemon, path) is self.daemon.run
            self.targets.add(path)
        else:
            with pytest.raises(NotServing):
                attach(self.daemon, path)

    def unpublish(self):
        path, mounted = self.dice.choice("abc"), self.dice.random() < 0.8
        self.daemon.detach(path)
        if not self.stopped:
            self.targets.discard(path)
        stops = not (self.targets or mounted or self.stopped)
        assert self.daemon.stop_if_unused(lambda: mounted) == stops
        self.stopped |= stops

    def state_and_record_agree(self):
        daemon, stored = self.daemon, read_record(self.daemon.folder.record)
        assert stored == daemon.record
        assert set(stored.targets) == self.targets
        kept = [
            (run.role, run.process.id) for run in daemon.earlier if run.role is not Role.WAITING
        ]
        assert [(entry.role, entry.process) for entry in stored.earlier] == kept
        assert len({run.generation for run in daemon.runs()}) == len(daemon.runs())
        assert all(run.ended for run in daemon.earlier if run.role is Role.WAITING)
        assert (daemon.state is State.STOPPING) == self.stopped
        assert self.stopped or (daemon.state in SERVING) == (daemon.run is not None)
        assert daemon.state is not State.DOWN or daemon.due is not None
        assert daemon.run is None or stored.process == daemon.run.process.id


def test_any_order_of_events_and_requests(tmp_path, monkeypatch):
    module = "agent.s3.daemons.daemon"
    monkeypatch.setattr(f"{module}.mounted_device", lambda source: int(source.split("-")[-1]))
    monkeypatch.setattr(f"{module}._WAIT_FOR_HEAL", 0)
    weights = {"step": 10, "a_process_ends": 3, "ask": 4, "publish": 2}
    weights |= {"unpublish": 1, "probe": 1, "the_holds_run_out": 1}
    reached = set()
    for seed in range(25):
        life = Life(tmp_path / str(seed), dice := random.Random(seed), reached)
        for name in dice.choices(list(weights), list(weights.values()), k=60):
            getattr(life, name)()
            life.state_and_record_agree()
            reached.update(run.role for run in life.daemon.runs())
    assert reached == {*Step, *Role}


def test_slow_work_holds_up_no_target_and_is_interrupted_by_the_stop(tmp_path):
    daemon, gave_up = new_daemon(tmp_path), threading.Event()
    daemon.began(Run(FakeProcess(1), "source", 1))
    with daemon.turn, daemon.interruptible(gave_up.set):
        assert daemon.turn.locked()
        attach(daemon, "a")
        assert not daemon.stop_if_unused(lambda: False)
        daemon.detach("a")
        assert not gave_up.is_set()
        assert daemon.stop_if_unused(lambda: False)
        assert gave_up.is_set()


@given(st.builds(DrainSigns))
def test_a_relay_never_takes_over_from_a_daemon_that_has_a_writer(signs):
    verdict = judge_drain(signs)
    assert (verdict is Drain.UNUSED) == (not signs.in_use)
    if verdict in (Drain.RELAY, Drain.RELAY_WHEN_QUIET):
        assert signs.can_relay
        assert not signs.writers
        assert signs.refused or (
            signs.overdue and not signs.near_inner_mount and not signs.listings
        )
    if verdict is Drain.RELAY:
        assert signs.read_only  # Or an upload may be under way that no open file shows.
        assert signs.refused or signs.resends


def test_only_the_daemon_writes_a_run_or_the_record_and_only_one_place_kills_one():
    fields = "|".join(field.name for field in dataclasses.fields(Run))
    sources = {path.name: path.read_text() for path in (REPO / "agent/s3").rglob("*.py")}

    def files_with(pattern):
        return {name for name, text in sources.items() if re.search(pattern, text)}

    assert files_with(rf"\b(run|old|before)\.({fields})(, [\w.]+)* = ") == {"daemon.py"}
    assert files_with(r"daemon\.save\(\w") == set()
    assert files_with(r"run\.process\.signal\(") == {"killing.py"}

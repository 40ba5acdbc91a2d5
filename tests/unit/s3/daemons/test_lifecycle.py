"""A daemon as a state machine: the pure rules, and the one object that applies them."""

import shutil
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from agent import __version__
from agent.host.processes import ProcessId
from agent.s3.credentials import Credentials
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.daemon import Busy, Daemon, NotServing
from agent.s3.daemons.lifecycle import SERVING, Change, Facts, State, Step, advance, next_step
from agent.s3.daemons.record import Target, Trust, decode
from agent.s3.daemons.run import Role, Run
from agent.s3.layout import DaemonFolder
from agent.s3.recovery.signs import Drain, DrainSigns, judge_drain
from agent.s3.replace.outdated import Cause, by_files, by_release, is_replaced_unasked

RECORD = decode((Path(__file__).parent / "data/record-format-1.json").read_bytes())


@pytest.mark.parametrize(
    ("state", "change", "after"),
    [
        pytest.param(State.STARTING, Change.SERVED, State.RUNNING, id="first-start"),
        pytest.param(State.DOWN, Change.SERVED, State.RUNNING, id="heal"),
        pytest.param(State.UNRESPONSIVE, Change.SERVED, State.RUNNING, id="replacement"),
        pytest.param(State.UNRESPONSIVE, Change.DIED, State.DOWN, id="death"),
        pytest.param(State.DOWN, Change.ANSWERED, None, id="a-late-answer-revives-nothing"),
        pytest.param(State.DOWN, Change.WENT_SILENT, None, id="the-dead-are-not-slow"),
        pytest.param(State.RUNNING, Change.START_FAILED, None, id="a-failed-replacement"),
        *((State.STOPPING, change, None) for change in Change),
    ],
)
def test_advance(state, change, after):
    assert advance(state, change) is after


@pytest.mark.parametrize(
    ("facts", "step"),
    [
        (Facts(State.STARTING, alive=False, wanted=False, due=True), Step.NOTHING),
        (Facts(State.STOPPING, alive=True, wanted=True, due=True), Step.NOTHING),
        (Facts(State.RUNNING, alive=True, wanted=False, due=True), Step.SETTLE),
        (Facts(State.RUNNING, alive=False, wanted=False, due=False), Step.RETIRE),
        (Facts(State.UNRESPONSIVE, alive=False, wanted=True, due=False), Step.NOTE_DEATH),
        (Facts(State.DOWN, alive=False, wanted=True, due=False), Step.NOTHING),
        (Facts(State.DOWN, alive=False, wanted=True, due=True), Step.RESTART),
    ],
)
def test_next_step(facts, step):
    assert next_step(facts) is step


class FakeProcess:
    def __init__(self, pid):
        self.id, self.alive = ProcessId(pid, 1, "boot"), True

    def wait(self, _):
        return not self.alive


def new_daemon(folder):
    daemon = Daemon(DaemonFolder(folder, folder / "cache"), replace(RECORD, targets={}))
    daemon.offer = lambda *_: None  # The credentials' folder needs root.
    daemon.credentials = type("NoCredentials", (), {"drop": lambda *_: None})()
    daemon.save()
    return daemon


def attach(daemon, path):
    with daemon.attach(path, Target("uid", None, False), Credentials("driver", {}, (), 0)) as run:
        return run


class Life(RuleBasedStateMachine):
    """Whatever the order of events, the record on disk tells the next agent the truth."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.daemon, self.targets, self.stopped = new_daemon(self.folder), set(), False
        self.start()

    def teardown(self):
        shutil.rmtree(self.folder)

    @rule()
    def start(self):
        number, before = self.daemon.record.generation + 1, self.daemon.run
        source = self.daemon.folder.source(number)
        self.daemon.began(Run(FakeProcess(number), source, number, generation=number))
        assert before is None or before.role is Role.DRAINING

    @precondition(lambda self: self.daemon.run)
    @rule()
    def die(self):
        self.daemon.run.process.alive = False
        self.daemon.saw_exit(self.daemon.run, 10)
        assert self.daemon.needs_tending(0)
        self.daemon.died("killed", 30)
        self.daemon.start_failed("and does not start", 30)

    @precondition(lambda self: self.daemon.earlier)
    @rule()
    def finish_draining(self):
        self.daemon.earlier_ended(self.daemon.earlier[0])

    @rule(responsive=st.booleans())
    def probe(self, responsive):
        self.daemon.set_responsive(responsive)

    @rule(path=st.sampled_from("abc"))
    def publish(self, path):
        if self.daemon.state in SERVING:
            assert attach(self.daemon, path) is self.daemon.run
            self.targets.add(path)
        else:
            with pytest.raises(NotServing):
                attach(self.daemon, path)

    @rule(path=st.sampled_from("abc"), mounted=st.booleans())
    def unpublish(self, path, mounted):
        self.daemon.detach(path)
        self.targets.discard(path)
        stops = not (self.targets or mounted or self.stopped)
        assert self.daemon.stop_if_unused(lambda: mounted) == stops
        self.stopped |= stops

    @invariant()
    def state_and_record_agree(self):
        daemon, stored = self.daemon, decode(self.daemon.folder.record.read_bytes())
        assert stored == daemon.record
        assert set(stored.targets) == self.targets
        assert [e.process for e in stored.earlier] == [run.process.id for run in daemon.earlier]
        assert (daemon.state is State.STOPPING) == self.stopped
        assert self.stopped or (daemon.state in SERVING) == (daemon.run is not None)
        assert daemon.state is not State.DOWN or daemon.due is not None
        assert daemon.run is None or stored.process == daemon.run.process.id


TestLife = Life.TestCase
TestLife.settings = settings(max_examples=40, stateful_step_count=20)


def test_slow_work_holds_up_no_target_and_is_interrupted_by_the_stop(tmp_path):
    daemon, gave_up = new_daemon(tmp_path), threading.Event()
    daemon.began(Run(FakeProcess(1), "source", 1))
    with daemon.turn(), daemon.interruptible(gave_up.set):
        with pytest.raises(Busy), daemon.turn(0):
            pass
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
        assert signs.refused or (signs.overdue and not signs.near_inner_mount)
    if verdict is Drain.RELAY:
        assert signs.read_only  # Or an upload may be under way that no open file shows.
        assert signs.refused or signs.resends


@pytest.mark.parametrize(
    ("cause", "policy", "read_only", "refused", "unasked"),
    [
        (Cause.RELEASE, "read-only", True, False, True),
        (Cause.RELEASE, "read-only", False, True, False),
        (Cause.RELEASE, "all", False, False, True),
        (Cause.RELEASE, "never", True, False, False),
        (Cause.KEYS, "read-only", False, False, False),
        (Cause.KEYS, "never", False, True, True),
        (Cause.TRUST, "never", False, False, True),
    ],
)
def test_what_is_replaced_unasked(cause, policy, read_only, refused, unasked):
    assert is_replaced_unasked(cause, policy, read_only=read_only, refused=refused) is unasked


@pytest.mark.parametrize(
    ("now", "cause"),
    [
        pytest.param(Trust("keys", "", ""), None, id="unchanged"),
        pytest.param(Trust("other", "", ""), Cause.KEYS, id="rotated"),
        pytest.param(Trust("", "", ""), Cause.TRUST, id="keys-gave-way-to-a-role"),
        pytest.param(Trust("keys", "", "", has_token=True), None, id="keys-outrank-a-new-role"),
        pytest.param(Trust("other", "", "ca"), Cause.TRUST, id="a-ca-outranks-keys"),
    ],
)
def test_changed_files(now, cause):
    outdated = by_files(Trust("keys", "", ""), now)
    assert (outdated and outdated.cause) is cause


def test_keys_that_change_again_are_a_new_reason():
    then = Trust("revoked", "", "")
    assert by_files(then, Trust("mistyped", "", "")) != by_files(then, Trust("good", "", ""))


def test_another_backend_build_or_release_is_outdated():
    recipe, current = RECORD.recipe, replace(RECORD, release=__version__)
    copy = Copy(recipe.backend, recipe.copy, "", recipe.version, "")
    assert by_release(current, copy) is None
    assert "release 0.1.0" in by_release(RECORD, copy).words
    assert "the agent has 9.9" in by_release(current, replace(copy, version="9.9")).words
    assert "another build" in by_release(current, replace(copy, digest="other")).words

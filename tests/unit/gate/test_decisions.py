"""The gate's pure decisions: verdicts, trends, taints, links and the condition."""

from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.gate.checks import Trend, entries_of, follow, follow_drift, judge
from agent.gate.driver import DriverState
from agent.gate.gate import GateSnapshot
from agent.gate.linking import LinkState, Move, next_move
from agent.gate.model import CsiNodeEntry, Fault, Mode, Plugin, Verdict
from agent.gate.outlets import Outlets
from agent.gate.summary import StorageReadiness, findings
from agent.gate.taints import Storage, taint_patch, wanted_taints
from agent.gate.upkeep import wanted_condition

KEY = "example.com/not-ready"
OURS = {"key": KEY, "effect": "NoSchedule"}


def plugin(limit=None):
    return Plugin(None, "", None, "id", limit)


DEAD = Plugin(Fault.NO_ANSWER, "refused")


@pytest.mark.parametrize(
    ("seen", "entry", "fault", "drift"),
    [
        pytest.param(plugin(), CsiNodeEntry("id", None), None, False, id="no-limit-passes"),
        pytest.param(plugin(25), CsiNodeEntry("id", 25), None, False, id="same-limit-passes"),
        pytest.param(plugin(), None, Fault.NO_ENTRY, False, id="no-entry-holds"),
        pytest.param(
            plugin(25), CsiNodeEntry("id", None), Fault.NO_COUNT, False, id="no-count-holds"
        ),
        pytest.param(
            plugin(), CsiNodeEntry("x", None), Fault.WRONG_NODE_ID, False, id="other-id-holds"
        ),
        pytest.param(
            DEAD, CsiNodeEntry("id", 25), Fault.NO_ANSWER, False, id="an-entry-proves-no-life"
        ),
        pytest.param(plugin(24), CsiNodeEntry("id", 26), None, True, id="other-count-is-drift"),
        pytest.param(plugin(), CsiNodeEntry("id", 26), None, True, id="dropped-limit-is-drift"),
    ],
)
def test_verdict(seen, entry, fault, drift):
    verdict = judge("d", seen, entry)
    assert (verdict.fault, verdict.drift) == (fault, drift)


def test_a_limit_that_the_agent_can_put_right_holds_the_node():
    assert (
        judge("d", plugin(24), CsiNodeEntry("id", 26), can_fix_limit=True).fault is Fault.NEW_LIMIT
    )


@pytest.mark.parametrize("csinode", [None, {}, {"spec": {}}, {"spec": {"drivers": None}}])
def test_an_empty_csinode_has_no_entries(csinode):
    assert entries_of(csinode) == {}


VERDICTS = {
    "+": judge("d", plugin(), CsiNodeEntry("id", None)),
    "-": judge("d", DEAD, CsiNodeEntry("id", None)),
    "?": judge("d", Plugin(), CsiNodeEntry("id", None)),
    "0": judge("d", plugin(), None),
}


def downs(seconds, debounce=3):
    """One character a second: + works, - fails, 0 has no entry, ? is unchecked. D is down."""
    trend, marks = Trend(False, 0), ""
    for now, each in enumerate(seconds):
        trend = follow(trend, VERDICTS[each], now, debounce)
        marks += "D" if trend.down else "."
    return marks


@pytest.mark.parametrize(
    ("seconds", "marks"),
    [
        pytest.param("+--+--+", ".......", id="blips-do-not-count"),
        pytest.param("+----++++", "....DDDD.", id="an-outage-counts-and-must-be-outlived"),
        pytest.param("+0++++", ".DDDD.", id="a-missing-entry-counts-at-once"),
        pytest.param("+0++0++0++", ".DDDDDDDDD", id="a-crash-loop-is-one-outage"),
        pytest.param("00000+", "DDDDD.", id="a-new-node-opens-at-once"),
        pytest.param("?????-+", ".......", id="the-agents-own-start-does-not-count"),
    ],
)
def test_trend(seconds, marks):
    assert downs(seconds) == marks


@given(st.text("+-0", max_size=40), st.integers(1, 5))
def test_a_driver_that_has_worked_is_never_back_sooner_than_the_debounce(seconds, debounce):
    seconds = "+" + seconds
    marks = downs(seconds, debounce)
    for now in range(1, len(marks)):
        if marks[now - 1 : now + 1] == "D.":
            assert seconds[now - debounce : now + 1] == "+" * (debounce + 1)


def node(taints, annotation=None):
    annotations = {"csi-node-agent/gate": annotation} if annotation else None
    return {
        "metadata": {"resourceVersion": "7", "annotations": annotations},
        "spec": {"taints": taints},
    }


READY = Storage(frozenset({"a"}), all_ready=True, down=False, reregistering=False)
BLIP = Storage(frozenset(), all_ready=False, down=False, reregistering=False)
DOWN = Storage(frozenset(), all_ready=False, down=True, reregistering=False)
BACK = Storage(frozenset({"a"}), all_ready=True, down=True, reregistering=False)
RELINK = Storage(frozenset(), all_ready=False, down=False, reregistering=True)


@pytest.mark.parametrize(
    ("mode", "storage", "before", "after"),
    [
        pytest.param(Mode.STARTUP, READY, True, False, id="ready-lifts"),
        pytest.param(Mode.STARTUP, BLIP, True, True, id="not-ready-holds"),
        pytest.param(Mode.STARTUP, DOWN, False, False, id="startup-does-not-add"),
        pytest.param(Mode.STARTUP, RELINK, False, True, id="startup-adds-to-register-again"),
        pytest.param(Mode.CONTINUOUS, BLIP, False, False, id="a-blip-does-not-add"),
        pytest.param(Mode.CONTINUOUS, DOWN, False, True, id="an-outage-adds"),
        pytest.param(Mode.CONTINUOUS, BACK, True, True, id="recovery-holds"),
        pytest.param(Mode.CONTINUOUS, BACK, False, False, id="recovery-does-not-add"),
        pytest.param(Mode.OBSERVE, READY, True, True, id="observe-does-not-lift"),
        pytest.param(Mode.OBSERVE, RELINK, False, False, id="observe-does-not-add"),
    ],
)
def test_our_taint(mode, storage, before, after):
    assert wanted_taints(node([OURS] * before), storage, mode, KEY) == [OURS] * after


@pytest.mark.parametrize("annotation", ["open", "Open", " open "])
def test_the_annotation_lifts_whatever_the_checks_say(annotation):
    assert wanted_taints(node([OURS], annotation), DOWN, Mode.CONTINUOUS, KEY) == []


def test_a_drivers_key_used_as_ours_waits_for_every_driver():
    taints = [{"key": "a/agent-not-ready", "effect": "NoSchedule"}]
    partly = Storage(frozenset({"a"}), all_ready=False, down=False, reregistering=False)
    assert wanted_taints(node(taints), partly, Mode.STARTUP, "a/agent-not-ready") == taints


TAINTS = st.lists(
    st.fixed_dictionaries(
        {
            "key": st.sampled_from([KEY, "a/agent-not-ready", "b/agent-not-ready", "other"]),
            "effect": st.sampled_from(["NoSchedule", "PreferNoSchedule", "NoExecute"]),
        },
        optional={"value": st.text(max_size=2), "timeAdded": st.just("2025-01-01T00:00:00Z")},
    ),
    unique_by=lambda taint: (taint["key"], taint["effect"]),
)


@given(
    TAINTS,
    st.sampled_from([READY, BLIP, DOWN, BACK, RELINK]),
    st.sampled_from(Mode),
    st.sampled_from([None, "open", "closed"]),
)
def test_foreign_taints_stay_only_ours_is_added_and_one_patch_is_enough(
    taints, storage, mode, annotation
):
    after = wanted_taints(node(taints, annotation), storage, mode, KEY)
    ours = {KEY, *(f"{name}/agent-not-ready" for name in storage.ready)}
    assert [t for t in after if t["key"] not in ours] == [t for t in taints if t["key"] not in ours]
    assert [taint for taint in after if taint not in taints] in ([], [OURS])
    assert len({(taint["key"], taint["effect"]) for taint in after}) == len(after)
    assert wanted_taints(node(after, annotation), storage, mode, KEY) == after


def test_every_patch_has_a_precondition():
    assert taint_patch(node([OURS]), [])[0] == {
        "op": "test",
        "path": "/spec/taints",
        "value": [OURS],
    }
    guard = taint_patch(node(None), [OURS])[0]
    assert (guard["path"], guard["value"]) == ("/metadata/resourceVersion", "7")


NO_ENTRY = VERDICTS["0"]
NEW_LIMIT = judge("d", plugin(2), CsiNodeEntry("id", 1), can_fix_limit=True)
UNCONFIRMED = Verdict("d", plugin(), CsiNodeEntry("id", None), Fault.UNCONFIRMED)
OLD = 1e6


@pytest.mark.parametrize(
    ("verdict", "link", "move"),
    [
        pytest.param(NO_ENTRY, LinkState(None), Move.LINK, id="a-first-link-needs-no-taint"),
        pytest.param(VERDICTS["+"], LinkState(OLD), Move.NONE, id="a-rollout-leaves-the-link"),
        pytest.param(VERDICTS["-"], LinkState(None), Move.NONE, id="never-for-a-dead-plugin"),
        pytest.param(NO_ENTRY, LinkState(None, rival=True), Move.NONE, id="never-beside-a-rival"),
        pytest.param(NO_ENTRY, LinkState(1), Move.WAIT, id="kubelet-gets-time"),
        pytest.param(NO_ENTRY, LinkState(OLD, kubelet_busy=True), Move.WAIT, id="slow-node-info"),
        pytest.param(NO_ENTRY, LinkState(OLD), Move.RELINK, id="a-lost-entry"),
        pytest.param(NO_ENTRY, LinkState(60, attempts=4), Move.WAIT, id="attempts-back-off"),
        pytest.param(
            NO_ENTRY,
            LinkState(None, attempts=1, since_attempt=1),
            Move.WAIT,
            id="a-link-that-cannot-be-made-backs-off",
        ),
        pytest.param(
            UNCONFIRMED, LinkState(None, since_rival=0), Move.WAIT, id="sidecar-just-left"
        ),
        pytest.param(NO_ENTRY, LinkState(None, since_rival=1), Move.LINK, id="its-entry-has-gone"),
        pytest.param(NEW_LIMIT, LinkState(OLD), Move.RELINK, id="a-new-limit"),
        pytest.param(NEW_LIMIT, LinkState(None), Move.RELINK, id="a-crash-between-links"),
        pytest.param(UNCONFIRMED, LinkState(None, leftover=True), Move.RELINK, id="dead-sidecar"),
        pytest.param(
            UNCONFIRMED, LinkState(OLD, unconfirmed_for=30), Move.WAIT, id="kubelet-will-be-back"
        ),
        pytest.param(
            UNCONFIRMED, LinkState(OLD, unconfirmed_for=200), Move.RELINK, id="kubelet-never-came"
        ),
        pytest.param(UNCONFIRMED, LinkState(OLD, dangled=True), Move.RELINK, id="dangling-link"),
        pytest.param(
            UNCONFIRMED,
            LinkState(OLD, refused=True, attempts=1),
            Move.WAIT,
            id="another-socket-holds-the-name",
        ),
    ],
)
def test_link(verdict, link, move):
    assert next_move(verdict, link) is move


@pytest.mark.parametrize(
    ("state", "status", "since"),
    [
        pytest.param(
            StorageReadiness(True, "R", "reworded"), "True", "then", id="no-flip-keeps-the-time"
        ),
        pytest.param(StorageReadiness(False, "R", "m"), "False", "now", id="a-flip-moves-the-time"),
        pytest.param(StorageReadiness(False, "R", "m", settled=False), "True", "then", id="a-blip"),
    ],
)
def test_condition(state, status, since):
    old = {"type": "StorageReady", "status": "True", "lastTransitionTime": "then"}
    new = wanted_condition(state, old, "now")
    assert (new["status"], new["lastTransitionTime"]) == (status, since)
    assert new["lastHeartbeatTime"] == "now"


def drifts(limits):
    """One reading a character, against CSINode's 5. L and H mark a lower or higher that counts."""
    drift, marks = None, ""
    for now, limit in enumerate(limits):
        seen = Plugin(None, "", None, "id", int(limit), len(set(limits[: now + 1])) > 1)
        drift = follow_drift(drift, judge("d", seen, CsiNodeEntry("id", 5)), now, 1)
        marks += "." if not drift or now < drift.due else "L" if drift.lower else "H"
    return marks


@pytest.mark.parametrize(
    ("limits", "marks"),
    [
        pytest.param("5445644655", "..........", id="interfaces-come-and-go"),
        pytest.param("543435", "...LL.", id="a-fall-lasts-whatever-its-depth"),
        pytest.param("5" + "6" * 13, "." * 13 + "H", id="a-rise-waits-longer"),
        pytest.param("44", "LL", id="a-new-setting-counts-at-once"),
    ],
)
def test_a_limit_that_moves_is_damped(limits, marks):
    assert drifts(limits) == marks


@pytest.mark.parametrize(("limit", "alerts"), [(24, True), (26, False), (None, False)])
def test_only_a_limit_below_csinodes_is_a_warning_and_alerts(limit, alerts):
    verdict = judge("d", plugin(limit), CsiNodeEntry("id", 25))
    state = DriverState(verdict, Trend(True, 0), drift_lasts=True)
    gate = Mock(
        lost_races=0, snapshot=lambda: GateSnapshot(Mode.STARTUP, KEY, (state,), known=True)
    )
    outlets = Outlets(gate, Mock(), Mock(), 0)
    [drift] = [f for f in outlets.collect() if f.name == "csi_node_agent_driver_limit_drift"]
    assert drift.samples[0].value == alerts
    assert [finding.warning for finding in findings(outlets.snapshot, 0)] == [alerts]

"""`status` and `explain` as a person sees them."""

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.cli import explain, status, terminal

PV = "pvc-0c6f9d2e-58c1-4a7b-9f3e-0123456789ab"


def sample(text):
    """Both commands' answers, with `text` wherever the cluster's users choose the words."""
    driver = {"name": text, "ready": False, "step": "Probe", "message": text}
    mount = {"driver": text, "handle": text, "volume": text, "pod": text, "podUid": "u"}
    daemon = dict.fromkeys(("pid", "memoryBytes", "memoryLimitBytes", "version"))
    daemon |= {"volume": text, "bucket": text, "state": "starting", "detail": text, "restarts": 0}
    pod = {"pod": text, "node": None, "pinned": True, "obstacles": [text], "scheduler": text}
    finding = {"reason": "AttachFailed", "subject": text, "evidence": text, "next_step": text}
    gate = {"mode": "startup", "taintKey": "k", "tainted": True, "reason": "R", "message": text}
    s3 = {"backend": "rclone", "version": None, "problem": None, "maxDaemons": 8}
    held = {"volume": text, "driver": text, "heldBy": text, "blocking": True}
    return {
        "verdict": {"state": "unknown", "message": text},
        "about": "node node1",
        "node": "node1",
        "version": "1",
        "checks": {"api": text},
        "gate": gate | {"drivers": [driver], "driverTaints": []},
        "inventory": {
            "pods": {"used": 3, "limit": 110},
            "drivers": [{"name": text, "registered": True, "mounts": 1, "used": 1, "limit": None}],
            "mounts": [mount],
            "podsNotLookedUp": 0,
            "unreadable": [text],
        },
        "s3": s3 | {"budgetBytes": 1 << 30, "daemons": [daemon]},
        "drain": {"by": "karpenter", "seconds": 9, "volumes": [held], "repair": "off"}
        | {"hostAccessProblem": text},
        "findings": [finding | {"pod": {"namespace": "ns", "name": text}, "warning": True}],
        "pods": [pod],
        "couldNotCheck": [text],
    }


@settings(max_examples=40)
@given(st.text(st.characters() | st.sampled_from("\x1b\x07\r\n\x9b\u202e\udc80"), max_size=30))
def test_no_text_can_steer_the_terminal(text):
    answer = sample(text)
    assert status.as_line(answer).isprintable()
    assert len(status.as_line(answer).split()) == 7
    for page in (status.as_tables(answer), explain.as_text(answer)):
        assert page.replace("\n", "").isprintable()


@pytest.mark.parametrize("columns", [80, 100, 120])
def test_tables_fit_the_terminal(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    answer = sample(f"{PV} and some words about it " * 2)
    for page in (status.as_tables(answer), explain.as_text(answer)):
        assert max(map(len, page.splitlines()[1:])) <= columns


def test_explain_says_why_the_taint_is_there():
    text = explain.as_text(sample("ebs"))
    assert "Taint k is on the node (--gate startup).\n  - ebs (Probe): ebs" in text


def test_explain_names_a_drivers_own_taint():
    answer = sample("ebs")
    answer["gate"] |= {"tainted": False, "driverTaints": ["ebs/agent-not-ready"]}
    assert "Taint ebs/agent-not-ready is on the node" in explain.as_text(answer)


def test_explain_says_how_to_lift_a_taint_that_the_agent_only_observes():
    answer = sample("ebs")
    answer["gate"]["mode"] = "observe"
    assert "kubectl taint node node1 k-" in explain.as_text(answer)


def test_an_agent_that_is_still_starting_has_a_status():
    early = {"node": "n", "version": "1", "checks": {"started": "starting"}, "findings": []}
    assert "not ready (started: starting)" in status.as_tables(early | {"inventory": None})
    assert status.as_line(early) == "n agent=not-ready taint=- drain=- pods=- volumes=- warnings=-"


@pytest.mark.parametrize("module", [status, explain])
def test_without_an_agent_the_error_names_the_socket(module, tmp_path):
    result = CliRunner().invoke(module.command, [f"--control-socket={tmp_path}/none"])
    assert result.exit_code == 1
    assert f"no agent answers at {tmp_path}/none" in result.output


@pytest.mark.parametrize("columns", range(60, 100, 3))
def test_a_command_is_never_wrapped(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    command = f"`kubectl -n a-team delete volumeattachment {PV}`"
    text = f"If nothing on the node uses it, run {command} and wait."
    assert command in terminal.paragraph(text, "  Next: ")
    assert command in terminal.table(("NODE", "DETAILS"), [("node1", text)])

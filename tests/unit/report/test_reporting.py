"""Health routes, the control socket, findings and Events."""

import logging
import socket
import stat
import time
import urllib.error
import urllib.request
from unittest.mock import Mock

import pytest
from prometheus_client import CollectorRegistry

from agent.base import logs
from agent.base.loop import Loop
from agent.kube.client import ApiError
from agent.report import events as events_module
from agent.report.control import ControlError, ControlServer, ask
from agent.report.events import Events, PodRef
from agent.report.findings import Finding, Findings
from agent.report.health import Checks
from agent.report.metrics import loop_metrics
from agent.report.web import WebServer
from hack.lab.waiting import wait_until


class FlakyApi:
    def __init__(self, *failures):
        self.failures, self.created = list(failures), []

    def create(self, path, body):
        if self.failures:
            raise ApiError(self.failures.pop(0), "no")
        self.created.append(body)


def posted(api, events, count):
    events.loop.start()
    wait_until(lambda: len(api.created) >= count, interval=0.01)
    events.loop.stop()
    return [(event["reason"], event["involvedObject"]["kind"]) for event in api.created]


def test_a_finding_is_posted_once_however_its_evidence_changes():
    api = FlakyApi()
    events = Events(api, "node1")
    findings = Findings(events)
    for minutes in (1, 2):
        findings.set(
            "a", [Finding("Stuck", "pv", f"For {minutes}m.", "Act.", PodRef("n", "p", "u"))]
        )
    findings.set("b", [Finding("Full", "pods", "x" * 5000, "")])
    findings.set("a", [])
    assert posted(api, events, 2) == [("Full", "Node"), ("Stuck", "Pod")]
    assert len(api.created[0]["message"]) == 1024
    [family] = findings.collect()
    assert {s.labels["reason"]: s.value for s in family.samples} == {"Full": 1, "Stuck": 0}


def test_an_event_outlasts_an_outage_but_a_refused_or_repeated_one_is_dropped(monkeypatch):
    monkeypatch.setattr(events_module, "_RETRY_AFTER", 0)
    api = FlakyApi(403, 0, 503)
    events = Events(api, "node1")
    for reason in ("Refused", "Kept", "Kept", "Last"):
        events.warning(reason, "message")
    assert posted(api, events, 2) == [("Kept", "Node"), ("Last", "Node")]


def test_the_last_event_is_never_a_warning_that_has_passed():
    api = FlakyApi()
    events = Events(api, "node1")
    for cause in ("a crash", "no memory"):
        events.warning("Died", cause)
        events.normal("Healed", "It works.")
    assert [reason for reason, _ in posted(api, events, 4)] == ["Died", "Healed"] * 2


def test_a_state_is_posted_each_time_that_it_changes_and_only_then():
    api = FlakyApi()
    events = Events(api, "node1")
    for state in ("On", "On", "Off", "Off", "Off", "On"):
        events.warning(state, "The taint.", topic="taint")
    assert [reason for reason, _ in posted(api, events, 3)] == ["On", "Off", "On"]


def test_a_warning_that_lasts_is_posted_again_before_its_event_expires(monkeypatch):
    clock, events = [0.0], Mock()
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    findings = Findings(events)
    others = [Finding("Note", "", "", "", warning=False), Finding("Once", "", "", "", once=True)]
    for minute in range(60):
        clock[0] = minute * 60
        findings.set("a", [Finding("Stuck", "pv", f"For {minute}m.", ""), *others])
        findings.remind()
    first, once, again = (call.args[:2] for call in events.warning.call_args_list)
    assert (first, once[0], again[0]) == (("Stuck", "For 0m."), "Once", "Stuck")
    assert 40 <= int(again[1].split()[1].removesuffix("m.")) <= 56
    assert events.normal.call_count == 1


def test_health_routes_answer_even_when_idle_connections_pile_up():
    live, ready = Checks(), Checks()
    live.add("loop", lambda: None)
    ready.add("good", lambda: None)
    ready.add("bad", lambda: "the reason")
    server = WebServer("127.0.0.1", 0, live, ready, CollectorRegistry())
    server.start()
    address = server.socket.getsockname()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        try:
            with opener.open(f"http://127.0.0.1:{address[1]}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    idle = [socket.create_connection(address, 30) for _ in range(70)]
    assert get("/healthz") == (200, "ok\n")
    assert get("/livez?verbose") == (200, "[+]loop ok\nok\n")
    assert get("/readyz") == (503, "[+]good ok\n[-]bad failed: the reason\nfailed\n")
    assert get("/status")[0] == 404
    assert idle[0].recv(1) == b""
    for connection in idle:
        connection.close()


def test_the_control_socket_is_private_and_passes_errors_on(tmp_path):
    def refuse(_):
        raise ControlError("no such pod")

    path = tmp_path / ("long" * 30) / "control.sock"
    with pytest.raises(ControlError, match="no agent answers"):
        ask(path, "echo")
    ControlServer(path, {"echo": lambda arguments: arguments, "refuse": refuse}).start()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert ask(path, "echo", pod="a/b") == {"pod": "a/b"}
    with pytest.raises(ControlError, match="no such pod"):
        ask(path, "refuse")
    with pytest.raises(OSError, match="another agent"):
        ControlServer(path, {})


def test_a_loop_survives_a_crash_and_a_stuck_one_fails_liveness():
    release, passes = socket.socketpair(), []

    def step():
        passes.append(1)
        if len(passes) == 1:
            raise RuntimeError("once")
        release[0].recv(1)
        return 60

    loop = Loop("test", step, stuck_after=0.01)
    loop.start()
    wait_until(lambda: loop.wake() or (len(passes) == 2 and loop.problem()), interval=0.01)
    loop.stop()
    release[1].send(b"x")
    wait_until(lambda: loop.problem() is None, interval=0.01)


def test_users_text_cannot_forge_a_log_line(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure("info", as_json=False)
    logs.Log("agent.test").info("published", volume="a\nINFO forged\x1b[2J", pod="ns/web")
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith('INFO published volume="a\\nINFO forged\\u001b[2J" pod=ns/web')


def drained(api, events):
    """Posts as if time had no limit on the rate."""
    while True:
        events._allowance = 1
        if events._step():
            return [(e["reason"], e["involvedObject"]["name"]) for e in api.created]


@pytest.mark.parametrize("noisy_pods", [1, 100])
def test_a_noisy_pod_or_namespace_costs_nobody_else_an_event_or_a_turn(noisy_pods):
    api = FlakyApi()
    events = Events(api, "node1")
    events.warning("MountDown", "before", PodRef("quiet", "early", "u1"))
    events.warning("TaintAdded", "before")
    for number in range(8 * 63 * 2):
        name = f"noisy{number % noisy_pods}"
        events.warning("VolumeAdjusted", f"attribute {number}", PodRef("loud", name, name))
    events.warning("MountDown", "after", PodRef("quiet", "late", "u2"))
    events.warning("StorageNotReady", "after")
    sent = drained(api, events)
    assert sent[:2] == [("TaintAdded", "node1"), ("StorageNotReady", "node1")]
    assert {("MountDown", "early"), ("MountDown", "late")} <= set(sent[2:6])
    assert len(sent) <= 500
    assert events.dropped == 8 * 63 * 2 + 4 - len(sent)


def test_a_pods_many_warnings_of_one_kind_cost_neither_it_nor_its_neighbour_another():
    api = FlakyApi()
    events, pod = Events(api, "node1"), PodRef("team", "noisy", "u1")
    events.warning("MountDown", "It is down.", pod)
    for number in range(600):
        events.warning("VolumeAdjusted", f"attribute {number}", pod)
    events.warning("MountDown", "It is down.", PodRef("team", "neighbour", "u2"))
    assert drained(api, events)[:2] == [("MountDown", "noisy"), ("MountDown", "neighbour")]


def test_a_namespace_whose_events_keep_failing_holds_up_no_other():
    api = FlakyApi(500)
    events = Events(api, "node1")
    events.warning("MountDown", "It is down.", PodRef("broken", "first", "u1"))
    events.warning("MountDown", "It is down.", PodRef("fine", "second", "u2"))
    assert drained(api, events) == [("MountDown", "second")]
    assert events.dropped == 0


def test_the_last_event_is_never_good_news_that_has_passed():
    api = FlakyApi()
    events = Events(api, "node1")
    events.warning("MountDown", "It is down.")
    events.normal("MountHealed", "It works.")
    events.warning("MountDown", "It is down.")
    assert [reason for reason, _ in drained(api, events)][-1] == "MountDown"


@pytest.mark.parametrize(
    ("error", "problem"),
    [
        pytest.param(KeyError("ns/pod"), "every pass of loop test ends in KeyError", id="a-bug"),
        pytest.param(ApiError(503, "down"), None, id="the-api-server-is-not-our-health"),
    ],
)
def test_a_loop_that_always_raises_is_unhealthy_until_a_pass_works(error, problem):
    told, errors = [], [error]

    def step():
        if errors:
            raise errors[0]
        return 60

    loop = Loop("test", step, on_failing=told.append)
    loop.start()
    wait_until(lambda: loop.wake() or told, interval=0.01)
    assert loop.problem() == problem
    healthy, failures = (family.samples[0].value for family in loop_metrics([loop]))
    assert (healthy, failures >= 3) == (problem is None, True)
    errors.clear()
    wait_until(lambda: loop.wake() or loop.problem() is None, interval=0.01)
    loop.stop()

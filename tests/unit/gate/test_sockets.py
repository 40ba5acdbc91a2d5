"""The prober and the registrar, against a plugin on a real socket."""

import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from agent.csi.client import CallError, PluginClient
from agent.gate.driver import GatedDriver
from agent.gate.handover import Handover
from agent.gate.linking import Move
from agent.gate.model import CsiNodeEntry, Fault, Required
from agent.gate.prober import Prober
from agent.gate.registry import Registry
from hack.lab.csi_plugin import Plugin

NAME = "disk.test"


@pytest.fixture(params=["usual", "symlinked-and-too-long-for-an-address"])
def kubelet_dir(request, tmp_path):
    real = tmp_path / "kubelet"
    (real / "plugins_registry").mkdir(parents=True)
    if request.param == "usual":
        return real
    link = tmp_path / ("k" * 120)
    link.symlink_to(real)
    return link


@pytest.fixture
def plugin(kubelet_dir, tmp_path):
    plugin = Plugin(NAME, kubelet_dir, tmp_path / "controls")
    plugin.start()
    yield plugin
    plugin.stop()


def prober_for(kubelet_dir, *, register=False, **options):
    required = Required(NAME, register=register)
    options = {"interval": 5, "info_interval": 600, "problem": lambda: None, **options}
    return Prober(required, Registry(kubelet_dir), lambda: None, **options)


def probe(prober):
    prober.step()
    return prober.plugin


@pytest.mark.parametrize(
    ("behaviour", "fault", "limit"),
    [
        pytest.param({}, None, None, id="zero-is-no-limit"),
        pytest.param({"limit": 2**40}, None, 2**31 - 1, id="clamped-like-kubelet"),
        pytest.param({"limit": -1}, Fault.BAD_INFO, None, id="negative"),
        pytest.param({"node_id": ""}, Fault.BAD_INFO, None, id="no-node-id"),
        pytest.param({"ready": False}, Fault.UNHEALTHY, None, id="starting"),
        pytest.param({"fail": ["Probe"]}, Fault.UNHEALTHY, None, id="unhealthy"),
        pytest.param({"fail": ["NodeGetInfo"]}, Fault.BAD_INFO, None, id="no-node-info"),
        pytest.param({"answers_as": "other"}, Fault.WRONG_NAME, None, id="another-driver"),
    ],
)
def test_probe(kubelet_dir, plugin, behaviour, fault, limit):
    plugin.set(**behaviour)
    seen = probe(prober_for(kubelet_dir))
    assert (seen.fault, seen.limit) == (fault, limit)


def test_node_info_is_asked_for_once_per_run_of_the_plugin(kubelet_dir, plugin):
    prober = prober_for(kubelet_dir)
    for _ in range(3):
        probe(prober)
    assert (plugin.calls("Probe"), plugin.calls("NodeGetInfo")) == (3, 1)
    plugin.stop()
    plugin.set(limit=7)
    plugin.start()
    assert probe(prober).limit == 7


def test_a_later_node_info_that_fails_keeps_the_last_answer(kubelet_dir, plugin):
    plugin.set(limit=7)
    prober = prober_for(kubelet_dir, info_interval=0)
    probe(prober)
    plugin.set(fail=["NodeGetInfo"])
    assert (probe(prober).limit, plugin.calls("NodeGetInfo")) == (7, 2)


def test_the_socket_is_learned_from_the_plugins_registrar(kubelet_dir, tmp_path):
    plugin = Plugin(NAME, kubelet_dir, tmp_path / "controls", kubelet_dir / "elsewhere/x.sock")
    plugin.registration_socket = kubelet_dir / "plugins_registry/nested/any-name.sock"
    prober = prober_for(kubelet_dir)
    assert probe(prober).fault is Fault.NO_SOCKET
    plugin.start()
    plugin.start_registrar()
    seen = probe(prober)
    plugin.stop()
    assert (seen.fault, seen.socket) == (None, plugin.socket)


def test_a_registrars_path_that_only_the_host_can_follow_gives_way_to_the_usual_one(
    kubelet_dir, plugin
):
    usual, plugin.socket = plugin.socket, Path("/no/such/kubelet/csi.sock")
    plugin.start_registrar()
    seen = probe(prober_for(kubelet_dir))
    plugin.socket = usual
    assert (seen.fault, seen.socket) == (None, usual)


def test_a_driver_is_probed_often_while_it_proves_that_it_is_back(kubelet_dir, plugin):
    prober = prober_for(kubelet_dir, interval=600)
    driver = GatedDriver(Required(NAME), Registry(kubelet_dir), prober, lambda: None)
    prober.step()

    def gap_after(entry, debounce):
        driver.assess(entry, may_taint=True, debounce=debounce)
        return prober.step()

    assert (gap_after(ENTRY, 3600), gap_after(None, 3600)) == (600, 600)
    assert (gap_after(ENTRY, 3600), gap_after(ENTRY, 0)) == (1, 600)


class Registered:
    """A driver that the agent registers, stepped by hand."""

    def __init__(self, kubelet_dir, **options):
        self.registry = Registry(kubelet_dir)
        self.link = self.registry.our_files(NAME).link
        prober = prober_for(kubelet_dir, register=True, **options)
        self.driver = GatedDriver(
            Required(NAME, register=True), self.registry, prober, lambda: None
        )

    def assess(self, entry, may_taint=True):
        for _ in range(2):  # The second round settles a doubt about the limit.
            self.driver.prober.step()
            state = self.driver.assess(entry, may_taint=may_taint, debounce=0)
        return state


ENTRY = CsiNodeEntry("test-node", None)


@pytest.fixture
def registered(kubelet_dir, plugin):
    registered = Registered(kubelet_dir)
    assert registered.assess(None).move is Move.LINK
    registered.driver.link()
    assert registered.assess(ENTRY).verdict.ready
    return registered


def test_kubelet_is_offered_the_socket_only_while_the_plugin_lives(registered, plugin):
    with PluginClient(registered.link) as kubelet:
        assert kubelet.registration(30).endpoint == str(plugin.socket)
        plugin.stop()
        with pytest.raises(CallError, match="not ready"):
            kubelet.registration(30)


def test_the_next_agent_keeps_the_link(registered, kubelet_dir):
    before = registered.link.lstat()
    state = Registered(kubelet_dir).assess(ENTRY)
    assert (state.verdict.ready, state.move) == (True, Move.NONE)
    assert registered.link.lstat().st_ctime_ns == before.st_ctime_ns


def test_after_kubelet_restarts_an_entry_counts_only_once_kubelet_says_so(
    registered, kubelet_dir, tmp_path
):
    kubelet = Plugin("kubelet", kubelet_dir, tmp_path, kubelet_dir / "pod-resources/kubelet.sock")
    kubelet.start()
    kubelet.stop()
    successor = Registered(kubelet_dir)
    assert successor.assess(ENTRY).verdict.fault is Fault.UNCONFIRMED
    successor.driver.registrar.answered(None)
    assert successor.assess(ENTRY).verdict.ready


def test_a_new_limit_is_only_reported_where_the_node_may_not_be_tainted(registered):
    state = registered.assess(CsiNodeEntry("test-node", 9), may_taint=False)
    assert (state.verdict.drift, state.move) == (True, Move.NONE)


def test_a_built_in_driver_with_a_problem_is_neither_probed_nor_registered(kubelet_dir, plugin):
    state = Registered(kubelet_dir, problem=lambda: "another plugin has the name").assess(None)
    assert "another plugin has the name" in state.verdict.message
    assert (state.move, plugin.calls("GetPluginInfo")) == (Move.NONE, 0)
    assert [path.name for path in plugin.socket.parent.iterdir()] == ["csi.sock"]


def test_the_registration_socket_comes_back_when_the_plugin_wipes_its_folder(registered, plugin):
    plugin.stop()
    shutil.rmtree(plugin.socket.parent)
    plugin.start()
    assert registered.assess(ENTRY).verdict.ready
    with PluginClient(registered.link) as kubelet:
        assert kubelet.registration(30).name == NAME


def test_a_built_in_driver_that_is_starting_is_not_down(kubelet_dir):
    state = Registered(kubelet_dir, problem=lambda: "starting").assess(ENTRY)
    assert (state.verdict.ready, state.trend.down) == (False, False)


@pytest.mark.parametrize("ending", ["start_registrar", "stop"])
def test_a_dropped_driver_stays_registered_until_its_registrar_comes_or_it_goes(
    registered, plugin, ending
):
    handover = Handover(NAME, registered.registry, Mock(), gone_after=0, gate=Mock())
    handover.step()
    with PluginClient(registered.link) as kubelet:
        assert kubelet.registration(30).endpoint == str(plugin.socket)
    getattr(plugin, ending)()
    handover.step()
    assert registered.registry.linked_drivers() == []


def test_only_our_own_links_count_as_ours(registered, kubelet_dir):
    (kubelet_dir / "plugins_registry/foreign-agent.sock").symlink_to("/nowhere/else.sock")
    assert registered.registry.linked_drivers() == [NAME]


def test_a_limit_that_moves_while_the_plugin_runs_taints_nothing_until_it_lasts(
    registered, plugin, monkeypatch
):
    entry, prober = CsiNodeEntry("test-node", 25), registered.driver.prober
    for limit in (25, 24, 25, 26, 24):
        plugin.set(limit=limit)
        prober.doubt()
        state = registered.assess(entry)
        assert (state.verdict.ready, state.move) == (True, Move.NONE)
    later = time.monotonic() + 2 * prober.info_interval
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert registered.assess(entry).verdict.fault is Fault.NEW_LIMIT


def test_the_link_stays_until_the_taint_is_on_and_the_taint_until_the_entry_is_back(
    registered, plugin, monkeypatch
):
    monkeypatch.setattr("agent.gate.handover._SETTLE_SECONDS", 0)
    gate = Mock(hold=lambda _: False, entries=dict)
    handover = Handover(NAME, registered.registry, Mock(), gone_after=300, gate=gate)
    plugin.start_registrar()
    handover.step()
    assert registered.registry.linked_drivers() == [NAME]
    gate.hold = lambda _: True
    handover.step()
    handover.step()
    assert (registered.registry.linked_drivers(), gate.release.called) == ([], False)
    gate.entries = lambda: {NAME: ENTRY}
    handover.step()
    gate.release.assert_called_once_with(NAME)

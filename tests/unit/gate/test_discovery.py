"""Which plugins are meant for a node, and when a restart begins and ends."""

import json
import random
from unittest.mock import Mock

import pytest

from agent.gate.discovery import Fit, fit_of
from agent.gate.restarts import SETTLE_SECONDS, Restart, Signs, follow_restart
from agent.kube.client import ApiError
from agent.kube.plugins import list_plugin_daemonsets, plugin_folder
from hack.lab import objects
from hack.lab.gated_node import KEY, taint
from tests.support.driver_charts import CEPH, EBS, LINUX, TOLERANT

FLAG, FOLDER = "--kubelet-registration-path", "/k/plugins/d"
ONLY_OURS = {"tolerations": [{"key": KEY, "operator": "Exists"}]}


def listed(*daemonsets):
    text = json.dumps({"metadata": {}, "items": daemonsets})
    return list_plugin_daemonsets(Mock(text=Mock(return_value=text)))


@pytest.mark.parametrize("chart", [*TOLERANT, CEPH], ids=lambda chart: chart.name)
def test_each_well_known_chart_is_found_among_other_daemonsets(chart):
    registry = {"name": "r", "hostPath": {"path": "/var/lib/kubelet/plugins_registry"}}
    devices = objects.daemonset("gpu", {"containers": [{"name": "c"}], "volumes": [registry]})
    devices["metadata"]["labels"] = {"spec": "template"}
    (found,) = listed(devices, chart.daemonset())
    assert (found.name.name, f"{found.folder}/csi.sock") == (chart.name, chart.socket())


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"items": [{"spec": {"template": {}}}]}'])
def test_an_answer_that_is_no_list_is_an_error(text):
    with pytest.raises(ApiError, match="not a list"):
        list_plugin_daemonsets(Mock(text=Mock(return_value=text)))


@pytest.mark.parametrize("kind", ["containers", "initContainers"])
@pytest.mark.parametrize(
    "container",
    [
        pytest.param({"args": [FLAG, f"{FOLDER}/s"]}, id="two-words"),
        pytest.param({"args": [f"{FLAG[1:]}=/k//plugins/d/s"]}, id="one-dash-and-two-slashes"),
        pytest.param({"command": ["sh", "-c", f'exec r {FLAG}="{FOLDER}/s" -v']}, id="a-shell"),
        pytest.param(
            {
                "args": [f"{FLAG}=$(B)/s"],
                "env": [{"name": "A", "value": "/k"}, {"name": "B", "value": "$(A)/plugins/d"}],
            },
            id="nested-variables",
        ),
        pytest.param(
            {"args": [f"{FLAG}=$(A)"], "env": [{"name": "A", "valueFrom": {}}]}, id="a-config-map"
        ),
    ],
)
def test_the_folder_is_found_however_the_registrar_is_told(kind, container):
    paths = ("/k/plugins", "/k/plugins_registry", f"{FOLDER}/")
    volumes = [{"hostPath": {"path": path}} for path in paths]
    volumes = volumes if "valueFrom" in str(container) else volumes[:2]
    assert plugin_folder({kind: [container], "volumes": volumes}) == FOLDER


@pytest.mark.parametrize(
    ("changes", "labels", "other_taint", "fit"),
    [
        pytest.param({}, {}, "gpu", Fit.COMING, id="tolerates-all"),
        pytest.param({}, {"kubernetes.io/os": "windows"}, None, Fit.ELSEWHERE, id="selector"),
        pytest.param(
            {}, {"eks.amazonaws.com/compute-type": "hybrid"}, None, Fit.ELSEWHERE, id="affinity"
        ),
        pytest.param({"nodeName": "other"}, {}, None, Fit.ELSEWHERE, id="another-node"),
        pytest.param({"tolerations": []}, {}, None, Fit.BLOCKED, id="our-taint"),
        pytest.param({"tolerations": []}, {}, "gpu", Fit.ELSEWHERE, id="never-here-anyway"),
        pytest.param(ONLY_OURS, {}, "gpu", Fit.ELSEWHERE, id="a-lasting-taint"),
        pytest.param(ONLY_OURS, {}, "node.cilium.io/agent-not-ready", Fit.COMING, id="startup"),
        pytest.param(ONLY_OURS, {}, "node.kubernetes.io/disk-pressure", Fit.COMING, id="built-in"),
    ],
)
def test_whether_a_daemonset_is_meant_for_the_node(changes, labels, other_taint, fit):
    taints = [taint(key) for key in (KEY, other_taint) if key]
    node = {"metadata": {"name": "n", "labels": LINUX | labels}, "spec": {"taints": taints}}
    assert fit_of(*listed(EBS.daemonset(**changes)), node, KEY) is fit


def signs(text):
    """Three characters, or a dash for none: the entry, the socket's number and the pod."""
    entry, socket, pod = text
    return Signs(entry == "e", None if socket == "-" else (int(socket), 0), frozenset(pod) - {"-"})


@pytest.mark.parametrize(
    ("looks", "held"),
    [
        pytest.param("e1a e1- e-- --- --b -2b e2b", ".HHHHH.", id="a-rollout"),
        pytest.param("e1a e1b e-b --b e2b", ".HHH.", id="a-forced-deletion"),
        pytest.param("e1a e-a --a e2a", ".HH.", id="only-the-registrar-restarts"),
        pytest.param("e1a e2a -2a e2a", ".HH.", id="it-crashed-and-left-its-socket"),
        pytest.param("e1a --b -2b e-b --b e3b", ".HHHH.", id="twice-in-a-row"),
        pytest.param("e1a --- -2- e2- e-- --c e3c", ".HHHHH.", id="the-new-pod-is-deleted-too"),
        pytest.param("e-- --- e--", ".H.", id="no-pod-and-an-unusual-socket"),
        pytest.param("e-- e1- e1a", "...", id="signs-that-come-late"),
    ],
)
def test_a_restart_lasts_from_its_first_sign_until_the_new_entry(looks, held):
    state, told = signs(looks[:3]), ""
    for look in looks.split():
        state = follow_restart(state, signs(look), 0, 300)
        told += "H" if isinstance(state, Restart) else "."
    assert told == held


def test_a_gap_that_was_never_seen_ends_once_the_new_socket_has_stood():
    state = follow_restart(signs("e1a"), signs("e2b"), 0, 300)
    assert isinstance(follow_restart(state, signs("e2b"), SETTLE_SECONDS - 1, 300), Restart)
    assert follow_restart(state, signs("e2b"), SETTLE_SECONDS, 300) == signs("e2b")


@pytest.mark.parametrize("seed", range(20))
def test_whichever_looks_are_missed_a_rollout_is_held_to_its_end_and_no_longer(seed):
    chance, state = random.Random(seed), signs("e1a")
    for look in ("e1-", "e--", "e-b", "e2b", "-2b"):
        if chance.random() < 0.5:
            state = follow_restart(state, signs(look), 0, 300)
            assert isinstance(state, Restart)
    for now in (0, SETTLE_SECONDS):
        state = follow_restart(state, signs("e2b"), now, 300)
    assert state == signs("e2b")

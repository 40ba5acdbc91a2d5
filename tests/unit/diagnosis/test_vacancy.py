"""When a node looks for pods with too many volumes, and that it otherwise asks nothing."""

from datetime import UTC, datetime
from unittest.mock import Mock

import pytest

from agent.diagnosis.inventory.tracker import Tracker
from agent.diagnosis.vacancy import Vacancy
from tests.support.fake_cluster import DRIVER


@pytest.fixture
def node(rig):
    """A new, open node with a limit of 2 and a DaemonSet's pod. Pod `greedy` waits, with 3."""
    cluster = rig.cluster
    cluster.node.one()["metadata"]["creationTimestamp"] = datetime.now(UTC).isoformat()
    cluster.csinode.one()["spec"]["drivers"][0]["allocatable"] = {"count": 2}
    cluster.add_pod("agent", ownerReferences=[{"kind": "DaemonSet"}])
    for name in "abc":
        cluster.add_volume(name)
    cluster.add_pod("greedy", *"abc", phase="Pending", watched=False)
    snapshot = Tracker(cluster, rig.kubelet_dir, spread=0).snapshot
    rig.raise_limit = Mock(return_value=False)
    rig.monitor = Vacancy(
        cluster, rig, snapshot, rig.raise_limit, driver=DRIVER, taint_key="gate", wait=10
    )
    return cluster.node.one()


@pytest.mark.parametrize(
    "key", ["gate", "node.cilium.io/agent-not-ready", "karpenter.sh/unregistered"]
)
def test_it_looks_once_when_the_open_node_has_stayed_empty(rig, node, key):
    node["spec"]["taints"] = [{"key": key, "effect": "NoSchedule"}]
    rig.run(60)
    node["spec"]["taints"] = []
    rig.run(8)
    assert rig.api.requests == []
    rig.run(600)
    ((reason, message),) = rig.events
    assert reason == "TooManyVolumes"
    assert f"limit is 2: it has 3 volumes of driver {DRIVER}. Raise s3.maxVolumes" in message
    assert len(rig.asked("LIST")) == 1


@pytest.mark.parametrize("case", ["old", "used", "not-ready", "no-limit"])
def test_other_nodes_ask_nothing(rig, node, case):
    if case == "old":
        node["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    elif case == "used":
        rig.cluster.add_pod("web")
    elif case == "not-ready":
        node["status"]["conditions"] = []
    else:
        del rig.cluster.csinode.one()["spec"]["drivers"][0]["allocatable"]
    rig.run(60)
    assert rig.api.requests == []


@pytest.mark.parametrize("case", ["selects-other-nodes", "another-driver", "shared-handle"])
def test_a_pod_that_the_limit_does_not_stop_is_not_told(rig, node, case):
    csi = rig.api.objects["/api/v1/persistentvolumes/c"]["spec"]["csi"]
    if case == "selects-other-nodes":
        rig.api.objects["/api/v1/namespaces/default/pods/greedy"]["spec"]["nodeSelector"] = {
            "a": ""
        }
    else:
        csi |= {"driver": "other"} if case == "another-driver" else {"volumeHandle": "handle-a"}
    rig.run(60)
    assert (len(rig.asked("LIST")), rig.events) == (1, [])


@pytest.mark.parametrize("tolerations", [[], [{"key": "gpu", "operator": "Exists"}]])
def test_a_pod_is_told_only_by_a_node_whose_taints_it_tolerates(rig, node, tolerations):
    node["spec"]["taints"] = [{"key": "gpu", "effect": "NoSchedule"}]
    rig.api.objects["/api/v1/namespaces/default/pods/greedy"]["spec"]["tolerations"] = tolerations
    rig.run(60)
    assert len(rig.events) == len(tolerations)


def test_a_failed_look_is_not_repeated(rig, node):
    rig.api.broken = "LIST"
    rig.run(60)
    assert (len(rig.asked("LIST")), rig.events) == (1, [])


def test_a_flood_of_such_pods_costs_a_bounded_number_of_events(rig, node):
    for number in range(30):
        rig.cluster.add_pod(f"replica-{number}", *"abc", phase="Pending", watched=False)
    rig.run(60)
    assert len(rig.events) == 10


def test_a_limit_that_may_rise_does_so_for_the_largest_pod_that_it_can_take(rig, node):
    for name in "de":
        rig.cluster.add_volume(name)
    rig.cluster.add_pod("greedier", *"abcd", phase="Pending", watched=False)
    rig.cluster.add_pod("greediest", *"abcde", phase="Pending", watched=False)
    rig.raise_limit.side_effect = lambda count: count <= 4
    rig.run(60)
    assert [call.args for call in rig.raise_limit.mock_calls] == [(5,), (4,)]
    (refused, _), (raised, message) = rig.events
    assert (refused, raised) == ("TooManyVolumes", "VolumeLimitRaised")
    assert "from 2 to 4" in message
    assert "default/greedier" in message

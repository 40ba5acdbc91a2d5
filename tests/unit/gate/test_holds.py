"""What holds a node, what only gets a finding, and what is asked of the API server for it."""

import time
from unittest.mock import Mock

import pytest

from agent.gate.holds import NodeHolds
from agent.gate.model import CsiNodeEntry
from agent.gate.registry import Registry
from agent.gate.survey import Survey
from agent.kube.trim import trim_pod
from hack.lab import objects
from hack.lab.gated_node import KEY, taint
from tests.support.driver_charts import EBS, LINUX

TIMEOUT = 300


class Rig:
    """A node with the EBS driver's pod, entry and CSIDriver."""

    def __init__(self, folder):
        self.now, self.api, self.daemonset = 1000.0, Mock(), EBS.daemonset()
        self.api.text.return_value = '{"items": []}'
        self.api.find.side_effect = lambda _: self.daemonset
        self.api.pages.return_value = []
        self.node = {"metadata": {"name": "n", "labels": LINUX}, "spec": {}}
        owners = [{"kind": "DaemonSet", "name": EBS.name}]
        metadata = {"uid": "a", "namespace": "kube-system", "ownerReferences": owners}
        self.pod_spec = self.daemonset["spec"]["template"]["spec"]
        self.pods = [{"metadata": metadata, "spec": self.pod_spec}]
        self.entries = {EBS.driver: CsiNodeEntry("id", 25)}
        self.csidrivers = [objects.csi_driver(EBS.driver)]
        cluster = Mock()
        cluster.pods.items = lambda: list(map(trim_pod, self.pods))
        cluster.csidrivers.items = lambda: self.csidrivers
        self.survey = Survey(self.api, Mock())
        settings = {"own_driver": None, "taint_key": KEY, "discover": True, "timeout": TIMEOUT}
        self.holds = NodeHolds(cluster, Registry(folder), self.survey, (), **settings)

    def look(self, *, tainted=False, later=0):
        """The reasons of the holds and of the findings, once the survey has answered."""
        self.now += later
        self.node["spec"]["taints"] = [taint()] * tainted
        for _ in range(2):
            self.outlook = self.holds.assess(self.node, self.entries, is_joining=tainted)
            self.survey.step()
        return [h.fault for h in self.outlook.holds], [f.reason for f in self.outlook.findings]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    monkeypatch.setattr(time, "monotonic", lambda: rig.now)
    return rig


def test_a_driver_that_is_installed_after_the_node_opened_has_not_timed_out(rig):
    pods, rig.pods, rig.entries = rig.pods, [], {}
    assert rig.look(tainted=True) == ([], [])
    rig.pods = pods
    assert rig.look(later=2 * TIMEOUT) == ([], [])


def test_a_csidriver_that_is_deleted_makes_no_open_node_list_attachments(rig):
    assert rig.look(tainted=True) == ([], [])
    rig.csidrivers = []
    rig.look(later=10)
    rig.api.pages.assert_not_called()


def test_another_drivers_missing_csidriver_is_still_named_after_the_time_out(rig):
    rig.csidrivers = []
    assert rig.look(tainted=True) == (["CSIDriverMissing"], [])
    assert rig.look(tainted=True, later=TIMEOUT) == ([], ["CSIDriverMissing"])


def test_a_driver_with_no_limit_restarts_with_no_taint_and_stays_found(rig):
    rig.entries = {EBS.driver: CsiNodeEntry("id", None)}
    rig.look()
    rig.pods = []
    assert (rig.look(), rig.outlook.found) == (([], []), [EBS.driver])
    assert rig.api.mock_calls == []


@pytest.mark.parametrize(
    ("case", "told"),
    [
        ("usual", (["DriverRestarting"], [])),
        ("uninstalled", ([], [])),
        ("the-scheduler-waits", ([], [])),
        ("its-next-pod-would-be-kept-away", ([], [])),
        ("the-node-is-leaving", ([], [])),
    ],
)
def test_a_restart_holds_the_node_only_where_that_helps(rig, case, told):
    rig.look()
    rig.pods = []
    if case == "uninstalled":
        rig.daemonset = None
    elif case == "the-scheduler-waits":
        rig.csidrivers = [objects.csi_driver(EBS.driver, preventPodSchedulingIfMissing=True)]
    elif case == "its-next-pod-would-be-kept-away":
        rig.pod_spec["tolerations"] = []
    elif case == "the-node-is-leaving":
        rig.node["metadata"]["deletionTimestamp"] = "now"
    assert rig.look(later=1) == told


def test_a_restart_that_never_ends_lets_go_and_then_asks_little(rig):
    rig.look()
    rig.pods, rig.entries = [], {}
    rig.look()
    assert rig.look(later=TIMEOUT) == ([], ["DriverWaitTimedOut"])
    asked = rig.api.find.call_count
    for _ in range(60):
        rig.look(later=60)
    assert rig.api.find.call_count - asked <= 3

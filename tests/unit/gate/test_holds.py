"""What holds a node, what only gets a finding, and what is asked of the API server for it."""

import time
from unittest.mock import Mock

import pytest

from agent.gate.driver import GatedDriver
from agent.gate.gate import Gate
from agent.gate.holds import NodeHolds
from agent.gate.model import CsiNodeEntry, Fault, Mode, Plugin, Required
from agent.gate.registry import Registry
from agent.gate.survey import Survey
from agent.kube.client import ApiError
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
        self.folder, self.cluster = folder, (cluster := Mock())
        cluster.pods.items = lambda: list(map(trim_pod, self.pods))
        cluster.csidrivers.items = lambda: self.csidrivers
        self.start_afresh()

    def start_afresh(self, *, discover=True):
        self.survey = Survey(self.api, Mock())
        settings = {"own_driver": None, "taint_key": KEY, "discover": discover, "timeout": TIMEOUT}
        self.holds = NodeHolds(self.cluster, Registry(self.folder), self.survey, (), **settings)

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
        ("being-uninstalled", ([], [])),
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
    elif case == "being-uninstalled":
        rig.daemonset["metadata"]["deletionTimestamp"] = "now"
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


def test_an_agent_that_starts_as_the_drivers_pod_is_leaving_keeps_the_node_closed(rig):
    rig.pods[0]["metadata"]["deletionTimestamp"] = "now"
    assert rig.look(tainted=True) == (["DriverRestarting"], [])
    rig.pods, rig.entries = [{"metadata": {"uid": "b"}, "spec": rig.pod_spec}], {}
    assert rig.look(tainted=True) == (["DriverRestarting"], [])
    rig.entries = {EBS.driver: CsiNodeEntry("id", 25)}
    assert rig.look(tainted=True) == ([], [])


def test_the_last_pod_of_a_removed_driver_holds_no_node(rig):
    rig.pods[0]["metadata"]["deletionTimestamp"] = "now"
    rig.daemonset, rig.entries = None, {}
    assert rig.look(tainted=True) == ([], [])


def test_an_old_pod_that_is_stuck_beside_a_working_one_is_no_restart(rig):
    rig.pods.append({"metadata": {"uid": "old", "deletionTimestamp": "now"}, "spec": rig.pod_spec})
    assert rig.look() == ([], [])


def test_a_pod_with_a_registrars_flag_and_no_folder_of_the_node_is_no_driver(rig):
    rig.look()
    driver = rig.pods[0]
    rig.pods.append({"metadata": {"uid": "b"}, "spec": rig.pod_spec | {"volumes": []}})
    rig.look()
    rig.pods = [driver]
    assert rig.look() == ([], [])


def test_a_removed_driver_that_had_no_daemonset_is_not_reported_for_ever(rig):
    del rig.pods[0]["metadata"]["ownerReferences"]
    rig.look()
    rig.pods, rig.entries = [], {}
    assert rig.look() == (["DriverRestarting"], [])
    assert rig.look(later=TIMEOUT) == ([], [])


def test_a_restart_whose_gap_was_missed_ends_and_the_next_is_covered(rig):
    rig.look()
    rig.pods[0]["metadata"]["uid"] = "b"
    assert rig.look() == (["DriverRestarting"], [])
    assert rig.look(later=TIMEOUT) == ([], [])
    rig.pods = []
    assert rig.look() == (["DriverRestarting"], [])


@pytest.mark.parametrize(("works_for", "last"), [(5, []), (TIMEOUT, ["DriverRestarting"])])
def test_a_registrar_in_a_crash_loop_gets_one_time_out_in_all(rig, works_for, last):
    entries, held = rig.entries, []
    rig.look()
    for _ in range(4):
        rig.entries = {}
        held.append(rig.look(later=works_for)[0])
        rig.entries = entries
        assert rig.look(later=TIMEOUT / 2) == ([], [])
    assert (held[0], held[-1]) == (["DriverRestarting"], last)


def test_a_driver_that_the_taint_would_keep_away_restarts_without_it(rig):
    rig.pod_spec["tolerations"] = []
    rig.look()
    rig.entries = {}
    assert rig.look() == ([], ["DriverLacksToleration"])


def test_a_driver_that_was_removed_and_installed_again_is_covered_again(rig):
    pods, entries, daemonset = rig.pods, rig.entries, rig.daemonset
    rig.look()
    rig.pods, rig.entries, rig.daemonset = [], {}, None
    assert rig.look() == ([], [])
    rig.pods, rig.entries, rig.daemonset = pods, entries, daemonset
    assert rig.look(later=60) == ([], [])
    rig.pods = []
    assert rig.look(later=1) == (["DriverRestarting"], [])


def test_without_discovery_a_driver_that_nobody_listed_holds_nothing(rig):
    rig.start_afresh(discover=False)
    rig.entries = {}
    assert rig.look(tainted=True) == ([], [])


@pytest.mark.parametrize(
    ("status", "told"), [(403, ([], ["DriverDiscoveryFailed"])), (500, (["DriverNotChecked"], []))]
)
def test_only_a_list_that_may_yet_come_holds_the_node(rig, status, told):
    rig.api.text.side_effect = ApiError(status, "no")
    assert rig.look(tainted=True) == told


def test_a_driver_whose_attacher_is_at_work_needs_no_csidriver(rig):
    attachment = {"spec": {"attacher": EBS.driver}, "status": {"attached": True}}
    rig.csidrivers, rig.api.pages.return_value = [], [{"items": [attachment]}]
    assert rig.look(tainted=True) == ([], [])


def start_gate(rig):
    """A new agent, which also requires a driver that is down. Returns a function for one pass."""

    def patch(_path, operations, _kind):
        rig.node = rig.node | {"spec": {"taints": operations[-1]["value"]}}
        return rig.node

    def csinode():
        drivers = [{"name": n, "nodeID": "id", "allocatable": {"count": 25}} for n in rig.entries]
        return {"metadata": {"resourceVersion": "1"}, "spec": {"drivers": drivers}}

    def is_tainted(later=0):
        rig.now += later
        for _ in range(2):
            gate.step()
            rig.survey.step()
        return bool(rig.node["spec"].get("taints"))

    rig.start_afresh()
    cluster, rig.node["metadata"]["resourceVersion"] = rig.cluster, "1"
    cluster.node.one = cluster.read_node = lambda: rig.node
    cluster.csinode.one = cluster.read_csinode = csinode
    cluster.api.patch = patch
    prober = Mock(plugin=Plugin(Fault.NO_SOCKET), in_doubt=False)
    broken = GatedDriver(Required("broken.test"), Registry(rig.folder), prober, Mock())
    gate = Gate(cluster, [broken], rig.holds, Mode.STARTUP, KEY, 10)
    return is_tainted


@pytest.mark.parametrize("agent_restarts", [False, True])
def test_a_restarts_taint_goes_although_a_required_driver_is_down(rig, agent_restarts):
    is_tainted, entries = start_gate(rig), rig.entries
    assert not is_tainted()
    rig.entries = {}
    assert is_tainted()
    if agent_restarts:
        is_tainted = start_gate(rig)
        assert is_tainted()
    rig.entries = entries
    assert not is_tainted(later=TIMEOUT * agent_restarts)


def test_a_new_nodes_taint_waits_for_a_required_driver_without_end(rig):
    rig.node["spec"]["taints"] = [taint()]
    is_tainted = start_gate(rig)
    assert (is_tainted(), is_tainted(later=10 * TIMEOUT)) == (True, True)

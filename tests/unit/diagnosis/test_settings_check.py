"""A driver's taint that nobody lifts, and a kubelet folder that kubelet does not use."""

from agent.diagnosis import placement
from agent.diagnosis.facts import Facts
from agent.diagnosis.inventory.model import KubeNode, Pod, Snapshot
from agent.diagnosis.inventory.slots import count_slots
from agent.diagnosis.settings_check import SettingsCheck
from agent.report.events import PodRef

EFS, EBS = "efs.csi.aws.com/agent-not-ready", "ebs.csi.aws.com/agent-not-ready"


def test_only_a_lasting_taint_of_a_driver_outside_the_gate_is_named(rig):
    check = SettingsCheck(rig.kubelet_dir, ["ebs.csi.aws.com"])
    node = KubeNode("n", taint_keys=frozenset({EFS, EBS, "dedicated"}))
    facts = Facts(Snapshot(node), 0, patience=120)
    assert list(check.findings(facts)) == []
    rig.clock += 120
    [finding] = check.findings(facts)
    assert (finding.reason, finding.subject) == ("DriverTaintStays", EFS)
    assert "gate.drivers" in finding.next_step


def test_nobody_is_told_to_tolerate_a_drivers_taint():
    node = {"metadata": {"name": "n"}, "spec": {"taints": [{"key": EFS, "effect": "NoExecute"}]}}
    [said] = placement.obstacles({}, (), node, count_slots(Snapshot(KubeNode("n")), set()), None)
    assert (EFS in said, "gate.drivers" in said, "add the toleration" in said) == (
        True,
        True,
        False,
    )


def test_a_folder_with_no_running_pod_is_not_kubelets(tmp_path):
    def reasons(*pods):
        facts = Facts(Snapshot(KubeNode("n"), pods), 0, patience=120)
        return [finding.reason for finding in SettingsCheck(tmp_path, ()).findings(facts)]

    running = Pod(PodRef("default", "a", "uid-a"), running=("main",))
    static = Pod(PodRef("default", "b", "uid-b"), running=("main",), static=True)
    assert reasons(static, Pod(PodRef("default", "c", "uid-c"), "Pending")) == []
    assert reasons(running) == ["KubeletDirWrong"]
    (tmp_path / "pods/uid-a").mkdir(parents=True)
    assert reasons(running, static) == []

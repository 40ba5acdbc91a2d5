"""Hours in the life of a node: what is reported, when, and what it costs the API server."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest

from agent.diagnosis import inspector
from agent.diagnosis.signals import Linger
from agent.linux.holders import VolumeUser
from tests.support.fake_cluster import ATTACHMENTS

HOUR = 3600


def stamp(seconds_from_now):
    return (datetime.now(UTC) + timedelta(seconds=seconds_from_now)).isoformat()


def running(rig, name):
    rig.cluster.add_volume(name)
    rig.cluster.add_pod(name, name)
    rig.mount(name)
    rig.mount(name, pod=name)


def waiting(rig, **status):
    rig.cluster.add_volume("pv")
    rig.cluster.add_pod("pod", "pv", phase="Pending")
    rig.cluster.list_volumes(in_use=["pv"])
    if status:
        rig.cluster.add_attachment("pv", attached=False, **status)


@pytest.mark.parametrize("spec", [{}, {"unschedulable": True}], ids=["healthy", "only-cordoned"])
def test_a_restart_beside_running_pods_asks_nothing(rig, spec):
    for name in "abc":
        running(rig, name)
    rig.cluster.list_volumes(in_use="abc", attached="abc")
    rig.cluster.node.one()["spec"] = spec
    rig.start()
    rig.run(HOUR)
    assert rig.monitor.report.slots.volumes["disk.test"].used == 3
    assert rig.api.requests == []
    assert rig.reasons() == (["NodeDraining"] if spec else [])


def test_a_claim_that_kubelet_has_no_record_of_is_looked_up_once_and_not_at_start_up(rig):
    rig.cluster.add_volume("pv")
    for name in "ab":
        rig.cluster.add_pod(name, "pv")
    rig.start()
    rig.monitor.step()
    assert rig.api.requests == []
    rig.run(HOUR)
    assert len(rig.api.requests) == 2


def test_a_volume_that_leaves_in_time_costs_one_read_and_no_finding(rig):
    rig.cluster.list_volumes(in_use=["pv"], attached=["pv"])
    rig.start()
    rig.run(100)
    rig.cluster.list_volumes(attached=["pv"])
    rig.run(100)
    rig.cluster.list_volumes()
    rig.run(HOUR)
    assert rig.events == []
    assert [verb for verb, _ in rig.api.requests] == ["GET"]


def test_no_volume_is_called_unwanted_while_a_pods_claims_cannot_be_read(rig):
    rig.cluster.add_pod("pod", "pv")
    rig.cluster.list_volumes(in_use=["pv"], attached=["pv"])
    rig.api.broken = ""
    rig.start()
    rig.run(HOUR)
    assert rig.events == []
    assert len(rig.api.requests) < 20


def test_a_lookup_that_fails_neither_clears_findings_nor_holds_back_new_ones(rig):
    rig.mount("left", pod="gone")
    rig.cluster.add_attachment("leak")
    rig.start()
    rig.monitor.look_now()
    rig.run(200)
    before = rig.reasons()
    assert before == ["AttachmentLeaked", "VolumeStillMounted"]
    rig.api.broken = "persistentvolumeclaims"
    for number in range(60):
        rig.cluster.add_pod(f"new-{number}", "unknown", phase="Pending")
    rig.cluster.node.one()["spec"]["unschedulable"] = True
    rig.run(30)
    assert rig.reasons() == sorted([*before, "NodeDraining"])
    assert len([path for path in rig.asked("GET") if "claims" in path]) <= 7


def test_a_volume_in_use_without_a_mount_names_the_namespace_that_kept_it(rig):
    rig.cluster.list_volumes(in_use=["pv"], attached=["pv"])
    rig.verdict = replace(
        rig.verdict, holders=(VolumeUser("private mount", "/x", 7, "logger", None),)
    )
    rig.start()
    rig.run(110)
    assert rig.events == []
    rig.run(HOUR)
    ((reason, message),) = rig.events
    assert reason == "VolumeStillInUse"
    assert "process 7 (logger) keeps a private mount at /x" in message


def test_a_left_over_target_does_not_blame_the_pod_that_shares_the_volume(rig):
    running(rig, "pv")
    left = f"{rig.mount('pv', pod='gone')}/mount"
    holders = [
        VolumeUser("open", "/data/x", 5, "app", "uid-pv"),
        VolumeUser("cwd", left, 6, "sh", None),
    ]
    rig.verdict = replace(
        rig.verdict, holders=(*holders, VolumeUser("host mount", left, 1, "", None))
    )
    rig.start()
    rig.run(200)
    ((reason, message),) = rig.events
    assert reason == "VolumeStillMounted"
    assert f"Held: process 6 (sh) has its working directory at {left}." in message


@pytest.mark.parametrize(
    ("status", "reason", "lists"),
    [
        pytest.param({}, "AttachStalled", True, id="no-attachment"),
        pytest.param({"attachError": None}, "AttachStalled", False, id="no-answer"),
        pytest.param(
            {"attachError": {"message": "RequestLimitExceeded"}},
            "AttachFailed",
            False,
            id="a-throttled-cloud-makes-no-node-list",
        ),
        pytest.param(
            {"attachError": {"message": "VolumeInUse"}}, "AttachFailed", True, id="in-use"
        ),
    ],
)
def test_a_waiting_pod(rig, status, reason, lists):
    waiting(rig, **status)
    rig.start()
    rig.run(3 * HOUR)
    assert [event[0] for event in rig.events] == [reason]
    assert bool(rig.asked("LIST")) == lists
    assert len(rig.asked("LIST")) < 10


def test_a_multi_node_volume_is_not_blamed_on_another_node(rig):
    waiting(rig)
    rig.cluster.add_attachment("pv", "node2")
    rig.api.objects["/api/v1/persistentvolumes/pv"]["spec"]["accessModes"] = ["ReadWriteMany"]
    rig.start()
    rig.run(300)
    assert rig.reasons() == ["AttachStalled"]


def test_an_attachment_that_cannot_be_read_is_not_called_missing(rig):
    waiting(rig)
    rig.api.broken = ATTACHMENTS
    rig.start()
    rig.run(300)
    assert "could not check attachment" in rig.findings.all()[0].evidence


def test_a_detach_that_nobody_answers_is_found_without_a_list(rig):
    rig.cluster.list_volumes(attached=["pv"])
    rig.start()
    rig.run(60)
    rig.cluster.list_volumes()
    rig.cluster.add_attachment("pv")["metadata"]["deletionTimestamp"] = stamp(-HOUR)
    rig.run(300)
    assert rig.reasons() == ["DetachStalled"]
    assert rig.asked("LIST") == []


def test_a_leak_is_still_reported_after_a_restart_and_leaves_no_file_behind(rig):
    name = rig.cluster.add_attachment("pv")["metadata"]["name"]
    rig.start()
    rig.monitor.look_now()
    rig.api.broken = ""  # The second agent never gets to read it; the third must still know.
    for _ in range(2):
        rig.start()
        rig.run(100)
        rig.api.broken = None
    assert rig.reasons() == ["AttachmentLeaked"]
    assert len(rig.asked("LIST")) == 1
    del rig.api.objects[f"{ATTACHMENTS}/{name}"]
    rig.run(600)
    assert rig.reasons() == []
    assert list(rig.kubelet_dir.iterdir()) == []


def test_a_finished_pod_that_only_a_finalizer_keeps_is_no_storage_problem(rig):
    rig.cluster.add_volume("pv")
    ending = {"deletionTimestamp": stamp(-HOUR), "finalizers": ["example.com/tracking"]}
    rig.cluster.add_pod("job", "pv", phase="Succeeded", **ending)
    rig.start()
    rig.run(HOUR)
    assert rig.events == []


def test_the_next_step_fits_in_the_event_however_many_hold_the_volume(rig):
    rig.mount("pvc-0c6f9d2e-58c1-4a7b-9f3e-0123456789ab", pod="gone")
    holders = (VolumeUser("private mount", "/x" * 900, pid, "c" * 15, "u" * 36) for pid in range(9))
    rig.verdict = replace(rig.verdict, holders=tuple(holders))
    rig.start()
    rig.run(200)
    ((_, message),) = rig.events
    assert len(message.replace(str(rig.kubelet_dir), "/var/lib/kubelet")) <= 1024


@pytest.mark.parametrize(
    ("deadline", "taints", "stuck"),
    [
        pytest.param(HOUR, [], False, id="within-a-long-grace-period"),
        pytest.param(HOUR, [{"key": "karpenter.sh/disruption"}], True, id="holding-up-a-drain"),
        pytest.param(-60, [], False, id="a-little-late"),
        pytest.param(-HOUR, [], True, id="long-overdue"),
    ],
)
def test_a_terminating_pod(rig, deadline, taints, stuck):
    ending = {"deletionTimestamp": stamp(deadline), "deletionGracePeriodSeconds": 2 * HOUR}
    rig.cluster.add_pod("pod", "pv", **ending)
    rig.mount("pv", pod="pod")
    rig.cluster.node.one()["spec"]["taints"] = taints
    rig.start()
    rig.run(60)
    assert ("PodStuckTerminating" in rig.reasons()) == stuck


@pytest.mark.parametrize(
    ("cordoned", "deadline", "served", "waits"),
    [
        pytest.param(True, 60, True, True, id="terminating-on-a-draining-node"),
        pytest.param(False, 60, True, False, id="no-drain"),
        pytest.param(True, None, True, False, id="a-rollout-on-a-cordoned-node"),
        pytest.param(True, 60, False, False, id="no-s3-volume"),
        pytest.param(True, -HOUR, True, False, id="stuck-on-something-else"),
    ],
)
def test_the_wait_after_sigterm(rig, cordoned, deadline, served, waits):
    rig.cluster.node.one()["spec"]["unschedulable"] = cordoned
    rig.cluster.add_pod("pod", deletionTimestamp=deadline and stamp(deadline))
    linger = Linger(rig.cluster, lambda: {"uid-pod"} if served else set())
    assert bool(linger.reason()) == waits


@pytest.mark.parametrize(("message", "waits"), [("node is shutting down", True), ("PLEG", False)])
def test_in_a_graceful_shutdown_the_agent_waits_for_pods_that_nobody_deletes(rig, message, waits):
    rig.cluster.node.one()["status"]["conditions"][0] |= {"status": "False", "message": message}
    rig.cluster.add_pod("pod")
    served = {"uid-pod"}
    linger = Linger(rig.cluster, served.copy)
    assert bool(linger.reason()) == waits
    served.clear()
    assert linger.reason() is None


def test_a_pod_evicted_after_sigterm_does_not_prolong_the_wait(rig):
    rig.cluster.node.one()["spec"]["unschedulable"] = True
    served = {"uid-first", "uid-second"}
    linger = Linger(rig.cluster, served.copy)
    rig.cluster.add_pod("first", deletionTimestamp=stamp(60))
    assert "default/first" in linger.reason()
    rig.cluster.add_pod("second", deletionTimestamp=stamp(60))
    served.remove("uid-first")
    assert linger.reason() is None


KARPENTER = {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}
OLD_KARPENTER = {"taints": [{"key": "karpenter.sh/disruption", "effect": "NoSchedule"}]}
BY_KEY = {"key": "karpenter.sh/disrupted", "operator": "Exists"}


@pytest.mark.parametrize(
    ("drain", "owner", "toleration", "blocking"),
    [
        pytest.param(KARPENTER, "DaemonSet", None, True, id="karpenter-evicts-a-daemonset"),
        pytest.param(KARPENTER, "ReplicaSet", BY_KEY, False, id="and-spares-who-tolerates"),
        pytest.param(KARPENTER, "Job", {"operator": "Exists"}, False, id="any-taint"),
        pytest.param(KARPENTER, "Job", BY_KEY | {"effect": "NoExecute"}, True, id="other-effect"),
        pytest.param(KARPENTER, "Node", None, False, id="a-static-pod"),
        pytest.param(OLD_KARPENTER, "Job", BY_KEY, True, id="the-other-versions-key"),
        pytest.param({"unschedulable": True}, "DaemonSet", None, False, id="kubectl-spares-it"),
        pytest.param({"unschedulable": True}, "Job", {"operator": "Exists"}, True, id="kubectl"),
    ],
)
def test_whose_volume_blocks_a_drain(rig, drain, owner, toleration, blocking):
    rig.cluster.add_pod("pod", "pv", watched=False, ownerReferences=[{"kind": owner}])
    pod = rig.api.objects["/api/v1/namespaces/default/pods/pod"]
    pod["spec"]["tolerations"] = toleration and [toleration]
    rig.cluster.pods.objects = rig.cluster.read_pods()
    rig.mount("pv", pod="pod")
    rig.cluster.node.one()["spec"] = drain
    rig.start()
    rig.run(60)
    assert [hold.blocking for hold in rig.monitor.report.holds] == [blocking]


@pytest.mark.parametrize("access", [True, False])
def test_host_access_is_advised_only_where_it_is_missing(rig, monkeypatch, access):
    monkeypatch.setattr(inspector, "host_access_problem", lambda: None if access else "no hostPID")
    no_disks = Mock(all=list, number_at=lambda _: None)
    rig.inspect = inspector.Inspector(no_disks, enabled=True).inspect
    rig.cluster.add_attachment("leak")
    rig.start()
    rig.monitor.look_now()
    [finding] = rig.findings.all()
    assert "could not check" in finding.evidence
    assert ("hostAccess" in finding.next_step) != access

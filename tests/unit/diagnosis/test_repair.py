"""Repair deletes on a fresh and complete proof, and on nothing less."""

from dataclasses import replace

import pytest

from agent.diagnosis.inspector import Inspection
from agent.linux.holders import VolumeUser


def leak(rig, repair):
    """Up to the last seconds of the grace period."""
    rig.cluster.add_volume("pv")
    item = rig.cluster.add_attachment("pv")
    rig.start(repair)
    rig.monitor.look_now()
    rig.run(590)
    assert rig.reasons() == ["AttachmentLeaked"]
    assert rig.asked("DELETE") == []
    return item


def test_a_leak_is_deleted_after_the_grace_with_its_disk_claimed_throughout(rig):
    name = leak(rig, "on")["metadata"]["name"]
    rig.run(40)
    assert [path.rsplit("/", 1)[1] for path in rig.asked("DELETE")] == [name]
    assert ("LIST", "/api/v1/pods") in rig.claimed_at
    assert rig.claimed_at[-1][0] == "DELETE"
    assert [reason for reason, _ in rig.events] == ["AttachmentLeaked", "AttachmentDeleted"]
    assert rig.reasons() == []


@pytest.mark.parametrize(("mode", "events"), [("off", []), ("dry-run", ["RepairDryRun"])])
def test_nothing_is_deleted_unless_repair_is_on(rig, mode, events):
    leak(rig, mode)
    rig.run(3600)
    assert rig.asked("DELETE") == []
    assert [reason for reason, _ in rig.events[1:]] == events


def a_pod_that_the_watch_missed(rig, item):
    rig.cluster.add_pod("new", "pv", phase="Pending", watched=False)
    return "pod default/new uses it"


def a_pod_with_another_pv_of_the_same_disk(rig, item):
    rig.cluster.add_volume("twin")
    pvs = "/api/v1/persistentvolumes"
    rig.api.objects[f"{pvs}/twin"] = rig.api.objects[f"{pvs}/pv"]
    rig.cluster.add_pod("new", "twin", watched=False)
    return "pod default/new uses it"


def a_pod_whose_claim_is_missing(rig, item):
    rig.cluster.add_pod("new", "unknown", watched=False)
    return "could not check claim default/unknown"


def volumes_in_use_that_the_watch_missed(rig, item):
    stale = rig.cluster.node.one()
    fresh = stale | {"status": dict(stale["status"])}
    fresh["status"]["volumesInUse"] = ["kubernetes.io/csi/disk.test^handle-pv"]
    rig.cluster.read_node = lambda: fresh
    return "volumesInUse"


def a_mount_made_during_the_proof(rig, item):
    node = rig.cluster.node.one()
    rig.cluster.read_node = lambda: rig.mount("pv") and node
    return "it is mounted at"


def a_mount_without_a_record(rig, item):
    (rig.mount("other") / "vol_data.json").unlink()
    return "could not check which volume is mounted"


def a_torn_record(rig, item):
    (rig.mount("other") / "vol_data.json").write_text('{"driverN')
    rig.mounts.clear()
    return "not a volume record"


def a_process(rig, item):
    rig.verdict = replace(rig.verdict, holders=(VolumeUser("open", "/dev/vdb", 9, "dd", None),))
    return "process 9 (dd)"


def a_device_mapper_table(rig, item):
    rig.verdict = replace(rig.verdict, claims=("/dev/dm-0 is built on /dev/vdb",))
    return "dm-0"


def a_process_that_cannot_be_read(rig, item):
    rig.verdict = replace(rig.verdict, gaps=("process 9: Permission denied",))
    return "could not check the host"


def no_known_disk(rig, item):
    rig.verdict = Inspection()
    return "could not check its block device"


def an_api_failure(rig, item):
    rig.api.broken = "LIST /api/v1/pods"
    return "could not check: HTTP 503"


def another_machine_with_this_name(rig, item):
    rig.cluster.node.one()["status"]["nodeInfo"]["bootID"] = "another"
    return "this machine is node node1"


def a_pv_recreated_for_another_disk(rig, item):
    rig.api.objects["/api/v1/persistentvolumes/pv"]["spec"]["csi"]["volumeHandle"] = "other"
    return "does not match its PV"


@pytest.mark.parametrize(
    "obstacle",
    [
        a_pod_that_the_watch_missed,
        a_pod_with_another_pv_of_the_same_disk,
        a_pod_whose_claim_is_missing,
        volumes_in_use_that_the_watch_missed,
        a_mount_made_during_the_proof,
        a_mount_without_a_record,
        a_torn_record,
        a_process,
        a_device_mapper_table,
        a_process_that_cannot_be_read,
        no_known_disk,
        an_api_failure,
        another_machine_with_this_name,
        a_pv_recreated_for_another_disk,
    ],
)
def test_repair_is_refused_for(rig, obstacle):
    expected = obstacle(rig, leak(rig, "on"))
    rig.run(300)
    assert rig.asked("DELETE") == []
    (message,) = [message for reason, message in rig.events if reason == "RepairRefused"]
    assert expected in message


@pytest.mark.parametrize("field", ["uid", "resourceVersion"])
def test_an_attachment_that_changes_during_the_proof_survives(rig, field):
    item, node = leak(rig, "on"), rig.cluster.node.one()
    rig.cluster.read_node = lambda: item["metadata"].update({field: "changed"}) or node
    rig.run(30)
    assert item in rig.api.objects.values()
    assert rig.events[-1][0] == "RepairFailed"


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ({"attachError": {"message": "PV is marked for deletion"}}, "VolumeMarkedForDeletion"),
        ({"attachError": {"message": "no"}}, "AttachFailed"),
        ({}, "AttachStalled"),
    ],
)
def test_an_attachment_that_never_attached_is_explained_and_left(rig, status, reason):
    rig.cluster.add_attachment("pv", attached=False, **status)
    rig.start("on")
    rig.monitor.look_now()
    rig.run(3600)
    assert [event[0] for event in rig.events] == [reason]
    assert rig.asked("DELETE") == []

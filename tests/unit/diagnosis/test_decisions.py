"""The parsers and pure decisions of the inventory and the diagnosis."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.diagnosis.explain import parse_name
from agent.diagnosis.inspector import Subject, disks_of, is_named_after
from agent.diagnosis.inventory import export
from agent.diagnosis.inventory.local import scan
from agent.diagnosis.inventory.model import KubeNode, Pod, Snapshot
from agent.diagnosis.inventory.slots import count_slots
from agent.diagnosis.signals import drained_by
from agent.diagnosis.suspects import VolumeStage, find_suspects
from agent.kube import intree, scheduling
from agent.kube.volumes import PersistentVolume, VolumeId
from agent.linux.disks import BlockDevice, Disks
from agent.report.control import ControlError
from agent.report.events import PodRef

ids = st.builds(VolumeId, st.sampled_from("ab"), st.sampled_from("1234"))
id_sets = st.frozensets(ids)
pods = st.builds(
    Pod,
    ref=st.builds(PodRef, st.just("ns"), st.just("pod"), st.uuids().map(str)),
    phase=st.sampled_from(["Pending", "Running", "Succeeded", "Failed"]),
    volumes=st.lists(st.builds(PersistentVolume, ids), max_size=3).map(tuple),
)
json_values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["driverName", "volumeHandle", "specVolID"]), inner)
    ),
    max_leaves=5,
)
NOTICE = "aws-node-termination-handler/scheduled-maintenance"


@pytest.mark.parametrize(
    ("node", "by"),
    [
        (KubeNode("n"), None),
        (KubeNode("n", unschedulable=True), "cordon"),
        (KubeNode("n", unschedulable=True, taint_keys={"karpenter.sh/disrupted"}), "karpenter"),
        (KubeNode("n", taint_keys={"karpenter.sh/disruption"}), "karpenter"),
        (KubeNode("n", taint_keys={"ToBeDeletedByClusterAutoscaler"}), "cluster-autoscaler"),
        (KubeNode("n", taint_keys={"DeletionCandidateOfClusterAutoscaler"}), None),
        (KubeNode("n", taint_keys={"aws-node-termination-handler/spot-itn"}), "termination-notice"),
        (KubeNode("n", taint_keys={"node.cloudprovider.kubernetes.io/shutdown"}), "shutdown"),
        (KubeNode("n", unschedulable=True, shutting_down=True), "shutdown"),
        (KubeNode("n", deleting=True), "node-deletion"),
        (KubeNode("n", exists=False), "node-deletion"),
        (KubeNode("n", unschedulable=True, taint_keys={NOTICE}), "termination-notice"),
        (KubeNode("n", taint_keys={NOTICE, "node.kubernetes.io/out-of-service"}), "shutdown"),
        (KubeNode("n", deleting=True, taint_keys={NOTICE}), "node-deletion"),
    ],
)
def test_who_drains(node, by):
    assert drained_by(node) == by


@given(st.lists(pods, max_size=5), id_sets)
def test_a_second_user_of_a_volume_takes_a_pod_slot_and_no_volume_slot(some, attached):
    once = count_slots(Snapshot(KubeNode("n"), tuple(some)), attached)
    twice = count_slots(Snapshot(KubeNode("n"), tuple(some * 2)), attached | once.taken)
    assert (twice.pods.used, twice.volumes) == (2 * once.pods.used, once.volumes)


@given(st.lists(pods, max_size=5), id_sets, id_sets, id_sets)
def test_each_unwanted_volume_is_suspected_once_and_no_wanted_one(some, in_use, attached, earlier):
    snapshot = Snapshot(KubeNode("n", in_use=in_use, attached=attached), tuple(some))
    wanted = {volume for pod in some if not pod.finished for volume in pod.volume_ids}
    leaving = [
        s.id for s in find_suspects(snapshot, earlier) if s.stage is not VolumeStage.ATTACHING
    ]
    assert sorted(leaving) == sorted((in_use | attached | earlier) - wanted)


def test_drivers_that_are_not_registered_share_one_metric_label():
    volumes = tuple(PersistentVolume(VolumeId(f"made-up-{n}", "h")) for n in range(100))
    snapshot = Snapshot(KubeNode("n"), (Pod(PodRef("a", "b", "c"), volumes=volumes),), {"real": 3})
    families = {f.name: f for f in export.metrics(snapshot, count_slots(snapshot, ()))}
    samples = families["csi_node_agent_volume_slots_used"].samples
    assert {s.labels["driver"]: s.value for s in samples} == {"other": 100, "real": 0}


@given(st.binary(max_size=40) | json_values.map(lambda value: json.dumps(value).encode()))
def test_any_record_is_a_volume_or_is_named_as_unreadable(tmp_path_factory, content):
    root = tmp_path_factory.getbasetemp() / "records"
    (folder := root / "pods/u/volumes/kubernetes.io~csi/pv").mkdir(parents=True, exist_ok=True)
    (folder / "vol_data.json").write_bytes(content)
    volumes, unreadable = scan(str(root), [])
    assert len(volumes) + len(unreadable) == 1
    assert all(isinstance(text, str) for v in volumes for text in (*v.id, v.name))


def test_a_record_that_is_a_pipe_does_not_block(tmp_path):
    (folder := tmp_path / "plugins/kubernetes.io/csi/d/hash").mkdir(parents=True)
    os.mkfifo(folder / "vol_data.json")
    assert scan(str(tmp_path), []) == ((), (f"{folder}/vol_data.json: not a volume record",))


@pytest.mark.parametrize(
    ("zone", "location"),
    [
        ("", "zones/UNSPECIFIED"),
        ("eu-w1-a", "zones/eu-w1-a"),
        ("eu-w1-a__eu-w1-b", "regions/eu-w1"),
    ],
)
def test_an_in_tree_gce_disk_is_named_by_its_zone(zone, location):
    found = intree.translate(
        {"gcePersistentDisk": {"pdName": "d"}}, {"topology.kubernetes.io/zone": zone}
    )
    assert found.handle == f"projects/UNSPECIFIED/{location}/disks/d"


@pytest.mark.parametrize(
    ("identity", "handle", "matches"),
    [
        ("vol0a1b2c3d4e5f", "vol-0a1b2c3d4e5f", True),
        ("nvme-Amazon_Elastic_Block_Store_vol0a1b2c3d4e5f", "vol-0a1b2c3d4e5f", True),
        ("google-pvc-1234-abcd", "projects/p/zones/z/disks/pvc-1234-abcd", True),
        ("0c6f9d2e-58c1-4a7b-9", "0c6f9d2e-58c1-4a7b-9f3e-0123456789ab", True),
        ("database-10", "database-1", False),
        ("mydatabase-1", "database-1", False),
        ("data", "data", False),
        ("anything-at-all", ".*.*.*.*.*", False),
    ],
)
def test_which_disk_is_the_volume(identity, handle, matches):
    assert is_named_after(BlockDevice("x", frozenset({identity}), ()), handle) == matches


def test_a_device_path_alone_never_identifies_a_disk_with_another_serial():
    subject = Subject(VolumeId("ebs", "vol-0aaaaaaaa"))
    ours = BlockDevice("nvme1n1", frozenset({"vol0aaaaaaaa"}), (("nvme1n1", 1),), has_serial=True)
    other = BlockDevice("nvme2n1", frozenset({"vol0bbbbbbbb"}), (("nvme2n1", 2),), has_serial=True)
    plain = BlockDevice("xvdaa", frozenset(), (("xvdaa", 3),))
    assert disks_of(subject, [other, plain], hinted=2) == ()
    assert disks_of(subject, [other, plain], hinted=3) == (plain,)
    assert disks_of(subject, [ours, other], hinted=2) == (ours, other)


def test_a_device_mapper_table_on_a_partition_holds_the_disk(tmp_path):
    files = {"size": "8", "dev": "259:0", "device/serial": "vol01  \n"}
    files |= {"nvme1n1p1/partition": "1", "nvme1n1p1/dev": "259:1", "nvme1n1p1/holders/dm-3": ""}
    for name, text in files.items():
        (path := tmp_path / "block/nvme1n1" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "disk/by-id").mkdir(parents=True)
    (tmp_path / "disk/by-id/nvme-x").symlink_to("../../nvme1n1")
    disks = Disks(str(tmp_path), str(tmp_path))
    (disk,) = disks.all()
    assert disk.has_serial
    assert disk.identities == {"vol01", "nvme-x"}
    assert [name for name, _ in disk.parts] == ["nvme1n1", "nvme1n1p1"]
    assert disks.built_on(disk) == ["dm-3"]


@pytest.mark.parametrize("hint", ["", "/etc/passwd", "/dev/../etc/passwd", "/dev/null", "/dev/\0"])
def test_an_attachments_device_path_must_be_a_block_device(hint):
    assert Disks(dev="/dev").number_at(hint) is None


def affinity(*terms):
    terms = [
        {
            "matchExpressions": [
                dict(zip(("key", "operator", "values"), r, strict=True)) for r in term
            ]
        }
        for term in terms
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


HOST = "kubernetes.io/hostname"


@pytest.mark.parametrize(
    ("spec", "selects", "pinned"),
    [
        ({}, True, False),
        ({"nodeSelector": {HOST: "h"}}, True, True),
        ({"nodeSelector": {HOST: "h", "gpu": "yes"}}, False, False),
        (affinity([(HOST, "In", ["other"])], [("cores", "Gt", ["4"])]), True, False),
        (affinity([(HOST, "In", ["h"]), ("gpu", "DoesNotExist", None)]), True, True),
        (affinity([(HOST, "NotIn", ["other"]), ("cores", "Exists", None)]), True, False),
        (affinity([("cores", "Lt", ["4"])], [(HOST, "Gt", ["1"])], []), False, False),
    ],
)
def test_node_selection(spec, selects, pinned):
    node = {"metadata": {"name": "n", "labels": {HOST: "h", "cores": "8"}}}
    assert (scheduling.selects(spec, node), scheduling.is_pinned(spec, node)) == (selects, pinned)


def test_a_bare_pod_name_is_in_the_default_namespace():
    assert parse_name("web-0") == ("default", "web-0")
    assert parse_name(" shop/web.0 ") == ("shop", "web.0")


@pytest.mark.parametrize("text", ["", "/", "a/", "a/b/c", "../x", "a/..", "a/b?watch=1", "x" * 999])
def test_what_is_not_a_pod_name_is_refused(text):
    with pytest.raises(ControlError, match="NAMESPACE/NAME"):
        parse_name(text)

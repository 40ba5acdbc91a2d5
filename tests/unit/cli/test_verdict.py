"""From a laptop, the first line of `explain` has the verdict, the cause and the next step."""

import itertools

import pytest

ZONE = "topology.kubernetes.io/zone"
GATE = "csi-node-agent/not-ready"
STORE = "Volume pv-data has files that are not in the bucket: the store refuses connections."


@pytest.fixture
def claim(laptop):
    return laptop.claim("data")


def has(line, *parts):
    assert [part for part in parts if part not in line] == [], line


def test_a_healthy_pod_is_fine_and_other_pods_stay_out(laptop, claim):
    failing = 's3_volume_failing{daemon="1",volume="pv-theirs"} 1.0'
    laptop.node("a", 'findings{reason="VolumeFailing"} 1.0', failing)
    laptop.claim("theirs")
    laptop.event(laptop.pod("stranger", "theirs", node="a"), "VolumeFailing", "HTTP 403.")
    web = laptop.pod("web", "data", node="a")
    laptop.event(web, "FailedMount", "Long ago.", by="kubelet")
    laptop.event(web, "VolumeFailing", "Mended since.")
    for subject in ("web", "pvc/data"):
        has(laptop.first_line(f"explain {subject}"), "is fine")
        said = laptop.run(f"explain {subject} -o json").stdout
        assert ("stranger" in said, "theirs" in said) == (False, False)
    has(laptop.first_line("explain stranger"), "has a problem", "HTTP 403.")
    assert [laptop.run(f"explain {p} --exit-code").exit_code for p in ("web", "stranger")] == [0, 3]


def test_a_warning_that_cannot_be_confirmed_is_not_called_fine(laptop, claim):
    laptop.node("a")
    laptop.server.metrics.clear()
    laptop.event(laptop.pod("web", "data", node="a"), "VolumeFailing", "HTTP 403.")
    has(laptop.first_line("explain web"), "Could not tell", "HTTP 403.")


def test_a_missing_csidriver_is_named(laptop):
    laptop.node("a")
    laptop.claim("data", driver="nfs.csi.test")
    laptop.attachment("data", "a", driver="nfs.csi.test", attached=False)
    web = laptop.pod("web", "data", node="a", state="waiting")
    laptop.event(web, "AttachStalled", "Check the controller.")
    has(laptop.first_line("explain web"), "CSIDriverMissing", "no CSIDriver object nfs.csi.test")


@pytest.mark.parametrize("subject", ["web-2-new", "pvc/data"])
@pytest.mark.parametrize("is_developer", [False, True])
def test_a_rolling_update_with_a_disk(laptop, claim, subject, is_developer):
    laptop.node("a")
    laptop.node("b")
    laptop.pod("web-1-old", "data", node="a", owner="web-1")
    new = laptop.pod("web-2-new", "data", node="b", state="waiting", owner="web-2")
    laptop.event(new, "FailedAttachVolume", 'Multi-Attach error for volume "pv-data"', by="kcm")
    for word in ("storage.k8s.io", "nodes", "persistentvolumes/") if is_developer else ():
        laptop.server.refusals[word] = itertools.repeat(403)
    line = laptop.first_line(f"explain {subject}")
    has(line, "team/web-1-old", "node a", "Waiting will not help", "deployment web", "Recreate")


def test_a_volume_that_is_never_attached_is_not_blamed_on_its_other_pod(laptop):
    laptop.add("csidrivers", "s3", spec={"attachRequired": False})
    laptop.claim("data", driver="s3")
    laptop.node("b")
    laptop.pod("old", "data", node="a")
    new = laptop.pod("new", "data", node="b", state="waiting")
    laptop.event(new, "FailedMount", "The bucket does not exist.", by="kubelet")
    has(laptop.first_line("explain new"), "The bucket does not exist.")


def test_a_volume_in_another_zone(laptop):
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["east"]}]}
    laptop.claim("data", nodeAffinity={"required": {"nodeSelectorTerms": [term]}})
    laptop.node("a", labels={ZONE: "west"})
    laptop.pod("web", "data", scheduler="1 node(s) didn't match PersistentVolume's node affinity.")
    has(laptop.first_line("explain web"), f"{ZONE}=east", f"{ZONE}=west")
    laptop.node("b", labels={ZONE: "east"})
    assert "east" not in laptop.first_line("explain web")


def test_a_detaching_disk_has_the_last_slot(laptop, claim):
    laptop.node("a", limit=1)
    laptop.claim("old")
    deleted = {"deletionTimestamp": "2020-01-01T00:00:00Z"}
    name = laptop.attachment("old", "a", metadata=deleted, detachError={"message": "it is busy"})
    laptop.pod("web", "data", scheduler="1 node(s) exceed max volume count.")
    has(laptop.first_line("explain web"), name, "it is busy")


def test_a_long_change_of_ownership(laptop, claim):
    laptop.node("a")
    web = laptop.pod("web", "data", node="a", state="waiting", securityContext={"fsGroup": 7})
    laptop.event(web, "VolumePermissionChangeInProgress", "processed 9 files", by="kubelet")
    has(laptop.first_line("explain web"), "fsGroup 7", "OnRootMismatch")


@pytest.mark.parametrize("subject", ["web", "node/new"])
def test_a_pod_that_the_gate_holds(laptop, claim, subject):
    laptop.node("new", taints=[GATE], storage="CSI driver ebs is not ready: it has no socket.")
    laptop.pod("web", "data", scheduler="1 node(s) had untolerated taint(s).")
    has(laptop.first_line(f"explain {subject}"), "new", GATE, "ebs", "it has no socket", "Next:")


def test_a_pod_that_waits_for_something_else_is_told_so(laptop, claim):
    laptop.node("a")
    laptop.node("gpu", taints=[GATE, "gpu"], storage="Not ready.")
    laptop.pod("web", "data", scheduler="1 Insufficient cpu, 1 node(s) had untolerated taint(s).")
    has(laptop.first_line("explain web"), "is fine", "Insufficient cpu")


@pytest.mark.parametrize("subject", ["job", "pvc/data", "node/a"])
@pytest.mark.parametrize("reason", ["UploadsPending", "PodHeld"])
@pytest.mark.parametrize("port_is_open", [True, False])
def test_a_pod_that_its_files_hold(laptop, claim, subject, reason, port_is_open):
    series = [f'findings{{reason="{each}"}} 1.0' for each in ("NodeDraining", reason)]
    laptop.node("a", *series)["spec"]["unschedulable"] = True
    if not port_is_open:
        laptop.server.metrics.clear()
    job = laptop.pod("job", "data", node="a", state="terminated")
    laptop.event(job, reason, STORE)
    laptop.event(job, "FailedKillPod", "deadline exceeded", by="kubelet")
    has(laptop.first_line(f"explain {subject}"), reason, "the store refuses connections")


@pytest.mark.parametrize(
    ("mode", "event", "words"),
    [
        (None, "", "StorageClass fast does not exist"),
        ("WaitForFirstConsumer", "", "is fine"),
        ("Immediate", "", "Check that its controller"),
        ("Immediate", "Access denied.", "Access denied."),
    ],
)
def test_a_claim_that_is_not_bound(laptop, mode, event, words):
    wish, status = {"storageClassName": "fast"}, {"phase": "Pending"}
    claim = laptop.add("persistentvolumeclaims", "data", "team", spec=wish, status=status)
    if mode:
        laptop.add("storageclasses", "fast", provisioner="d", volumeBindingMode=mode)
    if event:
        laptop.event(claim, "ProvisioningFailed", event, by="d", kind="PersistentVolumeClaim")
    has(laptop.first_line("explain pvc/data"), words)


def test_no_claim_is_read_twice(laptop, claim):
    laptop.node("a", limit=1)
    laptop.pod("web", "data", scheduler="1 node(s) exceed max volume count.")
    laptop.run("explain team/web")
    paths = [path for path, _ in laptop.server.requests if "persistentvolume" in path]
    assert sorted(paths) == sorted(set(paths))


@pytest.mark.parametrize("subject", ["job", "pvc/data"])
def test_a_finished_pod_whose_files_are_pending_is_not_fine(laptop, claim, subject):
    laptop.node("a", 'findings{reason="UploadsPending"} 1.0')
    job = laptop.pod("job", "data", node="a", state="terminated")
    job["status"]["phase"] = "Succeeded"
    laptop.event(job, "UploadsPending", STORE)
    has(laptop.first_line(f"explain {subject}"), "has a problem", "the store refuses connections")


def test_a_claim_whose_files_went_with_a_node_is_not_fine(laptop, claim):
    laptop.late_files("data", "gone")
    has(laptop.first_line("explain pvc/data"), "UploadsLost", "gone", "Check the bucket")


def test_a_node_with_late_files_is_not_fine_before_its_agent_has_a_finding(laptop, claim):
    laptop.node("late")
    laptop.node("other")
    laptop.late_files("data", "late")
    has(laptop.first_line("explain node/late"), "UploadsPending", "pv-data", "status --node late")
    has(laptop.first_line("explain node/other"), "is fine")


def test_the_scheduler_is_quoted_once_and_an_event_that_repeats_too(laptop, claim):
    web = laptop.pod("web", "data", scheduler="Insufficient cpu.")
    for attempt in range(3):
        laptop.event(web, "FailedScheduling", f"Insufficient cpu {attempt}.", by="scheduler")
        laptop.event(web, "Unhealthy", f"Probe {attempt}.", by="kubelet")
    said = laptop.run("explain web").output
    assert (said.count("Insufficient cpu"), said.count("Probe")) == (1, 1)


def test_a_stopped_agent_and_another_driver_are_not_blamed_for_a_disk(laptop, claim):
    laptop.node("a", storage="CSI driver efs.csi.test is not ready.")
    laptop.agent("a", "storage")["status"] = {"phase": "Pending"}
    web = laptop.pod("web", "data", node="a", state="waiting")
    laptop.event(web, "FailedMount", "Bad superblock.", by="kubelet")
    assert [f["reason"] for f in laptop.json("explain web")["findings"]] == ["FailedMount"]


def test_a_failing_volume_is_named_although_its_event_has_expired(laptop, claim):
    failing = 's3_volume_failing{daemon="1",volume="pv-data"} 1.0'
    laptop.node("a", 'findings{reason="VolumeFailing"} 1.0', failing)
    laptop.pod("web", "data", node="a")
    has(laptop.first_line("explain web"), "VolumeFailing", "pv-data", "--node a")


def test_a_pod_that_has_only_just_ended_is_not_called_fine(laptop, claim):
    laptop.node("a")
    laptop.pod("job", "data", node="a", state="terminated", restartPolicy="Never")
    has(laptop.first_line("explain job"), "Could not tell")


def test_a_pod_in_a_user_namespace(laptop):
    laptop.node("a")
    laptop.claim("data", driver="s3")
    pv = next(item for kind, item in laptop.server.objects if kind == "persistentvolumes")
    pv["spec"]["csi"]["volumeAttributes"] = {"bucketName": "b"}
    web = laptop.pod("web", "data", node="a", state="waiting", hostUsers=False)
    laptop.event(web, "Pulled", "The image is here.", by="kubelet", type="Normal")
    has(laptop.first_line("explain web"), "Remove hostUsers: false")


@pytest.mark.parametrize("subject", ["pvc/data", "node/a"])
def test_pods_that_were_not_looked_at_are_not_called_fine(laptop, claim, subject):
    laptop.node("a")
    for number in range(11):
        pod = laptop.pod(f"web-{number}", "data", node="a", state="waiting")
        laptop.event(pod, "Pulling", "It has its volumes.", by="kubelet", type="Normal")
        verdict = laptop.json(f"explain {subject}")["verdict"]["state"]
        assert verdict == ("fine" if number < 10 else "unknown")


def test_a_node_whose_pods_cannot_be_listed_is_not_called_fine(laptop):
    laptop.node("a")
    laptop.server.refusals["/api/v1/pods"] = itertools.repeat(403)
    has(laptop.first_line("explain node/a"), "Could not tell")


def test_a_claim_is_not_blamed_for_its_pods_other_volume(laptop, claim):
    laptop.node("a")
    laptop.claim("logs")
    web = laptop.pod("web", "data", "logs", node="a", state="waiting")
    laptop.event(web, "FailedMount", 'Volume "pv-logs" has a bad superblock.', by="kubelet")
    blamed = ["superblock" in laptop.first_line(f"explain pvc/{name}") for name in ("data", "logs")]
    assert blamed == [False, True]

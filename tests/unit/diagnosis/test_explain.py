"""`explain POD` names what keeps a pod from its volume."""

import errno
import time

import pytest

from agent.cli import explain as cli
from agent.diagnosis.explain import Explainer
from agent.report.control import ControlError
from agent.report.events import PodRef
from agent.report.findings import Finding
from agent.s3.publish.failures import PublishFailures
from tests.support.fake_cluster import DRIVER

POD = PodRef("default", "pod", "uid-pod")
SUBPATH_ERROR = 'failed to prepare subPath for volumeMount "pv" of container "main"'


@pytest.fixture
def pod(rig):
    """A Pending pod with one volume, as the API server has it."""
    rig.cluster.watches = ()
    rig.cluster.add_volume("pv")
    rig.cluster.add_pod("pod", "pv", phase="Pending")
    rig.start()
    pod = rig.api.objects["/api/v1/namespaces/default/pods/pod"]
    pod["spec"]["nodeName"] = "node1"
    mount = {"name": "pv", "subPath": "in/2025"}
    pod["spec"]["containers"] = [{"name": "main", "volumeMounts": [mount]}]
    return pod


def explainer(rig, *, own=DRIVER, dead=None, error=0, probe=None):
    return Explainer(
        rig.cluster,
        rig.monitor,
        rig.findings,
        lambda: None,
        own_driver=own,
        driver_problem=lambda *_: dead,
        probe=probe or (lambda paths, _: dict.fromkeys(paths, error)),
    )


def explain(rig, name="pod", **options):
    return " ".join(cli.as_text(explainer(rig, **options).answer({"pod": name})).split())


def container_waits(rig, pod, reason, message):
    rig.mount("pv", pod="pod")
    waiting = {"waiting": {"reason": reason, "message": message}}
    pod["status"]["containerStatuses"] = [{"name": "main", "state": waiting}]
    pod["status"]["conditions"] = [{"type": "PodReadyToStartContainers", "status": "True"}]


def pv_of(rig):
    return rig.api.objects["/api/v1/persistentvolumes/pv"]["spec"]


@pytest.mark.parametrize("name", ["pod", None], ids=["the-pod", "the-node"])
@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        pytest.param(lambda rig: None, {}, "kubelet has not called the driver", id="no-call"),
        pytest.param(lambda rig: None, {"own": None}, "only kubelet sees", id="another-driver"),
        pytest.param(lambda rig: None, {"dead": "it is dead"}, "it is dead", id="a-dead-driver"),
        pytest.param(
            lambda rig: rig.cluster.list_volumes(in_use=["pv"]),
            {},
            "not been attached",
            id="attach",
        ),
        pytest.param(
            lambda rig: rig.api.objects.pop("/api/v1/persistentvolumes/pv"),
            {},
            "its PV pv does not exist",
            id="no-pv",
        ),
        pytest.param(
            lambda rig: pv_of(rig)["csi"].update(nodePublishSecretRef={"name": "keys"}),
            {},
            "Secret default/keys exists",
            id="a-secret",
        ),
    ],
)
def test_a_pod_whose_volume_is_not_mounted_has_a_finding(rig, pod, name, change, options, words):
    change(rig)
    text = explain(rig, name, **options)
    assert words in text
    assert "is fine" not in text


@pytest.mark.parametrize(("agents_age", "names_it"), [(5, False), (600, True)])
def test_a_new_agent_does_not_guess_at_the_secret(rig, pod, monkeypatch, agents_age, names_it):
    monkeypatch.setattr("psutil.Process.create_time", lambda _: time.time() - agents_age)
    pod["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    pv_of(rig)["csi"].update(nodePublishSecretRef={"name": "keys"})
    text = explain(rig)
    assert ("Secret" in text, "has just started" in text) == (names_it, not names_it)


def test_an_inline_volume_that_kubelet_has_no_record_of_is_listed(rig, pod):
    pod["spec"]["volumes"] = [{"name": "scratch", "csi": {"driver": DRIVER}}]
    assert "Volume scratch is not mounted" in explain(rig)


def test_a_volume_of_no_csi_driver_is_not_passed_over(rig, pod):
    rig.mount("pv", pod="pod")
    pod["spec"]["volumes"].append({"name": "settings", "configMap": {"name": "absent"}})
    assert "Could not check volume settings" in explain(rig)


def test_the_last_publish_error_is_the_answer_also_for_a_pod_that_waits_behind_it(rig, pod):
    failed = Finding("PublishFailed", "pv", "No such bucket.", "Fix it.", POD, event=False)
    rig.findings.set("s3", [failed])
    text = explain(rig)
    assert ("No such bucket." in text, "VolumeNotMounted" in text) == (True, False)
    rig.cluster.add_pod("second", "pv", phase="Pending")
    rig.api.objects["/api/v1/namespaces/default/pods/second"]["spec"]["containers"] = []
    assert "it fails for default/pod. No such bucket." in explain(rig, "second")
    assert rig.events == []


def test_the_error_of_an_inline_volume_is_not_pinned_on_a_pv_of_that_name(rig, pod):
    stranger = PodRef("other", "stranger", "uid-stranger")
    PublishFailures(rig.findings).record("/path", "pv", stranger, OSError("403"), inline=True)
    text = explain(rig)
    assert ("kubelet has not called the driver" in text, "stranger" in text) == (True, False)


@pytest.mark.parametrize("name", ["pod", "deleted"])
@pytest.mark.parametrize("warning", [True, False])
def test_any_finding_on_the_pod_shows(rig, pod, name, warning):
    ref = PodRef("default", name, "any-uid")
    rig.findings.set("other", [Finding("Novel", "token", "It expires.", "", ref, warning)])
    assert "It expires." in explain(rig, name)
    with pytest.raises(ControlError, match="there is no pod default/nobody"):
        explain(rig, "nobody")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (errno.ENOENT, "it does not exist in the bucket"),
        (errno.EACCES, "Permission denied"),
        (None, "the volume does not answer"),
        (0, "kubelet's log has the error"),
    ],
)
def test_a_subpath_that_kubelet_cannot_prepare(rig, pod, error, words):
    container_waits(rig, pod, "CreateContainerConfigError", SUBPATH_ERROR)
    text = explain(rig, error=error)
    assert "subPath 'in/2025' of volume pv for container main" in text
    assert words in text


@pytest.mark.parametrize(
    ("reason", "message", "words"),
    [
        ("RunContainerError", "error mounting /a: not a directory", "not a directory"),
        ("ImagePullBackOff", "cannot pull volume-tool", "is fine"),
    ],
)
def test_the_runtimes_error_is_quoted_if_it_is_about_a_mount(rig, pod, reason, message, words):
    container_waits(rig, pod, reason, message)
    assert words in explain(rig)


@pytest.mark.parametrize(
    ("own", "deleted", "error", "words"),
    [
        pytest.param(DRIVER, False, errno.ENOENT, "goes with its last object", id="emptied"),
        pytest.param(DRIVER, False, errno.ENOTCONN, "daemon has gone", id="dead"),
        pytest.param(DRIVER, True, 0, "is fine", id="only-the-kernel-forgot-its-name"),
        pytest.param(None, True, 0, "was removed", id="another-drivers"),
    ],
)
def test_a_stale_subpath(rig, pod, own, deleted, error, words):
    container_waits(rig, pod, "", "")
    path = f"{rig.kubelet_dir}/pods/uid-pod/volume-subpaths/pv/main/0"
    rig.mounts.append(rig.mounts[0]._replace(path=path, root="/in/2025", deleted=deleted))
    assert words in explain(rig, own=own, error=error)


@pytest.mark.parametrize("own", [DRIVER, None])
def test_a_pod_in_a_user_namespace(rig, pod, own):
    pod["spec"]["hostUsers"] = False
    assert ("Mountpoint has no idmapped mounts" in explain(rig, own=own)) == bool(own)


def test_a_pod_that_waits_for_an_unmount_is_explained_before_it_counts_as_stuck(rig, pod):
    rig.mount("pv", pod="pod")
    pod["metadata"]["deletionTimestamp"] = "2999-01-01T00:00:00Z"
    rig.cluster.pods.objects = rig.cluster.read_pods()
    assert "kubelet has not unmounted its volume" in explain(rig)


@pytest.mark.parametrize(("count", "words"), [(5, "It can never fit"), (4, "Move a pod")])
def test_a_pod_with_more_volumes_than_the_node_allows(rig, pod, count, words):
    rig.cluster.csinode.one()["spec"]["drivers"][0]["allocatable"] = {"count": 4}
    for name in "abcde":
        rig.cluster.add_volume(name)
    rig.cluster.add_pod("big", *"abcde"[:count], phase="Pending", watched=False)
    text = explain(rig, "big")
    assert words in text
    assert "s3.maxVolumes" in text
    assert ("Move a pod" in text) == (count == 4)


def test_a_full_node_is_no_finding_for_a_pod_that_has_its_volume(rig, pod):
    rig.cluster.csinode.one()["spec"]["drivers"][0]["allocatable"] = {"count": 1}
    container_waits(rig, pod, "", "")
    assert "is fine" in explain(rig)


def verdict(rig, **request):
    answer = explainer(rig, own=None).answer(request)
    return cli.as_text(answer).splitlines()[0]


def test_the_first_line_is_the_verdict(rig, pod):
    assert "pod default/pod has a problem" in verdict(rig, pod="pod")
    assert "claim default/pv has a problem" in verdict(rig, claim="default/pv")
    container_waits(rig, pod, "", "")
    assert "pod default/pod is fine" in verdict(rig, pod="pod")
    assert "claim default/pv is fine" in verdict(rig, claim="default/pv")


def test_a_missing_csidriver_is_named_in_the_verdict_and_the_event(rig, pod):
    del rig.api.objects[f"/apis/storage.k8s.io/v1/csidrivers/{DRIVER}"]
    rig.cluster.list_volumes(in_use=["pv"])
    rig.cluster.add_attachment("pv", attached=False)
    assert f"no CSIDriver object {DRIVER}" in verdict(rig, pod="pod")
    rig.run(200)
    assert [reason for reason, _ in rig.events] == ["CSIDriverMissing"]


def test_the_pod_that_has_the_disk_on_another_node_is_named(rig, pod):
    rig.api.objects["/api/v1/namespaces/default/persistentvolumeclaims/pv"]["spec"] |= {
        "accessModes": ["ReadWriteOnce"]
    }
    rig.cluster.add_pod("old", "pv", watched=False)
    rig.api.objects["/api/v1/namespaces/default/pods/old"]["spec"]["nodeName"] = "node2"
    assert "pod default/old uses it on node node2" in verdict(rig, pod="pod")


@pytest.mark.parametrize(("policy", "blamed"), [("Always", True), ("OnRootMismatch", False)])
def test_a_long_change_of_ownership(rig, pod, policy, blamed):
    rig.mount("pv", pod="pod")
    pod["spec"]["securityContext"] = {"fsGroup": 7, "fsGroupChangePolicy": policy}
    line = verdict(rig, pod="pod")
    assert "fsGroup 7" in line
    assert ("Set `fsGroupChangePolicy: OnRootMismatch`" in line) == blamed


def test_a_slot_that_an_attachment_keeps_is_not_blamed_on_a_pod(rig, pod):
    rig.cluster.csinode.one()["spec"]["drivers"][0]["allocatable"] = {"count": 2}
    for name in ("old", "new"):
        rig.cluster.add_volume(name)
    leaving = rig.cluster.add_attachment("old")["metadata"]
    leaving["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    rig.cluster.add_pod("next", "new", phase="Pending", watched=False)
    refused = {"type": "PodScheduled", "message": "1 node(s) exceed max volume count."}
    rig.api.objects["/api/v1/namespaces/default/pods/next"]["status"]["conditions"] = [refused]
    rig.api.objects["/api/v1/nodes/node1"] = rig.cluster.node.one()
    assert leaving["name"] in verdict(rig, pod="next")
    assert "Move a pod" not in explain(rig, "next")


def test_another_drivers_taint_is_named_at_once(rig, pod):
    container_waits(rig, pod, "", "")
    taint = {"key": "efs.csi.aws.com/agent-not-ready", "effect": "NoExecute"}
    rig.cluster.node.one()["spec"]["taints"] = [taint]
    assert "efs.csi.aws.com/agent-not-ready" in verdict(rig)


@pytest.mark.parametrize("request_", [{}, {"pod": "pod"}, {"claim": "default/pv"}])
def test_a_drain_that_a_stopped_store_holds(rig, pod, request_):
    rig.mount("pv", pod="pod")
    rig.cluster.node.one()["spec"]["unschedulable"] = True
    pod["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    rig.cluster.pods.objects = rig.cluster.read_pods()
    rig.findings.set("s3", [Finding("UploadsPending", "pv", "The store is down.", "Mend it.", POD)])
    rig.run(300)
    assert verdict(rig, **request_).endswith("The store is down. Next: Mend it.")
    assert rig.reasons() == ["NodeDraining", "UploadsPending"]
    assert "files that are not in the bucket" in explain(rig, None)
    assert "Nothing, while" not in str(rig.events)


def test_asking_about_one_pod_reads_no_other_pods_claims(rig, pod):
    for number in range(50):
        rig.cluster.add_volume(f"other-{number}")
        rig.cluster.add_pod(f"other-{number}", f"other-{number}")
        rig.mount(f"other-{number}", pod=f"other-{number}")
    rig.run(60)
    rig.api.requests.clear()
    explain(rig)
    read = [path.rsplit("/", 1)[1] for path in rig.asked("GET") if "persistentvolume" in path]
    assert read == ["pv", "pv"]  # The claim and its PV.


def test_of_two_findings_about_the_same_files_the_one_with_the_cause_leads(rig, pod):
    rig.findings.set("a", [Finding("UploadsPending", "pv", "It waits: HTTP 403.", "", POD)])
    rig.findings.set("b", [Finding("UploadsPending", "pv", "It waits.", "", POD)])
    assert "HTTP 403" in verdict(rig, pod="pod")


def test_silent_volumes_share_one_wait(rig, pod):
    def silent(paths, seconds):
        rig.clock += seconds if paths else 0
        return dict.fromkeys(paths)

    container_waits(rig, pod, "CreateContainerConfigError", SUBPATH_ERROR)
    path = f"{rig.kubelet_dir}/pods/uid-pod/volume-subpaths/pv/main/0"
    rig.mounts.append(rig.mounts[0]._replace(path=path, root="/in/2025"))
    began = rig.clock
    assert "does not answer" in str(explainer(rig, probe=silent).answer({}))
    assert 5 < rig.clock - began < 6

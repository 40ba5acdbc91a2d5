"""Claims get volumes from the chart's controller, and give them back."""

import json
import tarfile

import pytest
import yaml

from hack.lab import images, objects
from hack.lab.agent import CHART, AgentRelease
from hack.lab.network import NODE_NAME
from hack.lab.waiting import wait_until
from hack.paths import REPO
from tests.support import provisioner
from tests.support.laptop import from_a_laptop

BUCKET = "example-bucket"
TEAMS = ("red", "blue")
SPEC = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}


@pytest.fixture(scope="module", autouse=True)
def agent(lab):
    """With a class `scratch` that deletes, using a Secret for the controller and for the nodes.

    The class `late` is the same, but waits for a claim's first pod.
    """
    lab.minio.bucket(BUCKET)
    keys = lab.minio.user("tenant", lab.minio.bucket("scratch"))
    lab.apply(objects.keys_secret("scratch-keys", keys))
    lab.apply(*(objects.resource("Namespace", team) for team in TEAMS))
    parameters = {"bucketName": "scratch", "onDelete": "delete", "authenticationSource": "secret"}
    for call in ("provisioner", "node-publish"):
        parameters[f"csi.storage.k8s.io/{call}-secret-name"] = "scratch-keys"
        parameters[f"csi.storage.k8s.io/{call}-secret-namespace"] = "default"
    options = ["allow-delete", "allow-overwrite"]
    scratch = {"name": "scratch", "parameters": parameters, "mountOptions": options}
    late = scratch | {"name": "late", "volumeBindingMode": "WaitForFirstConsumer"}
    image = lab.node.load(provisioner.image(images.default_backend()))
    sidecar = {"image": str(image), "extraArgs": ["--retry-interval-max=2s"]}
    store = {
        "endpoint": lab.minio.endpoint,
        "mountOptions": ["force-path-style", "region us-east-1"],
    }
    values = {
        "s3": {"defaults": store, "mountLinger": "1h"},
        "controller": {"enabled": True, "provisioner": sidecar},
        "storageClasses": [scratch, late],
    }
    release = AgentRelease(lab).install(values)
    lab.kubectl("rollout", "status", "deployment/csi-node-agent-controller", "-n", "kube-system")
    return release


def example(name):
    text = (REPO / f"daemonset/examples/{name}.yaml").read_text()
    return list(yaml.safe_load_all(text.replace("busybox:1.37", str(images.busybox()))))


def claim(name, storage_class):
    spec = SPEC | {"storageClassName": storage_class}
    return objects.resource("PersistentVolumeClaim", name, "default", spec=spec)


def volume_of(lab, name, namespace="default"):
    return wait_until(lambda: lab.get("pvc", name, namespace)["spec"].get("volumeName"), "a PV")


def wait_gone(lab, *volumes):
    wait_until(lambda: not any(lab.get("pv", name) for name in volumes), "the PVs to go")


def test_two_namespaces_see_only_their_own_files_and_deleting_keeps_them(lab):
    lab.apply(*example("class"))
    for team in TEAMS:
        for item in example("claim"):
            item["metadata"]["namespace"] = team
            lab.apply(item)

    volumes = {team: volume_of(lab, "s3-claim", team) for team in TEAMS}
    for team in TEAMS:
        lab.wait_running("s3-claim", namespace=team)
        lab.exec("s3-claim", f"echo {team} >/data/{team}.txt", namespace=team)
    keys = {f"{t}/{volumes[t]}/{name}.txt" for t in TEAMS for name in (t, "hello")}

    def files():  # rclone also stores an object for each folder.
        return {key for key in lab.minio.objects(BUCKET) if not key.endswith("/")}

    wait_until(lambda: files() == keys, "each team's files in its folder")
    for team in TEAMS:
        seen = lab.exec("s3-claim", "ls -A /data", namespace=team).stdout.split()
        assert set(seen) == {"hello.txt", f"{team}.txt"}
        lab.api.delete("Pod", "s3-claim", team)
        lab.api.delete("pvc", "s3-claim", team)

    wait_gone(lab, *volumes.values())
    assert files() == keys


def test_templates_get_volumes_whose_data_goes_with_their_claims(lab):
    spec, late = (SPEC | {"storageClassName": name} for name in ("scratch", "late"))
    mounts = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    ephemeral = {"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": spec}}}
    labels = {"app": "set"}
    stateful = {
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels},
            "spec": objects.pod("set", container=mounts)["spec"],
        },
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": late}],
    }
    lab.apply(
        objects.pod("job", container=mounts, volumes=[ephemeral]),
        objects.resource("StatefulSet", "set", api="apps/v1", spec=stateful),
    )
    lab.wait_running("job", "set-0")
    of_job, of_set = volume_of(lab, "job-data"), volume_of(lab, "data-set-0")
    for pod in ("job", "set-0"):
        # The mark is out of a pod's sight and reach.
        assert lab.exec(pod, "ls -A /data; echo 1 >/data/old; rm -r /data/*").stdout == ""
        lab.exec(pod, "mkdir /data/a && echo 1 >/data/a/b")

    lab.delete("Pod", "job")
    wait_gone(lab, of_job)
    left = lab.minio.objects("scratch")
    assert f"default/{of_set}/a/b" in left
    assert all(key.startswith(f"default/{of_set}/") for key in left)

    lab.api.delete("StatefulSet", "set")
    lab.api.delete("pvc", "data-set-0")
    wait_gone(lab, of_set)
    assert lab.minio.objects("scratch") == []


def test_a_pv_that_copies_a_handle_deletes_nothing(lab):
    lab.apply(claim("original", "scratch"))
    name = volume_of(lab, "original")
    key, original = f"default/{name}/file", lab.get("pv", name)
    lab.minio.put("scratch", key, "data")
    copy = objects.resource("PersistentVolume", "copy", spec=original["spec"])
    copy["metadata"]["annotations"] = original["metadata"]["annotations"]
    copy["spec"]["claimRef"] |= {"name": "gone", "uid": "gone"}
    lab.apply(copy)

    lab.wait_event("copy", "VolumeFailedDelete", "is not deleted: PV copy has the handle of")
    assert lab.minio.get("scratch", key) == b"data"

    lab.patch("pv", "copy", {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    lab.delete("pv", "copy")
    lab.delete("pvc", "original")
    wait_gone(lab, name)
    assert lab.minio.get("scratch", key) is None


def test_a_bad_class_is_refused_in_an_event_that_names_the_parameter(lab):
    [storage_class] = example("class")
    storage_class["metadata"]["name"] = "bad"
    storage_class["parameters"]["prefixPattern"] = "../${pv.metadata.name}"
    lab.apply(storage_class, claim("bad", "bad"))
    assert "must be folder names" in lab.wait_event("bad", "ProvisioningFailed", "prefixPattern")
    assert lab.get("pvc", "bad")["status"]["phase"] == "Pending"
    lab.delete("pvc", "bad")


def test_a_claim_whose_folder_would_hold_another_teams_is_refused(lab):
    for team, pattern in zip(TEAMS, ("teams/${pv.metadata.name}", "teams"), strict=True):
        [storage_class] = example("class")
        storage_class["metadata"]["name"] = team
        storage_class["parameters"]["prefixPattern"] = pattern
        lab.apply(storage_class)
    inner = claim("inner", "red")
    inner["metadata"]["namespace"] = "red"
    lab.apply(inner)
    volume = volume_of(lab, "inner", "red")
    lab.apply(claim("outer", "blue"))
    lab.wait_event("outer", "ProvisioningFailed", f"around the folder of PV {volume}")
    lab.delete("pvc", "outer")
    lab.kubectl("delete", "pvc", "inner", "-n", "red")
    wait_gone(lab, volume)


def test_the_controller_meets_the_restricted_pod_security_standard(lab):
    level = {"pod-security.kubernetes.io/enforce": "restricted"}
    lab.apply(objects.resource("Namespace", "strict"))
    lab.patch("Namespace", "strict", {"metadata": {"labels": level}})
    wait_until(lambda: lab.get("ServiceAccount", "default", "strict"), "its service account")
    template = lab.get("Deployment", "csi-node-agent-controller", "kube-system")["spec"]["template"]
    spec = template["spec"] | {"serviceAccountName": "default", "schedulerName": "none"}
    lab.apply(objects.resource("Pod", "copy", "strict", spec=spec | {"serviceAccount": "default"}))
    assert lab.get("Pod", "copy", "strict")


@pytest.fixture(scope="module")
def troubled(lab):
    """The pod `stuck` has a claim that works, and one whose bucket does not exist."""
    lab.apply(claim("mine", "scratch"), *objects.s3_volume("lost", "absent", lab.minio.endpoint))
    lab.apply(objects.pod("stuck", claims={"/mine": "mine", "/lost": "lost"}))
    lab.wait_event("stuck", "FailedMount", "does not exist")
    return f"s3://scratch/default/{volume_of(lab, 'mine')}/"


@pytest.fixture(scope="module")
def operator(lab):
    """A kubeconfig with just the rights that the manual lists."""
    page = (REPO / "docs/reference/permissions.md").read_text()
    rights = page.partition("## Rights")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in rights.splitlines() if line.startswith("| `")]
    resources = [name for row in rows for name in row.split("`")[1::2]]
    rule = {"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list"]}
    rbac = "rbac.authorization.k8s.io/v1"
    lab.apply(objects.resource("ClusterRole", "operator", api=rbac, rules=[rule]))
    return account(lab, "operator", "clusterrolebinding", "operator")


def account(lab, name, binding, role):
    lab.apply(objects.resource("ServiceAccount", name))
    lab.kubectl(
        "create", binding, name, f"--clusterrole={role}", f"--serviceaccount=default:{name}"
    )
    return lab.kubeconfig_for(name)


def test_a_developer_learns_the_cause_and_the_address_in_one_namespace(lab, troubled):
    developer = account(lab, "developer", "rolebinding", "edit")
    result = from_a_laptop(lab, developer, "explain", "default/stuck")
    said = " ".join(result.stdout.split())
    assert f"address {troubled}" in said
    assert "the bucket does not exist" in said
    assert f"Could not check node {NODE_NAME} and its agent: HTTP 403" in said
    assert result.stderr == ""
    refused = from_a_laptop(lab, developer, "status", "--all-nodes", check=False)
    assert (refused.returncode, 'cannot list resource "nodes"' in refused.stderr) == (1, True)


def test_an_operator_sees_what_needs_attention(lab, troubled, operator):
    taints = [{"key": "csi-node-agent/not-ready", "effect": "NoSchedule"}]
    source = {"attacher": "none", "nodeName": "gone", "source": {"persistentVolumeName": "lost"}}
    lab.apply(
        objects.resource("Node", "bare", spec={"taints": taints}),  # Its labels get it no agent.
        objects.resource("VolumeAttachment", "left", api="storage.k8s.io/v1", spec=source),
    )
    status = json.loads(from_a_laptop(lab, operator, "status", "-A", "-o", "json").stdout)
    pod = json.loads(from_a_laptop(lab, operator, "explain", "stuck", "-o", "json").stdout)
    lab.delete("Node", "bare")
    lab.delete("VolumeAttachment", "left")

    lost = [{"volume": "lost", "claim": "default/lost"}]
    rows = {(row["node"], row["reason"]): row["volumes"] for row in status["attention"]}
    assert rows == {
        ("bare", "AgentMissing"): [],
        ("bare", "NodeStaysTainted"): [],
        ("gone", "NodeGone"): lost,
        (NODE_NAME, "PublishFailed"): lost,
    }
    assert [volume["address"] for volume in pod["volumes"]] == [troubled, "s3://absent/"]
    assert [row["reason"] for row in pod["attention"]] == ["PublishFailed"]
    assert status["couldNotCheck"] == pod["couldNotCheck"] == []


def test_the_bundle_has_logs_and_no_key(lab, troubled, operator):
    file = lab.machine.folder / "bundle.tar.gz"
    assert "Could not" not in from_a_laptop(lab, operator, "bundle", file).stdout
    with tarfile.open(file) as archive:
        texts = {m.name.split("/")[-1]: archive.extractfile(m).read().decode() for m in archive}
    assert "publish failed" in texts["agent.log"]
    assert "made a volume" in texts["controller.log"]
    assert "csi_node_agent_build_info" in texts["metrics.txt"]
    assert lab.minio.keys.access_key not in "".join(texts.values())
    assert file.stat().st_mode & 0o077 == 0
    assert "File exists" in from_a_laptop(lab, operator, "bundle", file, check=False).stderr


def test_a_lingering_daemon_holds_up_no_drain_no_exit_and_no_cleanup(lab, agent):
    lab.apply(claim("last", "scratch"), objects.pod("last", claims={"/data": "last"}))
    lab.wait_running("last")
    name = volume_of(lab, "last")

    def yet_to_leave():
        return [volume["volume"] for volume in agent.status()["drain"]["volumes"]]

    lab.kubectl("cordon", NODE_NAME)
    wait_until(lambda: name in yet_to_leave(), "the drain to list the volume")
    lab.delete_pods()
    wait_until(lambda: yet_to_leave() == [], "the drain to list nothing")
    [daemon] = [daemon for daemon in agent.daemons() if daemon["volume"] == name]

    # An agent that waited would outlast the rollout's patience: --shutdown-grace is 290 s.
    before = agent.pod()["metadata"]["uid"]
    upgrade = ("upgrade", agent.name, CHART, "-n", agent.namespace, "--reuse-values")
    lab.helm(*upgrade, "--set", "cleanup=true")
    agent.wait_ready()
    assert agent.pod()["metadata"]["uid"] != before
    assert not lab.path(f"/proc/{daemon['pid']}").exists()

"""What the chart grants, where its pods go, and that releases stay out of each other's way."""

import re
import ssl

import pytest

from agent import __version__
from hack.paths import REPO

NO_S3 = {"s3": {"enabled": False}}
NOT_RUN_BY_AWS = {
    "key": "eks.amazonaws.com/compute-type",
    "operator": "NotIn",
    "values": ["fargate", "auto"],
}


def host_paths(release):
    return [volume["hostPath"]["path"] for volume in release.pod["volumes"] if "hostPath" in volume]


def selector_terms(release):
    affinity = release.pod["affinity"]["nodeAffinity"]
    return affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]


def test_with_s3_the_pod_shares_mounts_with_the_host(render):
    release = render({"kubeletDir": "/data/kubelet/"})
    assert release.pod["hostPID"]
    assert release.pod["hostNetwork"]
    assert release.pod["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert release.container["securityContext"]["privileged"]
    assert release.container["securityContext"]["readOnlyRootFilesystem"]
    assert host_paths(release) == ["/data/kubelet"]
    mount = release.container["volumeMounts"][0]
    assert (mount["mountPath"], mount["mountPropagation"]) == ("/data/kubelet", "Bidirectional")


def test_without_s3_the_pod_has_no_privileges_and_no_keys(render):
    release = render(NO_S3)
    context = release.container["securityContext"]
    assert not {"hostPID", "hostNetwork", "privileged"} & {*release.pod, *context}
    assert context["capabilities"] == {"drop": ["ALL"]}
    assert context["allowPrivilegeEscalation"] is False
    assert release.container["volumeMounts"][0]["mountPropagation"] == "HostToContainer"
    assert "secretKeyRef" not in release.text
    assert not release.all("CSIDriver")
    assert ("serviceaccounts", "get") not in release.permissions


def test_host_access_adds_processes_but_not_the_network(render):
    release = render(NO_S3 | {"hostAccess": True})
    assert release.pod["hostPID"]
    assert release.container["securityContext"]["privileged"]
    assert "hostNetwork" not in release.pod


def test_by_default_it_can_write_only_nodes_events_and_leases(render):
    reads = {"get", "list", "watch"}
    writes = {(resource, verb) for resource, verb in render().permissions if verb not in reads}
    leases = {("leases", "create"), ("leases", "delete")}
    assert writes == {("nodes", "patch"), ("nodes/status", "patch"), ("events", "create"), *leases}


def test_it_can_use_an_account_and_roles_that_exist(render):
    account = {"create": False, "name": "s3-csi-driver-sa"}
    release = render({"serviceAccount": account, "rbac": {"create": False}})
    assert release.pod["serviceAccountName"] == "s3-csi-driver-sa"
    assert not release.all("ServiceAccount") + release.all("ClusterRoleBinding")


def test_it_tolerates_every_taint_for_ever(render):
    assert render().pod["tolerations"] == [{"operator": "Exists"}]


def test_narrowed_tolerations_still_cover_its_own_taints_and_drains(render):
    gate = {"taintKey": "example.com/wait", "drivers": ["EBS.csi.aws.com=/run/csi.sock"]}
    own = {"key": "gpu", "operator": "Exists"}
    assert render(NO_S3 | {"gate": gate, "tolerations": [own]}).pod["tolerations"] == [
        own,
        {"key": "example.com/wait", "operator": "Exists"},
        {"key": "ebs.csi.aws.com/agent-not-ready", "operator": "Exists"},
        {"key": "karpenter.sh/disrupted", "operator": "Exists"},
        {"key": "karpenter.sh/disruption", "operator": "Exists"},
        {"key": "ToBeDeletedByClusterAutoscaler", "operator": "Exists"},
    ]


def test_it_stays_off_fargate_and_auto_mode_whatever_the_affinity(render):
    assert selector_terms(render()) == [{"matchExpressions": [NOT_RUN_BY_AWS]}]
    pool = {"key": "pool", "operator": "In", "values": ["a"]}
    name = {"key": "metadata.name", "operator": "In", "values": ["node1"]}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [pool]}, {"matchFields": [name]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    assert selector_terms(render({"affinity": affinity})) == [
        {"matchExpressions": [pool, NOT_RUN_BY_AWS]},
        {"matchFields": [name], "matchExpressions": [NOT_RUN_BY_AWS]},
    ]


@pytest.mark.parametrize(
    ("budget", "resources", "want"),
    [
        ("4Gi", {}, {"requests": "4192Mi"}),
        ("1.5Gi", {"limits": {"memory": "256Mi"}}, {"requests": "1632Mi", "limits": "1792Mi"}),
        ("1G", {"requests": {"memory": 48576000}}, {"requests": "1000Mi"}),
        (2**30, {"requests": {"memory": None}}, {"requests": "1024Mi"}),
    ],
)
def test_a_reserved_budget_is_added_to_the_pods_memory(render, budget, resources, want):
    release = render({"s3": {"mountBudget": budget, "reserveBudget": True}, "resources": resources})
    assert {kind: each["memory"] for kind, each in release.container["resources"].items()} == want


@pytest.mark.parametrize(
    ("image", "want"),
    [
        ({}, f"r.example:5000/a:{__version__}"),
        ({"tag": 20250101}, "r.example:5000/a:20250101"),
        ({"tag": "v1", "digest": "sha256:" + "0" * 64}, "r.example:5000/a@sha256:" + "0" * 64),
    ],
)
def test_the_image_is_named_by_digest_or_tag(render, image, want):
    assert render({"image": {"repository": "r.example:5000/a", **image}}).container["image"] == want


@pytest.mark.parametrize("inline", [False, True])
def test_kubelet_accepts_inline_volumes_only_when_asked(render, inline):
    spec = render({"s3": {"inlineVolumes": {"enabled": inline}}}).one("CSIDriver")["spec"]
    assert ("Ephemeral" in spec["volumeLifecycleModes"]) == inline


@pytest.mark.parametrize(
    ("version", "given", "want"),
    [
        ("v1.34.1-eks-d96d92f", None, "http://169.254.170.23/v1/credentials"),
        ("v1.34.1-eks-d96d92f", "", None),
        ("v1.34.1", None, None),
        ("v1.34.1", "http://127.0.0.1:80/keys", "http://127.0.0.1:80/keys"),
    ],
)
def test_pod_identity_has_an_endpoint_by_default_only_on_eks(render, version, given, want):
    release = render({"s3": {"podIdentityEndpoint": given}}, version=version)
    env = {entry["name"]: entry.get("value") for entry in release.container["env"]}
    assert env.get("EKS_POD_IDENTITY_AGENT_CONTAINER_CREDENTIALS_FULL_URI") == want


def test_a_new_ca_bundle_rolls_the_pods(render):
    bundles = [ssl.DER_cert_to_PEM_cert(content) for content in (b"old", b"new")]
    old, new = (render({"s3": {"caBundle": bundle}}) for bundle in bundles)
    assert new.one("ConfigMap")["data"] == {"ca.pem": bundles[1]}
    assert old.one("DaemonSet")["spec"]["template"] != new.one("DaemonSet")["spec"]["template"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(("general", "storage"), ("analytics", "storage"), id="one-namespace"),
        pytest.param(("agent", "team-a"), ("agent", "team-b"), id="one-name"),
        pytest.param(("x" * 52 + "a", "storage"), ("x" * 52 + "b", "storage"), id="long-names"),
    ],
)
def test_two_releases_share_no_object(render, first, second):
    everything = "repair: {mode: on}\nadmissionPolicy: {taintNewNodes: true}\n"
    pool = (REPO / "daemonset/examples/values-pool.yaml").read_text()
    releases = [
        render(everything, name=first[0], namespace=first[1]),
        render(everything + pool, name=second[0], namespace=second[1]),
    ]
    identities = [
        (item["kind"], item["metadata"].get("namespace"), item["metadata"]["name"])
        for release in releases
        for item in release.objects
    ]
    assert len(set(identities)) == len(identities)
    assert [len(release.all("CSIDriver")) for release in releases] == [1, 0]


@pytest.mark.parametrize(
    ("values", "cases"),
    [
        (NO_S3, {"always"}),
        ({}, {"always", "S3"}),
        ({"repair": {"mode": "on"}}, {"always", "S3", "`repair.mode=on`"}),
    ],
)
def test_the_security_page_explains_exactly_what_is_granted(render, values, cases):
    page = (REPO / "docs/reference/permissions.md").read_text().partition("## API permissions")[2]
    rows = re.findall(r"(?m)^\| `([a-z/]+)` \| ([a-z, ]+) \| (\S+) \|", page)
    assert render(values).permissions == {
        (resource, verb)
        for resource, verbs, when in rows
        for verb in verbs.split(", ")
        if when in cases
    }


@pytest.mark.parametrize(
    ("wanted", "version", "rendered"),
    [(True, "1.35.2-eks-1a2b3c", True), (True, "1.34.3", None), (False, "1.37.0", None)],
)
def test_the_scheduler_is_told_to_wait_for_the_driver_where_it_can(
    render, wanted, version, rendered
):
    values = {"s3": {"csiDriver": {"preventPodSchedulingIfMissing": wanted}}}
    spec = render(values, version=version).one("CSIDriver")["spec"]
    assert spec.get("preventPodSchedulingIfMissing") is rendered

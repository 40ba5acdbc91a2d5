"""The chart as other tools use it: as a subchart, rendered with no cluster, and on OpenShift."""

import shutil

import pytest
import yaml

from agent import __version__
from hack.lab.process import CommandError
from hack.paths import REPO

EVERYTHING = {
    "controller": {"enabled": True},
    "storageClasses": [{"name": "s3", "parameters": {"bucketName": "bucket"}}],
    "admissionPolicy": {"taintNewNodes": True},
    "podMonitor": {"enabled": True},
    "prometheusRule": {"enabled": True},
}
OPENSHIFT = "--api-versions=security.openshift.io/v1"


@pytest.fixture
def parent(tmp_path):
    def parent(**dependency):
        shutil.copytree(REPO / "daemonset/chart", tmp_path / "charts/csi-node-agent")
        dependency |= {"name": "csi-node-agent", "version": __version__}
        chart = {"apiVersion": "v2", "name": "platform", "version": "1.0.0"}
        (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(chart | {"dependencies": [dependency]}))
        return tmp_path

    return parent


def test_a_subchart_renders_the_same_objects_and_follows_its_condition(render, parent):
    chart = parent(condition="csi-node-agent.enabled")
    values = {"csi-node-agent": EVERYTHING | {"enabled": True}, "global": {"team": "a"}}
    assert render(values, chart=chart).objects == render(EVERYTHING).objects
    assert render({"csi-node-agent": {"enabled": False}}, chart=chart).objects == []


def test_turning_it_off_with_no_condition_is_refused(render, parent):
    with pytest.raises(CommandError, match=r"condition: csi-node-agent\.enabled"):
        render({"csi-node-agent": {"enabled": False}}, chart=parent())


def test_an_alias_gives_names_that_kubernetes_takes(render, parent):
    release = render(name="platform", chart=parent(alias="csiAgent_s3"))
    assert release.one("DaemonSet")["metadata"]["name"] == "platform-csiagent-s3"


def test_common_labels_reach_every_object_and_pod_but_no_selector(render):
    labels = {"team": "true", "app.kubernetes.io/name": "other"}
    values = {"commonLabels": labels, "s3": {"csiDriver": {"labels": {"profile": "restricted"}}}}
    release = render(EVERYTHING | values, OPENSHIFT)
    workloads = [release.one(kind)["spec"] for kind in ("DaemonSet", "Deployment")]
    for item in [*release.objects, *(workload["template"] for workload in workloads)]:
        found = item["metadata"]["labels"]
        assert found["team"] == "true"
        assert found["app.kubernetes.io/name"].startswith("csi-node-agent")
        assert ("profile" in found) == (item.get("kind") == "CSIDriver")
    assert not any("team" in workload["selector"]["matchLabels"] for workload in workloads)


def test_an_old_version_is_refused_only_if_it_is_a_real_clusters(render):
    assert render(version="1.29.0").one("DaemonSet")  # What Helm 3.14 makes up.
    with pytest.raises(CommandError, match=r"needs Kubernetes 1\.30"):
        render({}, "--api-versions=apps/v1/DaemonSet", version="1.29.0")


def test_on_openshift_each_account_may_use_the_constraint_that_it_needs(render):
    def constraints(release):
        return {
            binding["subjects"][0]["name"]: binding["roleRef"]["name"]
            for binding in release.all("RoleBinding")
            if "openshift" in binding["roleRef"]["name"]
        }

    assert constraints(render(EVERYTHING)) == {}
    assert constraints(render(EVERYTHING, OPENSHIFT)) == {
        "csi-node-agent": "system:openshift:scc:privileged",
        "csi-node-agent-controller": "system:openshift:scc:nonroot-v2",
    }


def test_the_examples_have_this_version_and_values_that_the_chart_takes(render):
    examples = REPO / "daemonset/examples"
    argo = yaml.safe_load((examples / "argocd.yaml").read_text())["spec"]["source"]
    source, flux = (
        item["spec"] for item in yaml.safe_load_all((examples / "flux.yaml").read_text())
    )
    assert argo["targetRevision"] == source["ref"]["tag"] == __version__
    assert argo["helm"]["valuesObject"] == flux["values"]
    assert "--replace-outdated=all" in render(flux["values"]).container["args"]

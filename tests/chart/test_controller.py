"""The controller's Deployment, what it is granted, and the chart's StorageClasses."""

import re
import ssl

import pytest

from agent.cli.controller import command
from agent.s3.volume.storageclass import parse_class
from hack.lab.process import CommandError
from hack.paths import REPO

ON = {"controller": {"enabled": True}}
SECRET = "csi.storage.k8s.io/provisioner-secret"


def pod_of(release):
    return release.one("Deployment")["spec"]["template"]


def granted(release, account):
    """(namespace, resource, verb, name), where nothing means any."""
    roles = {
        (role["metadata"].get("namespace", ""), role["metadata"]["name"]): role["rules"]
        for role in release.all("Role") + release.all("ClusterRole")
    }
    return {
        (namespace, resource, verb, name)
        for binding in release.all("RoleBinding") + release.all("ClusterRoleBinding")
        if binding["subjects"][0]["name"] == account
        for namespace in [binding["metadata"].get("namespace", "")]
        for rule in roles[namespace, binding["roleRef"]["name"]]
        for resource in rule["resources"]
        for verb in rule["verbs"]
        for name in rule.get("resourceNames", [""])
    }


def test_it_is_off_by_default_and_gives_the_nodes_nothing(render):
    off, on = render(), render(ON | {"controller": {"enabled": True, "secrets": [{"name": "*"}]}})
    assert "controller" not in off.text
    assert on.one("DaemonSet") == off.one("DaemonSet")
    assert granted(on, "csi-node-agent") == granted(off, "csi-node-agent") != set()
    selector = on.one("DaemonSet")["spec"]["selector"]["matchLabels"]
    assert not selector.items() <= pod_of(on)["metadata"]["labels"].items()


def test_the_page_explains_exactly_what_is_granted(render):
    page = (REPO / "docs/reference/permissions.md").read_text().partition("## The controller")[2]
    rows = re.findall(r"(?m)^\| `([a-z]+)` \| ([a-z, ]+) \|", page)
    release = render({"controller": {"enabled": True, "secrets": [{"name": "keys"}]}})
    assert {grant[1:3] for grant in granted(release, "csi-node-agent-controller")} == {
        (resource, verb) for resource, verbs in rows for verb in verbs.split(", ")
    }


def test_it_can_change_no_lease_but_its_own(render):
    grants = granted(render(ON | {"s3": {"driverName": "s3.a-b.io"}}), "csi-node-agent-controller")
    assert {(verb, name) for _, resource, verb, name in grants if resource == "leases"} == {
        ("create", ""),
        ("get", "s3-a-b-io"),
        ("update", "s3-a-b-io"),
    }


def test_it_reads_only_the_secrets_that_are_named(render):
    def storage_class(name, namespace):
        parameters = {"bucket": "b", f"{SECRET}-name": name, f"{SECRET}-namespace": namespace}
        return {"name": "s3", "parameters": parameters}

    classes = [
        storage_class("admin", "storage"),
        storage_class("own", "${pvc.namespace}"),
        storage_class("${pvc.name}", "vault"),
    ]
    controller = {"enabled": True, "secrets": [{"namespace": "vault", "name": "*"}]}
    release = render({"controller": controller, "storageClasses": classes})
    grants = granted(release, "csi-node-agent-controller")
    assert {(where, name) for where, resource, _, name in grants if resource == "secrets"} == {
        ("storage", "admin"),
        ("", "own"),
        ("vault", ""),
    }


@pytest.mark.parametrize("listed", [[], [{"namespace": "other", "name": "*"}]])
def test_a_secret_named_after_the_claim_must_be_listed(render, listed):
    parameters = {"bucket": "b", f"{SECRET}-name": "${pvc.name}", f"{SECRET}-namespace": "keys"}
    classes = [{"name": "s3", "parameters": parameters}]
    with pytest.raises(CommandError, match=r"class s3 has the Secret .* controller\.secrets"):
        render({"controller": {"enabled": True, "secrets": listed}, "storageClasses": classes})


def test_it_judges_volumes_with_the_agents_settings(render, monkeypatch, tmp_path):
    certificate = ssl.DER_cert_to_PEM_cert(b"only the shape matters here")
    (tmp_path / "ca.pem").write_text(certificate)
    region = {"name": "AWS_REGION", "value": "eu-west-1"}
    values = {
        "s3": {"driverName": "s3.example.com", "allowOptions": ["bind"], "caBundle": certificate},
        "log": {"format": "json"},
        "extraArgs": ["--s3-allow-option", "otlp-endpoint", "--mount-timeout", "90s"],
        "extraEnv": [region],
    }
    values["s3"]["defaults"] = {"endpoint": "https://s3.example.com", "mountOptions": ["debug"]}
    values["s3"]["defaults"] |= {"httpsProxy": "http://proxy.example.com:3128", "noProxy": ["a"]}
    values["s3"]["secretEndpoints"] = ["https://other.example.com"]
    values["s3"]["storeSupports"] = ["append"]
    release = render(ON | values)
    container = pod_of(release)["spec"]["containers"][0]
    parsed = []
    monkeypatch.setattr("agent.app.controller.run", lambda *groups: parsed.extend(groups))
    name, *flags = (arg.replace("/etc/csi-node-agent", str(tmp_path)) for arg in container["args"])
    command.main(flags, standalone_mode=False)

    settings, volumes = parsed
    assert (name, settings.log_format, settings.ca_bundle.name) == ("controller", "json", "ca.pem")
    assert volumes.driver_name == "s3.example.com"
    assert volumes.extra_options == ("bind", "otlp-endpoint")
    assert dict(volumes.policy.default_options).keys() == {"endpoint-url", "debug"}
    assert dict(volumes.policy.default_proxy).keys() == {"HTTPS_PROXY", "NO_PROXY"}
    assert volumes.policy.secret_endpoints == {"https://other.example.com"}
    assert volumes.policy.store_supports == {"append"}
    assert container["env"] == release.container["env"][1:]


def test_a_class_keeps_its_text_as_written(render):
    parameters = {
        "bucketName": 20250101,
        "prefixPattern": 'a: "b" #/${pv.metadata.name}',
        "onDelete": "delete",
    }
    wanted = {"name": "s3", "parameters": parameters, "mountOptions": ["allow-delete"]}
    made = render({"storageClasses": [wanted]}).one("StorageClass")
    assert (made["provisioner"], made["reclaimPolicy"]) == ("s3.csi-node-agent", "Delete")
    assert made["mountOptions"] == ["allow-delete"]
    read = parse_class(made["parameters"])
    assert (read.bucket, read.pattern) == ("20250101", 'a: "b" #/${pv.metadata.name}/')


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (ON | {"s3": {"enabled": False}}, "needs s3.enabled"),
        ({"controller": {"enabled": True, "serviceAccount": {"create": False}}}, "Account.name"),
        (
            {"controller": {"enabled": True, "serviceAccount": {"name": "csi-node-agent"}}},
            "is the agent's account",
        ),
        ({"storageClasses": [{"name": "s3"}]}, "parameters"),
    ],
)
def test_a_bad_value_is_refused_by_name(render, values, named):
    with pytest.raises(CommandError, match=named):
        render(values)

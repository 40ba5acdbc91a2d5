"""Values become flags that the agent accepts, and bad values stop the install."""

import json
import re
import ssl

import pytest
import yaml

from agent import __version__
from agent.cli import cli
from agent.cli.run import command
from agent.settings.daemons import DaemonSettings
from hack.lab import released
from hack.lab.process import CommandError, run
from hack.lab.tools import tool
from hack.paths import REPO

CHART = REPO / "daemonset/chart"
CERTIFICATE = ssl.DER_cert_to_PEM_cert(b"only the shape matters here")
GIB = 2**30


@pytest.fixture
def settings_of(monkeypatch, tmp_path):
    """What the real command line makes of a release's arguments."""

    def parse(release):
        parsed = []
        monkeypatch.setattr("agent.app.main.run", parsed.append)
        monkeypatch.setenv("NODE_NAME", "node1")
        (tmp_path / "ca.pem").write_text(CERTIFICATE)
        in_pod = re.compile("/var/lib/kubelet$|/(etc|var/cache)/csi-node-agent")
        name, *flags = (in_pod.sub(str(tmp_path), arg) for arg in release.container["args"])
        assert name == "run"
        command.main(flags, standalone_mode=False)
        return parsed[0]

    return parse


def test_every_flag_that_the_chart_can_render_reaches_its_setting(render, settings_of):
    release = render(
        {
            "gate": {
                "mode": "continuous",
                "taintKey": "startup-taint.cluster-autoscaler.kubernetes.io/storage",
                "drivers": ["ebs.csi.aws.com", "efs.csi.aws.com=/run/efs/csi.sock"],
                "register": ["ebs.csi.aws.com"],
            },
            "s3": {
                "backend": "rclone",
                "driverName": "s3.csi.aws.com",
                "mountBudget": "1.5Gi",
                "mountMemoryLimit": GIB,
                "maxVolumes": 1000000,
                "cacheDir": "/mnt/nvme",
                "metricsPort": 0,
                "maxDaemons": 7,
                "replaceOutdated": "all",
                "mountHold": 0,
                "mountDrain": "5m",
                "mountLinger": "10m",
                "mountHeadStart": False,
                "secretEndpoints": ["https://b.test"],
                "storeSupports": ["rename", "append"],
                "defaults": {
                    "endpoint": "https://a.test",
                    "mountOptions": ["force-path-style"],
                    "httpsProxy": "proxy.test:3128",
                    "noProxy": [".a.test"],
                },
                "caBundle": CERTIFICATE,
                "allowOptions": ["bind", "--cache-xz"],
                "inlineVolumes": {
                    "enabled": True,
                    "endpoints": ["https://s3.example.com"],
                    "stagingSize": "1Gi",
                },
            },
            "repair": {"mode": "dry-run", "grace": "1h30m"},
            "stuckAfter": 45,
            "port": 9900,
            "log": {"level": "debug", "format": "json"},
            "terminationGracePeriodSeconds": 600,
            "extraArgs": ["--mount-timeout=90s"],
        }
    )
    template = (CHART / "templates/_pod.tpl").read_text().split("{{/*")[1]
    possible = set(re.findall(r'(?m)(?:^  |\$flags |\(dict )"([a-z0-9-]+)"', template))
    assert {arg[2:].partition("=")[0] for arg in release.container["args"]} > possible > {"gate"}

    got = settings_of(release)
    assert got.gate.mode == "continuous"
    assert got.gate.taint_key == "startup-taint.cluster-autoscaler.kubernetes.io/storage"
    assert len(got.gate.drivers) == 2
    assert (got.s3.budget, got.s3.max_volumes, got.s3.max_daemons) == (1.5 * GIB, 1000000, 7)
    assert (got.s3.ca_bundle.name, got.s3.mount_timeout) == ("ca.pem", 90)
    assert (got.volumes.backend, got.volumes.driver_name) == ("rclone", "s3.csi.aws.com")
    assert (got.volumes.memory_limit, got.volumes.extra_options) == (GIB, ("bind", "cache-xz"))
    assert got.s3.metrics_port == 0
    assert got.daemons == DaemonSettings("all", hold=0, drain=300, linger=600, head_start=False)
    assert got.volumes.policy.store_supports == {"rename", "append"}
    assert got.volumes.inline_volumes
    assert got.volumes.inline_endpoints == ("https://s3.example.com",)
    assert (got.drain.repair, got.drain.repair_grace) == ("dry-run", 5400)
    assert got.drain.stuck_after == 45
    assert (got.process.listen, got.process.shutdown_grace) == (("", 9900), 590)
    assert (got.process.log_level, got.process.log_format) == ("debug", "json")


@pytest.mark.parametrize("no_proxy", [[".a.test", "10.0.0.0/8"], ".a.test, 10.0.0.0/8"])
def test_the_clusters_defaults_reach_the_policy(render, settings_of, no_proxy):
    defaults = {"endpoint": "https://a.test", "mountOptions": ["region x", "force-path-style"]}
    defaults |= {"httpsProxy": "proxy.test:3128", "noProxy": no_proxy}
    release = render({"s3": {"defaults": defaults, "secretEndpoints": ["https://b.test"]}})
    policy = settings_of(release).volumes.policy
    assert dict(policy.default_options + policy.default_proxy) == {
        "endpoint-url": "https://a.test",
        "region": "x",
        "force-path-style": None,
        "HTTPS_PROXY": "http://proxy.test:3128",
        "NO_PROXY": ".a.test,10.0.0.0/8",
    }
    assert policy.secret_endpoints == {"https://b.test"}


def test_the_cache_folder_is_the_nodes(render):
    release = render({"s3": {"cacheDir": "/mnt/nvme/"}})
    volumes = release.one("DaemonSet")["spec"]["template"]["spec"]["volumes"]
    [name] = [v["name"] for v in volumes if v.get("hostPath", {}).get("path") == "/mnt/nvme"]
    [path] = [m["mountPath"] for m in release.container["volumeMounts"] if m["name"] == name]
    assert f"--cache-dir={path}" in release.container["args"]


def test_the_volume_limit_can_be_none(render, settings_of):
    assert settings_of(render({"s3": {"maxVolumes": "none"}})).s3.max_volumes == 0


def test_the_defaults_are_the_agents_own(render, settings_of):
    release = render()
    from_chart = settings_of(release)
    release.container["args"] = ["run", "--kubelet-dir=/var/lib/kubelet"]
    assert from_chart == settings_of(release)


@pytest.mark.parametrize(
    "path", sorted(REPO.glob("daemonset/examples/values-*.yaml")), ids=lambda path: path.name
)
def test_example_values_work(render, settings_of, path):
    wants_s3 = yaml.safe_load(path.read_text()).get("s3", {}).get("enabled", True)
    assert settings_of(render(path.read_text())).s3.enabled == wants_s3


@pytest.mark.parametrize(
    ("written", "meant"),
    [("on", "on"), ('"on"', "on"), ("off", "off"), ('"off"', "off"), ("dry-run", "dry-run")],
)
def test_repair_may_be_written_without_quotes(render, settings_of, written, meant):
    release = render(f"repair:\n  mode: {written}\n")
    assert settings_of(release).drain.repair == meant
    assert (("volumeattachments", "delete") in release.permissions) == (meant == "on")


@pytest.mark.parametrize("seconds", [1, 10, 30, 86400])
def test_the_agent_leaves_before_kubelet_kills_it(render, settings_of, seconds):
    release = render({"terminationGracePeriodSeconds": seconds})
    assert seconds // 2 <= settings_of(release).process.shutdown_grace < seconds


def test_cleanup_changes_only_the_command(render):
    running, cleaning = render(), render({"cleanup": True})
    running.container["args"][:1] = ["cleanup", "--wait"]
    assert cleaning.pod == running.pod
    name, *flags = cleaning.container["args"]
    assert cli.get_command(None, name).make_context(name, flags).params["wait"]


def test_cleanup_knows_the_drivers_name_with_s3_off(render):
    release = render({"cleanup": True, "s3": {"enabled": False, "driverName": "s3.csi.aws.com"}})
    assert "--s3-driver-name=s3.csi.aws.com" in release.container["args"]


def test_ordinary_spellings_pass(render, settings_of):
    release = render(
        {
            "image": {"repository": "example.com:5000/team/agent"},
            "gate": {"drivers": ["a.test=unix:///run/a.sock"]},
            "s3": {"mountBudget": "4GiB", "reserveBudget": True},
            "stuckAfter": "0.5m",
        }
    )
    assert settings_of(release).s3.budget == 4 * GIB
    assert int(release.container["resources"]["requests"]["memory"].removesuffix("Mi")) > 4096


def test_kubelet_does_not_expand_a_value_as_a_variable(render):
    release = render({"gate": {"drivers": ["a.example=/run/$(AWS_SECRET_ACCESS_KEY)"]}})
    assert "--driver=a.example=/run/$$(AWS_SECRET_ACCESS_KEY)" in release.container["args"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("s3: {enable: false}", "enable"),
        ("gate: {mode: always}", "/gate/mode"),
        ("gate: {drivers: ebs.csi.aws.com}", "/gate/drivers"),
        ("gate: {taintKey: 'a/b:NoSchedule'}", "/gate/taintKey"),
        ("s3: {defaults: {httpsProxy: 'http://me:secret@a.test'}}", "/s3/defaults/httpsProxy"),
        ("s3: {mountBudget: lots}", "/s3/mountBudget"),
        ("s3: {mountBudget: 512}", "/s3/mountBudget"),
        ("s3: {maxVolumes: 0}", "/s3/maxVolumes"),
        ("s3: {caBundle: /etc/ca.pem}", "/s3/caBundle"),
        (json.dumps({"s3": {"caBundle": CERTIFICATE + "-----BEGIN PRIVATE KEY-----"}}), "private"),
        ("s3: {reserveBudget: true}", "needs s3.mountBudget"),
        ("extraArgs: [--taint-key=x]", "set the value gate.taintKey"),
        ("extraArgs: [--driver, ebs.csi.aws.com]", "set the value gate.drivers"),
        ("kubeletDir: var/lib/kubelet", "/kubeletDir"),
        ("image: {repository: 'example.com/agent:1.0'}", "/image/repository"),
        ("gate: {drivers: [a.test=csi.sock]}", "/gate/drivers"),
        ("gate: {taintKey: node.kubernetes.io/not-ready}", "/gate/taintKey"),
        ("stuckAfter: 0s", "/stuckAfter"),
        ("serviceAccount: {create: false}", "needs serviceAccount.name"),
        ("image: {digest: abc}", "/image/digest"),
        ("image: {tag: 1.10}", "/image/tag"),
        ("tolerations: [{operator: Exists, tolerationSeconds: 300}]", "remove tolerationSeconds"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_value_is_refused_by_name(render, values, named):
    with pytest.raises(CommandError) as refusal:
        render(values)
    assert named in refusal.value.stderr


def test_the_chart_has_the_agents_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_helm_lint_passes():
    assert "0 chart(s) failed" in run([tool("helm"), "lint", "--strict", CHART]).stdout


def value_names(values, parent=""):
    for name, value in values.items():
        yield parent + name
        if isinstance(value, dict):
            yield from value_names(value, f"{parent}{name}.")


def test_the_released_values_still_exist_and_install(render, settings_of):
    old = yaml.safe_load(released.text_of("daemonset/chart/values.yaml"))
    new = yaml.safe_load((CHART / "values.yaml").read_text())
    assert set(value_names(old)) - set(value_names(new)) == set()
    assert settings_of(render(old)).s3.enabled

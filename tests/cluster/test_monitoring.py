"""A real Prometheus finds and scrapes the agent while things go wrong, then answers every query."""

import re
import warnings

import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from hack.lab import objects
from hack.lab.images import real_mount_s3
from hack.lab.network import NODE_IP, NODE_NAME
from hack.lab.tools import tool
from hack.lab.waiting import wait_until
from hack.paths import REPO
from tests.support.monitoring import RULE_FILE, alerts, dashboard_queries

ADDRESS = f"{NODE_IP}:9090"
SELECTOR = re.compile(r"\b(?:csi_node_agent_\w+|up)\b(?:\{.*?\})?")
# A heal cannot be made to fail from here. The chart's tests look for this reason in the source.
NOT_STAGED = {'csi_node_agent_findings{reason="PodNeedsRestart"}'}
VALUES = {"extraArgs": ["--mount-probe-interval=10s"]}  # Daemons then report every 5 s.
REPORTED = re.compile(
    r"request_errors|first_byte|_bytes_total|fs_errors|cache_hits|s3_(req|writers)"
)


def available(texts):
    """Without what only the real mount-s3 reports, if that is absent."""
    if real_mount_s3():
        return list(texts)
    warnings.warn("mount-s3 is not on PATH: the I/O metrics are NOT TESTED", stacklevel=1)
    return [text for text in texts if not REPORTED.search(str(text))]


def query(expression):
    with requests.Session() as session:
        session.trust_env = False
        url = f"http://{ADDRESS}/api/v1/query"
        answer = session.get(url, params={"query": expression}, timeout=30)
    answer.raise_for_status()
    return answer.json()["data"]["result"]


def wait_for_values(*expressions):
    def all_have_values():
        empty = [e for e in expressions if all(row["value"][1] == "NaN" for row in query(e))]
        assert not empty, f"no data for {empty}"
        return True

    wait_until(all_have_values, "data", ignore=(AssertionError, OSError), interval=0.5)


def start_prometheus(lab):
    config = yaml.safe_load((REPO / "daemonset/monitoring/scrape-config.yaml").read_text())
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(lab.kubeconfig)
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(RULE_FILE)]
    folder = lab.machine.folder
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    lab.spawn(
        tool("prometheus"),
        f"--config.file={folder}/prometheus.yaml",
        f"--storage.tsdb.path={folder}/prometheus",
        f"--web.listen-address={ADDRESS}",
    )


@pytest.fixture(scope="module", autouse=True)
def a_bad_day(lab, agent):
    """A daemon dies three times, and the API goes away.

    A bucket is missing, two PVs share a handle, one has keys that may not write, and one has room
    for only one writer.
    """
    start_prometheus(lab)
    bucket, endpoint = lab.minio.bucket(), lab.minio.endpoint
    secret = {"name": "read-only", "namespace": "default"}
    lab.apply(
        objects.keys_secret("read-only", lab.minio.user("read-only", bucket, read_only=True)),
        *objects.s3_volume("denied", bucket, endpoint, nodePublishSecretRef=secret),
        objects.pod(
            "writer", "while :; do date | tee /d/f; sleep 2; done", claims={"/d": "denied"}
        ),
        *objects.s3_volume("data", bucket, endpoint),
        *objects.s3_volume("staged", bucket, endpoint, attributes={"writeMode": "staged"}),
        *objects.s3_volume("missing", "no-such-bucket", endpoint),
        *objects.s3_volume("twin", "no-such-bucket", endpoint, volumeHandle="missing"),
        objects.pod("reader", claims={"/data": "data", "/staged": "staged"}),
        objects.pod("unlucky", claims={"/a": "missing", "/b": "twin"}),
    )
    if real_mount_s3():
        tight = ["write-part-size 268435456", "memory-target 512"]
        script = "while :; do (: 3>/d/one 4>/d/two); sleep 2; done"
        lab.apply(*objects.s3_volume("tight", bucket, endpoint, options=tight))
        lab.apply(objects.pod("crowd", script, claims={"/d": "tight"}))
    lab.wait_running("reader")
    for restarts in range(3):
        wait_for_values(f'csi_node_agent_s3_daemon_restarts_total{{volume="data"}} == {restarts}')
        (pid,) = [daemon["pid"] for daemon in agent.daemons() if daemon["volume"] == "data"]
        lab.run("kill", "-KILL", str(pid))
    wait_for_values('csi_node_agent_findings{reason="DuplicateVolumeHandle"}')
    lab.stop_apiserver()
    wait_for_values('csi_node_agent_api_requests_total{code="0"}')
    lab.start_apiserver()


def test_every_query_of_the_dashboard_has_data():
    wait_for_values(*available(dashboard_queries()))


def test_every_selector_of_the_alerts_matches_real_series():
    selectors = {found for rule in alerts().values() for found in SELECTOR.findall(rule["expr"])}
    assert len(selectors) >= len(alerts())
    wait_for_values(*available(selectors - NOT_STAGED))


@pytest.mark.parametrize("name", alerts())
def test_an_alert_has_the_labels_that_its_text_uses(name):
    rule = alerts()[name]
    if not real_mount_s3() and REPORTED.search(rule["expr"]):
        pytest.skip("NOT TESTED: only the real mount-s3 reports this")
    measured = re.sub(r" (==|>=?) [0-9.]+$", "", rule["expr"])
    for selector in NOT_STAGED:
        measured = measured.replace(selector, selector.partition("{")[0])
    wait_for_values(measured)
    used = set(re.findall(r"\$labels\.(\w+)", " ".join(rule["annotations"].values())))
    assert used <= query(measured)[0]["metric"].keys()


def test_the_troubles_raise_their_alerts():
    wait_for_values(
        f'ALERTS{{alertname="CsiNodeAgentDaemonCrashLooping", alertstate="firing", '
        f'node="{NODE_NAME}", volume="data"}}',
        'ALERTS{alertname="CsiNodeAgentMountsFailing"}',
        'ALERTS{alertname="CsiNodeAgentVolumeFailing", volume="denied"}',
        'ALERTS{alertname="CsiNodeAgentVolumeStuck", reason="DuplicateVolumeHandle"}',
    )


def test_the_pod_is_told_that_its_volume_fails(lab):
    assert lab.wait_event("writer", "VolumeFailing", "PutObject gets HTTP 403")


def test_the_reference_lists_exactly_the_metrics_that_are_served(agent):
    table = re.findall(
        r"(?m)^\| `(\w+)` \| (gauge|counter|histogram) \|(.*?)\|",
        (REPO / "docs/reference/metrics.md").read_text(),
    )
    documented = {(name, kind, *sorted(re.findall(r"\w+", labels))) for name, kind, labels in table}
    served = {
        (
            family.name.removeprefix("csi_node_agent_") + "_total" * (family.type == "counter"),
            family.type,
            *sorted({label for sample in family.samples for label in sample.labels} - {"le"}),
        )
        for family in text_string_to_metric_families(agent.http("/metrics")[1])
    }
    assert set(available(served)) == set(available(documented))

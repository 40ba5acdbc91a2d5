"""Each alert fires for a sick node, in time and no sooner, and never for a healthy one."""

import re
from dataclasses import dataclass, field

import pytest
import yaml

from hack.lab.process import run
from hack.lab.tools import tool
from hack.paths import REPO
from tests.support.monitoring import RULE_FILE, alerts


@dataclass
class Case:
    """Series have one value a minute, in promtool's notation."""

    sick: dict[str, str]
    healthy: dict[str, str]
    fires_at: int
    summary: str
    labels: dict[str, str] = field(default_factory=dict)


def state(name):
    return f's3_daemon_state{{volume="data", daemon="a", state="{name}"}}'


def memory(first, second):
    return {
        's3_daemon_memory_bytes{daemon="a"}': f"{first}x60",
        's3_daemon_memory_bytes{daemon="b"}': f"{second}x60",
        "s3_budget_bytes{}": "100x60",
    }


def gauge(series, sick, healthy, fires_at, summary, **labels):
    """The healthy node has the same trouble, but only briefly."""
    passing = f"{sick} {sick} {healthy}x60"
    return Case({series: f"{sick}x60"}, {series: passing}, fires_at, summary, labels)


CASES = {
    "Down": gauge(
        'up{job="csi-node-agent"}', 0, 1, 10,
        "The agent on sick does not answer, so nothing heals its mounts.", job="csi-node-agent",
    ),
    "NotReady": gauge(
        'ready{check="s3"}', 0, 1, 10, "The agent on sick fails its s3 check.", check="s3"
    ),
    "LoopFailing": Case(
        {'loop_failures_total{loop="gate"}': "0x20 12 24 0 12 24x40"},
        {'loop_failures_total{loop="gate"}': "0x20 1 2x40"},
        21, "Loop gate of the agent on sick keeps failing.", {"loop": "gate"},
    ),
    "ApiRequestsFailing": Case(
        {'api_requests_total{code="403"}': "0+1x60"},
        {
            **{f'api_requests_total{{code="{code}"}}': "0+9x60" for code in (200, 404, 409, 422)},
            'api_requests_total{code="0"}': "0+9x5 45x55",
        },
        16, "API requests from the agent on sick keep failing.",
    ),
    "NodeStaysTainted": gauge(
        "gate_tainted{}", 1, 0, 10, "sick has the storage taint, and takes no new pods."
    ),
    "DriverNotReady": gauge(
        'driver_ready{driver="ebs"}', 0, 1, 10,
        "CSI driver ebs does not work on sick.", driver="ebs",
    ),
    "VolumeLimitDrift": gauge(
        'driver_limit_drift{driver="ebs"}', 1, 0, 30,
        "The scheduler has an outdated limit for ebs on sick.", driver="ebs",
    ),
    "MountDown": Case(
        {state("down"): "1x60"},
        {state("down"): "1 0x60", state("running"): "0 1x60"},
        2, "Volume data has no daemon on sick, so its pods get errors.", {"volume": "data"},
    ),
    "MountUnresponsive": gauge(
        state("unresponsive"), 1, 0, 5, "Volume data does not answer on sick.", volume="data"
    ),
    "VolumeFailing": gauge(
        's3_volume_failing{volume="data"}', 1, 0, 5,
        "The store fails requests of volume data on sick.", volume="data",
    ),
    "UploadsLost": Case(
        {"s3_uploads_lost_total{}": "0x19 2x40"},
        {"s3_uploads_lost_total{}": "3x17 0x42"},  # An old loss, and then a new agent.
        20, "Files that pods on sick were writing did not reach their bucket.",
    ),
    "WritersRefused": Case(
        {'s3_writers_refused_total{volume="data"}': "_x20 9x40"},  # In a daemon's first report.
        {'s3_writers_refused_total{volume="data"}': "9x60"},
        20, "Volume data on sick has no memory for more writers.", {"volume": "data"},
    ),
    "DaemonCrashLooping": Case(
        {'s3_daemon_restarts_total{volume="data"}': "0x20 1 2 3x40"},
        {'s3_daemon_restarts_total{volume="data"}': "7x20 8 9x40"},
        23, "The daemon of volume data keeps dying on sick.", {"volume": "data"},
    ),
    "DaemonOutOfMemory": Case(
        {'s3_daemon_deaths_total{cause="oom"}': "0x4 1x55"},
        {
            's3_daemon_deaths_total{cause="oom"}': "1x4 0x55",  # The agent restarted.
            's3_daemon_deaths_total{cause="exited"}': "0+1x60",
        },
        5, "A daemon on sick ran out of memory, and lost any upload in flight.",
    ),
    "UploadsPending": Case(
        {'s3_pending_seconds{volume="data"}': "0+60x60"},
        {'s3_pending_seconds{volume="data"}': "0+60x14 1x45"},
        16, "Files of volume data are only on the disk of sick.", {"volume": "data"},
    ),
    "MountBudgetNearlyUsed": Case(
        memory(50, 45), memory(50, 39), 10, "Daemons on sick use 95% of their memory budget."
    ),
    "MountsFailing": Case(
        {'csi_calls_total{method="NodePublishVolume", code="INTERNAL"}': "0+1x60"},
        {
            'csi_calls_total{method="NodePublishVolume", code="OK"}': "0+1x60",
            'csi_calls_total{method="NodeGetVolumeStats", code="NOT_FOUND"}': "0+1x60",
        },
        16, "An S3 volume keeps failing to mount on sick.",
    ),
    "PodNeedsRestart": gauge(
        'findings{reason="PodNeedsRestart"}', 1, 0, 2,
        "A pod on sick has a dead mount that could not be healed.",
    ),
    "VolumeStuck": Case(
        {'findings{reason="AttachmentLeaked"}': "1x60"},
        {'findings{reason="NodeDraining"}': "1x60", 'findings{reason="DetachStalled"}': "1 0x60"},
        15, "sick reports AttachmentLeaked. Run `csi-node-agent explain` there.",
        {"reason": "AttachmentLeaked"},
    ),
}  # fmt: skip
REASON_AS_ANCHOR = "{{ $labels.reason | toLower }}"


def series_of(node, series):
    for selector, values in series.items():
        name, _, labels = selector.removesuffix("}").partition("{")
        name = name if name == "up" else f"csi_node_agent_{name}"
        yield {"series": f'{name}{{node="{node}", {labels}}}', "values": values}


def reasons_of(rule):
    return [r for found in re.findall(r'reason=~?"(.*?)"', rule["expr"]) for r in found.split("|")]


@pytest.mark.parametrize("name", alerts())
def test_an_alert_fires_for_the_sick_node_only(name, tmp_path):
    rule, case = alerts()[name], CASES[name.removeprefix("CsiNodeAgent")]
    anchor = case.labels.get("reason", "").lower()
    firing = {
        "exp_labels": {"node": "sick"} | rule["labels"] | case.labels,
        "exp_annotations": {
            "summary": case.summary,
            "runbook_url": rule["annotations"]["runbook_url"].replace(REASON_AS_ANCHOR, anchor),
        },
    }
    test = {
        "interval": "1m",
        "input_series": [*series_of("sick", case.sick), *series_of("healthy", case.healthy)],
        "alert_rule_test": [
            {"alertname": name, "eval_time": f"{case.fires_at - 1}m", "exp_alerts": []},
            {"alertname": name, "eval_time": f"{case.fires_at}m", "exp_alerts": [firing]},
        ],
    }
    file = tmp_path / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(RULE_FILE)], "tests": [test]}))
    assert "SUCCESS" in run([tool("promtool"), "test", "rules", file]).stdout


def test_every_alert_links_to_a_troubleshooting_section():
    headings = re.findall(r"(?m)^#+ (.*)", (REPO / "docs/reference/reasons.md").read_text())
    anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    linked = set()
    for rule in alerts().values():
        anchor = rule["annotations"]["runbook_url"].removeprefix("docs/reference/reasons.md#")
        linked |= set(map(str.lower, reasons_of(rule))) if anchor == REASON_AS_ANCHOR else {anchor}
    assert linked - anchors == set()


def test_alerts_name_reasons_that_the_agent_gives():
    source = "".join(path.read_text() for path in REPO.glob("agent/**/*.py"))
    reasons = {reason for rule in alerts().values() for reason in reasons_of(rule)}
    assert reasons
    assert {reason for reason in reasons if f'"{reason}"' not in source} == set()


def test_the_docs_list_every_alert_with_its_severity_and_delay():
    rows = re.findall(
        r"(?m)^\| \[(CsiNodeAgent\w+)\]\S+ \| (\w+) \| (\w*) ?\|",
        (REPO / "docs/reference/metrics.md").read_text(),
    )
    assert rows == [
        (name, rule["labels"]["severity"], rule.get("for", "")) for name, rule in alerts().items()
    ]


def test_the_prometheusrule_is_the_rule_file_with_the_operators_links(render):
    values = {"enabled": True, "runbookUrl": "https://example.com/help", "labels": {"team": "sre"}}
    rule = render({"prometheusRule": values}).one("PrometheusRule")
    expected = RULE_FILE.read_text().replace(
        "docs/reference/reasons.md", "https://example.com/help"
    )
    assert rule["spec"] == yaml.safe_load(expected)
    assert rule["metadata"]["labels"]["team"] == "sre"


def test_the_podmonitor_selects_the_pods_and_adds_the_labels_that_queries_use(render):
    release = render({"podMonitor": {"enabled": True}})
    monitor = release.one("PodMonitor")["spec"]
    assert monitor["selector"] == release.one("DaemonSet")["spec"]["selector"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert endpoint["port"] == release.container["ports"][0]["name"]
    assert [step["targetLabel"] for step in endpoint["relabelings"]] == ["job", "node"]


def test_by_default_the_chart_needs_no_operator(render):
    assert "monitoring.coreos.com" not in render().text

"""The Grafana dashboard. Its JSON is mostly boilerplate, so `hack/update dashboard` writes it."""

import itertools
import json
import re
from dataclasses import dataclass

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS = 24


@dataclass(frozen=True)
class Panel:
    title: str
    queries: dict[str, str]
    """By legend. `@name` is short for the metric csi_node_agent_name on the chosen nodes."""
    unit: str = "short"
    alarming: bool = False
    """For a single number: anything above zero is red."""


def _rate(metric: str) -> str:
    return f"rate({metric}[$__rate_interval])"


def _increase(metric: str) -> str:
    return f"increase({metric}[$__rate_interval])"


def _p95(histogram: str, by: str = "le") -> str:
    return f"histogram_quantile(0.95, sum by ({by}) ({_rate(f'{histogram}_bucket')}))"


def _top_volumes(rates: str, by: str = "volume") -> str:
    return f"topk(10, sum by ({by}) ({rates}))"


_STORE_ERRORS = _rate('@s3_request_errors_total{status!="404"}')
_CALL_ERRORS = _rate('@s3_fs_errors_total{call!~"lookup|other"}')
_NUMBERS = [
    Panel("Agents", {"": "count(@build_info)"}),
    Panel("Agents down", {"": 'sum(1 - up{job="csi-node-agent", node=~"$node"})'}, alarming=True),
    Panel("Tainted nodes", {"": "sum(@gate_tainted)"}, alarming=True),
    Panel("Drivers not ready", {"": "sum(1 - @driver_ready)"}, alarming=True),
    Panel("S3 daemons", {"": "sum(@s3_daemons)"}),
    Panel("Draining nodes", {"": "sum(@draining)"}),
]
_ROWS = {
    "Gate and slots": [
        Panel(
            "Nodes where a driver is not ready",
            {"{{driver}}": "sum by (driver) (1 - @driver_ready)"},
        ),
        Panel(
            "Taint changes",
            {"{{change}}": f"sum by (change) ({_increase('@gate_taint_changes_total')})"},
        ),
        Panel(
            "Pod slots used: top 10",
            {"{{node}}": "topk(10, @pod_slots_used / @pod_slots_limit)"},
            "percentunit",
        ),
        Panel(
            "Volume slots used: top 10",
            {"{{node}} {{driver}}": "topk(10, @volume_slots_used / @volume_slots_limit)"},
            "percentunit",
        ),
    ],
    "S3 daemons": [
        Panel("Daemons by state", {"{{state}}": "sum by (state) (@s3_daemon_state)"}),
        Panel("Deaths", {"{{cause}}": f"sum by (cause) ({_increase('@s3_daemon_deaths_total')})"}),
        Panel("Time to heal: p95", {"p95": _p95("@s3_heal_duration_seconds")}, "s"),
        Panel(
            "Memory budget used: top 10",
            {
                "{{node}}": "topk(10, sum by (node) (@s3_daemon_memory_bytes)"
                " / max by (node) (@s3_budget_bytes))"
            },
            "percentunit",
        ),
        Panel(
            "Memory ceiling used: top 10",
            {
                "{{node}} {{volume}}": "topk(10, @s3_daemon_memory_bytes"
                " / @s3_daemon_memory_limit_bytes)"
            },
            "percentunit",
        ),
        Panel(
            "CPU cores: top 10",
            {"{{node}} {{volume}}": f"topk(10, {_rate('@s3_daemon_cpu_seconds_total')})"},
        ),
        Panel(
            "CSI calls",
            {"{{method}} {{code}}": f"sum by (method, code) ({_rate('@csi_calls_total')})"},
            "reqps",
        ),
        Panel(
            "CSI call time: p95",
            {"{{method}}": _p95("@csi_call_duration_seconds", "le, method")},
            "s",
        ),
    ],
    "S3 volumes": [
        Panel(
            "Nodes where a volume fails: top 10", {"{{volume}}": _top_volumes("@s3_volume_failing")}
        ),
        Panel(
            "Store errors other than 404: top 10",
            {"{{volume}} {{status}}": _top_volumes(_STORE_ERRORS, "volume, status")},
            "reqps",
        ),
        Panel(
            "Slowest first byte, p95: top 10",
            # An idle volume's quantile is NaN, which the comparison drops.
            {"{{volume}}": f"topk(10, {_p95('@s3_first_byte_seconds', 'le, volume')} > 0)"},
            "s",
        ),
        Panel(
            "Failed publishes: top 10",
            {"{{volume}}": _top_volumes(_increase("@s3_publish_failures_total"))},
        ),
        Panel(
            "Throughput: top 10",
            {
                "{{volume}} read": _top_volumes(_rate("@s3_read_bytes_total")),
                "{{volume}} written": _top_volumes(_rate("@s3_written_bytes_total")),
            },
            "Bps",
        ),
        Panel(
            "Requests: top 10", {"{{volume}}": _top_volumes(_rate("@s3_requests_total"))}, "reqps"
        ),
        Panel(
            "Failed file-system calls: top 10",
            {"{{volume}} {{call}}": _top_volumes(_CALL_ERRORS, "volume, call")},
            "ops",
        ),
        Panel(
            "Cache hits: top 10", {"{{volume}}": _top_volumes(_rate("@s3_cache_hits_total"))}, "ops"
        ),
    ],
    "Stuck volumes": [
        Panel("Open findings", {"{{reason}}": "sum by (reason) (@findings)"}),
        Panel(
            "Volumes on draining nodes: top 10", {"{{node}}": "topk(10, @drain_blocking_volumes)"}
        ),
        Panel("Repairs", {"{{outcome}}": f"sum by (outcome) ({_increase('@repairs_total')})"}),
        Panel("Mounts in pods", {"{{driver}}": 'sum by (driver) (@mounts{kind="target"})'}),
    ],
    "The agent": [
        Panel(
            "Memory",
            {
                "mean": "avg(@process_resident_memory_bytes)",
                "max": "max(@process_resident_memory_bytes)",
            },
            "bytes",
        ),
        Panel(
            "CPU cores",
            {
                "mean": f"avg({_rate('@process_cpu_seconds_total')})",
                "max": f"max({_rate('@process_cpu_seconds_total')})",
            },
        ),
        Panel(
            "API requests",
            {"{{verb}} {{code}}": f"sum by (verb, code) ({_rate('@api_requests_total')})"},
            "reqps",
        ),
        Panel("Versions", {"{{version}}": "count by (version) (@build_info)"}),
    ],
}


def dashboard() -> str:
    panels = _grid(_NUMBERS, "stat", top=0, width=4, height=4)
    for title, charts in _ROWS.items():
        top = panels[-1]["gridPos"]["y"] + panels[-1]["gridPos"]["h"]
        place = {"x": 0, "y": top, "w": _COLUMNS, "h": 1}
        panels.append({"type": "row", "title": title, "collapsed": False, "gridPos": place})
        panels += _grid(charts, "timeseries", top=top + 1, width=6, height=8)
    document = {
        "uid": "csi-node-agent",
        "title": "csi-node-agent",
        "tags": ["kubernetes", "storage"],
        "schemaVersion": 39,
        "refresh": "1m",
        "time": {"from": "now-6h", "to": "now"},
        "graphTooltip": 1,
        "templating": {"list": _variables()},
        "panels": [{"id": number, **panel} for number, panel in enumerate(panels, 1)],
    }
    return json.dumps(document, indent=2) + "\n"


def _variables() -> list[dict]:
    source = {"name": "datasource", "label": "Source", "type": "datasource", "query": "prometheus"}
    node = {
        "name": "node",
        "label": "Node",
        "type": "query",
        "datasource": _SOURCE,
        "query": 'label_values(up{job="csi-node-agent"}, node)',
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }
    return [source, node]


def _grid(panels: list[Panel], kind: str, *, top: int, width: int, height: int) -> list[dict]:
    places = (
        {"x": x, "y": y, "w": width, "h": height}
        for y in itertools.count(top, height)
        for x in range(0, _COLUMNS, width)
    )
    return [_panel(panel, kind) | {"gridPos": next(places)} for panel in panels]


def _panel(panel: Panel, kind: str) -> dict:
    steps = [{"color": "green", "value": None}]
    steps += [{"color": "red", "value": 1}] if panel.alarming else []
    defaults = {"unit": panel.unit, "min": 0, "thresholds": {"mode": "absolute", "steps": steps}}
    return {
        "type": kind,
        "title": panel.title,
        "datasource": _SOURCE,
        "fieldConfig": {"defaults": defaults},
        "targets": [
            {"refId": name, "expr": _expand(query), "legendFormat": legend}
            for name, (legend, query) in zip("ABCD", panel.queries.items(), strict=False)
        ],
    }


def _expand(query: str) -> str:
    def selector(match: re.Match[str]) -> str:
        labels = ", ".join(filter(None, [match[2], 'node=~"$node"']))
        return f"csi_node_agent_{match[1]}{{{labels}}}"

    return re.sub(r"@(\w+)(?:\{(.*?)\})?", selector, query)

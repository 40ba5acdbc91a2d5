"""The alert rules and the dashboard, as their tests read them."""

import json

import yaml

from hack.paths import REPO

RULE_FILE = REPO / "daemonset/chart/files/alerts.yaml"


def alerts():
    groups = yaml.safe_load(RULE_FILE.read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}


def dashboard_queries():
    """With the variables filled in, as Grafana would."""
    dashboard = json.loads((REPO / "daemonset/monitoring/dashboard.json").read_text())
    return [
        target["expr"].replace("$node", ".*").replace("$__rate_interval", "5m")
        for panel in dashboard["panels"]
        for target in panel.get("targets", [])
    ]

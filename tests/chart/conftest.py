"""The chart, rendered by the real helm. Nothing here needs root or a cluster."""

import json

import pytest
import yaml

from hack.lab.process import run
from hack.lab.tools import KUBERNETES, tool
from hack.paths import REPO


class Release:
    def __init__(self, text):
        self.text = text
        self.objects = [item for item in yaml.safe_load_all(text) if item]

    def all(self, kind):
        return [item for item in self.objects if item["kind"] == kind]

    def one(self, kind):
        (item,) = self.all(kind)
        return item

    @property
    def pod(self):
        return self.one("DaemonSet")["spec"]["template"]["spec"]

    @property
    def container(self):
        (container,) = self.pod["containers"]
        return container

    @property
    def permissions(self):
        return {
            (resource, verb)
            for role in self.all("ClusterRole")
            for rule in role["rules"]
            for resource in rule["resources"]
            for verb in rule["verbs"]
        }


@pytest.fixture(scope="session")
def render():
    """Takes values as a dictionary or as YAML text. Raises CommandError if helm refuses them."""
    helm = tool("helm")

    def render(
        values=None,
        *flags,
        name="csi-node-agent",
        namespace="kube-system",
        version=KUBERNETES,
        chart="daemonset/chart",
    ):
        text = values if isinstance(values, str) else json.dumps(values or {})
        command = [helm, "template", name, chart, "-n", namespace, "--values=-", *flags]
        return Release(run([*command, f"--kube-version={version}"], input=text, cwd=REPO).stdout)

    return render

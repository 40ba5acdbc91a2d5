"""The GitHub Actions workflows cannot run here, so they are at least checked."""

import re

import yaml

from hack.lab.process import run
from hack.lab.tools import tool
from hack.paths import REPO

WORKFLOW = REPO / ".github/workflows/ci.yaml"


def test_actionlint_finds_nothing():
    result = run([tool("actionlint"), *WORKFLOW.parent.iterdir()], check=False, cwd=REPO)
    assert (result.returncode, result.stdout) == (0, "")


def test_it_builds_targets_that_the_dockerfile_has():
    targets = yaml.safe_load(WORKFLOW.read_text())["jobs"]["image"]["strategy"]["matrix"]["target"]
    stages = re.findall(r"(?m)^FROM \S+ AS (\S+)", (REPO / "Dockerfile").read_text())
    assert set(targets) <= set(stages)

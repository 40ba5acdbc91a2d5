import os
import sys

import pytest

from agent import __version__
from agent.app import main as app
from agent.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command up to the point where the agent would start."""

    def call(*arguments, **environment):
        started = []
        monkeypatch.setattr(app, "run", started.append)
        monkeypatch.setattr(sys, "argv", ["csi-node-agent", *arguments])
        defaults = {"NODE_NAME": "node1", "CSI_NODE_AGENT_KUBELET_DIR": str(tmp_path)}
        for name, value in (defaults | environment).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, capsys.readouterr(), started and started[0]

    return call


def test_the_promised_defaults(run):
    _, _, settings = run("run")
    assert settings.node.node_name == "node1"
    assert settings.process.listen == ("", 9807)
    assert settings.s3.enabled
    assert (settings.volumes.driver_name, settings.volumes.backend) == (
        "s3.csi-node-agent",
        "mountpoint",
    )


def test_a_flag_wins_over_its_twin_and_twins_take_lists_and_switches(run):
    _, _, settings = run(
        "run",
        "--max-volumes=3",
        CSI_NODE_AGENT_MAX_VOLUMES="9",
        CSI_NODE_AGENT_NODE_NAME="preferred",
        CSI_NODE_AGENT_S3="False",
        CSI_NODE_AGENT_S3_ALLOW_OPTION="first, --second",
        CSI_NODE_AGENT_LISTEN="[::1]:80",
        CSI_NODE_AGENT_MAX_DAEMONS="",
    )
    assert (settings.s3.max_volumes, settings.s3.max_daemons) == (3, None)
    assert (settings.node.node_name, settings.s3.enabled) == ("preferred", False)
    assert settings.volumes.extra_options == ("first", "second")
    assert settings.process.listen == ("::1", 80)


@pytest.mark.parametrize(
    ("argument", "environment", "named"),
    [
        ("--max-volumes=0", {}, "--max-volumes"),
        ("--mount-budget=512m", {}, "--mount-budget"),
        ("--listen=localhost", {}, "--listen"),
        ("--s3-backend=s3fs", {}, "--s3-backend"),
        ("--s3-driver-name=../up", {}, "--s3-driver-name"),
        ("--kubelet-dir=/no/such\nplace", {}, "--kubelet-dir"),
        (f"--s3-ca-bundle={os.__file__}", {}, "--s3-ca-bundle"),
        ("--no-such-flag", {}, "--no-such-flag"),
        ("--s3", {"NODE_NAME": ""}, "--node-name"),
        ("--s3", {"CSI_NODE_AGENT_MOUNT_TIMEOUT": "soon"}, "CSI_NODE_AGENT_MOUNT_TIMEOUT"),
    ],
)
def test_a_bad_setting_stops_start_up_with_one_line(run, argument, environment, named):
    code, output, settings = run("run", argument, **environment)
    [line] = output.err.splitlines()
    assert (code, named in line, settings) == (2, True, [])


def test_version(run):
    assert run("--version")[1].out == f"csi-node-agent {__version__}\n"

"""The gate's flags, as people type them."""

from pathlib import Path

import click
import pytest

from agent.cli.options import with_settings
from agent.gate.model import Required
from agent.settings.gate import GateSettings
from agent.settings.option import SettingError


def parse(*flags):
    parsed = []
    command = click.command("test")(
        with_settings(gate=GateSettings)(lambda gate: parsed.append(gate))
    )
    command.main(flags, standalone_mode=False)
    return parsed[0]


@pytest.mark.parametrize("socket", ["/run/a.sock", "unix:///run/a.sock", "unix:/run/a.sock"])
def test_each_driver_is_required_once(socket):
    flags = ["--driver=a", f"--driver=a={socket}", "--register=a", "--register=b", "--driver=c"]
    assert parse(*flags).required == (
        Required("a", Path("/run/a.sock"), register=True),
        Required("c"),
        Required("b", register=True),
    )


@pytest.mark.parametrize(
    "key",
    ["plain", "startup-taint.cluster-autoscaler.kubernetes.io/storage", "readiness.k8s.io/Disk_1"],
)
def test_usual_taint_keys_work(key):
    assert parse(f"--taint-key={key}").taint_key == key


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--driver=../x"], "--driver: .* not a CSI driver name"),
        (["--driver=a=csi.sock"], "--driver: .* absolute path"),
        (["--driver=a=/x", "--driver=a=/y"], "--driver: a .* two different sockets"),
        (["--register=a=/x"], "--register: "),
        (["--taint-key=a/b:NoSchedule"], "--taint-key: .* no value or effect"),
        (["--taint-key=node.kubernetes.io/not-ready"], "--taint-key: .* belongs to Kubernetes"),
        (["--gate=always"], "--gate: .* startup, continuous, observe"),
        (["--driver-probe-interval=0"], "--driver-probe-interval: "),
    ],
)
def test_a_bad_value_is_named(flags, message):
    with pytest.raises(SettingError, match=message):
        parse(*flags)

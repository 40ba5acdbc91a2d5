"""When one of the gate's own loops keeps raising, its last "ready" does not stand."""

from unittest.mock import Mock

import pytest

from agent.gate.driver import GatedDriver
from agent.gate.gate import Gate
from agent.gate.holds import Outlook
from agent.gate.model import Mode, Required
from agent.gate.outlets import Outlets
from agent.gate.prober import Prober
from agent.gate.registry import Registry
from agent.gate.summary import readiness
from agent.gate.upkeep import wanted_condition
from agent.report.findings import Findings
from hack.lab.csi_plugin import Plugin
from hack.lab.waiting import wait_until

NAME = "disk.test"


@pytest.mark.parametrize("broken", ["prober", "gate"])
def test_the_driver_counts_as_unknown_and_no_taint_moves(tmp_path, monkeypatch, request, broken):
    plugin = Plugin(NAME, tmp_path, tmp_path / "controls")
    plugin.set(node_id="id")
    plugin.start()
    request.addfinalizer(plugin.stop)
    cluster = Mock()
    cluster.node.one.return_value = {"metadata": {"uid": "n"}, "spec": {}}
    cluster.csinode.one.return_value = {
        "metadata": {},
        "spec": {"drivers": [{"name": NAME, "nodeID": "id"}]},
    }
    registry, holds = Registry(tmp_path), Mock(assess=Mock(return_value=Outlook()))
    prober = Prober(
        Required(NAME), registry, Mock(), interval=60, info_interval=60, problem=lambda: None
    )
    driver = GatedDriver(Required(NAME), registry, prober, Mock())
    gate = Gate(cluster, [driver], holds, Mode.CONTINUOUS, "key", 0)
    findings = Findings(Mock())
    outlets = Outlets(gate, Mock(), findings, 0)
    gate.subscribe(outlets.publish)
    for loop in (prober.loop, gate.loop):
        loop.start()
        request.addfinalizer(loop.stop)

    def condition_becomes(status):
        def check():
            prober.loop.wake()
            gate.loop.wake()
            old = {"status": "Other"}
            return wanted_condition(readiness(outlets.snapshot), old, "now")["status"] == status

        wait_until(check, interval=0.01, timeout=10)

    condition_becomes("True")
    with monkeypatch.context() as patch:
        owner, step = (prober, "_probe") if broken == "prober" else (gate, "_assess")
        patch.setattr(owner, step, Mock(side_effect=KeyError))
        condition_becomes("Unknown")
        values = {family.name: family.samples[0].value for family in outlets.collect()}
        assert values["csi_node_agent_storage_ready"] == values["csi_node_agent_driver_ready"] == 0
        wait_until(lambda: [f.reason for f in findings.all()] == ["DriverCheckFailed"], timeout=10)
    condition_becomes("True")
    cluster.api.patch.assert_not_called()

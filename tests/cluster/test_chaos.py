"""A short run of hack/chaos, long enough for every kind of fault."""

from hack.chaos import Chaos
from hack.lab.options import QUICK_RESTARTS, Options

LAB = Options(**QUICK_RESTARTS)


def test_mixed_faults_lose_no_write_restart_no_pod_and_leak_nothing(lab):
    assert Chaos(lab, seed=1).run(faults=16) == []

"""A short run of hack/chaos."""

from hack.faults.cluster import ClusterChaos
from hack.lab.options import QUICK_RESTARTS, Options

LAB = Options(**QUICK_RESTARTS)


def test_mixed_faults_give_no_wrong_byte_lose_no_write_and_leak_nothing(lab):
    chaos = ClusterChaos(lab, seed=1)
    assert chaos.run(faults=16) == []
    assert chaos.acknowledged_count()

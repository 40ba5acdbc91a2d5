"""A short run of hack/chaos --no-kubernetes."""

from hack.faults.bare import BareChaos


def test_mixed_faults_give_no_wrong_byte_lose_no_write_and_leak_nothing(node):
    chaos = BareChaos(node, seed=1)
    assert chaos.run(faults=25) == []
    assert chaos.acknowledged

"""A short run of hack/chaos --no-kubernetes."""

from hack.faults.bare import BareChaos
from hack.faults.staged import StagedChaos
from hack.lab.writers import UNCHECKED


def test_mixed_faults_give_no_wrong_byte_lose_no_write_and_leak_nothing(node):
    chaos = BareChaos(node, seed=1)
    assert chaos.run(faults=27) == []
    assert chaos.acknowledged_count()


def test_with_no_fault_the_bucket_has_what_every_writer_saved(node):
    chaos = BareChaos(node, seed=1)
    assert chaos.run(faults=0) == []
    writes = [write for each in chaos.writes.values() for write in each.values()]
    assert any(write.state == UNCHECKED for write in writes)
    assert any(write.successor for write in writes)
    assert any(write.places == [f"{write.name}-moved"] for write in writes)


def test_a_lost_node_leaves_a_bucket_that_its_programs_could_have_left(node):
    chaos = StagedChaos(node, seed=1)
    assert chaos.run(faults=14) == []
    assert chaos.acknowledged_count()

"""Leaves a closed file that the bucket lacks. The machine is then reset, for test_after.py."""

import os
from pathlib import Path

from agent.base.units import MIB
from hack.lab.bare_node import BareNode
from hack.vm.guest import RESET
from tests.support.staged import staged


def test_a_staged_file_is_pending_when_the_machine_is_reset(lasting, store):
    (lasting / "staged").mkdir()
    node, bucket, written = BareNode(lasting / "staged", store), store.bucket(), os.urandom(MIB)
    keys = store.user("reader", bucket, read_only=True)
    node.start(env={"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key})
    pod = staged(node, bucket).publish()
    (node.folder / "request").write_bytes(pod.request.SerializeToString())
    (node.folder / "written").write_bytes(written)
    os.sync()

    Path("/proc/sys/vm/dirty_writeback_centisecs").write_text("0")  # Only an fsync saves now.
    RESET.touch()
    (node.folder / "unsynced").write_bytes(written)
    (pod.target / "folder").mkdir()
    (pod.target / "folder/result").write_bytes(written)
    assert store.objects(bucket) == []

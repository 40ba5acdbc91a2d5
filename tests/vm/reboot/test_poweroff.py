"""Leaves two writers at work, with no kubelet. The machine then powers off, for test_after.py."""

import sys
from pathlib import Path

from hack.lab.bare_node import BareNode, until, with_keys
from hack.lab.process import run
from hack.vm.guest import POWEROFF
from tests.support.staged import staged
from tests.vm.reboot import writer


def test_writers_are_at_work_when_the_machine_powers_off(lasting, start_store):
    store = start_store()
    # Outside every unit it is among the last to end, as a remote store would be there to the last.
    Path("/sys/fs/cgroup/cgroup.procs").write_text(str(store.process.pid))
    (lasting / "poweroff").mkdir()
    node, bucket = BareNode(lasting / "poweroff", store), store.bucket()
    keys = store.user("idler", bucket, read_only=True)  # Every staged file stays pending.
    node.start(env={"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key})
    direct = with_keys(node.pod(volume="direct"), store.keys)
    for mode, pod in (("direct", direct), ("staged", staged(node, bucket))):
        (node.folder / f"{mode}.request").write_bytes(pod.request.SerializeToString())
        data, ledger = pod.publish().container().root / "data", node.folder / f"{mode}.ledger"
        unit = [f"--property=StandardOutput=file:{ledger}", "--property=TimeoutStopSec=30"]
        run(["systemd-run", *unit, "env", f"--chdir={data}", sys.executable, writer.__file__])
        until(ledger.read_text, "a closed file")
    assert store.objects(bucket) == []
    POWEROFF.touch()

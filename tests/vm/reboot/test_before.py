"""Leaves daemons running and targets mounted. The machine then reboots for test_after.py."""

from hack.lab.bare_node import BareNode
from hack.lab.process import run


def test_mounts_are_up_when_the_machine_goes_down(lasting, store):
    node = BareNode(lasting, store).start()
    for name in ("stays", "leaves", "recorded-stays", "recorded-leaves"):
        pod = node.pod(volume=name).publish()
        (pod.target / "file").write_text(name)
        assert store.get(pod.bucket, "file") == name.encode()
        (lasting / f"{name}.request").write_bytes(pod.request.SerializeToString())
        # A daemon's folder is a tmpfs. These copies stand for state that was on disk instead.
        if name.startswith("recorded"):
            folder = node.layout.daemon(pod.daemon["id"]).path
            archive = lasting / f"{folder.name}.tar"
            run(["tar", "-C", folder, "--exclude=source-*/*", "-cf", archive, "."])

"""The last boot: the earlier boots' folders and targets are there, and their mounts are not."""

import json
import subprocess
from pathlib import Path

import grpc
import psutil

from agent.linux.processes import Process
from hack.lab.bare_node import BareNode, pb, until
from hack.lab.process import run
from tests.support.staged import objects_in
from tests.vm.reboot.writer import content


def restore_record_with_a_stranger(node, saved):
    """The stranger has the record's PID and start time, so only the boot tells them apart."""
    folder = node.layout.daemon(saved.stem)
    run(["tar", "-C", folder.path, "-xf", saved])
    record = json.loads(folder.record.read_text())
    stranger = subprocess.Popen(["sleep", "infinity"])
    identity = vars(Process(stranger.pid).id)
    assert identity["boot_id"] != record["process"]["boot_id"]
    record["process"] = identity | {"boot_id": record["process"]["boot_id"]}
    folder.record.write_text(json.dumps(record))
    return stranger


def unpublish(node, request):
    call = pb.NodeUnpublishVolumeRequest(
        volume_id=request.volume_id, target_path=request.target_path
    )
    node.call("NodeUnpublishVolume", call)
    assert not Path(request.target_path).exists()


def test_a_closed_staged_file_outlasts_a_hard_reset_and_reaches_the_bucket(lasting, store):
    node = BareNode(lasting / "staged", store)
    request = pb.NodePublishVolumeRequest.FromString((node.folder / "request").read_bytes())
    bucket, written = request.volume_context["bucketName"], (node.folder / "written").read_bytes()
    unsynced = node.folder / "unsynced"
    assert not (unsynced.exists() and unsynced.read_bytes()), "the reset was not a hard one"
    assert store.objects(bucket) == []
    try:
        node.start()  # Now with keys that may write.
        until(lambda: store.objects(bucket), "an upload that no pod asks for")
        unpublish(node, request)
        assert objects_in(store, bucket) == {"folder/result": written}
        node.wait_for_leftovers()
    finally:
        print(node.logs())
        node.close()


def test_a_poweroff_under_writers_has_lost_nothing_that_they_closed(lasting, store):
    node = BareNode(lasting / "poweroff", store)
    try:
        node.start()  # Now with keys that may write.
        for mode in ("direct", "staged"):
            saved = (node.folder / f"{mode}.request").read_bytes()
            request = pb.NodePublishVolumeRequest.FromString(saved)
            until(lambda r=request: unpublish(node, r) is None, "uploads", ignore=grpc.RpcError)
            closed = (node.folder / f"{mode}.ledger").read_text().split()
            assert any(name.startswith("stopping") for name in closed), "it ended too early"
            stored = objects_in(store, request.volume_context["bucketName"])
            assert [name for name in closed if stored.get(name) != content(name)] == []
            print(f"{mode}: all {len(closed)} closed files are in the bucket")
        node.wait_for_leftovers()
    finally:
        print(node.logs())
        node.close()


def test_publish_remounts_unpublish_succeeds_and_no_stranger_is_signalled(lasting, store):
    node = BareNode(lasting, store)
    requests = {
        file.stem: pb.NodePublishVolumeRequest.FromString(file.read_bytes())
        for file in lasting.glob("*.request")
    }
    assert node.mounts() == []
    assert len(list(node.layout.daemons.iterdir())) == len(requests) == 4
    assert list(node.layout.daemons.glob("*/*")) == [], "credentials outlived the reboot"
    strangers = [restore_record_with_a_stranger(node, file) for file in lasting.glob("*.tar")]
    assert len(strangers) == 2

    try:
        node.start()
        for name in ("leaves", "recorded-leaves"):
            unpublish(node, requests[name])
        for name in ("stays", "recorded-stays"):
            node.call("NodePublishVolume", requests[name])
            assert Path(requests[name].target_path, "file").read_text() == name
            unpublish(node, requests[name])
        until(lambda: not node.leftovers(), "everything to be collected")
    finally:
        print(node.logs())
        node.close()
    assert [psutil.Process(each.pid).status() for each in strangers] == ["sleeping"] * 2
    assert "Traceback" not in node.logs()

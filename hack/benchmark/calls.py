"""CSI calls against the real agent, FUSE, rclone and MinIO, made as kubelet makes them."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import psutil

from agent.csi.gen import csi_pb2 as pb
from agent.host import mounts
from agent.host import syscalls as linux
from agent.host.files import write_atomic
from hack.benchmark import by_hand
from hack.benchmark.rows import MIB, Row, milliseconds
from hack.lab import tools
from hack.lab.machine import Machine
from hack.lab.minio import Minio
from tests.support.bare_node import BareNode

_CYCLES = 1000


def measure(_options: object) -> Iterator[Row]:
    tools.require("rclone", "minio", "mc")
    with Machine.start() as machine:
        output = machine.run(sys.executable, "-m", __name__, timeout=1800).stdout
    return (Row(**row) for row in json.loads(output))


def _first_publish(node: BareNode, bucket: str) -> Iterator[Row]:
    keys = {name: value for name, value in node.environment().items() if "ACCESS_KEY" in name}
    path, ours, theirs = str(node.folder / "by-hand"), [], []
    for _ in range(30):
        pod = node.pod(bucket)
        ours.append(milliseconds(pod.publish))
        argv = psutil.Process(pod.daemon["pid"]).cmdline()
        pod.unpublish()
        started: list = []
        theirs.append(
            milliseconds(lambda a=argv, s=started: s.append(by_hand.start(a, path, keys)))
        )
        mounts.detach(path)
        started[0].wait()
    yield Row("First publish", "ms", ours, "the daemon started by hand", theirs, 1.5)


def _later_publishes(node: BareNode, bucket: str) -> Iterator[Row]:
    def empty_call() -> None:
        node.call("GetPluginCapabilities", pb.GetPluginCapabilitiesRequest())

    def least_possible() -> None:
        empty_call()
        linux.mount(str(first.target), str(scratch), None, linux.MS_BIND)
        write_atomic(node.folder / "durable", b"x" * 1000, durable=True)

    first, scratch = node.pod(bucket).publish(), node.folder / "scratch"
    scratch.mkdir()
    shared, least, again, empty = [], [], [], []
    for _ in range(200):
        pod = node.pod(bucket)
        shared.append(milliseconds(pod.publish))
        least.append(milliseconds(least_possible))
        again.append(milliseconds(pod.publish))
        empty.append(milliseconds(empty_call))
        mounts.detach(str(scratch))
        pod.unpublish()
    first.unpublish()
    name = "an empty call, a bind and a durable write"
    yield Row("Publish that shares a daemon", "ms", shared, name, least, 2)
    yield Row("Republish with nothing changed", "ms", again, "an empty call", empty, 5)


def _soak(node: BareNode, bucket: str) -> Iterator[Row]:
    """Every cycle starts and stops a daemon."""
    agent, readings = psutil.Process(node.process.pid), []
    for _ in range(_CYCLES):
        node.pod(bucket).publish().unpublish()
        time.sleep(0.01)  # Until the agent has closed the last call's connection.
        readings.append((agent.memory_info().rss / MIB, agent.num_fds(), agent.num_threads()))
    assert not node.leftovers()
    early, late = zip(*readings[100:200], strict=True), zip(*readings[-100:], strict=True)
    kinds = (("Memory", "MiB"), ("Descriptors", "open"), ("Threads", "threads"))
    for (name, unit), before, after in zip(kinds, early, late, strict=True):
        title = f"{name} after {_CYCLES:,} publish and unpublish cycles"
        yield Row(title, unit, list(after), "cycles 100-200", list(before), 1.05)


def _on_the_machine() -> None:
    with tempfile.TemporaryDirectory() as folder, Minio(Path(folder, "minio")) as minio:
        node, bucket = BareNode(Path(folder), minio).start(), minio.bucket()
        os.sync()
        try:
            parts = (_first_publish, _later_publishes, _soak)
            print(json.dumps([asdict(row) for part in parts for row in part(node, bucket)]))
        finally:
            node.close()


if __name__ == "__main__":
    _on_the_machine()

"""CSI calls against the real agent, FUSE, daemons and MinIO, made as kubelet makes them."""

import time
from collections.abc import Iterator

import psutil

from agent.csi.gen import csi_pb2 as pb
from agent.linux import mounts
from agent.linux import syscalls as linux
from agent.linux.files import write_atomic
from hack.benchmark import by_hand
from hack.benchmark.bare import on_a_bare_node
from hack.benchmark.rows import MIB, Row, milliseconds
from hack.lab.bare_node import BareNode

_CYCLES = 1000


def measure(_options: object) -> Iterator[Row]:
    return on_a_bare_node(_first_publish, _later_publishes, _soak)


def _first_publish(node: BareNode) -> Iterator[Row]:
    bucket = node.start().minio.bucket()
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


def _later_publishes(node: BareNode) -> Iterator[Row]:
    def empty_call() -> None:
        node.call("GetPluginCapabilities", pb.GetPluginCapabilitiesRequest())

    def least_possible() -> None:
        empty_call()
        linux.mount(str(first.target), str(scratch), None, linux.MS_BIND)
        write_atomic(node.folder / "durable", b"x" * 1000, durable=True)

    bucket = node.start().minio.bucket()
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


def _soak(node: BareNode) -> Iterator[Row]:
    """Measure leaks over many publish cycles, each of which starts and stops a daemon."""
    bucket = node.start().minio.bucket()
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

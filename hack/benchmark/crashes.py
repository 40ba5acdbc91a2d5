"""What readers in containers notice when their daemon is killed or replaced."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from agent.report.control import ask
from hack.benchmark.bare import on_a_bare_node
from hack.benchmark.rows import MIB, Row, milliseconds
from hack.lab import readers, released
from hack.lab.bare_node import BareNode, Pod
from hack.lab.readers import READERS, STREAM, Readers

_FAULTS = 100
_PODS = 20
_WITHOUT_RELAYS = "0.1.0"


def measure(_options: object) -> Iterator[Row]:
    return on_a_bare_node(_failed_calls, _longest_call, _relayed_read)


def _seeded_pod(node: BareNode) -> Pod:
    pod = node.pod(read_only=True)
    readers.seed(node.minio, pod.bucket)
    return pod.publish()


def _failed_calls(node: BareNode) -> Iterator[Row]:
    def count(fault: Callable[[Pod], object]) -> list[float]:
        """Count the readers' failed calls.

        One set of readers holds its files throughout. The other opens them on each daemon.
        """
        pod = _seeded_pod(node)
        start = functools.partial(Readers, pod.container().process.pid, pause=0.05)
        with start() as holding, start(hold=0.5) as reopening:
            for _ in range(_FAULTS):
                fault(pod)
                holding.wait_for_calls()
                reopening.wait_for_calls()
        pod.unpublish()
        assert not holding.total("wrong") + reopening.total("wrong"), "a reader got wrong bytes"
        return [holding.total("failed") + reopening.total("failed")]

    def replace(_pod: Pod) -> None:
        answer = ask(node.control, "replace", volumes=[], outdated=False, all=True)
        assert [daemon["replaced"] for daemon in answer["daemons"]] == [True], answer

    node.start(wrapper=("env", f"--chdir={released.source(_WITHOUT_RELAYS)}"))
    before, name = count(Pod.kill_daemon), f"Failed calls of six kinds of reader over {_FAULTS}"
    node.restart()
    now, release = count(Pod.kill_daemon), f"release {_WITHOUT_RELAYS}"
    yield Row(f"{name} kills", "calls", now, release, before, at_most=0, absolute=True)
    yield Row(f"{name} replacements", "calls", count(replace), at_most=0)


def _longest_call(node: BareNode) -> Iterator[Row]:
    """Measure the longest call that a reader waits for.

    Each pod has one reader. The baseline is taken under the same readers.
    """
    first = _seeded_pod(node.start())
    pods = [first, *(node.pod(first.bucket, read_only=True).publish() for _ in range(_PODS - 1))]
    longest, publishes = [], []
    with ExitStack() as stack:
        running = []
        for number, pod in enumerate(pods):
            pid, kind = pod.container().process.pid, READERS[number % len(READERS)]
            running.append(stack.enter_context(Readers(pid, kinds=[kind], pause=0.2, hold=5)))
        for _ in range(12):
            other = node.pod(first.bucket, volume="other")
            publishes.append(milliseconds(other.publish))
            other.unpublish()
            for each in running:
                each.take_longest()
            first.kill_daemon()
            time.sleep(4.5)  # Until the heal's last look for dead mounts is over.
            longest.append(1000 * max(each.take_longest() for each in running))
    name = f"Longest call during a crash, with {_PODS} pods"
    yield Row(name, "ms", longest, "a first publish", publishes, 3)


def _relayed_read(node: BareNode) -> Iterator[Row]:
    """Measure the speed of reading through a relay.

    One open file is read from end to end, before and after its daemon is killed.
    """

    def speeds() -> Iterator[float]:
        for _ in range(2):
            running.wait_for_calls()
            yield readers.STREAM_BYTES / MIB / running.tallies[STREAM].latest

    pod = node.start().pod(read_only=True)
    readers.seed_stream(node.minio, pod.bucket)
    pid, direct, relayed = pod.publish().container().process.pid, [], []
    for _ in range(5):
        with Readers(pid, kinds=[STREAM]) as running:
            direct += speeds()
            pod.kill_daemon()
            relayed += speeds()
        assert not running.problems(), running.problems()  # It would have left the relay.
    yield Row("Sequential read through a relay", "MiB/s", relayed, "direct", direct, at_least=0.7)

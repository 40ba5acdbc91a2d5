"""Chaos and the benchmark trust the readers' counts, so each kind must be able to fail."""

import os
import signal

from hack.lab import readers
from hack.lab.bare_node import until
from hack.lab.readers import READERS, WRITER, Readers


def test_every_kind_reaches_the_daemon_and_counts_its_failures(node, minio):
    node.start()
    pod = node.pod()
    readers.seed(minio, pod.bucket)
    container, daemon = pod.publish().container(), pod.daemon["pid"]
    with Readers(container.process.pid, kinds=(*READERS, WRITER)) as running:
        running.wait_for_calls()
        assert running.problems() == []
        node.stop()  # Nothing hides the daemon's death now.
        os.kill(daemon, signal.SIGKILL)
        until(lambda: len(running.problems()) == len(running.tallies), "every kind to fail")
    assert running.total("wrong") == 0
    assert running.written
    for name, size in running.written.items():
        assert minio.get(pod.bucket, name) == readers.content(name, size)


def test_every_kind_notices_a_wrong_answer(node, minio):
    node.start()
    pod = node.pod()
    readers.seed(minio, pod.bucket)
    for key in minio.objects(pod.bucket):
        body = minio.get(pod.bucket, key)
        minio.put(pod.bucket, key, body[:-1] + bytes([body[-1] ^ 1]) * (1 + ("path" in key)))
    minio.put(pod.bucket, "readers/extra", "")
    with Readers(pod.publish().container().process.pid) as running:
        assert [kind for kind, tally in running.tallies.items() if tally.wrong] == list(READERS)

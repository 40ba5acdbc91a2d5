"""Whether a Job finds the cache that the Job before it filled."""

import hashlib
import random
import time
from collections.abc import Iterator

from hack.benchmark.bare import on_a_bare_node
from hack.benchmark.rows import MIB, Row
from hack.lab.bare_node import BareNode
from hack.lab.scrape import fetch, sample_values

_OBJECT_MIB = 512


def measure(_options: object) -> Iterator[Row]:
    return on_a_bare_node(_second_job)


def _second_job(node: BareNode) -> Iterator[Row]:
    """The store counts the requests, and not the agent."""

    def requests() -> float:
        metrics = fetch(f"{node.minio.endpoint}/minio/metrics/v3/api/requests", timeout=60)[1]
        return sum(sample_values(metrics, "minio_api_requests_total", {"name": "GetObject"}))

    def job() -> tuple[float, float]:
        before, started = requests(), time.perf_counter()
        pod = node.pod(bucket, "cache=/cache", f"max-cache-size={2 * _OBJECT_MIB}", read_only=True)
        with (pod.publish().target / "large").open("rb") as file:
            assert hashlib.file_digest(file, "sha1").digest() == digest
        took = time.perf_counter() - started
        pod.unpublish()
        time.sleep(3)  # The gap between two Jobs.
        return requests() - before, took

    bucket, body = node.minio.bucket(), random.randbytes(MIB) * _OBJECT_MIB
    node.minio.put(bucket, "large", body)
    digest = hashlib.sha1(body).digest()
    node.start("--mount-linger=5m")
    (cold, cold_time), (warm, warm_time) = job(), job()
    name = f"a second Job that reads a cached {_OBJECT_MIB} MiB object, with --mount-linger"
    yield Row(f"GetObject requests of {name}", "requests", [warm], "the first Job", [cold], 0)
    yield Row("Its time to mount and read", "s", [warm_time], "the first Job", [cold_time])

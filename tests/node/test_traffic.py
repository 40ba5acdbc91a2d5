"""A volume's I/O metrics, and the findings about a store that fails it or stalls."""

import os
import re
import secrets
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from hack.lab.bare_node import refusal, until
from tests.support.load import needs_mount_s3

QUICK = "--mount-probe-interval=4s"  # Daemons then report every 2 s.


def with_own_user(node, *options, read_only_keys=False):
    pod, user = node.pod(None, *options).seed(), f"user-{secrets.token_hex(4)}"
    keys = node.minio.user(user, pod.bucket, read_only=read_only_keys)
    pod.request.secrets.update(key_id=keys.key_id, access_key=keys.access_key)
    return pod.publish(), user


@needs_mount_s3
def test_each_volumes_io_is_counted_across_agents(node, minio):
    node.start(QUICK)
    cache = {"cache": "emptyDir", "cacheEmptyDirSizeLimit": "10Mi"}
    pod, idle = node.pod(None, "debug", **cache).seed().publish(), node.pod(volume="idle").publish()
    (pod.target / "new").write_bytes(bytes(5000))
    assert not (pod.target / "absent").exists()
    until(lambda: node.metric("s3_written_bytes_total", volume="data") == 5000)
    until(lambda: node.metric("s3_request_errors_total", volume="data", status="404"))
    assert node.metric("s3_first_byte_seconds_count", volume="data") > 0
    assert (pod.daemon["io"]["errors"], node.findings("VolumeFailing")) == (0, [])

    node.stop()
    assert pod.reads_seed()
    node.start()
    until(lambda: pod.reads_seed() and node.metric("s3_cache_hits_total", volume="data"))
    until(lambda: pod.reads_seed() and pod.daemon["io"]["readBytesPerSecond"])
    assert until(lambda: idle.daemon["io"])["requests"] == 0

    folder = node.layout.daemon(pod.daemon["id"])
    token = folder.metrics_token.read_text()
    command = Path(f"/proc/{pod.daemon['pid']}/cmdline").read_text()
    assert token not in command + node.logs() + folder.record.read_text()
    pod.unpublish()
    until(lambda: 'volume="data"' not in node.http("/metrics")[1], "its series to end")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param((), id="as-it-comes"),
        pytest.param(("no-log",), id="reports-only", marks=needs_mount_s3),
        pytest.param(("otlp-endpoint http://127.0.0.1:1",), id="log-only", marks=needs_mount_s3),
    ],
)
def test_revoked_keys_are_told_until_they_work_again(node, minio, options):
    node.start(QUICK, "--s3-allow-option=no-log", "--s3-allow-option=otlp-endpoint")
    pod, user = with_own_user(node, *options)
    minio.mc("admin", "user", "disable", "lab", user)

    def fails():
        with suppress(OSError):
            os.listdir(pod.target)
        return node.findings("VolumeFailing")

    [finding] = until(fails, "the finding", interval=0.5)
    assert (finding["subject"], finding["pod"]["name"]) == ("data", pod.name)
    assert "ListObjects" in finding["evidence"]
    assert "HTTP 403" in pod.condition().message
    assert node.metric("s3_volume_failing", volume="data") == 1

    minio.mc("admin", "user", "enable", "lab", user)
    until(lambda: os.listdir(pod.target) and not pod.condition().abnormal, interval=0.5)
    assert node.findings("VolumeFailing") == []


def test_a_file_that_is_lost_in_silence_is_told(node):
    node.start(QUICK)
    pod, _ = with_own_user(node, read_only_keys=True)
    subprocess.run(["touch", pod.target / "lost"], check=False)
    [finding] = until(lambda: node.findings("VolumeFailing"))
    assert "PutObject gets HTTP 403" in finding["evidence"]


@needs_mount_s3
@pytest.mark.parametrize("linger", ["0s", "1h"])
def test_a_job_that_loses_a_file_and_leaves_at_once_is_told(node, minio, linger):
    node.start(f"--mount-linger={linger}")
    pod, _ = with_own_user(node, read_only_keys=True)
    with (pod.target / "_SUCCESS").open("wb"):
        os.kill(minio.process.pid, signal.SIGSTOP)  # So that the refusal comes after the close.
        threading.Timer(2, os.kill, (minio.process.pid, signal.SIGCONT)).start()
    pod.unpublish()

    def told():
        return [line for line in node.logs().splitlines() if "VolumeFailing" in line]

    line = until(told, "the finding")[0]
    assert (pod.name in line, "PutObject gets HTTP 403" in line) == (True, True)


def test_an_inline_volume_cannot_take_a_pvs_name_in_the_series(node, minio):
    node.start(QUICK, "--s3-inline-volumes", f"--s3-inline-endpoint={minio.endpoint}")
    inline = node.pod(**{"csi.storage.k8s.io/ephemeral": "true"})
    inline.request.secrets.update(vars(minio.keys))
    inline.publish()
    series = until(lambda: re.findall(r"s3_volume_failing\{.*", node.http("/metrics")[1]))
    assert ['volume="(inline)"' in line for line in series] == [True]


@needs_mount_s3
def test_the_next_pod_reads_a_lingering_daemons_cache_with_no_request_for_data(node):
    node.start(QUICK, "--mount-linger=1h")
    cache = {"cache": "emptyDir", "cacheEmptyDirSizeLimit": "10Mi"}
    first = node.pod(**cache).seed().publish()
    assert first.reads_seed()
    until(lambda: any(path.is_file() for path in node.layout.caches.rglob("*")), "a cached block")
    fetched = until(lambda: node.metric("s3_requests_total", operation="GetObject"))
    first.unpublish()

    second = node.pod(first.bucket, **cache).publish()
    until(lambda: second.reads_seed() and node.metric("s3_cache_hits_total"), "a hit")
    assert node.metric("s3_requests_total", operation="GetObject") == fetched


def test_one_reader_that_waits_on_a_frozen_store_is_told(node, minio):
    node.start(QUICK)
    pod, idle = node.pod().seed().publish(), node.pod(volume="idle").publish()
    os.kill(minio.process.pid, signal.SIGSTOP)
    try:
        reader = subprocess.Popen(["cat", pod.target / "seed"], stdout=subprocess.PIPE)
        [finding] = until(lambda: node.findings("MountUnresponsive"))
        assert (finding["subject"], pod.condition().abnormal) == ("data", True)
        assert node.metric("s3_daemon_state", volume="data", state="unresponsive") == 1
        assert not idle.condition().abnormal
    finally:
        os.kill(minio.process.pid, signal.SIGCONT)
    assert reader.communicate()[0] == pod.bucket.encode()
    until(lambda: not node.findings("MountUnresponsive"))
    assert pod.daemon["restarts"] == 0


def test_a_taken_port_stops_no_mount_and_gets_no_token(node):
    with socket.create_server(("127.0.0.1", 9817)):
        pod = node.start(QUICK).pod().seed().publish()
        assert pod.reads_seed()
        assert "9817" in node.findings("VolumeMetricsOff")[0]["evidence"]
        assert b"OTEL" not in Path(f"/proc/{pod.daemon['pid']}/environ").read_bytes()
    until(lambda: not node.findings("VolumeMetricsOff"))


def test_failed_publishes_are_counted_by_volume(node):
    node.start()
    for _ in range(2):
        refusal(node.pod(None, "no-such-option", volume="wrong").publish)
    refusal(node.pod(volume="any", **{"csi.storage.k8s.io/ephemeral": "true"}).publish)
    assert node.metric("s3_publish_failures_total", volume="wrong") == 2
    assert node.metric("s3_publish_failures_total", volume="(inline)") == 1

"""A daemon's reports and log lines, and what is concluded from them."""

import random
import socket
import threading
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp

from agent.s3.observe.traffic import failures, stalls
from agent.s3.observe.traffic.export import FailedPublishes, traffic_metrics
from agent.s3.observe.traffic.receiver import HOST, TOKEN_HEADER, Receiver
from agent.s3.observe.traffic.report import BadReport, Report, read_report
from agent.s3.observe.traffic.watch import Watch


def labelled(labels):
    return [{"key": key, "value": {"string_value": value}} for key, value in labels.items()]


def counter(name, count, temporality=1, **labels):
    point = {"as_int": count, "attributes": labelled(labels)}
    return {"name": name, "sum": {"data_points": [point], "aggregation_temporality": temporality}}


def histogram(name, point, **labels):
    point = point | {"attributes": labelled(labels)}
    return {"name": name, "exponential_histogram": {"data_points": [point]}}


def post(*metrics):
    data = otlp.MetricsData(resource_metrics=[{"scope_metrics": [{"metrics": metrics}]}])
    return data.SerializeToString()


# At scale 0, bucket 13 is 8 to 16 ms and bucket 15 is 33 to 66 ms.
LATENCY = {"count": 6, "sum": 2e5, "zero_count": 1}
LATENCY["positive"] = {"offset": 13, "bucket_counts": [2, 0, 3]}
BUSY = post(
    counter("s3.request_count", 7, s3_request="GetObject"),
    counter("s3.request_errors", 2, s3_request="GetObject", http_status="-1"),
    counter("fuse.request_errors", 1, fuse_request="read"),
    counter("experimental.fuse.cache_hit", 4),
    histogram("fuse.io_size", {"count": 3, "sum": 3000}, fuse_request="read"),
    histogram("s3.request_first_byte_latency", LATENCY, s3_request="GetObject"),
)


def samples(watch):
    return {
        (s.name.removeprefix("csi_node_agent_s3_"), *list(s.labels.values())[2:]): s.value
        for family in traffic_metrics({"id": watch}, 0)
        for s in family.samples
    }


def test_reports_add_up_to_metrics():
    watch = Watch("data", 30, lambda: None)
    for _ in range(2):
        watch.take_report(read_report(BUSY))
    want = {
        ("requests_total", "GetObject"): 14,
        ("request_errors_total", "none"): 4,
        ("request_errors_total", "403"): 0,
        ("fs_errors_total", "read"): 2,
        ("cache_hits_total",): 8,
        ("read_bytes_total",): 6000,
        ("first_byte_seconds_bucket", "0.01"): 2,
        ("first_byte_seconds_bucket", "0.025"): 6,
        ("first_byte_seconds_bucket", "0.05"): 12,
        ("first_byte_seconds_sum",): 0.4,
    }
    assert want.items() <= samples(watch).items()
    assert watch.describe()["readBytesPerSecond"] == 100


def test_read_ahead_that_was_dropped_unsent_is_no_request():
    labels = {"s3_request": "Unknown", "http_status": "-1"}
    names = ("s3.request_count", "s3.request_errors")
    assert read_report(post(*(counter(name, 9, **labels) for name in names))) == Report()


@pytest.mark.parametrize(("sent", "errors"), [(136, 0), (8, 8)])
def test_slow_parts_that_are_sent_again_are_errors_only_if_none_arrives(sent, errors):
    requests = counter("s3.request_count", sent, s3_request="UploadPart")
    slow = counter("s3.request_errors", 8, s3_request="UploadPart", http_status="-1")
    assert read_report(post(requests, slow)).errors.total() == errors


def test_a_daemon_cannot_make_up_series():
    watch = Watch("data", 15, lambda: None)
    for n in range(300):
        labels = {"s3_request": f"Op{n}", "http_status": str(600 + n), "fuse_request": f"c{n}"}
        names = ("s3.request_count", "s3.request_errors", "fuse.request_errors", f"new{n}")
        watch.take_report(read_report(post(*(counter(name, 1, **labels) for name in names))))
    assert len(samples(watch)) < 30
    assert samples(watch)["requests_total", "other"] == 300


@pytest.mark.parametrize(
    "body",
    [
        b"\xff\xff",
        post(counter("s3.request_count", -1)),
        post(counter("s3.request_count", 1, temporality=2)),
        post(*[counter("x", 1)] * 1000),
        post(histogram("fuse.io_size", {"sum": float("nan")}, fuse_request="read")),
        post(histogram("s3.request_first_byte_latency", {"scale": -2000})),
    ],
    ids=["garbage", "negative", "cumulative", "too-many", "nan", "scale"],
)
def test_an_unsound_post_is_refused(body):
    with pytest.raises(BadReport):
        read_report(body)


def test_a_damaged_post_is_read_or_refused():
    dice, read = random.Random(1), 0
    for _ in range(2000):
        body = bytearray(BUSY)
        body[dice.randrange(len(body))] = dice.randrange(256)
        with suppress(BadReport):
            Watch("data", 15, lambda: None).take_report(read_report(bytes(body)))
            read += 1
    assert 0 < read < 2000


@pytest.fixture
def receiver():
    reports, done = [], threading.Event()
    receiver = Receiver(0, {"secret": reports.append}.get)
    receiver.reports = reports

    def serve():
        while not done.is_set():
            receiver.serve(0.02)

    thread = threading.Thread(target=serve)
    thread.start()
    yield receiver
    done.set()
    thread.join()


def send(receiver, body=BUSY, token="secret", length=None, first="POST /v1/metrics", more=""):
    head = f"{first} HTTP/1.1\r\n{TOKEN_HEADER}: {token}\r\n{more}"
    head += f"Content-Length: {len(body) if length is None else length}\r\n\r\n"
    with socket.create_connection((HOST, receiver.port), timeout=30) as connection:
        connection.sendall(head.encode() + body)
        return int(connection.recv(100).split()[1])


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, 200),
        ({"token": "guess"}, 403),
        ({"length": 1 << 30}, 413),
        ({"length": "-1"}, 400),
        ({"body": b"\xff"}, 400),
        ({"first": "GET /"}, 404),
        ({"more": "a: b\r\n" * 200}, 400),
        ({"more": f"a: {'b' * 5000}\r\n"}, 431),
    ],
)
def test_only_a_sound_post_with_a_token_counts(receiver, changes, status):
    assert send(receiver, **changes) == status
    assert (len(receiver.reports), receiver.refused) == (status == 200, status != 200)


def test_idle_connections_keep_no_daemon_out(receiver):
    idle = [socket.create_connection((HOST, receiver.port), timeout=30) for _ in range(100)]
    assert send(receiver) == 200
    assert idle[0].recv(1) == b""
    for connection in idle:
        connection.close()


def test_a_post_that_has_shown_its_token_outlasts_a_crowd(receiver):
    shown = threading.Event()
    receiver.trust = lambda connection: (Receiver.trust(receiver, connection), shown.set())
    head = f"POST /v1/metrics HTTP/1.1\r\n{TOKEN_HEADER}: secret\r\nContent-Length: {len(BUSY)}"
    with ExitStack() as stack:

        def connect():
            return stack.enter_context(socket.create_connection((HOST, receiver.port), timeout=30))

        (daemon := connect()).sendall(f"{head}\r\n\r\n".encode())
        assert shown.wait(30)
        crowd = [connect() for _ in range(100)]
        assert crowd[0].recv(1) == b""
        daemon.sendall(BUSY)
        assert b" 200 " in daemon.recv(100)


def logged(span, error, name="a"):
    """A line as mount-s3 writes it."""
    return (
        f'2026-01-02T03:04:05Z  WARN ThreadId(14) lookup{{req=78 name="{name}"}}:{span}{{id=26 '
        f'key="{name}"}}: mountpoint_s3_client::s3_crt_client: duration=7.5ms request_id=18F4 '
        f"error={error} meta request failed"
    )


DENIED = (
    'ClientError(Forbidden("Access Denied.", ClientErrorMetadata { http_code: Some(403), '
    'error_code: Some("AccessDenied"), error_message: Some("Access Denied.") }))'
)
REFUSED = 'ClientError(CrtError(Error(1047, "aws-c-io: AWS_IO_SOCKET_CONNECTION_REFUSED, no.")))'
BROKEN = "ClientError(ResponseError(MetaRequestResult { response_status: 500, crt_error: x }))"
RCLONE = (
    "2026/01/02 03:04:05 ERROR : t: Failed to copy: operation error S3: PutObject, https response "
    "error StatusCode: 403, RequestID: 18F4, HostID: dd90, api error AccessDenied: Access Denied."
)


@pytest.mark.parametrize(
    ("line", "want"),
    [
        (logged("put_object", DENIED), "PutObject gets HTTP 403 (AccessDenied)"),
        (logged("put_object_single", BROKEN), "PutObject gets HTTP 500"),
        (logged("get_object", "ClientError(Throttled)"), "GetObject gets HTTP 503 (SlowDown)"),
        (
            logged("head_object", REFUSED, name=r"put_object\" request_id= http_code: Some(403)"),
            "HeadObject gets no answer (AWS_IO_SOCKET_CONNECTION_REFUSED)",
        ),
        (
            logged("list_objects", "ServiceError(NoSuchBucket)"),
            "ListObjectsV2 gets HTTP 404 (NoSuchBucket)",
        ),
        (logged("head_object", "ServiceError(NotFound)", name="NoSuchBucket"), "None"),
        (logged("get_object", "ServiceError(PreconditionFailed)"), "None"),
        (logged("get_object", "ClientError(RequestCanceled)"), "None"),
        (RCLONE, "PutObject gets HTTP 403 (AccessDenied)"),
        ("WARN getxattr failed: operation not supported by Mountpoint", "None"),
    ],
)
def test_failures_in_the_log(line, want):
    assert str(failures.failure_in(line)) == want


def refusal(status, code):
    return DENIED.replace("403", str(status)).replace("AccessDenied", code)


CODES = [(401, "Unauthorized"), (403, "InvalidAccessKeyId"), (403, "SignatureDoesNotMatch")]
CODES += [(400, "ExpiredToken"), (400, "InvalidToken")]
RCLONE_WITHOUT_KEYS = (
    "2026/01/02 03:04:05 ERROR : /: Dir.Stat error: operation error S3: ListObjects, get identity: "
    "get credentials: failed to refresh cached credentials, no EC2 IMDS role found"
)


@pytest.mark.parametrize(
    "line",
    [
        *(logged("list_objects", refusal(*each)) for each in CODES),
        *(RCLONE.replace("403", str(n)).replace("AccessDenied", code) for n, code in CODES),
        logged("head_object", "ClientError(NoSigningCredentials)"),
        RCLONE_WITHOUT_KEYS,
    ],
)
def test_a_refusal_is_announced_once(line):
    calls = []
    watch = Watch("data", 30, lambda: calls.append(watch.refused))
    watch.take_line(line)
    watch.take_line(line)
    assert calls == [True]


@pytest.mark.parametrize("name", ["403", "ExpiredToken", DENIED, RCLONE, RCLONE_WITHOUT_KEYS])
def test_a_name_is_never_a_refusal(name):
    watch, escaped = Watch("data", 30, lambda: None), name.replace('"', r"\"")
    watch.take_line(f'2026-01-02T03:04:05Z  WARN unlink{{name="{escaped}"}}: unlink failed')
    watch.take_line(logged("head_object", BROKEN, escaped))
    watch.take_line(
        RCLONE.replace("403", "500").replace("AccessDenied", "X").replace("t:", name, 1)
    )
    watch.take_line(f"2026/01/02 03:04:05 ERROR : {name}: WriteFileHandle: Can't open for write")
    assert watch.failing
    assert not watch.refused


def report(operation, requests, **errors):
    by_status = {(operation, status.lstrip("_")): count for status, count in errors.items()}
    return Report(Counter({operation: requests}), Counter(by_status))


@pytest.mark.parametrize(
    ("seen", "want"),
    [
        pytest.param(report("HeadObject", 50, _404=50), [], id="routine-lookups"),
        pytest.param(report("GetObject", 50, _503=9), [], id="retries-that-work"),
        pytest.param(report("GetObject", 1, none=1), [], id="one-retry-under-way"),
        pytest.param(report("GetObject", 9, _503=9), ["GetObject gets HTTP 503"], id="none-works"),
        pytest.param(report("UploadPart", 50, _403=1), ["PutObject gets HTTP 403"], id="refusal"),
        pytest.param(
            report("ListObjectsV2", 3, _404=3), ["ListObjectsV2 gets HTTP 404"], id="gone"
        ),
    ],
)
def test_failures_in_a_report(seen, want):
    assert [str(each.failure) for each in failures.after_report({}, seen, 0).values()] == want


@pytest.mark.parametrize(
    ("since", "clears_at"),
    [
        pytest.param(Report(), 120, id="idle"),
        pytest.param(report("GetObject", 5), 120, id="another-operation-works"),
        pytest.param(report("AbortMultipartUpload", 1), 120, id="the-upload-is-given-up"),
        pytest.param(report("UploadPart", 5), 60, id="it-works-again"),
    ],
)
def test_a_failure_clears_by_itself(since, clears_at):
    failing = failures.after_report({}, report("CreateMultipartUpload", 1, _403=1), 0)
    failing = failures.after_report(failing, since, 30)
    assert failures.still_failing(failing, clears_at - 1, 30)
    assert not failures.still_failing(failing, clears_at, 30)


@pytest.mark.parametrize(
    ("waiting", "bytes_per_second", "stalled"),
    [
        pytest.param([1] * 9, 500, True, id="a-caller-waits"),
        pytest.param([1] * 8, 500, False, id="not-long-enough"),
        pytest.param([1] * 5 + [0] + [1] * 5, 500, False, id="it-got-an-answer"),
        pytest.param([9] * 20, 1 << 20, False, id="busy"),
        pytest.param([0] * 20, 0, False, id="idle"),
    ],
)
def test_a_stall_is_waiting_with_nothing_moving(waiting, bytes_per_second, stalled):
    since = before = None
    for n, count in enumerate(waiting):
        sample = stalls.Progress(5 * n, count, 5 * n * bytes_per_second)
        since, before = stalls.waiting_since(since, before, sample), sample
    assert stalls.is_stalled(since, before.at, 30) is stalled


@pytest.mark.parametrize("frozen_at", range(100, 130, 3))
@pytest.mark.parametrize("reports_at", [0, 1, 9, 15])
def test_a_frozen_store_shows_within_90_s_and_a_busy_one_never(monkeypatch, frozen_at, reports_at):
    """With the default times: a report every 30 s and a sample every 10."""
    watch, shown = Watch("data", 30, lambda: None), []
    for now in range(300):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        if now % 30 == reports_at:
            watch.take_report(Report(calls_answered=int(now - 30 < frozen_at)))
        if now % 10 == 0:
            watch.take_sample(waiting=1, moved=0)
            shown += [now] if watch.stalled else []
    assert frozen_at < shown[0] <= frozen_at + 80


def test_a_busy_daemon_that_reports_less_often_than_asked_is_not_stalled(monkeypatch):
    watch = Watch("data", 10, lambda: None)
    for now in range(300):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        if now % 30 == 0:
            watch.take_report(Report(calls_answered=1))
        watch.take_sample(waiting=1, moved=0)
        assert now < 30 or not watch.stalled


def test_only_an_answer_is_progress():
    assert stalls.shows_progress(report("HeadObject", 2, _404=2))
    assert not stalls.shows_progress(report("GetObject", 2, none=2))


def test_failed_publishes_keep_the_latest_volumes():
    failed = FailedPublishes()
    for n in range(1000):
        failed.add(f"pv{n}")
        failed.add("always")
    counts = {s.labels["volume"]: s.value for s in next(failed.collect()).samples}
    assert (len(counts), counts["always"], counts["pv999"]) == (128, 1000, 1)

"""Turns one OTLP post from mount-s3 into counts, under labels from fixed lists."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp

OTHER = "other"
NO_ANSWER = "none"
LATENCY_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)

_REQUESTS = frozenset(
    {"GetObject", "HeadObject", "ListObjectsV2", "DeleteObject", "RenameObject", "PutObject"}
    | {"CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload", "AbortMultipartUpload"}
)
_STATUSES = frozenset(
    map(str, (301, 307, 400, 401, 403, 404, 405, 408, 409, 412, 416, 429, *range(500, 505), 507))
)
_CALLS = frozenset(
    {"lookup", "getattr", "setattr", "open", "read", "write", "flush", "fsync", "release"}
    | {"mknod", "mkdir", "rmdir", "unlink", "rename", "readdir", "readdirplus"}
)
_CALLS_THAT_NEED_THE_STORE = frozenset({"lookup", "read", "write", "readdirplus"})
_MOST_POINTS = 1000
_MOST_BUCKETS = 320
_LARGEST = 2.0**53


class BadReport(Exception):
    pass


@dataclass
class Report:
    """What a daemon did in one interval, or in all of them once they are added up."""

    requests: Counter[str] = field(default_factory=Counter)
    """By S3 operation. A retry counts as a request."""
    errors: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By S3 operation and HTTP status."""
    transferred: Counter[str] = field(default_factory=Counter)
    """Bytes that pods `read`, and that they `write`."""
    call_errors: Counter[str] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)
    """Requests by the index in LATENCY_BOUNDS of their time to the first byte."""
    latency_seconds: float = 0
    cache_hits: int = 0
    refused_writers: int = 0
    calls_answered: int = 0
    """Only of the kinds that a silent store would hold up."""

    def add(self, other: "Report") -> None:
        for name, more in vars(other).items():
            if more:
                setattr(self, name, getattr(self, name) + more)


def read_report(body: bytes) -> Report:
    """The counts in one post.

    Raises BadReport, and counts nothing, unless all that it uses of the post is sound.
    """
    try:
        data = otlp.MetricsData.FromString(body)
    except DecodeError as error:
        raise BadReport("it is not an OTLP metrics message") from error
    report, points = Report(), 0
    for resource in data.resource_metrics:
        for scope in resource.scope_metrics:
            for metric in scope.metrics:
                sums, histograms = metric.sum, metric.exponential_histogram
                points += 1 + len(sums.data_points) + len(histograms.data_points)
                if points > _MOST_POINTS:
                    raise BadReport(f"it has more than {_MOST_POINTS} data points")
                temporalities = (sums.aggregation_temporality, histograms.aggregation_temporality)
                if otlp.AGGREGATION_TEMPORALITY_CUMULATIVE in temporalities:
                    raise BadReport("its counts must be deltas")
                for number in sums.data_points:
                    _add_count(report, metric.name, number)
                for histogram in histograms.data_points:
                    _add_histogram(report, metric.name, histogram)
    # mount-s3 abandons a part that is slower than the others, and sends it again.
    parts_failed = sum(n for (name, _), n in report.errors.items() if name == "UploadPart")
    if parts_failed < report.requests["UploadPart"]:
        del report.errors["UploadPart", NO_ANSWER]
    return report


def status_label(status: str) -> str:
    """The metric label for an HTTP status.

    mount-s3 gives a request that got no answer the status -1 or 0.
    """
    return NO_ANSWER if status in ("-1", "0") else status if status in _STATUSES else OTHER


def _add_count(report: Report, name: str, point: otlp.NumberDataPoint) -> None:
    count = int(_sound(point.as_int or point.as_double))
    if _text(point.attributes, "s3_request") == "Unknown":
        return  # It was never sent, as when mount-s3 drops its read-ahead to save memory.
    if name == "s3.request_count":
        report.requests[_label(point.attributes, "s3_request", _REQUESTS)] += count
    elif name == "s3.request_errors":
        operation = _label(point.attributes, "s3_request", _REQUESTS)
        report.errors[operation, status_label(_text(point.attributes, "http_status"))] += count
    elif name == "fuse.request_errors":
        report.call_errors[_label(point.attributes, "fuse_request", _CALLS)] += count
    elif name.removeprefix("experimental.") == "fuse.cache_hit":
        report.cache_hits += count
    elif name.removeprefix("experimental.") == "fs.write_handle_limit_exceeded":
        report.refused_writers += count


def _add_histogram(report: Report, name: str, point: otlp.ExponentialHistogramDataPoint) -> None:
    if name == "fuse.io_size":
        if (call := _text(point.attributes, "fuse_request")) in ("read", "write"):
            report.transferred[call] += int(_sound(point.sum))
    elif name == "fuse.request_latency":
        if _text(point.attributes, "fuse_request") in _CALLS_THAT_NEED_THE_STORE:
            report.calls_answered += point.count
    elif name == "s3.request_first_byte_latency":
        buckets = point.positive
        if not -10 <= point.scale <= 20 or len(buckets.bucket_counts) > _MOST_BUCKETS:
            raise BadReport("it has a histogram with an impossible scale or too many buckets")
        report.latency_seconds += _sound(point.sum) / 1e6
        report.latencies[0] += point.zero_count
        for index, count in enumerate(buckets.bucket_counts, start=buckets.offset):
            if count:  # Bucket i holds microseconds from base^i to base^(i+1). Take its middle.
                seconds = 2 ** min(60, (index + 0.5) * 2.0**-point.scale) / 1e6
                report.latencies[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += count


def _sound(number: float) -> float:
    if not math.isfinite(number) or not 0 <= number <= _LARGEST:
        raise BadReport("it has a count that is negative, too large or not a number")
    return number


def _text(attributes: Iterable[KeyValue], key: str) -> str:
    return next((item.value.string_value for item in attributes if item.key == key), "")


def _label(attributes: Iterable[KeyValue], key: str, known: frozenset[str]) -> str:
    text = _text(attributes, key)
    return text if text in known else OTHER

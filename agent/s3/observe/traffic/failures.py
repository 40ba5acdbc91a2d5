"""Decides whether the store is failing a daemon, from its reports and from its log."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from agent.s3.observe.traffic.report import NO_ANSWER, Report, status_label

_REFUSALS = ("401", "403")
_NO_CREDENTIALS = "no credentials to sign with"
# Stores send some of these with HTTP 400.
_REFUSAL_CODES = frozenset(
    {"AccessDenied", "ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch"}
    | {_NO_CREDENTIALS}
)
# A lookup of what is not there, a redirect, a race with another writer, a read past the end.
_ROUTINE = ("301", "307", "404", "409", "412", "416")
_FAILURES_IN_A_ROW = 3
_WRITES = ("CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload", "AbortMultipartUpload")
_QUIET_INTERVALS = 4
_RECOVERED_INTERVALS = 2

_QUOTED = re.compile(r'"(?:\\.|[^"\\])*+"')
_SPAN = re.compile(
    r"\b(get_object|head_object|list_objects|put_object|delete_object|rename_object)"
)
_SPAN_OPERATIONS = {"list_objects": "ListObjectsV2"}
_STATUS = re.compile(r"(?:http_code: Some\(|response_status: )(\d+)")
_CODE = re.compile(r'error_code: Some\("(\w{1,60})"\)|\b(AWS_[A-Z_]{1,70})\b')
_RCLONE_ERROR = re.compile(r"[\d/]+ [\d:]+ ERROR : ")
_RCLONE = re.compile(
    r"((?:Get|Head|Put|Delete)Object|ListObjects(?:V2)?|UploadPart"
    r"|(?:Create|Complete)MultipartUpload), (?:exceeded maximum number of attempts, \d+, )?"
    r"(?:https response error StatusCode: (\d+), (?:.*api error (\w{1,60}))?|get identity: )"
)
# What rclone itself says after a name, when the store had no part in the error.
_RCLONE_OWN = re.compile(r": (?:\w*FileHandle|Dir|File)[.:]|: Can't ")


@dataclass(frozen=True)
class Failure:
    operation: str
    """Every step of an upload counts as PutObject, which is the right that it needs."""
    status: str
    code: str = ""
    """The store's or the network's own name for the error, where the log gave one."""

    def __str__(self) -> str:
        outcome = "no answer" if self.status == NO_ANSWER else f"HTTP {self.status}"
        return f"{self.operation} gets {outcome}" + (f" ({self.code})" if self.code else "")

    @property
    def is_refusal(self) -> bool:
        return self.status in _REFUSALS or self.code in _REFUSAL_CODES


@dataclass(frozen=True)
class Seen:
    failure: Failure
    at: float
    recovered: bool = False
    """The same operation has worked since."""


Failing = Mapping[str, Seen]
"""The latest failure of each operation."""


def is_routine(operation: str, status: str) -> bool:
    """Whether an error status is part of normal work.

    A 404 to a listing or to a new upload is no lookup: the bucket has gone.
    """
    bucket_gone = status == "404" and operation in ("ListObjectsV2", "CreateMultipartUpload")
    return status in _ROUTINE and not bucket_gone


def after_report(failing: Failing, report: Report, now: float) -> Failing:
    """The operations that fail, after one more report.

    A refusal counts at once. Other errors are retried, so they count only if nothing works.
    """
    worked: Counter[str] = Counter()
    errors: dict[str, Counter[str]] = {}
    for operation, count in report.requests.items():
        # An abort succeeds when an upload has failed, so it is no sign of health.
        if operation != "AbortMultipartUpload":
            worked[_right(operation)] += count
    for (operation, status), count in report.errors.items():
        if count and not is_routine(operation, status):
            errors.setdefault(_right(operation), Counter())[status] += count
    after = dict(failing)
    for operation in worked.keys() | errors.keys():
        statuses = errors.get(operation, Counter())
        refusal = next((status for status in _REFUSALS if statuses[status]), None)
        works = worked[operation] > statuses.total()
        if refusal or (not works and statuses.total() >= _FAILURES_IN_A_ROW):
            failure = Failure(operation, refusal or statuses.most_common(1)[0][0])
            after = after_failure(after, failure, now)
        elif works and operation in after:
            after[operation] = replace(after[operation], recovered=True)
    return after


def after_failure(failing: Failing, failure: Failure, now: float) -> dict[str, Seen]:
    known = failing.get(failure.operation)
    if known and not failure.code and known.failure.status == failure.status:
        failure = known.failure  # A report has no code, and the log had.
    return {**failing, failure.operation: Seen(failure, now)}


def still_failing(failing: Failing, now: float, interval: float) -> Failing:
    """The failures that are recent enough to count.

    No request is sent to find out, so a failure that does not repeat is taken to be over.
    """
    return {
        operation: seen
        for operation, seen in failing.items()
        if now - seen.at < interval * (_RECOVERED_INTERVALS if seen.recovered else _QUIET_INTERVALS)
    }


def failure_in(line: str) -> Failure | None:
    """The request that a line of either backend's log gives up on, if it is not routine."""
    if _RCLONE_ERROR.match(line):
        found = _from_rclone(line)
    elif line.endswith("meta request failed"):
        found = _from_mountpoint(line)
    else:
        return None
    if not found or is_routine(found.operation, found.status):
        return None
    return replace(found, operation=_right(found.operation))


def _from_mountpoint(line: str) -> Failure | None:
    """The failure in a line of mount-s3's log.

    File names are in quotes, and are left out so that none is read as part of the error.
    """
    context, _, error = _QUOTED.sub('""', line).partition(" request_id=")
    span = _SPAN.search(context)
    if not span:
        return None
    operation = _SPAN_OPERATIONS.get(span[1]) or span[1].title().replace("_", "")
    if "NoSuchBucket" in error:
        return Failure("ListObjectsV2", "404", "NoSuchBucket")
    if "ServiceError" in error or "Canceled" in error or "IncorrectRegion" in error:
        return None
    if "Throttled" in error:
        return Failure(operation, "503", "SlowDown")
    if "NoSigningCredentials" in error:
        return Failure(operation, NO_ANSWER, _NO_CREDENTIALS)
    status, code = _STATUS.search(error), _CODE.search(line.rpartition(" request_id=")[2])
    label = status_label(status[1]) if status else NO_ANSWER
    return Failure(operation, label, code[1] or code[2] if code else "")


def _from_rclone(line: str) -> Failure | None:
    """The failure in a line of rclone's log.

    A file's name comes first and has no quotes, so only the last error in the line is read.
    """
    _, found, error = line.rpartition("operation error S3: ")
    match = _RCLONE.match(error)
    if not (found and match) or _RCLONE_OWN.search(error):
        return None
    if not match[2]:
        return Failure(match[1], NO_ANSWER, _NO_CREDENTIALS)
    return Failure(match[1], status_label(match[2]), match[3] or "")


def _right(operation: str) -> str:
    return "PutObject" if operation in _WRITES else operation

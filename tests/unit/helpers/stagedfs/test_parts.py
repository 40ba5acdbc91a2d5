"""The small decisions and formats of a staged daemon."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from agent.base import buckets
from agent.helpers.stagedfs.local.ranges import Ranges
from agent.helpers.stagedfs.store.bucket import Stored
from agent.helpers.stagedfs.store.metadata import Metadata, headers_for, metadata_of
from agent.linux.filelocks import FileLock, parse_locks

OFFSETS = some.integers(0, 40)
IDS = some.none() | some.integers(0, 2**32 - 2)


@settings(derandomize=True)
@given(some.lists(some.tuples(OFFSETS, OFFSETS) | OFFSETS, max_size=12))
def test_ranges_are_a_set_of_offsets(steps):
    ranges, offsets = Ranges(), set()
    for step in steps:
        if isinstance(step, int):
            ranges.cut(step)
            offsets &= set(range(step))
        else:
            ranges.add(*step)
            offsets |= set(range(*step))
    pieces = Ranges.unpack(ranges.pack()).split(0, 50)
    assert {at for start, end, has in pieces if has for at in range(start, end)} == offsets
    assert ranges.total == len(offsets)


@settings(derandomize=True)
@given(
    some.sampled_from((0o100000, 0o40000)),
    some.integers(0, 0o7777),
    IDS,
    IDS,
    some.integers(-(10**18), 10**19),
)
def test_metadata_comes_back_as_it_was_stored(kind, rights, uid, gid, mtime_ns):
    metadata = Metadata(kind | rights, uid, gid, mtime_ns)
    headers = headers_for("key", metadata, "token", None, edited=True, anew=True)
    assert metadata_of(Stored("key", 0, "etag", 5, headers)) == metadata


@pytest.mark.parametrize(
    ("given_headers", "wanted"),
    [
        pytest.param(
            {"mode": "0100755", "mtime": "7.5"}, (0o100755, None, 7_500_000_000), id="rclone"
        ),
        pytest.param(
            {"mode": "33261", "uid": "5", "mtime": "7"}, (0o100755, 5, 7 * 10**9), id="s3fs"
        ),
        pytest.param({"mode": "rwx", "uid": "-1", "mtime": "1e99"}, (None, None, 9), id="nonsense"),
    ],
)
def test_other_programs_metadata_is_read(given_headers, wanted):
    headers = {f"x-amz-meta-{name}": value for name, value in given_headers.items()}
    mode, uid, _, mtime_ns = metadata_of(Stored("key", 0, "etag", 9, headers))
    assert (mode, uid, mtime_ns) == wanted


@pytest.mark.parametrize(
    ("bucket", "host"),
    [
        ("plain", "s3.us-west-2"),
        ("fast--usw2-az1--x-s3", "s3express-usw2-az1.us-west-2"),
        ("arn:aws:s3:us-west-2:111122223333:accesspoint/team", "s3-accesspoint.us-west-2"),
    ],
)
def test_each_kind_of_bucket_has_its_endpoint(bucket, host):
    found = buckets.aws_endpoint("us-west-2", bucket, dual_stack=False, accelerated=False)
    assert found == f"https://{host}.amazonaws.com"


def test_only_held_locks_on_whole_files_of_one_device_are_carried():
    table = """1: FLOCK  ADVISORY  WRITE 10 00:2a:5 0 EOF
        1: -> FLOCK  ADVISORY  WRITE 11 00:2a:9 0 EOF
        2: POSIX  ADVISORY  READ 10 00:2a:6 0 EOF
        3: POSIX  ADVISORY  WRITE 10 00:2a:7 128 128
        4: FLOCK  ADVISORY  WRITE 10 00:2b:8 0 EOF"""
    assert parse_locks(table, os.makedev(0, 42)) == {
        FileLock(5, True, True),
        FileLock(6, False, False),
    }

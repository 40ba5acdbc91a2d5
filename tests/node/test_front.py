"""The proxy that other tests, chaos and the benchmark put before the store."""

import random
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionClosedError

from hack.lab.bare_node import until
from hack.lab.front import DISTANT, Front


@pytest.fixture
def store(minio):
    with Front(minio, **DISTANT) as store:
        yield store


@pytest.fixture
def s3(minio, store):
    keys = {"aws_access_key_id": minio.keys.key_id, "aws_secret_access_key": minio.keys.access_key}
    config = Config(proxies={}, retries={"total_max_attempts": 1})
    return boto3.client("s3", "us-east-1", endpoint_url=store.endpoint, config=config, **keys)


def test_requests_pass_whole_and_are_counted_by_kind(minio, store, s3):
    bucket, body = minio.bucket(), random.randbytes(5_000_001)
    s3.put_object(Bucket=bucket, Key="a b", Body=body)
    s3.copy_object(Bucket=bucket, Key="copy", CopySource=f"{bucket}/a b")
    assert s3.get_object(Bucket=bucket, Key="copy")["Body"].read() == body
    assert s3.head_object(Bucket=bucket, Key="copy")["ContentLength"] == len(body)
    s3.delete_object(Bucket=bucket, Key="copy")
    assert s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 1
    assert store.counts() == dict.fromkeys(["PUT", "COPY", "GET", "HEAD", "DELETE", "LIST"], 1)
    assert (store.requests[0].key, store.requests[0].status) == ("a b", 200)


def test_a_refusal_catches_only_what_matches(minio, store, s3):
    bucket = minio.bucket()
    with store.refuse(method="PUT", key="bad", times=1):
        s3.put_object(Bucket=bucket, Key="good", Body="1")
        with pytest.raises(ClientError, match="AccessDenied"):
            s3.put_object(Bucket=bucket, Key="bad-1", Body="1")
        s3.put_object(Bucket=bucket, Key="bad-2", Body="1")
    assert minio.objects(bucket) == ["bad-2", "good"]


def test_a_silenced_request_goes_on_when_the_silence_ends(minio, store, s3):
    bucket = minio.bucket()
    with ThreadPoolExecutor() as threads, store.silence() as silence:
        put = threads.submit(s3.put_object, Bucket=bucket, Key="a", Body="1")
        until(lambda: silence.caught)
        assert minio.objects(bucket) == []
    assert put.result()["ETag"]


def test_a_late_request_undoes_a_later_one_and_a_lost_answer_hides_a_write(minio, store, s3):
    bucket = minio.bucket()
    with store.lose_answers(), store.carry_out_late(times=1) as late:
        for body in ("first", "second"):
            with pytest.raises(ConnectionClosedError):
                s3.put_object(Bucket=bucket, Key="a", Body=body)
        assert minio.get(bucket, "a") == b"second"
    until(lambda: late.caught[0].ended)
    assert minio.get(bucket, "a") == b"first"

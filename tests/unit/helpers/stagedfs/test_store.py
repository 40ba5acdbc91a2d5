"""What the daemon makes of a store, or a source of keys, that does not answer as it should."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from agent.helpers.stagedfs.store import credentials
from agent.helpers.stagedfs.store.bucket import Part, StoreError, Trouble, Upload
from agent.helpers.stagedfs.store.s3 import S3Bucket
from agent.helpers.stagedfs.store.transport import Answer, Transport, trouble_of


def head_with(monkeypatch, answer):
    """`answer` gives a method's headers, or the code of its error. HEAD's error has no body."""

    async def request(_, operation, method, *rest, patience):
        if isinstance(found := answer(method), str):
            code = "" if method == "HEAD" else found
            raise StoreError(trouble_of(403, code), code)
        return Answer(found, b"")

    monkeypatch.setattr(Transport, "request", request)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    return asyncio.run(S3Bucket("bucket", {"no-sign-request": ""}).head("key"))


@pytest.mark.parametrize(
    ("code", "trouble"),
    [("InvalidAccessKeyId", Trouble.PASSING), ("AccessDenied", Trouble.REFUSED)],
)
def test_old_keys_are_not_taken_for_an_object_that_may_not_be_read(monkeypatch, code, trouble):
    with pytest.raises(StoreError) as failed:
        head_with(monkeypatch, lambda _: code)
    assert failed.value.trouble is trouble


def test_an_object_has_its_headers_if_new_keys_come_just_after_a_refusal(monkeypatch):
    headers = {"etag": '"1"', "x-amz-meta-mode": "33152"}
    answers = iter(["InvalidAccessKeyId", headers, headers])
    assert head_with(monkeypatch, lambda _: next(answers)).headers == headers


def test_a_source_of_keys_that_never_answers_fails_the_request_and_is_asked_again(
    world, monkeypatch
):
    silence, answer = Future(), Future()
    keys = SimpleNamespace(access_key_id="key", expiration=None)
    answer.set_result(keys)
    provider = SimpleNamespace(get_credentials=iter([silence, answer]).__next__)
    monkeypatch.setattr(credentials.SigningKeys, "_provider", lambda _: provider)
    daemon, signing = world.daemon(), credentials.SigningKeys(None)
    with pytest.raises(StoreError, match="no answer in time"):
        daemon.run(signing.current(), seconds=60)
    assert daemon.run(signing.current()) is keys


@pytest.mark.parametrize("store", ["checks", "ignores", "refuses"])
def test_a_part_has_md5_unless_the_store_checks_its_crc(monkeypatch, store):
    crc, md5, sent = "x-amz-checksum-crc32", "content-md5", []

    async def request(_, operation, method, key, query, headers, body, patience):
        sent.extend(headers)
        if crc in headers and store == "refuses":
            raise StoreError(Trouble.REFUSED, "InvalidArgument")
        return Answer({"etag": '"1"', **(headers if store == "checks" else {})}, b"")

    monkeypatch.setattr(Transport, "request", request)
    bucket = S3Bucket("bucket", {"no-sign-request": ""})
    for number in (1, 2):
        assert asyncio.run(bucket.put_part(Upload("key", "id"), number, b"1")) == Part("1", "")
    assert sent == ([crc, crc] if store == "checks" else [crc, md5, md5])

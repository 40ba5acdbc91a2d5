"""What programs that walk a staged volume cost in requests, through a real kernel."""

import os
import random

import pytest

from hack.lab.bare_node import until
from hack.lab.front import Front
from tests.support.staged import staged

KEYS = [f"{folder:02}/{file}" for folder in range(12) for file in range(8)]


@pytest.fixture
def store(minio):
    with Front(minio, delay=0.02) as store:
        yield store


@pytest.fixture
def volume(node, minio, store):
    bucket = minio.bucket()
    for key in KEYS:
        minio.put(bucket, key, key)
    return staged(node.start(), bucket, store.option, "metadata-ttl=600").publish().target


def test_shuffled_files_take_one_request_each_and_many_come_ahead(volume, store):
    before, fetched_ahead = len(store.requests), 0
    for key in random.Random(0).sample(KEYS, len(KEYS)):
        fetched_ahead += any(each.key == key for each in store.requests[before:])
        assert (volume / key).read_text() == key
    counts = store.counts(before)
    assert (counts["GET"], counts["HEAD"]) == (len(KEYS), 0)
    assert fetched_ahead > len(KEYS) / 2


def test_a_long_listing_goes_on_asking_ahead_although_the_kernel_keeps_attributes(volume, store):
    def list_long(folder):
        return [entry.stat().st_size for entry in sorted(os.scandir(folder), key=lambda e: e.name)]

    def has_asked_for(key):
        return any((each.kind, each.key) == ("HEAD", key) for each in store.requests)

    assert len(os.listdir(volume)) == 12
    assert list_long(volume / "00") == [4] * 8
    until(lambda: has_asked_for("01/7"))
    assert (volume / "01/7").stat().st_size == 4  # By now the daemon has the answers.
    assert list_long(volume / "01") == [4] * 8
    until(lambda: has_asked_for("03/0"))
    assert not has_asked_for("06/1")

"""The sample is what running agents have stored. It must always open; never edit it."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.s3.daemons.record import UnreadableRecord, decode, encode
from agent.s3.layout import Layout

SAMPLE = (Path(__file__).parent / "data/record-format-1.json").read_bytes().strip()


def test_format_1_opens_whole():
    record = decode(SAMPLE)
    assert (record.process.pid, record.recipe.limits.cpu_millis) == (4242, 500)
    assert [str(target.pod) for target in record.targets.values()] == ["default/web"]
    stored, written = json.loads(SAMPLE), json.loads(encode(record))
    written["recipe"] = {name: written["recipe"][name] for name in stored["recipe"]}
    assert {name: written[name] for name in stored} == stored
    assert decode(encode(record)) == record


def test_folders_and_cgroups_keep_their_names():
    layout = Layout(Path("/var/lib/kubelet"), "s3.csi-node-agent")
    assert layout.id_prefix == "b2a9bf-"
    folder = layout.daemon("x")
    assert folder.source(3).endswith("/plugins/s3.csi-node-agent/daemons/x/source-3")
    assert folder.record.name == "record.json"


def test_an_added_field_is_ignored_and_a_newer_format_is_named():
    assert decode(json.dumps(json.loads(SAMPLE) | {"later": 1}).encode()) == decode(SAMPLE)
    with pytest.raises(UnreadableRecord, match="format 3"):
        decode(b'{"format": 3}')


@given(st.integers(0, len(SAMPLE) - 1))
def test_a_torn_record_is_unreadable(length):
    with pytest.raises(UnreadableRecord):
        decode(SAMPLE[:length])


@given(st.sampled_from(sorted(json.loads(SAMPLE))), st.sampled_from([[], [1], 1.5, {"a": 1}]))
def test_a_field_of_the_wrong_type_is_unreadable(name, value):
    with pytest.raises(UnreadableRecord):
        decode(json.dumps(json.loads(SAMPLE) | {name: value}).encode())

"""The files under data/ were written by those releases. They must always open; never edit them."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.s3 import stored
from agent.s3.layout import Layout
from agent.s3.model import Policy
from agent.s3.staged.places import name_before_journals
from agent.s3.stored import Unreadable, read_record, write_record
from agent.s3.volume import parse_volume
from tests.support.staged import released_folder

DATA = Path(__file__).parent / "data"
RECORDS = sorted(DATA.glob("*/record-*.json"))
SAMPLE = (DATA / "0.3.0/record-format-1.json").read_text().strip()
REUSES_THE_FILE = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "stored.json"


def includes(written, released):
    """Whether all that a release stored is there, under the same keys."""
    if isinstance(released, dict):
        return all(
            key in written and includes(written[key], each) for key, each in released.items()
        )
    if isinstance(released, list):
        return len(written) == len(released) and all(map(includes, written, released))
    return written == released


@pytest.mark.parametrize("sample", RECORDS, ids=lambda path: str(path.relative_to(DATA)))
def test_a_released_record_opens_whole_and_is_written_as_that_release_reads_it(sample, file):
    write_record(file, record := read_record(sample))
    assert includes(json.loads(file.read_text()), json.loads(sample.read_text()))
    assert read_record(file) == record


def test_the_fields_of_0_3_0_keep_their_meaning():
    direct, staged = (read_record(DATA / f"0.3.0/record-format-{n}.json") for n in (1, 2))
    assert (direct.process.pid, direct.recipe.limits.cpu_millis) == (179, 500)
    assert [(run.role, run.generation) for run in direct.earlier] == [("relay", 1)]
    assert list(direct.covered.values()) == [["/inner"]]
    assert [str(target.pod) for target in staged.targets.values()] == ["default/pod-4110a67c"]
    assert staged.recipe.staged_in.endswith("/9408446ad70f63ac13beb2909e2f0e74")


def test_the_credentials_of_0_3_0_open_whole(file):
    sample = DATA / "0.3.0/credentials-state.json"
    stored.write(file, stored.read(sample, stored.CredentialState))
    assert includes(json.loads(file.read_text()), json.loads(sample.read_text()))


def test_the_staging_folder_of_0_3_0_opens_whole(tmp_path):
    folder = released_folder(tmp_path)
    about = folder.about()
    assert (about.request.name, about.needs_pod) == ("reports", False)
    assert folder.path.name == name_before_journals(
        parse_volume(about.request, Policy()).key, "driver"
    )
    assert [str(pod) for pod in folder.pods()] == ["default/pod-4110a67c"]
    assert (folder.is_empty(), folder.pending().files, list(folder.unreadable())) == (False, 5, [])
    (folder.path / "pods/937456f730114c410243b25f3587e29a").write_text("null")
    assert folder.has_target("/target")


def test_a_staging_folders_damaged_files_are_named_and_their_pods_still_count(tmp_path):
    folder = released_folder(tmp_path)
    (pod,) = (folder.path / "pods").iterdir()
    pod.write_text('{"name": 1}')
    (folder.path / "about.json").unlink()
    assert folder.pods() == [None]
    assert dict(folder.unreadable()) == {
        folder.path / "about.json": "it is missing",
        pod: "it is damaged",
    }


def test_folders_and_cgroups_keep_their_names():
    layout = Layout(Path("/var/lib/kubelet"), "s3.csi-node-agent")
    assert layout.id_prefix == "b2a9bf-"
    assert str(layout.staged).endswith("/kubelet/csi-node-agent-staged/s3.csi-node-agent")
    folder = layout.daemon("x")
    assert folder.source(3).endswith("/plugins/s3.csi-node-agent/daemons/x/source-3")
    assert folder.record.name == "record.json"


def test_an_added_field_is_ignored_and_a_newer_format_is_named(file):
    file.write_text(json.dumps(json.loads(SAMPLE) | {"later": 1}))
    assert read_record(file) == read_record(DATA / "0.3.0/record-format-1.json")
    file.write_text('{"format": 99}')
    with pytest.raises(Unreadable, match="format 99"):
        read_record(file)


def test_a_path_that_is_not_utf_8_is_kept(file):
    record = replace(read_record(RECORDS[0]), covered={"target": [os.fsdecode(b"/\xff")]})
    write_record(file, record)
    assert read_record(file) == record


@REUSES_THE_FILE
@given(length=st.integers(0, len(SAMPLE) - 1))
def test_a_torn_record_is_unreadable(file, length):
    file.write_text(SAMPLE[:length])
    with pytest.raises(Unreadable):
        read_record(file)


@REUSES_THE_FILE
@given(name=st.sampled_from(sorted(json.loads(SAMPLE))), value=st.sampled_from([[1], 1.5, -1]))
def test_a_field_of_the_wrong_type_is_unreadable(file, name, value):
    file.write_text(json.dumps(json.loads(SAMPLE) | {name: value}))
    with pytest.raises(Unreadable):
        read_record(file)

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from agent.s3.model import Policy, VolumeError
from agent.s3.volume import parse_volume
from agent.s3.volume.storageclass import CLAIM, NAMESPACE, VOLUME, Claim, parse_class

DATA = Claim("team", "data", "pvc-1")


def parsed(**parameters):
    return parse_class({"bucketName": "bucket"} | parameters)


@pytest.mark.parametrize(
    ("parameters", "prefix"),
    [
        ({}, "team/pvc-1/"),
        ({"prefixPattern": " "}, "team/pvc-1/"),
        ({"prefixPattern": f"k8s/{NAMESPACE}/{CLAIM}"}, "k8s/team/data/"),
        ({"prefix-pattern": "${pvc.namespace}_${.PVC.name}/"}, "team_data/"),
        ({"prefixPattern": f"{NAMESPACE}-{CLAIM}-{VOLUME}"}, "team-data-pvc-1/"),
        ({"bucketName": "s3://bucket/a b"}, "a b/team/pvc-1/"),
        ({"bucketName": "", "bucket": "bucket/"}, "team/pvc-1/"),
        ({"csi.storage.k8s.io/provisioner-secret-name": "keys", "fsType": "x"}, "team/pvc-1/"),
    ],
)
def test_the_node_mounts_the_folder_that_the_class_gives(parameters, prefix):
    volume = parse_volume(parsed(**parameters).request(DATA, [], {}), Policy())
    assert (volume.bucket, volume.value("prefix")) == ("bucket", prefix)


def test_data_is_kept_unless_the_class_says_delete_and_attributes_are_passed_on():
    assert not parsed().deletes
    deleting = parsed(ondelete="Delete", Cache="emptyDir")
    assert (deleting.deletes, deleting.attributes) == (True, {"cache": "emptyDir"})


@pytest.mark.parametrize(
    ("parameters", "said"),
    [
        ({"bucketName": ""}, "bucketName is missing"),
        ({"bucketName": "a b"}, "bucketName: 'a b' is not a bucket"),
        ({"bucketName": NAMESPACE}, "bucketName takes no variables"),
        ({"bucketName": "s3://bucket/../"}, "bucketName: '../' must be folder names"),
        ({"bucketName": "arn:aws:s3:r:1:accesspoint/a"}, "bucketName: give a name"),
        ({"bucket": "other"}, "bucketName is given in two spellings"),
        ({"onDelete": "archive"}, "onDelete: 'archive' is not one of retain, delete"),
        ({"onDelete": "delete", "prefixPattern": f"{NAMESPACE}/{CLAIM}"}, "onDelete: delete needs"),
        ({"prefixPatern": "a"}, "'prefixPatern' is not known; did you mean prefixPattern?"),
        ({"subDir": "a"}, "'subDir' is not known; did you mean prefixPattern?"),
        ({"mountOptions": "debug"}, "'mountOptions' is not known; a class takes"),
        ({"prefixPattern": "/"}, "prefixPattern: '/' must be"),
        ({"prefixPattern": f"a//{VOLUME}"}, "prefixPattern: 'a//"),
        ({"prefixPattern": f"{VOLUME}/.."}, "prefixPattern: '${pv.metadata.name}/..' must be"),
        ({"prefixPattern": "a\nb"}, "prefixPattern: the value holds a line break"),
        ({"prefixPattern": "a" * 769}, "prefixPattern: it is longer than 768"),
        ({"prefixPattern": "${pvc.labels.a}"}, "prefixPattern: '${pvc.labels.a}' is not one of"),
        ({"prefixPattern": "${pv.metadata.name"}, "prefixPattern: '${pv.metadata.name' is not"),
        ({"prefixPattern": f"{NAMESPACE}-{CLAIM}"}, "prefixPattern: put '/' or '_' between"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(parameters, said):
    with pytest.raises(VolumeError, match=re.escape(f"parameter {said}")):
        parsed(**parameters)


@pytest.mark.parametrize("entry", ["prefix a/", "--prefix=a/", "debug, prefix=a/"])
def test_a_prefix_option_is_refused(entry):
    with pytest.raises(VolumeError, match="prefixPattern"):
        parsed().request(DATA, [entry], {})


pieces = st.sampled_from([NAMESPACE, CLAIM, VOLUME, "/", "/", "-", "_", ".", "a", "$", "}"])
patterns = st.lists(pieces, min_size=1, max_size=6).map("".join)
any_names = st.text("a./\\\n$ ", max_size=4) | st.sampled_from(["a", "a.a", VOLUME])


def accepted(pattern):
    try:
        return parsed(prefixPattern=pattern)
    except VolumeError:
        assume(False)


@given(patterns, any_names, any_names, any_names)
def test_no_name_leads_out_of_the_patterns_folder(pattern, namespace, name, volume):
    storage_class = accepted(f"base/x{pattern}")
    try:
        prefix = storage_class.prefix(Claim(namespace, name, volume))
    except VolumeError:
        return
    *folders, last = prefix.split("/")
    assert (folders[0], last) == ("base", "")
    assert len(folders) == storage_class.pattern.count("/")
    assert not {"", ".", ".."} & set(folders)


@given(patterns.map(lambda pattern: f"{NAMESPACE}{pattern}{CLAIM}"))
def test_claims_overlap_only_when_a_stable_path_gives_them_the_same_names(pattern):
    storage_class = accepted(pattern)
    names = ["a", "aa", "a-a", "a.a", "a-a-a"]
    pairs = [(namespace, name) for namespace in names for name in names]
    if VOLUME in pattern:
        pairs *= 2
    claims = [Claim(*pair, f"pvc-{number:036}") for number, pair in enumerate(pairs)]
    prefixes = sorted(map(storage_class.prefix, claims))
    assert not any(map(str.startswith, prefixes[1:], prefixes))

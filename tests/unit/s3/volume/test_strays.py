"""A setting that would narrow a volume under another driver is never just ignored."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from agent.cli.check import command
from tests.support.volumes import KEYS, volume

pytestmark = pytest.mark.usefixtures("no_defaults_from_this_machine")

FOLDERS = [
    *("prefix", "directory", "subPath", "sub-dir", "Folder", "path", "bucket_prefix", "only-dir"),
    *("remotePath", "objectPath", "rootPath", "share", "s3.prefix", "folderName", "prefx"),
]
CSI_S3 = {"mounter": "geesefs", "capacity": "10Gi", "options": "--memory-limit 1000"}


def checked(attributes, *options, handle="handle", flags=(), **csi):
    """The exit status and the output of `check` for one PV."""
    source = {"driver": "s3.csi-node-agent", "volumeHandle": handle, **csi}
    source["volumeAttributes"] = {"bucketName": "bucket"} | attributes
    spec = {"accessModes": ["ReadWriteMany"], "mountOptions": options, "csi": source}
    manifest = json.dumps({"kind": "PersistentVolume", "spec": spec})
    result = CliRunner().invoke(command, ["-", *flags], input=manifest, catch_exceptions=False)
    return result.exit_code, result.stdout


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        *((name, "/team", "prefix=team/") for name in FOLDERS),
        ("remotePath", "bucket/team", "prefix=team/"),
        ("prefix", "bucket", "prefix=bucket/"),
        ("source", "s3://bucket/team", "prefix=team/"),
        ("bucket", "bucket/team", "prefix=team/"),
        ("mountOptions", "allow-delete, prefix team/", "prefix=team/"),
        ("otherOpts", "-o only-dir=team", "prefix=team/"),
        ("readOnly", "true", "read-only"),
        ("readOnyl", "yes", "read-only"),
        ("isReadOnly", "1", "read-only"),
        ("writable", "false", "read-only"),
        ("accessMode", "ReadOnlyMany", "read-only"),
        ("options", "--memory-limit 1000 -o ro", "read-only"),
        ("s3-endpoint", "https://store.test", "endpoint-url=https://store.test"),
        ("url", "store.test:9000", "endpoint-url=https://store.test:9000"),
        ("sse", "aws:kms", "sse=aws:kms"),
        ("serverSideEncryption", "AES256", "sse=AES256"),
        ("expectedBucketOwner", "111122223333", "expected-bucket-owner=111122223333"),
        ("noSignRequest", "true", "no-sign-request"),
    ],
)
def test_a_narrowing_attribute_is_refused_until_the_option_that_it_names_is_there(
    name, value, cure
):
    status, said = checked({name: value})
    assert (status, f"put '{cure}' in mountOptions" in said) == (1, True), said
    assert checked({name: value}, cure)[0] == 0


@pytest.mark.parametrize(
    ("attribute", "option"),
    [
        ({"prefix": "team/a"}, "prefix=team/"),
        ({"prefix": "team"}, "prefix=teams/"),
        ({"endpoint": "https://me:hunter2@one.test"}, "endpoint-url=https://other.test"),
        ({"sse": "aws:kms"}, "sse=AES256"),
        ({"kmsKeyId": "arn:aws:kms:r:1:key/a"}, "sse=aws:kms"),
    ],
)
def test_an_option_with_another_value_is_no_cure(attribute, option):
    status, said = checked(attribute, option)
    assert (status, "hunter2" in said) == (1, False)


def test_a_right_that_an_attribute_takes_away_is_not_left_to_the_clusters_default():
    flags, attribute = ["--default-mount-option=allow-delete"], {"allowDelete": "false"}
    assert "put 'allow-delete=false' in" in checked(attribute, flags=flags)[1]
    assert checked(attribute, "allow-delete=false", flags=flags)[0] == 0


@pytest.mark.parametrize(
    "attributes",
    [
        {"path": "/"},
        {"remotePath": "bucket"},
        {"readOnly": "false"},
        {"encrypted": "false"},
        {"cacheDir": "/var/cache"},
        {"usePathStyle": "true"},
        {"endpoint": "https://s3.eu-west-1.amazonaws.com"},
        {"region": "eu-west-1"},
        {"team": "a"},
        {"options": "--no-implicit-dir --uid 1000"},
        CSI_S3,
    ],
)
def test_an_attribute_that_narrows_nothing_is_only_warned_of(attributes):
    status, said = checked(attributes)
    assert (status, "warning: attribute" in said) == (0, True)


@pytest.mark.parametrize("name", ["secretName", "accessKeyID", "s3-secret-access-key", "profile"])
def test_a_volume_that_names_other_keys_does_not_get_the_drivers_unasked(name):
    status, said = checked({name: "hunter2"})
    assert (status, "nodePublishSecretRef" in said, "hunter2" in said) == (1, True, False)
    assert checked({name: "a", "authenticationSource": "driver"})[0] == 0
    assert not volume(attributes={name: "a"}, secrets=KEYS).refusal


def test_a_secret_that_kubelet_never_sends_is_not_replaced_by_the_drivers_identity():
    reference = {"name": "keys", "namespace": "team"}
    status, said = checked({}, nodeStageSecretRef=reference)
    assert (status, "name it in nodePublishSecretRef" in said) == (1, True)
    assert checked({}, nodeStageSecretRef=reference, nodePublishSecretRef=reference)[0] == 0


def test_the_folder_in_a_handle_of_csi_s3_is_advised_and_required():
    handle, address = "bucket/pvc-1", "s3://bucket/pvc-1/"
    assert address in checked(CSI_S3 | {"bucketName": ""}, handle=handle)[1]
    status, said = checked(CSI_S3, handle=handle)
    assert (status, "put 'prefix=pvc-1/' in mountOptions" in said) == (1, True)
    assert checked(CSI_S3, "prefix=pvc-1/", handle=handle)[0] == 0
    assert checked(CSI_S3 | {"bucketName": address}, handle=handle)[0] == 0
    assert checked({}, handle=handle)[0] == 0  # Any text will do for this driver's own handles.


def test_an_option_that_was_typed_into_the_prefix_is_refused():
    status, said = checked({}, "prefix=team/,ro,cache=/tmp/")
    assert (status, "read-only is read as part of the prefix" in said) == (1, True)
    assert checked({"bucketName": "s3://bucket/team/,ro,cache=/tmp/"})[0] == 0


@pytest.mark.parametrize(
    "option",
    [
        *("access_key=hunter2", "aws-secret-access-key hunter2", "--s3-access-key-id=hunter2"),
        *("key_id=hunter2", "passwd_file=/hunter2", "session-token=hunter2", "secret=hunter2"),
        "AKIAHUNTER2HUNTER2AA:hunter2",
    ],
)
def test_keys_among_the_mount_options_are_sent_to_a_secret(option):
    status, said = checked({}, option)
    assert (status, "nodePublishSecretRef" in said) == (1, True)
    assert ("allow-option" in said, "hunter2" in said.lower()) == (False, False)


@given(st.sampled_from([*FOLDERS, "readOnly", "url", "options", "sse"]), st.text(max_size=30))
def test_a_stray_attribute_changes_nothing_for_a_mount_that_runs(name, value):
    with_it, without = volume(attributes={name: value}), volume()
    assert (with_it.key, with_it.options) == (without.key, without.options)
    assert with_it.refusal or with_it.warnings

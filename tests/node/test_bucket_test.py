"""The chart's `helm test`: its rendered volume and command, on a real mount of MinIO."""

import json
import sys

import yaml

from hack.lab.bare_node import BACKEND, with_keys
from hack.lab.other_stores import garage
from hack.lab.process import run
from hack.lab.tools import tool
from hack.paths import REPO


def rendered_pod(node, bucket, **test):
    """The test's pod, and its command."""
    values = {"test": {"bucketName": f"{bucket}/team", **test}, "s3": {"backend": BACKEND}}
    render = [tool("helm"), "template", REPO / "daemonset/chart", "-s", "templates/test.yaml"]
    rendered = run([*render, "--values=-"], input=json.dumps(values)).stdout
    specs = {item["kind"]: item["spec"] for item in yaml.safe_load_all(rendered)}
    volume, (container,) = specs["PersistentVolume"], specs["Pod"]["containers"]
    pod = node.pod(bucket, *volume["mountOptions"], **volume["csi"]["volumeAttributes"])
    return pod, [sys.executable, *container["command"][1:], pod.target, *container["args"][1:]]


def test_for_staged_volumes_it_says_whether_the_store_has_conditional_writes(node, tmp_path):
    pod, command = rendered_pod(node.start(), bucket := node.minio.bucket(), writeMode="staged")
    pod.publish()
    assert "conditional writes: work\ndelete: works" in run(command).stdout
    assert not node.minio.objects(bucket)
    with garage(tmp_path / "store") as store:
        pod, command = rendered_pod(
            node, store.name, writeMode="staged", mountOptions=[store.option]
        )
        with_keys(pod, store.keys).publish()
        assert "conditional writes: the store IGNORES them" in run(command).stdout
        pod.unpublish()


def test_it_says_what_the_store_does_and_leaves_the_bucket_as_it_was(node):
    bucket = node.minio.bucket()
    others = ["team/csi-node-agent-test/another-run/file", "team/file"]
    for key in others:
        node.minio.put(bucket, key, "kept")
    pod, command = rendered_pod(node.start(), bucket)
    pod.publish()

    said = run(command).stdout

    assert "write and read: works" in said
    if BACKEND == "mountpoint":
        for action in ("rename", "append"):
            assert f"{action}: failed the agent's trial" in said
        wrongly_trusted = run([*command, "append"], check=False)
        assert wrongly_trusted.stderr == "Remove append from s3.storeSupports.\n"
    else:
        assert "not tried" in said
    assert sorted(node.minio.objects(bucket)) == others

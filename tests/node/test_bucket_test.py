"""The chart's `helm test`: its rendered volume and command, on a real mount of MinIO."""

import json
import sys

import yaml

from hack.lab.bare_node import BACKEND
from hack.lab.process import run
from hack.lab.tools import tool
from hack.paths import REPO


def test_it_says_what_the_store_does_and_leaves_the_bucket_as_it_was(node):
    bucket = node.minio.bucket()
    others = ["team/csi-node-agent-test/another-run/file", "team/file"]
    for key in others:
        node.minio.put(bucket, key, "kept")
    values = {"test": {"bucketName": f"{bucket}/team"}, "s3": {"backend": BACKEND}}
    render = [tool("helm"), "template", REPO / "daemonset/chart", "-s", "templates/test.yaml"]
    rendered = run([*render, "--values=-"], input=json.dumps(values)).stdout
    specs = {item["kind"]: item["spec"] for item in yaml.safe_load_all(rendered)}
    volume, (container,) = specs["PersistentVolume"], specs["Pod"]["containers"]
    node.start()
    pod = node.pod(bucket, *volume["mountOptions"], **volume["csi"]["volumeAttributes"]).publish()
    command = [sys.executable, *container["command"][1:], pod.target, *container["args"][1:]]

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

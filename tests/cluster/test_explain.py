"""`explain POD` for pods that the real kubelet and scheduler keep from their S3 volumes.

With so much going on, the node also shows nearly every field of the JSON output.
"""

import json
import re

import pytest

from hack.lab import images, objects
from hack.lab.network import NODE_NAME
from hack.lab.tools import MINOR
from hack.lab.waiting import wait_until
from hack.paths import REPO

VALUES = {"s3": {"maxVolumes": 4}}
FIVE = [f"one-of-five-{number}" for number in range(5)]


def placed(name, claim, **options):
    """A pod that passes the scheduler by, and so the volume limit."""
    return objects.pod(name, claims={"/data": claim}, nodeName=NODE_NAME, **options)


def with_subpath(name, claim, path):
    mount = {"name": claim, "mountPath": "/data", "subPath": path}
    return placed(name, claim, container={"volumeMounts": [mount]})


@pytest.fixture(scope="module", autouse=True)
def bucket(lab, agent):
    bucket, endpoint = lab.minio.bucket(), lab.minio.endpoint
    lab.minio.put(bucket, "inbox/only", "text")
    absent = {"name": "absent", "namespace": "default"}
    for name in ("data", *FIVE):
        lab.apply(*objects.s3_volume(name, bucket, endpoint))
    lab.apply(
        *objects.s3_volume("reference", bucket, endpoint, writable=False),
        *objects.s3_volume("mistyped", bucket, endpoint, options=["no-such-option"]),
        *objects.s3_volume("misspelt", bucket, endpoint, options=["alow-other"]),
        *objects.s3_volume("keyless", bucket, endpoint, nodePublishSecretRef=absent),
    )
    wait_until(lambda: {claim["status"]["phase"] for claim in lab.items("pvc")} == {"Bound"})
    lab.apply(
        *(placed(name, name) for name in ("mistyped", "misspelt", "keyless")),
        placed("remapped", "data", hostUsers=False),
        with_subpath("lost", "reference", "no/such/folder"),
        with_subpath("emptied", "data", "inbox"),
        objects.pod("greedy", claims={f"/{name}": name for name in FIVE}),
    )
    return bucket


def explained(agent, pod, words):
    def said():
        seen[:] = [" ".join(agent.cli("explain", pod).stdout.split())]
        return words in seen[0]

    seen = []
    try:
        wait_until(said, f"explain to say {words!r}", interval=1)
    except TimeoutError as error:
        error.add_note(seen[0])
        raise
    return seen[0]


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        ("keyless", "Check that Secret default/absent exists"),
        pytest.param(
            "remapped",
            "Mountpoint has no idmapped mounts",
            marks=pytest.mark.skipif(MINOR < 33, reason="hostUsers is ignored before 1.33"),
        ),
        ("lost", "it does not exist in the bucket, and the volume is read-only"),
        ("greedy", "It can never fit here: it has 5 volumes"),
    ],
)
def test_the_cause_is_named(agent, pod, words):
    assert "No findings" not in explained(agent, pod, words)


def test_the_last_publish_error_shows_until_its_pod_goes(lab, agent):
    def failing():
        return {f["pod"]["name"] for f in agent.status()["findings"] if f["reason"] == reason}

    reason = "PublishFailed"
    assert reason in explained(agent, "mistyped", "no-such-option")
    assert not lab.events("mistyped", reason=reason)
    lab.delete("Pod", "mistyped")
    wait_until(lambda: failing() == {"misspelt"}, "the finding to go")


@pytest.mark.skipif(
    not images.real_mount_s3(), reason="needs the real mount-s3: rclone keeps an emptied folder"
)
def test_a_subpath_goes_stale_with_its_last_object(lab, agent, bucket):
    lab.wait_running("emptied")
    assert lab.exec("emptied", "cat /data/only").stdout == "text"
    explained(agent, "emptied", "No findings for this pod.")
    lab.minio.s3.delete_object(Bucket=bucket, Key="inbox/only")
    assert "subPath 'inbox' of volume data" in explained(agent, "emptied", "SubPathStale")
    assert lab.exec("emptied", "ls /data", check=False).returncode


TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "list"}
# These take another driver's name, a staged volume, a file that is open during a replacement, or
# the real mount-s3.
NOT_STAGED = ("previousDriver", "s3.staged[]", "s3.daemons[].earlier[]", "s3.daemons[].io.")


def documented(command):
    """Each field's type in output.md. In a row, `.b` is a sibling of the first field."""
    fields = {}
    for section in (REPO / "docs/reference/output.md").read_text().split("\n## "):
        if section.startswith(("Both commands", command)):
            for names, kind in re.findall(r"(?m)^\| (`.*?`) \| (\S+) \|", section):
                first, *siblings = re.findall(r"`(.*?)`", names)
                parent = first.rpartition(".")[0]
                fields |= dict.fromkeys([first, *(parent + name for name in siblings)], kind)
    return fields


def fields_of(value, page, path=""):
    for item in value if isinstance(value, list) else ():
        yield from fields_of(item, page, f"{path}[]")
    for key, item in value.items() if isinstance(value, dict) else ():
        name = f"{path}.{key}".lstrip(".")
        if page.get(name) == "map":
            yield name, "map"
        else:
            yield name, None if item is None else TYPES.get(type(item), "object")
            yield from fields_of(item, page, name)


@pytest.mark.parametrize("command", ["status", "explain"])
def test_the_json_output_is_what_its_page_says(lab, agent, command):
    lab.wait_running("emptied")
    lab.kubectl("cordon", NODE_NAME)
    calls = [["status"]] if command == "status" else [["explain", "keyless"], ["explain", "greedy"]]

    def answers():
        got = [json.loads(agent.cli(*call, "-o", "json").stdout) for call in calls]
        return got[0]["drain"]["volumes"] and any(f["pod"] for f in got[0]["findings"]) and got

    page = documented(command)
    served = {field for answer in wait_until(answers) for field in fields_of(answer, page)}
    lab.kubectl("uncordon", NODE_NAME)
    names = {name for name, _ in served}
    assert names == {name for name in page if name in names or not name.startswith(NOT_STAGED)}
    for name, kind in served:
        assert page[name].endswith("?") if kind is None else page[name].rstrip("?") == kind, name

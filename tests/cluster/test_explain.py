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
from tests.support.fake_api_server import AGENT_LABELS
from tests.support.fleet import wait_bound
from tests.support.laptop import from_a_laptop

TAINT = "csi-node-agent/not-ready"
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
    assert "has a problem" in explained(agent, pod, words)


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
    explained(agent, "emptied", "is fine")
    lab.minio.s3.delete_object(Bucket=bucket, Key="inbox/only")
    assert "subPath 'inbox' of volume data" in explained(agent, "emptied", "SubPathStale")
    assert lab.exec("emptied", "ls /data", check=False).returncode


TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "list"}
# These take another driver's name, a staged volume, a file that is open during a replacement, or
# the real mount-s3.
NOT_STAGED = ("previousDriver", "s3.staged[]", "s3.daemons[].earlier[]", "s3.daemons[].io.")
NOT_STAGED += ("gate.waitingFor[]",)  # This takes a driver that is still starting.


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


def plugin(lab, *arguments, **options):
    result = from_a_laptop(lab, lab.kubeconfig, *arguments, check=False, **options)
    print("$", *arguments, f"\n{result.stdout}{result.stderr}")
    return result


def verdict(lab, subject, *words):
    def has_them():
        line = plugin(lab, "explain", subject).stdout.partition("\n")[0]
        return all(word in line for word in words)

    wait_until(has_them, f"a verdict on {subject} with {words}", interval=2)


@pytest.fixture(scope="module")
def other_drivers(lab):
    """Pods that the real scheduler and controllers keep from volumes of drivers that do not run."""
    zone = "topology.kubernetes.io/zone"
    lab.kubectl("label", "node", NODE_NAME, f"{zone}=west", "--overwrite")
    far = objects.volume("far", "disk.csi.test")
    term = {"matchExpressions": [{"key": zone, "operator": "In", "values": ["east"]}]}
    far[0]["spec"]["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
    new = objects.resource("Node", "new", spec={"taints": [{"key": TAINT, "effect": "NoSchedule"}]})
    new["metadata"]["labels"] = {"pool": "new"}
    lab.apply(*far, *objects.volume("share", "nfs.csi.test"), new)
    wait_bound(lab, "far", "share")
    lab.apply(
        objects.pod("zoned", claims={"/data": "far"}),
        objects.pod("undeclared", claims={"/data": "share"}),
        objects.pod("gated", nodeSelector={"pool": "new"}),
    )


@pytest.mark.parametrize(
    ("subject", "words"),
    [
        ("gated", ["node new", TAINT]),
        ("zoned", ["zone=east", "zone=west"]),
        ("undeclared", ["no CSIDriver object nfs.csi.test"]),
        ("pvc/keyless", ["absent"]),
        ("pod/emptied", ["is fine"]),
    ],
)
def test_the_verdict_from_a_laptop(lab, other_drivers, subject, words):
    verdict(lab, subject, *words)


def test_a_pod_with_the_agents_labels_is_not_asked(lab):
    impostor = objects.pod("impostor", nodeName=NODE_NAME)
    impostor["metadata"]["labels"] = AGENT_LABELS
    lab.apply(impostor)
    result = plugin(lab, "--exit-code", "status")
    assert (result.returncode, "Agents: 1." in result.stdout) == (3, True)


def test_the_fleets_slots_are_those_that_the_agent_counts(lab, agent):
    plugin(lab, "status", "--slots")

    def agree():
        rows = json.loads(plugin(lab, "status", "--slots", "-o", "json").stdout)["slots"]
        row, inventory = rows[0], agent.status()["inventory"]
        counts = [
            (each["pods"], {d["name"]: (d["used"], d["limit"]) for d in each["drivers"]})
            for each in (row, inventory)
        ]
        return counts[0] == counts[1]

    wait_until(agree, "the same counts", interval=2)


def test_commands_reach_the_agent_from_a_laptop(lab):
    assert "data: replaced" in plugin(lab, "replace", "pvc/data").stdout
    refused = plugin(lab, "discard", "data", "--yes")
    assert (refused.returncode, "has no such staged files" in refused.stderr) == (1, True)
    said = plugin(lab, "explain", "pvc/misspelt", "--node", NODE_NAME).stdout
    assert said.startswith("The storage of claim default/misspelt has a problem")


def test_kubectl_completes_through_the_plugin(lab):
    offered = plugin(lab, "explain", "pvc/mis", before=["__complete"]).stdout.split()
    assert offered == ["pvc/misspelt", "pvc/mistyped", ":4"]


def test_a_drain_that_a_stopped_store_holds(lab, agent, bucket):
    staged = {"writeMode": "staged"}
    lab.apply(*objects.s3_volume("results", bucket, lab.minio.endpoint, attributes=staged))
    wait_bound(lab, "results")
    script = "exec 3>/data/result; echo open; until [ -e /tmp/go ]; do sleep 0.2; done; echo 42 >&3"
    options = {"restartPolicy": "Never", "nodeName": NODE_NAME}
    lab.apply(objects.pod("job", script, claims={"/data": "results"}, **options))
    lab.wait_running("job")
    wait_until(lambda: lab.logs("job"), "the open file")
    lab.minio.process.kill()
    lab.kubectl("cordon", NODE_NAME)
    lab.exec("job", "touch /tmp/go", check=False)
    for subject in ("job", "pvc/results", f"node/{NODE_NAME}", f"--node={NODE_NAME}"):
        verdict(lab, subject, "UploadsPending", "not being uploaded")
    assert "result" in plugin(lab, "discard", "pvc/results", "--yes").stdout
    wait_until(lambda: lab.get("Pod", "job")["status"]["phase"] != "Running", "the pod's end")

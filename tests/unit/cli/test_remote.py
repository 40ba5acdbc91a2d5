"""The view from a kubeconfig, for the states and faults that one real node cannot show."""

import io
import json
import subprocess
import sys
import tarfile
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.cli import cli
from agent.cli.remote import text as as_text
from agent.cli.remote.attention import of_metrics, of_node
from agent.cli.remote.bundle import write_bundle
from agent.cli.remote.explain import explain
from agent.cli.remote.overview import overview
from agent.cli.remote.reader import Reader
from agent.cli.target import ObjectName
from agent.controller.address import address_of, annotate
from agent.kube.client import ApiError
from agent.s3.volume.storageclass import Claim

TAINT = "csi-node-agent/not-ready"
FORBIDDEN = ApiError(403, "forbidden")


class Served:
    """Answers by the end of the path. An exception is raised, and other lists are empty."""

    def __init__(self, answers):
        self.answers = answers

    def find(self, path, *_, **__):
        answer = next((a for end, a in self.answers.items() if path.endswith(end)), None)
        if isinstance(answer, Exception):
            raise answer
        return answer

    get = text = patch = find

    def items(self, path, **_):
        return iter(self.find(path) or ())


def reader(answers, progress=lambda *_: None):
    return Reader(Served(answers), "team", "system", progress)


def explain_job(answers):
    return explain(reader(answers), ObjectName("pod", "job", None)) | {"context": "c"}


def page(*lines):
    return "".join(f"csi_node_agent_{line}\n" for line in ('build_info{version="1"} 1.0', *lines))


def node(name="a", taints=(), storage=None, labels=None):
    conditions = [{"type": "StorageReady", "status": storage, "message": "No socket."}]
    return {
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]},
        "status": {"conditions": conditions if storage else []},
    }


def agent(name, state=None, **container):
    ports = [{"name": "http", "containerPort": 1}]
    status = {"name": "agent", "restartCount": 1, "state": state or {"running": {}}}
    return {
        "metadata": {"namespace": "system", "name": name},
        "spec": {"nodeName": name, "containers": [{"ports": ports, **container}]},
        "status": {"phase": "Running", "containerStatuses": [status]},
    }


ANYWHERE = {"containers": [{}], "tolerations": [{"operator": "Exists"}]}
OWN_KEY = ANYWHERE | {"containers": [{"args": ["run", "--taint-key=our/key"]}]}
POOL = ANYWHERE | {"nodeSelector": {"pool": "s3"}}
INTOLERANT = {"containers": [{}]}


@pytest.mark.parametrize(
    ("item", "template", "has_agent", "want"),
    [
        pytest.param(node(storage="True"), ANYWHERE, True, "", id="healthy"),
        pytest.param(node(taints=[TAINT]), ANYWHERE, True, "NodeStaysTainted", id="held"),
        pytest.param(node(taints=["our/key"]), OWN_KEY, True, "NodeStaysTainted", id="own-key"),
        pytest.param(
            node(taints=["ebs.csi.aws.com/agent-not-ready"]),
            *(ANYWHERE, True, "NodeStaysTainted"),
            id="a-drivers-key",
        ),
        pytest.param(node(storage="False"), ANYWHERE, True, "StorageNotReady", id="not-held"),
        pytest.param(node(), ANYWHERE, False, "AgentMissing", id="missing"),
        pytest.param(node(), ANYWHERE, None, "", id="unknown-is-not-missing"),
        pytest.param(node(), POOL, False, "", id="not-selected"),
        pytest.param(node(taints=["gpu"]), INTOLERANT, False, "", id="not-tolerated"),
        pytest.param(
            node(taints=[TAINT]), POOL, False, "NodeStaysTainted AgentMissing", id="held-for-ever"
        ),
    ],
)
def test_what_a_node_says(item, template, has_agent, want):
    assert [row.reason for row in of_node(item, [template], has_agent)] == want.split()


def test_what_an_agents_metrics_say():
    metrics = page(
        'ready{check="api"} 1.0',
        'ready{check="s3-driver"} 0.0',
        'findings{reason="Cleared"} 0.0',
        'findings{reason="PodSlotsFull"} 1.0',
        'findings{reason="UploadsPending"} 2.0',
        'findings{reason="MountDown"} 2.0',
        's3_daemon_state{daemon="1",state="down",volume="one"} 1.0',
        's3_daemon_state{daemon="2",state="down",volume="like-a-pv"} 1.0',
        's3_daemon_state{daemon="3",state="down",volume="fine"} 0.0',
        's3_daemon_state{daemon="3",state="running",volume="fine"} 1.0',
        's3_volume_failing{daemon="2",volume="(inline)"} 0.0',
        's3_daemon_versions{outdated="false",version="2"} 5.0',
        's3_daemon_versions{outdated="true",version="1"} 3.0',
        "s3_daemons_with_old_keys 4.0",
    )
    assert [(r.reason, r.message.split(": ")[-1], r.volumes) for r in of_metrics("a", metrics)] == [
        ("AgentNotReady", "s3-driver.", []),
        ("UploadsPending", "2.", []),
        ("MountDown", "2.", ["(inline)", "one"]),
        ("DaemonsOutdated", "3.", []),
        ("OldKeysNeeded", "4.", []),
    ]


def test_each_silent_node_is_a_row_and_the_rest_are_heard():
    def event(time, message):
        pod = {"kind": "Pod", "namespace": "team", "name": "job"}
        said = {"reason": "VolumeFailing", "message": message, "lastTimestamp": time.isoformat()}
        return said | {"source": {"host": "d"}, "involvedObject": pod}

    failing = 'findings{reason="VolumeFailing"} 1.0', 's3_volume_failing{daemon="1",volume="v"} 1.0'
    claimed = {"metadata": {"name": "v"}, "spec": {"claimRef": {"namespace": "team", "name": "c"}}}
    now = datetime.now(UTC)
    answers = {
        "/nodes": [node(name) for name in "abcde"],
        "/pods": [agent("a", {"waiting": {"reason": "CrashLoopBackOff"}}), *map(agent, "bcde")],
        "b:1/proxy/metrics": ApiError(0, "cannot reach the API server: timed out"),
        "c:1/proxy/metrics": "<html>",
        "d:1/proxy/metrics": page(*failing),
        "e:1/proxy/metrics": page(),
        "/events": [
            event(now - timedelta(minutes=61), "New\x1b[2J."),
            event(now - timedelta(hours=2), "Old."),
        ],
        "/persistentvolumes/v": claimed,
    }
    progress = []
    answer = overview(reader(answers, lambda *told: progress.append(told)))
    assert " ".join(as_text.overview(answer | {"context": "c"}).split()) == (
        "NODE REASON DETAILS "
        "a AgentDown Pod system/a is not running: CrashLoopBackOff. "
        "b AgentDown Pod system/b does not answer: timed out "
        "c AgentDown Pod system/c does not answer: its metrics cannot be read: the agent's "
        "version is not among them "
        "d VolumeFailing Open findings: 1. Last Event, 1h1m ago, on pod team/job: New\\x1b[2J. "
        "Volumes: v (claim team/c). "
        "Context c. Nodes: 5. Agents: 5. Nodes that need attention: 4. "
        "`kubectl csi-node-agent explain node/NAME` gives the cause and the next step."
    )
    assert progress == [(done, 5) for done in range(1, 6)]


@pytest.mark.parametrize("refused", ["/pods", "/proxy/metrics"])
def test_a_missing_right_is_one_gap_and_blames_no_node(refused):
    answers = {"/nodes": [node(n, storage="True") for n in "ab"], "/pods": [*map(agent, "ab")]}
    answer = overview(reader(answers | {refused: FORBIDDEN}))
    assert (answer["attention"], len(answer["couldNotCheck"])) == ([], 1)


NAMES = st.sampled_from(["findings", "ready", "s3_volume_failing", "s3_daemons_with_old_keys"])
PIECES = st.sampled_from([*'{}", \\=1', 'reason="VolumeFailing"', 'check="a"', " NaN", " 1.0"])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.builds(lambda name, rest: name + "".join(rest), NAMES, st.lists(PIECES))))
def test_no_page_of_one_node_fails_the_whole(lines):
    answers = {"/nodes": [node()], "/pods": [agent("a")], "/proxy/metrics": page(*lines)}
    assert overview(reader(answers))["agents"] == 1


@pytest.mark.parametrize(
    ("attributes", "options", "want"),
    [
        ({"bucketName": "b"}, [], "s3://b/"),
        ({"bucketName": "s3://b/x/"}, [], "s3://b/x/"),
        ({"bucketName": "b"}, ["region r", "--prefix=x/"], "s3://b/x/"),
        ({"bucketName": "b", "mountOptions": "read-only\nprefix x/"}, [], "s3://b/x/"),
        ({"type": "gp3"}, [], None),
    ],
)
def test_a_volumes_address(attributes, options, want):
    assert address_of({"csi": {"volumeAttributes": attributes}, "mountOptions": options}) == want


def test_a_claim_that_cannot_be_annotated_is_only_logged(caplog):
    annotate(Served({"/CLAIM": FORBIDDEN}), Claim(), "s3://b/")
    assert "could not write its address" in caplog.text


def test_a_pod_that_is_not_scheduled():
    volumes = [
        {"name": "a", "persistentVolumeClaim": {"claimName": "absent"}},
        {"name": "b", "csi": {"driver": "s3", "volumeAttributes": {"bucketName": "open"}}},
    ]
    unscheduled = {"type": "PodScheduled", "message": "0/3 nodes."}
    pod = {
        "metadata": {"namespace": "team", "name": "job", "uid": "1"},
        "spec": {"volumes": volumes},
        "status": {"phase": "Pending", "conditions": [unscheduled]},
    }
    answer = explain_job({"/pods/job": pod, "/events": FORBIDDEN})
    assert " ".join(as_text.explained(answer).split()) == (
        "The storage of pod team/job has a problem (ClaimUnusable): Claim team/absent does not "
        "exist. Next: Create it, or correct its name in the pod. "
        "Pod team/job is Pending and is not scheduled. The scheduler says: 0/3 nodes. "
        "- Claim absent: Missing - Volume: Inline, volume b, driver s3, address s3://open/ "
        "Could not check Events: HTTP 403: forbidden Context c."
    )


@pytest.mark.parametrize(
    ("limits", "bucket", "want"),
    [
        pytest.param([1, 2], "b", "is 2: it has 3 volumes of driver d. Raise s3.maxV", id="ours"),
        pytest.param([2], "", "Raise the driver's limit", id="another-driver"),
        pytest.param([2, 3], "b", None, id="a-larger-node-is-only-full"),
        pytest.param([2, None], "b", None, id="a-node-has-no-limit"),
        pytest.param([], "b", None, id="no-node-has-the-driver"),
    ],
)
def test_a_pod_with_more_volumes_than_any_node_allows(limits, bucket, want):
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in "xyz"]
    refused = {"type": "PodScheduled", "message": "2 node(s) exceed max volume count."}
    entries = [{"name": "d"} | ({"allocatable": {"count": n}} if n else {}) for n in limits]
    answers = {"/csinodes": [{"spec": {"drivers": [entry]}} for entry in entries]}
    answers["/pods/job"] = {
        "metadata": {"namespace": "team", "name": "job", "uid": "1"},
        "spec": {"volumes": volumes},
        "status": {"phase": "Pending", "conditions": [refused]},
    }
    for name in "xyz":
        csi = {"driver": "d", "volumeHandle": name, "volumeAttributes": {"bucketName": bucket}}
        answers[f"volumes/{name}"] = {"metadata": {}, "spec": {"csi": csi}}
        claim = {"spec": {"volumeName": name}, "status": {"phase": "Bound"}}
        answers[f"claims/{name}"] = claim | {"metadata": {}}
    text = " ".join(as_text.explained(explain_job(answers)).split())
    assert want in text if want else "fits on no node" not in text


def test_claims_that_wait_for_their_first_pod_still_get_the_settings_name():
    volumes = [{"name": n, "persistentVolumeClaim": {"claimName": f"new-{n}"}} for n in "xy"]
    refused = {"type": "PodScheduled", "message": "2 node(s) exceed max volume count."}
    claim = {
        "metadata": {"namespace": "team", "uid": "2"},
        "spec": {"storageClassName": "late"},
        "status": {},
    }
    ours = {"containers": [{"args": ["run", "--s3-driver-name=d"]}]}
    answers = {
        "/csinodes": [{"spec": {"drivers": [{"name": "d", "allocatable": {"count": 1}}]}}],
        "/daemonsets": [{"spec": {"template": {"spec": ours}}}],
        "/storageclasses/late": {"provisioner": "d"},
        "/new-x": claim,
        "/new-y": claim,
        "/pods/job": {
            "metadata": {"namespace": "team", "name": "job", "uid": "1"},
            "spec": {"volumes": volumes},
            "status": {"phase": "Pending", "conditions": [refused]},
        },
    }
    (obstacle,) = explain_job(answers)["obstacles"]
    assert "Raise s3.maxVolumes" in obstacle


def test_the_bundle_hides_what_people_type_and_keeps_the_rest():
    pod = agent(
        "a",
        args=["--gate=startup", "--default-https-proxy=http://me:x/y@hunter2@proxy", "u:hunter2@p"],
        env=[{"name": "ANY", "value": "hunter2"}],
    )
    pod["metadata"]["annotations"] = {"last-applied": "hunter2"}
    answers = {
        "/nodes": [node(taints=[TAINT])],
        "/pods": [pod],
        "/proxy/metrics": page(),
        "/log": "started\nvia http://me:hunter2@proxy session_token=hunter2\n",
        "/csinodes/a": FORBIDDEN,
    }
    file = io.BytesIO()
    write_bundle(reader(answers), file, ())
    with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as archive:
        texts = {m.name.split("/")[-1]: archive.extractfile(m).read().decode() for m in archive}
    assert [name for name, text in texts.items() if "hunter2" in text] == []
    assert "--gate=startup" in texts["pod.json"]
    assert "started" in texts["agent.previous.log"]
    assert json.loads(texts["bundle.json"])["couldNotCheck"] == ["csinode a: HTTP 403: forbidden"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("status -A", 2, "there is no such file"),
        ("status -A -o line", 2, "is for one node"),
        ("explain --context=x", 2, "name a pod"),
        ("explain --context=x a/b/c", 1, "is not a pod"),
        ("bundle", 2, "there is no such file"),
    ],
)
def test_bad_usage_names_the_cure(tmp_path, arguments, code, words):
    result = CliRunner().invoke(cli, arguments, env={"KUBECONFIG": f"{tmp_path}/none"})
    assert (result.exit_code, words in result.output) == (code, True), result.output


def test_a_named_socket_wins_over_the_kubeconfig_of_run(tmp_path):
    (tmp_path / "config").touch()
    env = {"CSI_NODE_AGENT_KUBECONFIG": f"{tmp_path}/config"}
    result = CliRunner().invoke(cli, f"explain a/b --control-socket={tmp_path}/none", env=env)
    assert f"no agent answers at {tmp_path}/none" in result.output


def test_asking_the_socket_does_not_load_the_kubernetes_client():
    script = "import sys, agent.cli.explain; print('kubernetes' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"

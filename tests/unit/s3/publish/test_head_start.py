"""The publish that the agent expects for a new pod."""

import threading
import time
from types import SimpleNamespace

import pytest

from agent.kube.client import ApiError
from agent.kube.trim import trim_pod
from agent.s3.publish.head_start import HeadStart, expected_request
from hack.lab.waiting import wait_until


def expected(csi=(), claim=(), bound_to="team", **pod_spec):
    entry = {"name": "v", "persistentVolumeClaim": {"claimName": "data", **dict(claim)}}
    pod = trim_pod({"metadata": {"namespace": "team"}, "spec": {"volumes": [entry], **pod_spec}})
    source = {"driver": "ours", "volumeHandle": "h", "volumeAttributes": {"bucketName": "b"}}
    spec = {
        "accessModes": ["ReadWriteMany"],
        "mountOptions": ["allow-delete"],
        "claimRef": {"namespace": bound_to, "name": "data"},
        "csi": source | dict(csi),
    }
    return expected_request(pod, entry, {"metadata": {"name": "pv"}, "spec": spec}, "ours")


def test_it_has_the_pods_group_and_read_only_flag():
    request = expected(claim={"readOnly": True}, securityContext={"fsGroup": 0})
    assert (request.name, request.volume_id, request.mount_flags) == ("pv", "h", ("allow-delete",))
    assert (request.read_only, request.fs_group) == (True, "0")
    assert (expected().read_only, expected().fs_group) == (False, "")


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"csi": {"driver": "theirs"}}, id="another-driver"),
        pytest.param({"csi": {"nodePublishSecretRef": {"name": "keys"}}}, id="a-secret"),
        pytest.param({"bound_to": "other"}, id="a-pv-that-is-bound-to-another-claim"),
    ],
)
def test_none_is_expected_for(changes):
    assert expected(**changes) is None


def head_start(get):
    """A head start that has listed no pods, a way to add new ones, and what it starts."""
    pods, started, synced = [], [], threading.Event()
    synced.set()
    watch = SimpleNamespace(synced=synced, items=lambda: pods)
    cluster = SimpleNamespace(pods=watch, api=SimpleNamespace(find=get))
    made = HeadStart(cluster, "ours", lambda request, pod: started.append((request.name, str(pod))))
    made._step()

    def add(name):
        volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": name}}]
        about = {"namespace": "team", "name": name, "uid": name}
        pods.append(
            trim_pod(
                {"metadata": about, "spec": {"volumes": volumes}, "status": {"phase": "Pending"}}
            )
        )

    return made, add, started


def test_a_new_pods_daemon_is_started():
    source = {"driver": "ours", "volumeHandle": "h", "volumeAttributes": {"bucketName": "b"}}
    spec = {"accessModes": ["ReadWriteMany"], "claimRef": {"namespace": "team", "name": "app"}}
    claim = {
        "metadata": {"name": "app"},
        "spec": {"volumeName": "pv"},
        "status": {"phase": "Bound"},
    }
    pv = {"metadata": {"name": "pv"}, "spec": spec | {"csi": source}}
    made, add, started = head_start(lambda path, **_: claim if "claims" in path else pv)
    add("app")
    made._step()
    wait_until(lambda: started == [("pv", "team/app")])


def test_an_api_server_that_hangs_never_fails_the_liveness_check(monkeypatch):
    asked, clock, problems = [], [time.monotonic()], []
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def hang(path, **_):
        asked.append(path)
        clock[0] += 1000
        problems.append(made.loop.problem())
        made.loop.stop()
        raise ApiError(0, "timed out")

    made, add, _ = head_start(hang)
    for number in range(20):
        add(f"app-{number}")
    made.loop._run()
    assert (len(asked), problems) == (1, [None])

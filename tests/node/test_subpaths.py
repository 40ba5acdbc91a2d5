"""Which subPath binds the agent unmounts for kubelet, with real mounts and containers."""

import json
import os
import signal
import threading
from types import SimpleNamespace

import pytest

from agent.diagnosis import subpaths
from agent.diagnosis.inspector import Inspector, Subject
from agent.helpers.probes import MountProber
from agent.kube.trim import trim_pod
from agent.kube.volumes import VolumeId
from agent.linux.disks import Disks
from agent.linux.holders import Subtree
from hack.lab.bare_node import DRIVER, is_running, until

RUNNING = {"running": {}}
REFUSED = {"waiting": {"reason": "CreateContainerConfigError"}}
BACKING_OFF = {"waiting": {"reason": "CrashLoopBackOff"}}


@pytest.fixture
def pod(node, minio, monkeypatch):
    monkeypatch.setattr(subpaths, "_KUBELETS_TURN", 0)
    monkeypatch.setattr(subpaths, "_PROBE_SECONDS", 60)
    pod = node.start().pod()
    minio.put(pod.bucket, "folder/file", "text")
    record = {"driverName": DRIVER, "volumeHandle": pod.request.volume_id}
    pod.target.with_name("vol_data.json").write_text(json.dumps(record))
    return pod.publish()


def bound_after_a_look(pod, phase, *, synced=True, driver=DRIVER, **states):
    """The containers that keep a bind, given the API server's word. With no phase it has no pod."""
    statuses = [{"name": name, "state": state} for name, state in states.items()]
    item = {
        "metadata": {"namespace": "default", "name": pod.name, "uid": pod.uid},
        "spec": {},
        "status": {"phase": phase, "containerStatuses": statuses},
    }
    pods = SimpleNamespace(items=lambda: [trim_pod(item)] * bool(phase), synced=threading.Event())
    if synced:
        pods.synced.set()
    subpaths.SubPaths(pods, pod.node.kubelet, driver, lambda: [pod.uid], MountProber(list))._step()
    return [m.path.split("/")[-2] for m in pod.node.mounts() if "/volume-subpaths/" in m.path]


def test_binds_go_once_the_pod_has_ended_and_has_no_process(pod):
    pod.container({"source": pod.subpath("folder")})
    pod.subpath("folder/file", "other")
    both = ["app", "other"]
    assert bound_after_a_look(pod, "Failed") == bound_after_a_look(pod, None) == both
    pod.stop_containers()
    assert bound_after_a_look(pod, "Pending") == both
    assert bound_after_a_look(pod, None, synced=False) == both
    assert bound_after_a_look(pod, "Failed", driver="another") == both
    assert bound_after_a_look(pod, "Failed") == []
    pod.subpath("folder")
    assert bound_after_a_look(pod, None) == []


def test_a_refused_container_loses_only_a_bind_that_fails_and_that_it_does_not_run_on(pod):
    app = pod.container({"source": pod.subpath("folder")})
    pod.container({"source": pod.subpath("folder", "sidecar")})
    pod.subpath("folder/file", "idle")
    states, every = {"sidecar": RUNNING, "idle": BACKING_OFF}, ["app", "sidecar", "idle"]
    assert bound_after_a_look(pod, "Running", **states | {"idle": REFUSED}) == every

    daemon = pod.daemon["pid"]
    pod.node.stop()
    os.kill(daemon, signal.SIGKILL)
    until(lambda: not is_running(daemon))
    assert bound_after_a_look(pod, "Running", app=REFUSED, **states) == every
    app.stop()
    assert bound_after_a_look(pod, "Running", app=REFUSED, **states) == ["sidecar", "idle"]


def test_the_drivers_own_mounts_and_relays_are_not_named_as_holders(pod):
    def holders(**options):
        mounted = frozenset({Subtree(pod.target.stat().st_dev)})
        subjects = {"": Subject(VolumeId(DRIVER, "handle-data"), mounted=mounted)}
        return set(Inspector(Disks(), enabled=True, **options).inspect(subjects)[""].holders)

    with open(pod.container().root / "data/folder/file"):
        pod.kill_daemon()
        [relay] = until(lambda: pod.daemon["earlier"], "a relay")
        assert relay["pid"] in {holder.pid for holder in holders()}
        assert {holder.path for holder in holders(own_driver=DRIVER)} == {str(pod.target), "/data"}

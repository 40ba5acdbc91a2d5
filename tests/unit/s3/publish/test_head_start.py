"""The publish that the agent expects for a new pod."""

import pytest

from agent.kube.trim import trim_pod
from agent.s3.publish.head_start import expected_request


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

import pytest

from agent.kube.trim import trim_pod
from agent.s3.holds.decision import Ending, may_end, may_succeed
from agent.s3.recovery.unstored import Outcome

LOST, BUSY, UPLOADING = Outcome.LOST, Outcome.BUSY, Outcome.UPLOADING


@pytest.mark.parametrize(
    ("ending", "want"),
    [
        pytest.param(Ending(Outcome.STORED, 0, None, True, True), True, id="stored-ends-at-once"),
        pytest.param(Ending(LOST, 1e6, None, True, False), False, id="a-loss-holds-for-ever"),
        pytest.param(Ending(LOST, 0, None, False, True), True, id="a-failed-pod-is-not-held"),
        pytest.param(Ending(LOST, 9, 1, True, True), False, id="a-job-sees-the-deletion-first"),
        pytest.param(Ending(LOST, 9, 6, True, True), True, id="deleting-lets-it-go"),
        pytest.param(Ending(UPLOADING, 1e6, None, True, False), False, id="an-upload-is-awaited"),
        pytest.param(Ending(UPLOADING, 9, 9, False, True), False, id="a-drain-awaits-it-too"),
        pytest.param(Ending(UPLOADING, 99, 99, True, True), True, id="but-not-for-ever"),
        pytest.param(Ending(BUSY, 1e6, None, True, True), False, id="its-own-requests-hold-it"),
        pytest.param(Ending(BUSY, 99, None, True, False), True, id="a-neighbours-do-not-for-ever"),
    ],
)
def test_may_end(ending, want):
    assert may_end(ending) is want


@pytest.mark.parametrize(
    ("policy", "codes", "want"),
    [
        ("Never", {}, True),
        ("OnFailure", {"sidecar": 143}, True),
        pytest.param("OnFailure", {"main": 1}, True, id="its-next-run-may-have-ended-already"),
        ("Never", {"main": 1}, False),
        ("Never", {"init": 1}, False),
        ("Always", {}, False),
    ],
)
def test_only_a_pod_whose_own_containers_worked_may_succeed(policy, codes, want):
    def ended(*names):
        return [{"name": n, "state": {"terminated": {"exitCode": codes.get(n, 0)}}} for n in names]

    first = [{"name": "init"}, {"name": "sidecar", "restartPolicy": "Always"}]
    status = {"containerStatuses": ended("main"), "initContainerStatuses": ended("init", "sidecar")}
    spec = {"restartPolicy": policy, "initContainers": first}
    assert may_succeed(trim_pod({"metadata": {}, "spec": spec, "status": status})) is want

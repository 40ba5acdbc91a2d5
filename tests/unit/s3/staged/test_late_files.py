"""What the cluster is told of late files, and that only the agent's own marks are taken back."""

import itertools

import pytest

from agent.cli.remote.attention import Row
from agent.cli.remote.late_files import with_late_files
from agent.kube.claims import bound_claim
from agent.kube.leases import Lease, Leases, Purpose
from agent.s3.staged.autoscalers import KEYS, SET_BY_AGENT, wanted_annotations
from agent.s3.staged.late_files import LateFiles, late_folders
from agent.s3.uninstall import withdraw_from_cluster
from tests.support.fake_leases import PV, LeaseApi, join, recorder


def folder(seconds, problem="", files=1, inline=False):
    about = {"volume": "data", "folder": "f", "inline": inline, "files": files}
    return about | {"waitSeconds": seconds, "problem": problem}


@pytest.mark.parametrize(
    ("described", "already", "leaving", "is_late"),
    [
        pytest.param(folder(60), [], False, False, id="a-large-upload"),
        pytest.param(folder(5, "503"), [], False, False, id="one-failure"),
        pytest.param(folder(11, "403"), [], False, True, id="failing"),
        pytest.param(folder(12), ["data"], False, True, id="between-two-attempts"),
        pytest.param(folder(1), ["data"], False, False, id="caught-up"),
        pytest.param(folder(121), [], False, True, id="a-silent-store"),
        pytest.param(folder(4), [], True, True, id="the-node-is-drained"),
        pytest.param(folder(0), [], True, False, id="only-open-files"),
    ],
)
def test_which_files_are_late(described, already, leaving, is_late):
    assert bool(late_folders([described], already, leaving=leaving)) is is_late


@pytest.mark.parametrize("values", list(itertools.product([None, "true", "false"], repeat=2)))
def test_an_operators_annotations_stay_as_they_were(values):
    before = {"other": "x"} | {key: value for key, value in zip(KEYS, values, strict=True) if value}
    protected = wanted_annotations(before, protect=True)
    assert [protected[key] for key in KEYS] == [value or "true" for value in values]
    assert wanted_annotations(protected, protect=True) == protected
    assert wanted_annotations(protected, protect=False) == before


@pytest.mark.parametrize("protect", [True, False])
def test_a_value_that_an_operator_has_changed_is_theirs(protect):
    changed = wanted_annotations({}, protect=True) | {KEYS[0]: "false"}
    after = wanted_annotations(changed, protect=protect)
    assert after[KEYS[0]] == "false"
    assert KEYS[0] not in after.get(SET_BY_AGENT, "")


class Agent:
    def __init__(self):
        self.api, self.folders, self.said = LeaseApi(), [folder(11, "403")], []
        self.cluster, self.mounted = join(self.api, "a"), set()
        self.restart()

    def restart(self):
        events = recorder(self.said)
        late = LateFiles(
            self.cluster,
            lambda: self.folders,
            lambda _: self.mounted,
            lambda _: False,
            events,
            lambda: True,
        )
        self.tend = late._step

    def marks(self):
        return self.api.holders(), sorted(
            self.cluster.node.one()["metadata"].get("annotations", ())
        )


MARKED = (["a"], sorted([*KEYS, SET_BY_AGENT]))


def test_late_files_are_told_once_and_the_next_agent_takes_that_back():
    agent = Agent()
    agent.tend()
    agent.api.requests.clear()
    agent.tend()
    assert (agent.marks(), agent.api.requests) == (MARKED, [])
    agent.folders = []
    agent.restart()
    assert agent.tend() > 600
    assert (agent.marks(), agent.said) == (([], []), ["UploadsPending", "UploadsCaughtUp"])


def test_a_lease_whose_creation_got_no_answer_is_taken_back():
    agent = Agent()
    agent.api.unanswered = late = []
    agent.tend()
    agent.api.unanswered, agent.folders = None, []
    for effect in late:
        effect()
    assert agent.marks() == MARKED
    agent.tend()
    assert agent.marks() == ([], [])


def test_the_claim_that_is_told_is_the_one_whose_pods_use_a_shared_folder():
    agent = Agent()
    agent.folders, agent.mounted = [folder(11, "403") | {"volume": "the-first"}], {"data"}
    agent.tend()
    assert (agent.marks(), agent.said) == (MARKED, ["UploadsPending"])


def test_an_inline_volume_keeps_the_node_and_names_no_claim():
    agent = Agent()
    agent.folders = [folder(11, "403", inline=True)]
    agent.tend()
    assert (agent.marks(), agent.said) == (([], MARKED[1]), [])


def test_uninstalling_removes_the_marks_but_not_the_news_of_an_earlier_nodes_loss():
    agent = Agent()
    agent.tend()
    leases, claim = Leases(agent.api), bound_claim(agent.api.objects[PV])
    leases.create(Lease(Purpose.EXCLUSIVE, claim, "a", agent.cluster.node.one()["metadata"]["uid"]))
    loss = leases.create(Lease(Purpose.LATE_FILES, claim, "a", "an-earlier-node"))
    withdraw_from_cluster(agent.cluster)
    assert agent.marks() == (["a"], [])
    assert list(leases.all(Purpose.LATE_FILES)) == [loss]


@pytest.mark.parametrize(
    ("rows", "uids", "reason"),
    [
        pytest.param([], {}, "UploadsLost", id="gone"),
        pytest.param([], {"a": "later"}, "UploadsLost", id="made-again"),
        pytest.param([], {"a": "uid"}, "UploadsPending", id="its-agent-is-silent"),
        pytest.param([Row("a", "UploadsPending", "")], {"a": "uid"}, "UploadsPending", id="once"),
    ],
)
def test_status_names_the_volume(rows, uids, reason):
    lease = Lease(Purpose.LATE_FILES, bound_claim(LeaseApi().objects[PV]), "a", "uid")
    [row] = with_late_files(rows, [lease], uids)
    assert (row.node, row.reason, row.volumes) == ("a", reason, ["data"])

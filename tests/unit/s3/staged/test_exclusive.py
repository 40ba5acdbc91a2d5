"""A staged ReadWriteOnce claim is on one node, whatever restarts, dies or goes unanswered."""

import random
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from agent.csi.plugin import CsiError
from agent.kube.claims import BoundClaim
from agent.kube.client import ApiError
from agent.kube.leases import Lease, Purpose
from agent.report.findings import Findings
from agent.s3.model import AccessMode, VolumeRequest
from agent.s3.staged.exclusive import ExclusiveClaims
from agent.s3.staged.folder import StagingFolder
from agent.s3.staged.receipts import Receipts
from agent.s3.staged.succession import OUT_OF_SERVICE, why_forfeited
from tests.support.fake_leases import PV, LeaseApi, join, recorder

ONCE = VolumeRequest("handle", "data", {}, {}, (), AccessMode.SINGLE_NODE_MULTI_WRITER, False, "")


class Node:
    """A node's agent, with a daemon and a staging folder that are only flags."""

    def __init__(self, api, name, disk):
        self.api, self.name, self.disk, self.cluster = api, name, disk, join(api, name)
        self.folder = disk / "staged/folder"
        self.folder.mkdir(parents=True)
        self.daemon, self.mounted, self.said = False, set(), []
        self.restart()

    def restart(self):
        events, receipts = recorder(self.said), Receipts(self.disk / "receipts")
        self.findings = Findings(events)
        self.claims = ExclusiveClaims(
            self.folder.parent, receipts, self.cluster, self, self.findings, events, lambda: True
        )

    def reboot(self):
        self.daemon, self.mounted = False, set()
        self.restart()

    def has_daemon(self, _):
        return self.daemon

    def mounted_volumes(self, _):
        return self.mounted

    def retire(self, _):
        self.daemon = bool(self.mounted)

    def tend(self):
        return self.claims._step()

    def mount(self, request=ONCE):
        """Returns why not, or nothing."""
        try:
            with self.claims.reserved(request, str(self.folder)):
                self.daemon, self.mounted = True, {*self.mounted, request.name}
        except CsiError as error:
            return str(error)
        return ""

    def set_pending(self, is_pending):
        file = self.folder / "pending"
        file.touch() if is_pending else file.unlink(missing_ok=True)

    def set_pod(self, phase):
        pod = self.api.objects[f"/api/v1/namespaces/team/pods/on-{self.name}"] = {
            "metadata": {"namespace": "team", "name": f"on-{self.name}"},
            "spec": {
                "nodeName": self.name,
                "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}],
            },
            "status": {"phase": phase},
        }
        self.cluster.pods.objects = [pod]

    def leave(self):
        self.set_pod("Succeeded")
        self.mounted = set()


@pytest.fixture(autouse=True)
def flags_for_folders(monkeypatch):
    monkeypatch.setattr(StagingFolder, "is_empty", lambda f: not (f.path / "pending").exists())
    monkeypatch.setattr(StagingFolder, "about", lambda _: SimpleNamespace(request=ONCE))


@pytest.fixture
def api():
    return LeaseApi()


@pytest.fixture
def a(api, tmp_path):
    return Node(api, "a", tmp_path / "a")


@pytest.fixture
def b(api, tmp_path):
    return Node(api, "b", tmp_path / "b")


def test_a_node_keeps_the_claim_until_its_pod_its_mount_and_its_files_have_gone(a, b):
    a.set_pod("Running")
    assert a.mount() == ""
    assert "node a has it for pod on-a" in b.mount()
    a.reboot()
    a.tend()
    assert "Recreate" in b.mount()
    assert a.mount() == ""
    a.set_pod("Succeeded")
    a.tend()
    assert "with no pod left" in b.mount()
    a.set_pending(True)
    a.reboot()
    a.tend()
    assert "once that node's files are in the bucket" in b.mount()
    a.daemon = True
    a.set_pending(False)
    a.tend()
    assert not a.daemon
    assert b.mount() == ""


def test_an_agent_that_exits_first_gives_up_the_claim_of_its_last_pod(api, a):
    a.set_pod("Running")
    a.mount()
    a.claims.loop.start()
    a.claims.loop.run_once_more(patience=60)
    a.leave()
    a.claims.loop.run_once_more(patience=60)
    a.claims.loop.stop()
    assert api.holders() == []


def test_a_held_claim_costs_no_requests(api, a):
    a.set_pod("Running")
    a.mount()
    a.tend()
    api.requests.clear()
    assert a.tend() > 600
    assert api.requests == []


@pytest.mark.parametrize(
    ("request_", "staged_in"),
    [
        pytest.param(ONCE, "", id="direct"),
        pytest.param(
            replace(ONCE, access_mode=AccessMode.MULTI_NODE_MULTI_WRITER), "/f", id="many"
        ),
        pytest.param(replace(ONCE, volume_id=f"csi-{'0' * 64}"), "/f", id="inline"),
    ],
)
def test_other_volumes_mount_with_no_request(api, a, request_, staged_in):
    with a.claims.reserved(request_, staged_in):
        assert api.requests == []


@pytest.mark.parametrize(
    ("second_mode", "read_only", "holders"),
    [("ReadWriteMany", False, []), ("ReadOnlyMany", True, []), ("ReadOnlyMany", False, ["a"])],
)
def test_a_pvs_further_access_modes_count(api, a, second_mode, read_only, holders):
    api.objects[PV]["spec"]["accessModes"].append(second_mode)
    assert a.mount(replace(ONCE, read_only=read_only)) == ""
    assert api.holders() == holders


def test_in_an_outage_nothing_new_is_mounted_and_the_release_follows_it(api, a, b):
    a.mount()
    api.broken = ""
    assert "cannot make sure that no other node has the volume" in b.mount()
    a.leave()
    assert a.tend() < 60
    api.broken = None
    a.tend()
    assert b.mount() == ""


def test_a_deletion_that_arrives_late_spares_the_next_mounts_lease(api, a):
    a.mount()
    a.leave()
    api.unanswered = late = []
    a.tend()
    api.unanswered = None
    a.restart()
    assert a.mount() == ""
    with pytest.raises(ApiError, match="precondition"):
        late[0]()
    a.tend()
    assert api.holders() == ["a"]


def test_a_lease_whose_creation_got_no_answer_is_given_up(api, a):
    a.tend()
    api.unanswered = late = []
    assert a.mount()
    api.unanswered = None
    late[0]()
    a.tend()
    assert api.holders() == []


def test_a_node_whose_disk_was_wiped_gives_up_its_leases(api, a, tmp_path):
    a.mount()
    a.disk = tmp_path
    a.reboot()
    a.tend()
    assert api.holders() == []


def test_mounts_from_before_the_upgrade_get_the_lease_and_a_second_node_is_reported(api, a, b):
    for node in (a, b):
        node.daemon, node.mounted = True, {"data"}
        node.tend()
    assert (api.holders(), a.said, b.said) == (["a"], [], ["ClaimShared"])
    assert b.daemon
    a.leave()
    a.tend()
    b.restart()
    b.tend()
    assert (api.holders(), b.findings.all()) == (["b"], [])


def test_a_node_that_returns_does_not_upload_old_files_over_its_successors(api, a, b):
    a.mount()
    a.set_pending(True)
    node = a.cluster.node.one()
    node["spec"]["taints"] = [{"key": OUT_OF_SERVICE}]
    node["status"]["conditions"][0]["status"] = "Unknown"
    assert (b.mount(), b.said) == ("", ["ClaimForfeited"])
    b.leave()
    b.tend()
    a.reboot()
    a.tend()
    assert "could replace newer ones" in a.mount()
    assert api.holders() == []
    a.set_pending(False)
    assert a.mount() == ""


def test_another_pvs_later_files_in_the_same_folder_do_not_keep_the_claim(api, a, monkeypatch):
    a.mount()
    a.mounted, pending = {"other"}, SimpleNamespace(holding_up=1)
    a.set_pending(True)
    monkeypatch.setattr(StagingFolder, "pending", lambda *_: pending)
    a.tend()
    assert api.holders() == ["a"]
    pending.holding_up = 0
    a.tend()
    assert api.holders() == []


def test_a_folder_that_only_another_pv_still_uses_does_not_share_the_claim(a, b):
    b.mount()
    a.daemon, a.mounted = True, {"other"}
    a.tend()
    assert a.said == []


@pytest.mark.parametrize("seed", range(20))
def test_no_order_of_faults_puts_the_claim_on_two_nodes_or_on_none_for_good(api, a, b, seed):
    chance, late = random.Random(seed), []
    for _ in range(150):
        node = chance.choice((a, b))
        api.broken = chance.choice((None, None, None, "", "GET", "LIST"))
        api.unanswered = late if chance.random() < 0.2 else None
        chance.choice((node.mount, node.leave, node.tend, node.tend, node.restart, node.reboot))()
        if node.daemon:
            node.set_pending(bool(node.mounted) and chance.random() < 0.5)
        if late and chance.random() < 0.3:
            with suppress(ApiError):
                late.pop(chance.randrange(len(late)))()
        using = [n.name for n in (a, b) if n.mounted or (n.folder / "pending").exists()]
        assert using in ([], api.holders())
    api.broken = api.unanswered = None
    for node in (a, b):
        node.leave()
        node.set_pending(False)
        node.restart()
        node.tend()
    assert api.holders() == []


def holder(ready="True", since=0, taints=(), uid="uid"):
    stamp = f"{datetime.fromtimestamp(1000 - since, UTC):%Y-%m-%dT%H:%M:%SZ}"
    return {
        "metadata": {"uid": uid},
        "spec": {"taints": [{"key": key} for key in taints]},
        "status": {"conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": stamp}]},
    }


@pytest.mark.parametrize(
    ("node", "users", "gives_way"),
    [
        pytest.param(None, ["pod"], True, id="its-node-has-gone"),
        pytest.param(holder(uid="later"), [], True, id="another-node-has-its-name"),
        pytest.param(holder(since=900), [], False, id="a-ready-node-may-be-uploading"),
        pytest.param(holder(taints=[OUT_OF_SERVICE]), ["pod"], False, id="tainted-but-alive"),
        pytest.param(holder("Unknown", 0, [OUT_OF_SERVICE]), ["pod"], True, id="out-of-service"),
        pytest.param(holder("Unknown", 900), ["pod"], False, id="its-pod-may-still-run"),
        pytest.param(holder("Unknown", 360), [], False, id="it-may-be-rebooting"),
        pytest.param(holder("False", 361), [], True, id="long-dead-with-no-pod"),
    ],
)
def test_when_a_holder_gives_way(node, users, gives_way):
    lease = Lease(Purpose.EXCLUSIVE, BoundClaim("team", "data", "c", "data", "v"), "a", "uid")
    assert bool(why_forfeited(lease, node, users, now=1000)) is gives_way


def test_a_receipt_is_read_as_it_was_first_stored(tmp_path):
    name = "csi-node-agent.exclusive.3a6eb0790f39ac87c94f3856"
    (tmp_path / name).write_text(
        f"""{{"folders": ["f"], "lease": {{"metadata": {{"namespace": "team", "name": "{name}",
        "uid": "u", "labels": {{"csi-node-agent/lease": "exclusive"}},
        "annotations": {{"csi-node-agent/claim": "shop", "csi-node-agent/claim-uid": "c",
        "csi-node-agent/node-uid": "n"}}, "ownerReferences": [{{"name": "data", "uid": "v"}}]}},
        "spec": {{"holderIdentity": "a", "acquireTime": "then"}}}}}}"""
    )
    [receipt] = Receipts(tmp_path).all()
    claim = BoundClaim("team", "shop", "c", "data", "v")
    assert receipt.lease == Lease(Purpose.EXCLUSIVE, claim, "a", "n", "then", "u")
    assert receipt.folders == {"f"}

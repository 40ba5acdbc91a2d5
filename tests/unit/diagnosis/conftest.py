"""A monitor on a fake cluster and a fake host, with a clock that the test turns."""

import json
import time
from contextlib import contextmanager

import pytest

from agent.diagnosis.attachments import Attachments
from agent.diagnosis.inspector import Inspection
from agent.diagnosis.inventory import local
from agent.diagnosis.inventory.tracker import Tracker
from agent.diagnosis.monitor import Monitor
from agent.diagnosis.notes import Notes
from agent.diagnosis.observer import Observer
from agent.diagnosis.repair import Repairer
from agent.linux.disks import BlockDevice
from agent.linux.mountinfo import Mount
from agent.linux.processes import boot_id
from agent.report.findings import Findings
from tests.support.fake_cluster import DRIVER, NODE, FakeCluster, volume_id


class Rig:
    """Also plays the Events sink, the inspector and the host's disks."""

    def __init__(self, kubelet_dir):
        self.kubelet_dir = kubelet_dir
        self.cluster = FakeCluster()
        self.cluster.node.one()["status"]["nodeInfo"] = {"bootID": boot_id()}
        self.api = self.cluster.api
        self.clock = 1000.0
        self.events, self.mounts = [], []
        self.verdict = Inspection(disks=(BlockDevice("vdb", frozenset(), (("vdb", 1),)),))
        self.claimed_at = []

    def start(self, repair="off"):
        cluster = self.cluster
        attachments = Attachments(self.api, NODE, Notes(self.kubelet_dir), first_reread=15)
        self.findings = Findings(self)
        self.monitor = Monitor(
            cluster,
            self.findings,
            Tracker(cluster, self.kubelet_dir, spread=30),
            Observer(attachments, self, lambda *_: None, patience=120, repair=repair),
            attachments,
            self,
            Repairer(cluster, self, self, self, self.kubelet_dir, mode=repair, grace=600),
            patience=120,
            own_driver=None,
            more_findings=lambda _: (),
        )

    def run(self, seconds):
        end = self.clock + seconds
        while self.clock < end:
            self.clock += self.monitor.step()

    def reasons(self):
        return sorted(finding.reason for finding in self.findings.all())

    def asked(self, verb):
        return [path for made, path in self.api.requests if made == verb]

    def mount(self, pv, pod=None):
        folder = self.kubelet_dir / f"plugins/kubernetes.io/csi/{DRIVER}/{pv}"
        if pod:
            folder = self.kubelet_dir / f"pods/uid-{pod}/volumes/kubernetes.io~csi/{pv}"
        folder.mkdir(parents=True)
        record = {"driverName": DRIVER, "volumeHandle": volume_id(pv).handle}
        (folder / "vol_data.json").write_text(json.dumps(record))
        path = f"{folder}/{'mount' if pod else 'globalmount'}"
        self.mounts.append(Mount(1, 0, 7, "/", False, path, False, True, False, "ext4", "", ""))
        return folder

    def normal(self, reason, message, pod=None):
        self.events.append((reason, message))

    warning = normal

    def problem(self):
        return None

    def inspect(self, subjects):
        return dict.fromkeys(subjects, self.verdict)

    @contextmanager
    def claim(self, disk):
        start = len(self.api.requests)
        yield
        self.claimed_at = self.api.requests[start:]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    monkeypatch.setattr(time, "monotonic", lambda: rig.clock)
    monkeypatch.setattr(local, "read_mountinfo", lambda: rig.mounts)
    return rig

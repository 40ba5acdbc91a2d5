"""Joining a pod to a daemon that runs."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest

from agent.helpers.stagedfs import PENDING_MARK
from agent.s3.publish import joining
from agent.s3.publish.joining import Joiner
from agent.s3.staged import mode
from agent.s3.staged.folder import StagingFolder
from agent.s3.staged.mode import StagedMode
from agent.s3.stored import Target
from tests.support.fake_daemons import new_daemon, start


def join(daemon):
    joiner = Joiner(Mock(find=lambda *_: daemon), Mock(), Mock(), Mock(), MagicMock(), Mock())
    return joiner.join(
        MagicMock(**{"volume.staging_bytes": 0}), "target", Target("uid", None, False), None
    )


@pytest.fixture
def daemon(tmp_path):
    daemon = new_daemon(tmp_path / "daemon")
    start(daemon)
    daemon.mode = StagedMode(Mock(staged_in=str(tmp_path)))
    daemon.mode.folder = Mock(has_target=lambda _: False)
    return daemon


def test_a_slow_disk_under_a_staging_folder_does_not_hold_up_the_supervisor(daemon):
    with ThreadPoolExecutor() as supervisor:
        folder = daemon.mode.folder
        folder.add_target = lambda *_: supervisor.submit(daemon.set_responsive, True).result(2)
        with join(daemon):
            assert list(daemon.record.targets) == ["target"]


def test_a_failed_mount_leaves_no_pod_in_the_staging_folder(daemon):
    with pytest.raises(PermissionError), join(daemon):
        raise PermissionError
    daemon.mode.folder.remove_target.assert_called_once_with("target")


def test_a_pod_that_only_lends_its_identity_leaves_no_terms(tmp_path, monkeypatch):
    folder = StagingFolder(tmp_path)
    (folder.work / PENDING_MARK).mkdir(parents=True)
    monkeypatch.setattr(joining, "staging_of", lambda _: {"size": 1})
    monkeypatch.setattr(StagingFolder, "_send_terms", Mock())
    monkeypatch.setattr(mode, "aliases_of", lambda *_: [])
    pool = Mock(find=lambda *_: MagicMock(mode=StagedMode(Mock(staged_in=str(tmp_path)))))
    planner = Mock(staged_in=lambda _: str(tmp_path))
    plan = Mock(request=SimpleNamespace(name="pv", volume_id="handle"))
    joiner = Joiner(pool, Mock(), planner, Mock(), MagicMock(), Mock())
    joiner.lend_identity(plan, "target", Target("uid", None, False))
    assert list((tmp_path / "terms").iterdir()) == []

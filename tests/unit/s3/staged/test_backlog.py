from unittest.mock import Mock

from agent.s3.staged.backlog import Backlog
from agent.s3.staged.folder import Pending, StagingFolder


class _BeforeARelease(StagingFolder):
    """Its daemon takes the release of a pod's last file only when it is asked."""

    def pending(self, before=0, pod_uid=""):
        return Pending(files=1, holding_up=1)


def test_an_empty_folder_lets_a_pod_go_only_once_a_running_daemon_agrees(tmp_path):
    backlog = Backlog(tmp_path, Mock(), Mock(), Mock(), Mock(), lambda: True)
    assert not backlog.has_stored(_BeforeARelease(tmp_path), "target", "pod")
    assert backlog.has_stored(StagingFolder(tmp_path), "target", "pod")

"""The daemons of staging folders: one is started for files whose pod has gone, and then removed."""

from agent.csi.plugin import CsiError
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.planning import Planner
from agent.s3.daemons.pool import Pool
from agent.s3.layout import parse_target
from agent.s3.model import IdentityUnavailable, VolumeError, VolumeRequest
from agent.s3.publish.joining import Joiner
from agent.s3.staged.folder import StagingFolder


class FolderDaemons:
    """Finds the daemon that serves a staging folder."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def has_daemon(self, folder: StagingFolder) -> bool:
        return self._daemon_of(folder) is not None

    def mounted_volumes(self, folder: StagingFolder) -> set[str]:
        """The PVs that pods have mounted from the folder's daemon."""
        if not (daemon := self._daemon_of(folder)):
            return set()
        record = daemon.record
        return {found[1] if found else record.volume for found in map(parse_target, record.targets)}

    def retire(self, folder: StagingFolder) -> None:
        """Stop the folder's daemon, without lingering, if it has no pod and no pending file."""
        if daemon := self._daemon_of(folder):
            self._pool.ask_to_retire(daemon, at_once=True)

    def _daemon_of(self, folder: StagingFolder) -> Daemon | None:
        return next((each for each in self._pool.active() if each.mode.folder == folder), None)


class Uploaders(FolderDaemons):
    def __init__(self, pool: Pool, planner: Planner, joiner: Joiner) -> None:
        super().__init__(pool)
        self._planner = planner
        self._joiner = joiner

    def resume(self, folder: StagingFolder, request: VolumeRequest) -> str:
        """Start a daemon with no pod. Returns why that failed, or nothing."""
        try:
            plan = self._planner.plan(request)
            if self._planner.staged_in(plan) != str(folder.path):
                return "the cluster's defaults have changed, and would send them elsewhere"
            self._joiner.start_early(plan, lambda _: None)
        except (CsiError, VolumeError, IdentityUnavailable, OSError) as error:
            return str(error)
        return ""

    def release(self, folder: StagingFolder) -> None:
        """Remove an empty folder, and its daemon, unless a pod uses them."""
        if not (daemon := self._daemon_of(folder)):
            self._pool.remove_if_unused(folder)
        elif not daemon.record.targets:
            self._pool.ask_to_retire(daemon)

    def redact(self, folder: StagingFolder, text: str) -> str:
        """The daemon's words with no secret. Without its daemon the secrets are not known."""
        daemon = self._daemon_of(folder)
        return daemon.redact(text) if daemon and text else ""

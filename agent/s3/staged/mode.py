"""All that differs between a `direct` volume's daemon and a staged one's, as the agent sees it.

Each daemon has one `WriteMode`. The few steps that only a staged volume has at all, such as waiting
for its backlog, are taken for its `folder`.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from agent.helpers.jobs import UnsavedFile
from agent.helpers.stagedfs import READ_AHEAD
from agent.linux import mounts
from agent.report.events import PodRef
from agent.s3.credentials import Identity
from agent.s3.credentials.types import Credentials
from agent.s3.model import CACHE_DIR, VolumeRequest
from agent.s3.staged.folder import About, StagingFolder
from agent.s3.staged.places import aliases_of
from agent.s3.staged.unserved import unsaved_files
from agent.s3.stored import Recipe, Staging, TargetTerms
from agent.s3.volume import Authentication, Volume


def mode_of(recipe: Recipe) -> "WriteMode":
    return StagedMode(recipe) if recipe.staged_in else WriteMode()


class WriteMode:
    """As it is for `direct`, whose daemon keeps nothing on the node."""

    folder: StagingFolder | None = None
    helper = "launcher"
    """The module of `agent.helpers` that becomes the daemon."""
    checks_rights = False
    """The daemon, and not the kernel, decides who may do what."""
    checks_store = False
    """The daemon tries its bucket itself, at its first start."""
    keeps_failed_uploads = False
    has_symlinks = False

    def binds(self) -> list[tuple[str, str, bool]]:
        """The folders that its daemon needs, as for `Confinement`."""
        return []

    def prepare(self, request: VolumeRequest, volume: Volume) -> None:
        """Before its daemon's first start."""

    def tune(self, device: int) -> None:
        """Set up the kernel's side of a new mount."""

    @contextmanager
    def mounting(self, path: str, pod: PodRef | None) -> Iterator[None]:
        """The block mounts a target."""
        yield

    def note_mounted(
        self, path: str, terms: TargetTerms, request: VolumeRequest, volume: Volume, who: Identity
    ) -> None:
        """A target has been mounted on these terms."""

    def note_keys(self, credentials: Credentials) -> None:
        """Its daemon has been given these."""

    def note_writers(self, pod_uids: Collection[str]) -> None:
        """These pods may write."""

    def locks_for_hold(self, pod_uid: str, stack: ExitStack) -> list[int]:
        """The descriptors that the holder keeps while it holds that pod."""
        return []

    def has_pending_files(self) -> bool:
        return False

    def terms(self) -> list[tuple[str, Staging]]:
        """The UID and the terms of each target's pod, where the daemon goes by those."""
        return []

    def unsaved_files(self, pid: int, stack: ExitStack) -> list[UnsavedFile]:
        """The files whose writers can go on, of the dead daemon with that PID."""
        return []


class StagedMode(WriteMode):
    folder: StagingFolder
    helper = "stagedfs.main"
    checks_rights = checks_store = keeps_failed_uploads = has_symlinks = True

    def __init__(self, recipe: Recipe) -> None:
        self.folder, self._first_terms = StagingFolder(Path(recipe.staged_in)), recipe.staging

    def binds(self) -> list[tuple[str, str, bool]]:
        return [(str(self.folder.work), CACHE_DIR, True)]

    def prepare(self, request: VolumeRequest, volume: Volume) -> None:
        needs_pod = volume.authentication is Authentication.POD or bool(request.secrets)
        self.folder.create(About(request, needs_pod))

    def tune(self, device: int) -> None:
        with suppress(OSError):  # With a read-only /sys, large files are only read more slowly.
            mounts.set_read_ahead(device, READ_AHEAD)

    @contextmanager
    def mounting(self, path: str, pod: PodRef | None) -> Iterator[None]:
        """The target is noted on the disk first, and that note is removed after an error."""
        if is_new := not self.folder.has_target(path):
            self.folder.add_target(path, pod)
        try:
            yield
        except BaseException:
            if is_new:
                self.folder.remove_target(path)
            raise

    def note_mounted(
        self, path: str, terms: TargetTerms, request: VolumeRequest, volume: Volume, who: Identity
    ) -> None:
        self.folder.set_terms(path, terms, aliases_of(request, volume, who))
        self.note_keys(who)

    def note_keys(self, credentials: Credentials) -> None:
        self.folder.note_keys(credentials)

    def note_writers(self, pod_uids: Collection[str]) -> None:
        with suppress(OSError):  # Its writers then count as not held.
            self.folder.set_writers(pod_uids)

    def locks_for_hold(self, pod_uid: str, stack: ExitStack) -> list[int]:
        return [stack.enter_context(self.folder.lock_for(pod_uid))]

    def has_pending_files(self) -> bool:
        return not self.folder.is_empty()

    def terms(self) -> list[tuple[str, Staging]]:
        known = [(each.pod_uid, each.staging) for each in self.folder.target_terms()]
        return known or ([("", self._first_terms)] if self._first_terms else [])

    def unsaved_files(self, pid: int, stack: ExitStack) -> list[UnsavedFile]:
        return unsaved_files(self.folder.work, pid, stack)

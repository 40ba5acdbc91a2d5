"""Publish and unpublish, with the codes that keep kubelet's books right.

After a final code kubelet may delete what unpublish needs, and after an uncertain one it retries
and unpublishes later. So a final code is given only for a target that this call made and removed.
"""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from agent.base.logs import Log
from agent.csi.plugin import Code, CsiError
from agent.helpers.probes import MountProber
from agent.linux import mounts
from agent.linux.mountinfo import read_mountinfo
from agent.report.events import Events, PodRef
from agent.s3.capacity.budget import cuts
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.planning import Plan, Planner
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.safeguards import dangers, failed_trials
from agent.s3.daemons.work import Busy
from agent.s3.model import AccessMode, IdentityUnavailable, VolumeError, VolumeRequest
from agent.s3.publish.failures import PublishFailures
from agent.s3.publish.joining import Joiner, being_healed
from agent.s3.recovery.healing import Healer
from agent.s3.replace.swap import take_over
from agent.s3.stored import Target
from agent.s3.volume import Authentication, parse_volume
from agent.s3.volume.parse import is_inline

log = Log(__name__)

_UNCERTAIN = (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED, Code.ABORTED)
_ONE_TARGET = (
    AccessMode.SINGLE_NODE_WRITER,
    AccessMode.SINGLE_NODE_READER_ONLY,
    AccessMode.SINGLE_NODE_SINGLE_WRITER,
)
_NEED_NO_POD = (Authentication.DRIVER, Authentication.ANONYMOUS)
_PROBE_SECONDS = 10.0
_UNMOUNT_TRIES = 5


class Publisher:
    """Publishes and unpublishes targets. Paths must be free of symlinks, as in the mount table."""

    def __init__(
        self,
        pool: Pool,
        planner: Planner,
        joiner: Joiner,
        healer: Healer,
        prober: MountProber,
        events: Events,
        collect_soon: Callable[[], None],
        *,
        on_published: Callable[[], None],
        on_unpublished: Callable[[], None],
        on_news: Callable[[Daemon], None],
        on_leaving: Callable[[Daemon, str], None],
        failures: PublishFailures,
        let_go: Callable[[str], str],
    ) -> None:
        """`on_news` is called when a republish or an unpublish may have made a daemon outdated.

        `let_go` waits for a target's staged files, and returns why they keep it mounted.
        """
        self._let_go = let_go
        self._on_published = on_published
        self._on_unpublished = on_unpublished
        self._pool = pool
        self._planner = planner
        self._joiner = joiner
        self._healer = healer
        self._on_news = on_news
        self._failures = failures
        self._prober = prober
        self._events = events
        self._collect_soon = collect_soon
        self._lock = threading.Lock()
        self._in_progress: dict[str, str] = {}
        self._on_leaving = on_leaving

    def publish(self, request: VolumeRequest, path: str, target: Target) -> None:
        with self._claim(path, request.volume_id):
            owner = self._pool.owner_of(path)
            device = mounts.mounted_device(path)
            if owner and device is not None and owner.has_device(device):
                self._failures.forget(path)
                self._republish(owner, request, path, target, device)
                return
            is_new = not owner and not mounts.exists(path)
            try:
                if device is None:
                    self._mount(self._planner.admit(request), path, target, owner)
                else:
                    self._inherit(request, path, target, owner)
            except (CsiError, VolumeError, IdentityUnavailable, OSError) as error:
                if is_new:
                    with suppress(OSError):
                        os.rmdir(path)
                code = _code_of(error)
                log.warning("publish failed", volume=request.name, pod=target.pod, error=error)
                code = code if is_new or code in _UNCERTAIN else Code.UNAVAILABLE
                inline = is_inline(request)
                self._failures.record(path, request.name, target.pod, error, inline=inline)
                raise CsiError(code, str(error)) from error
            self._failures.forget(path)
            self._on_published()

    def unpublish(self, path: str, volume_id: str) -> None:
        with self._claim(path, volume_id):
            self._failures.forget(path)
            try:
                if (owner := self._pool.owner_of(path)) and owner.mode.keeps_failed_uploads:
                    # The pod's uploads may be waiting for the other pods' new keys.
                    owner.stop_awaiting_keys_of({owner.record.targets[path].pod_uid})
                if why := self._let_go(path):
                    raise CsiError(Code.UNAVAILABLE, why)
                if owner := self._pool.owner_of(path):
                    self._on_leaving(owner, path)
                    self._joiner.leave(owner, path, lambda: _remove_target(path))
                    self._on_news(owner)  # The pods that stay may all have newer keys.
                    self._on_unpublished()
                    log.info("unpublished", volume=owner.record.volume, daemon=owner.id)
                elif mounts.mounted_device(path) is not None:
                    _require_fuse(path)
                    mounts.detach(path)
                    self._collect_soon()
                with suppress(FileNotFoundError):
                    os.rmdir(path)
            except OSError as error:
                hint = ""
                if error.errno == errno.ENOTEMPTY:
                    hint = "; it holds local files, which the agent will not delete"
                raise CsiError(Code.INTERNAL, f"cannot remove the target: {error}{hint}") from error

    def expect(self, request: VolumeRequest, pod: PodRef) -> None:
        """Start the daemon for a publish that is about to come. That one reports any failure."""
        try:
            volume = parse_volume(request, self._planner.policy)
            if volume.authentication in _NEED_NO_POD and not volume.refusal:
                on_slow = partial(self._tell_of_slow_start, request.name, pod)
                self._joiner.start_early(self._planner.plan(request), on_slow)
        except (CsiError, VolumeError, IdentityUnavailable, OSError) as error:
            log.debug("no head start", volume=request.name, error=error)

    def forget_vanished(self) -> None:
        """Drop targets that are gone although no unpublish came, or none that finished."""
        for daemon in self._pool.all():
            for path in daemon.record.targets:
                if not mounts.exists(path):
                    with suppress(CsiError), self._claim(path, ""):
                        if not mounts.exists(path):
                            self._joiner.leave(daemon, path)

    @contextmanager
    def _claim(self, path: str, volume_id: str) -> Iterator[None]:
        with self._lock:
            if path in self._in_progress:
                raise CsiError(Code.ABORTED, "another call for this target is still running")
            self._in_progress[path] = volume_id
        try:
            yield
        finally:
            del self._in_progress[path]

    def _mount(self, plan: Plan, path: str, target: Target, owner: Daemon | None) -> None:
        request = plan.request
        if plan.volume.refusal and not (owner and owner.record.key == plan.key):
            self._joiner.lend_identity(plan, path, target)
            raise VolumeError(plan.volume.refusal)
        if request.access_mode in _ONE_TARGET and self._other_targets(request.volume_id, path):
            mode = request.access_mode.name
            raise CsiError(
                Code.FAILED_PRECONDITION, f"the volume is {mode}, and another pod has it"
            )
        with suppress(FileExistsError):
            os.mkdir(path, 0o750)
        on_slow = partial(self._tell_of_slow_start, request.name, target.pod)
        with self._joiner.join(plan, path, target, owner, on_slow) as (daemon, run):
            mounts.bind(run.source, path, read_only=plan.volume.read_only)
        log.info("published", volume=request.name, pod=target.pod, daemon=daemon.id)
        recipe = daemon.record.recipe
        cut = cuts(plan.volume, recipe.limits.memory, recipe.cache_bytes, recipe.buffers)
        for warning in (*plan.volume.warnings, *cut, *failed_trials(recipe)):
            self._events.warning("VolumeAdjusted", f"Volume {request.name}: {warning}", target.pod)
        self._tell_of_dangers(daemon, target.pod)

    def _tell_of_dangers(self, daemon: Daemon, pod: PodRef | None) -> None:
        record = daemon.record
        copy = daemon.folder.copy(record.recipe.copy)
        for danger in dangers(record.recipe, self._planner.policy, copy):
            message = f"Volume {record.volume}: {danger}. The agent tries to replace that daemon."
            self._events.warning("WritesUnguarded", message, pod)

    def _tell_of_slow_start(self, volume: str, pod: PodRef | None, why: str) -> None:
        message = f"Volume {volume} is not mounted yet: {why}. The agent keeps waiting."
        self._events.warning("MountStartSlow", message, pod)

    def _other_targets(self, volume_id: str, path: str) -> set[str]:
        paths = {
            other
            for record in (daemon.record for daemon in self._pool.all())
            for other, target in record.targets.items()
            if (target.volume_id or record.volume_id) == volume_id
        }
        paths |= {other for other, busy in self._in_progress.copy().items() if busy == volume_id}
        return paths - {path}

    def _republish(
        self, daemon: Daemon, request: VolumeRequest, path: str, target: Target, device: int
    ) -> None:
        """Refresh the credentials of a target that is already mounted.

        A mount that works is OK, whatever else goes wrong.
        """
        known = daemon.record.targets[path]
        handle = known.volume_id or daemon.record.volume_id
        if (handle, known.read_only) != (request.volume_id, target.read_only):
            raise CsiError(Code.ALREADY_EXISTS, "the target has another volume or read-only flag")
        try:
            mounted_as = daemon.authentication
            daemon.offer(path, credentials := self._planner.renew(request, mounted_as))
            daemon.mode.note_keys(credentials)
            self._planner.check_again(request, mounted_as)
            if refusal := parse_volume(request, self._planner.policy).refusal:
                raise VolumeError(f"new pods are refused, because {refusal}")
        except (VolumeError, IdentityUnavailable, OSError) as error:
            message = f"Volume {request.name} stays mounted as it was: {error}"
            self._events.warning("VolumeNotRefreshed", message, target.pod)
        self._tell_of_dangers(daemon, target.pod)
        if daemon.remember(path, request):
            self._on_news(daemon)
        if not daemon.answers_on(device):
            raise being_healed(daemon)

    def _inherit(
        self, request: VolumeRequest, path: str, target: Target, owner: Daemon | None
    ) -> None:
        """Take over a mount of the previous driver, or a stray's mount that has died."""
        _require_fuse(path)
        probe = self._prober.probe([path])[path]
        if not probe.done.wait(_PROBE_SECONDS) or probe.errno is None:
            raise CsiError(Code.UNAVAILABLE, "the mount that is already there does not answer")
        lives = probe.errno not in mounts.DISCONNECTED
        if lives and self._pool.strays and not self._pool.is_inherited(path):
            return
        try:
            with self._joiner.join(self._planner.admit(request), path, target, owner) as (
                daemon,
                _,
            ):
                pass
            take_over(daemon, path, self._healer)
            self._pool.changed()
            run = daemon.run
            if not run or mounts.mounted_device(path) != run.device:
                raise CsiError(Code.UNAVAILABLE, "the mount that was there is being replaced")
        except (CsiError, VolumeError, IdentityUnavailable, Busy, OSError) as error:
            if not lives:
                raise CsiError(Code.UNAVAILABLE, str(error)) from error
            message = f"Volume {request.name} keeps the previous driver's mount for now: {error}"
            self._events.warning("ReplacementFailed", message, target.pod)
            return
        finally:
            self._collect_soon()
        log.info("took over a mount", volume=request.name, pod=target.pod, daemon=daemon.id)
        message = f"Volume {request.name} now has a daemon of this agent."
        self._events.normal("MountReplaced" if lives else "MountHealed", message, target.pod)


def _remove_target(path: str) -> None:
    """Unmount a target and remove its folder.

    Removing the folder unmounts other namespaces' copies, which would keep the daemon alive. Until
    it has gone, a heal can put a mount there.
    """
    for _ in range(_UNMOUNT_TRIES):
        mounts.detach(path)
        try:
            os.rmdir(path)
        except OSError as error:  # Tried again and reported once the daemon has been let go.
            if error.errno == errno.EBUSY:
                continue
        return


def _require_fuse(path: str) -> None:
    for mount in read_mountinfo():
        if mount.path == path and not mount.fstype.startswith("fuse"):
            message = f"the target has a mount of type {mount.fstype}, which is not this driver's"
            raise CsiError(Code.FAILED_PRECONDITION, message)


def _code_of(error: Exception) -> Code:
    if isinstance(error, CsiError):
        return error.code
    return Code.INVALID_ARGUMENT if isinstance(error, VolumeError) else Code.UNAVAILABLE

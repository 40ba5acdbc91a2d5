"""Joins a target to the daemon for its key, starting one if need be, and parts them again."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from agent.base.logs import Log
from agent.csi.plugin import Code, CsiError
from agent.s3.backends.staged import staging_of
from agent.s3.credentials import Identities
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.daemon import Daemon, NotServing
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.planning import Plan, Planner, stamped
from agent.s3.daemons.pool import Pool, PoolFull
from agent.s3.daemons.run import Run
from agent.s3.daemons.runner import Runner, StartError
from agent.s3.model import Command, IdentityUnavailable, VolumeError
from agent.s3.staged.exclusive import ExclusiveClaims
from agent.s3.staged.folder import StagingFolder
from agent.s3.stored import Record, Target, TargetTerms
from agent.s3.volume import Authentication

log = Log(__name__)

_NO_TARGET = ""


def refresh_driver_credentials(pool: Pool, identities: Identities) -> None:
    """Give each daemon that has the driver's identity the current credentials.

    The driver's tokens die with the pod that they were issued to, and daemons outlive it.
    """
    for daemon in pool.all():
        try:
            daemon.refresh_driver(identities)
        except (OSError, VolumeError, IdentityUnavailable) as error:
            log.warning("could not refresh credentials", daemon=daemon.id, error=error)


def being_healed(daemon: Daemon) -> CsiError:
    why = daemon.detail or "its daemon has just died"
    return CsiError(Code.UNAVAILABLE, f"the volume is being healed: {why}")


class Joiner:
    def __init__(
        self,
        pool: Pool,
        runner: Runner,
        planner: Planner,
        backend: Callable[[], Copy],
        claims: ExclusiveClaims,
        on_staging: Callable[[], None],
    ) -> None:
        """`on_staging` is called when a staging folder has come into use."""
        self._pool = pool
        self._runner = runner
        self._planner = planner
        self._backend = backend
        self._claims = claims
        self._on_staging = on_staging
        self._admitting = threading.Lock()
        """So that two new daemons are not promised the same memory or disk."""

    @contextmanager
    def join(
        self,
        plan: Plan,
        path: str,
        target: Target,
        owner: Daemon | None,
        on_slow: Callable[[str], None] = lambda _: None,
    ) -> Iterator[tuple[Daemon, Run]]:
        """Join a target to its daemon, starting one if need be, and yield the daemon and its run.

        The caller mounts the run's source inside the block. An error undoes it all. `owner` has the
        target in its record, although the target has lost its mount. `on_slow` is told why a new
        daemon's start is overdue.
        """
        if owner and owner.record.key != plan.key:
            self.leave(owner, path)
            owner = None
        staging = staging_of(plan.volume) if plan.volume.staging_bytes else None
        with self._claims.reserved(plan.request, self._planner.staged_in(plan)):
            while True:
                daemon = owner or self._find(plan) or self._start(plan, path, on_slow)
                _refuse_other_role(daemon, plan)
                if staging:  # Its daemon may serve other PVs too.
                    target = replace(target, volume_id=plan.request.volume_id)
                try:
                    with ExitStack() as attached:
                        try:
                            run = attached.enter_context(daemon.attach(path, target, plan.identity))
                        except NotServing:
                            _refuse_unless_retired(daemon)
                            owner = None
                            continue
                        daemon.remember(path, plan.request)
                        yield daemon, run
                    if staging:
                        terms = TargetTerms(target.pod_uid, plan.request.name, staging)
                        daemon.mode.note_mounted(
                            path, terms, plan.request, plan.volume, plan.identity
                        )
                    return
                except BaseException:
                    self._pool.retire_if_unused(daemon, at_once=True)
                    raise
                finally:
                    self._pool.changed()

    def leave(self, daemon: Daemon, path: str, unmount: Callable[[], None] = lambda: None) -> None:
        """Take a target off its daemon, and retire the daemon if it is unused.

        It waits for no heal, so `unmount` must allow for one that is at work on the target.
        """
        unmount()
        daemon.detach(path)
        self._pool.retire_if_unused(daemon)

    def lend_identity(self, plan: Plan, path: str, target: Target) -> None:
        """Give a refused pod's credentials to the volume's pending files, if it has any.

        After a reboot, or once a token has expired, only a pod can bring what they need.
        """
        staged_in = self._planner.staged_in(plan)
        if staged_in and not (folder := StagingFolder(Path(staged_in))).is_empty():
            with self.join(plan, path, target, None) as (daemon, _):
                pass
            folder.remove_target(path)  # Its terms are set only at the end of the block.
            self.leave(daemon, path)

    def start_early(self, plan: Plan, on_slow: Callable[[str], None]) -> None:
        """Start a daemon with no target. It lingers briefly, and gives way like any that does."""
        if not self._find(plan):
            with self._claims.reserved(plan.request, self._planner.staged_in(plan)):
                self._start(plan, _NO_TARGET, on_slow)
            self._pool.changed()

    def _find(self, plan: Plan) -> Daemon | None:
        return self._pool.find(plan.key, self._planner.staged_in(plan))

    def _start(self, plan: Plan, path: str, on_slow: Callable[[str], None]) -> Daemon:
        """A new daemon, or the one that another call has begun to start meanwhile."""
        daemon, is_new, command = self._admit(plan)
        if is_new:
            if path == _NO_TARGET:
                daemon.expect_target()
            with daemon.turn:
                self._start_first_run(daemon, plan, path, command, on_slow)
        return daemon

    def _admit(self, asked: Plan) -> tuple[Daemon, bool, Command]:
        """Fit the plan to the node, and find or add its daemon.

        Lingering daemons give way, one at a time, while their slot or their disk is needed.
        """
        staged_in, tried = self._planner.staged_in(asked), set[Daemon]()
        copy = self._backend().serving(staged=bool(staged_in))
        while True:
            with self._admitting:
                plan = self._planner.fitted(asked, copy)
                command = self._planner.command(plan, copy)
                holding = [] if self._find(plan) else self._holding_disk(asked, plan)
                way = [daemon for daemon in holding if daemon not in tried]
                try:
                    if not way:
                        describe = partial(self._describe, plan, copy, command)
                        return *self._pool.find_or_add(plan.key, describe, staged_in), command
                except PoolFull as error:
                    if not (way := [d for d in error.in_the_way if d not in tried]):
                        raise CsiError(Code.RESOURCE_EXHAUSTED, str(error)) from error
            tried.add(way[0])
            self._pool.retire_if_unused(way[0], at_once=True)

    def _holding_disk(self, asked: Plan, fitted: Plan) -> list[Daemon]:
        """The lingering daemons with a disk cache, if the new daemon's was cut."""
        wanted, given = asked.volume.resources, fitted.volume.resources
        is_cut = wanted.cache == "disk" and given.cache_bytes != wanted.cache_bytes
        return [d for d in self._pool.lingering() if is_cut and d.record.recipe.cache == "disk"]

    def _describe(self, plan: Plan, copy: Copy, command: Command, gid: int) -> Record:
        return stamped(self._planner.record(plan, copy, command, gid), command)

    def _start_first_run(
        self,
        daemon: Daemon,
        plan: Plan,
        path: str,
        command: Command,
        on_slow: Callable[[str], None],
    ) -> None:
        try:
            self._runner.prepare(daemon)
            daemon.mode.prepare(plan.request, plan.volume)
            if daemon.mode.folder:
                self._on_staging()
            daemon.offer(path, plan.identity)
            run = self._runner.start(daemon, command.preflight, on_slow=on_slow)
        except BaseException as error:
            reason = plan.identity.explain(f"cannot mount bucket {plan.volume.bucket}: {error}")
            with suppress(Exception):
                self._pool.retire(daemon, reason)
            if isinstance(error, StartError | OSError):
                raise CsiError(Code.FAILED_PRECONDITION, reason) from error
            raise
        pid = run.process.id.pid
        log.info("daemon started", volume=daemon.record.volume, daemon=daemon.id, pid=pid)


def _refuse_other_role(daemon: Daemon, plan: Plan) -> None:
    """A staged volume has one daemon, so a pod whose role has changed cannot have a new one."""
    is_pods = plan.volume.authentication is Authentication.POD
    if daemon.mode.folder and is_pods and daemon.record.key.partition(":")[2] != plan.identity.key:
        raise CsiError(
            Code.UNAVAILABLE,
            "the pod's role or certificates differ from those of the volume's daemon on this "
            f"node; run `csi-node-agent replace {daemon.record.volume}` in the agent's pod",
        )


def _refuse_unless_retired(daemon: Daemon) -> None:
    """Raise the CsiError for a daemon that is not serving.

    A daemon that was removed for want of pods is no reason to fail: another one is started.
    """
    if daemon.state is State.STARTING:
        raise CsiError(Code.ABORTED, f"the daemon of volume {daemon.record.volume} is busy")
    if daemon.state is not State.STOPPING:
        raise being_healed(daemon)
    if daemon.detail:  # We waited for its start, so its failure is ours too.
        raise CsiError(Code.FAILED_PRECONDITION, daemon.detail)

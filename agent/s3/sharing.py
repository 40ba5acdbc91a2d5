"""Joins a target to the daemon for its key, starting one if need be, and parts them again."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from agent.base.logs import Log
from agent.csi.plugin import Code, CsiError
from agent.host.mountinfo import read_mountinfo
from agent.s3.credentials import Credentials, Identities
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.daemon import Daemon, Run, State
from agent.s3.daemons.pool import Pool, PoolFull
from agent.s3.daemons.record import Target
from agent.s3.daemons.runner import Runner, StartError
from agent.s3.daemons.users import is_used
from agent.s3.model import IdentityUnavailable, VolumeError
from agent.s3.planning import Plan, Planner

log = Log(__name__)

_LOCK_SECONDS = 100.0


def _credentials_id(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def put_credentials(daemon: Daemon, path: str, identity: Credentials) -> None:
    with daemon.credentials_lock:
        daemon.credentials.put(_credentials_id(path), identity)


def refresh_driver_credentials(pool: Pool, identities: Identities) -> None:
    """The driver's tokens die with the pod that they were issued to, and daemons outlive it."""
    for daemon in pool.all():
        try:
            with daemon.credentials_lock:
                if daemon.state not in (State.STARTING, State.STOPPING):
                    daemon.credentials.refresh_driver(identities)
        except (OSError, VolumeError, IdentityUnavailable) as error:
            log.warning("could not refresh credentials", daemon=daemon.id, error=error)


def being_healed(daemon: Daemon) -> CsiError:
    why = daemon.detail or "its daemon has just died"
    return CsiError(Code.UNAVAILABLE, f"the volume is being healed: {why}")


def _acquire(daemon: Daemon) -> None:
    if not daemon.lock.acquire(timeout=_LOCK_SECONDS):
        raise CsiError(Code.ABORTED, f"the daemon of volume {daemon.record.volume} is busy")


class Sharing:
    def __init__(
        self, pool: Pool, runner: Runner, planner: Planner, backend: Callable[[], Copy]
    ) -> None:
        self._pool = pool
        self._runner = runner
        self._planner = planner
        self._backend = backend

    @contextmanager
    def join(
        self, plan: Plan, path: str, target: Target, owner: Daemon | None
    ) -> Iterator[tuple[Daemon, Run]]:
        """The caller mounts inside the block, under the daemon's lock. An error undoes it all."""
        if owner and owner.record.key != plan.key:  # It has lost its mount, and changed since.
            self.leave(owner, path)
        daemon = self._locked_daemon(plan, path)
        try:
            run = daemon.live_run()
            if not run:
                raise being_healed(daemon)
            was_member = path in daemon.record.targets
            try:
                daemon.save(targets=daemon.record.targets | {path: target})
                put_credentials(daemon, path, plan.identity)
                yield daemon, run
            except BaseException:
                if not was_member:
                    self._drop(daemon, path)
                raise
        finally:
            daemon.lock.release()
            self._pool.changed()

    def leave(self, daemon: Daemon, path: str, unmount: Callable[[], None] = lambda: None) -> None:
        """`unmount` runs under the daemon's lock, so that no heal is at work on the target."""
        _acquire(daemon)
        try:
            unmount()
            if daemon.state is not State.STOPPING:
                self._drop(daemon, path)
        finally:
            daemon.lock.release()

    def _drop(self, daemon: Daemon, path: str) -> None:
        with daemon.credentials_lock:
            daemon.credentials.drop(_credentials_id(path))
        daemon.save(targets={p: t for p, t in daemon.record.targets.items() if p != path})
        if not daemon.record.targets and not is_used(daemon.id, read_mountinfo()):
            self._pool.retire(daemon)

    def _locked_daemon(self, plan: Plan, path: str) -> Daemon:
        while True:
            daemon = self._pool.find(plan.key)
            if daemon is None:
                daemon, is_new = self._reserve(plan, path)
                if is_new:
                    return daemon
            _acquire(daemon)
            if daemon.state is not State.STOPPING:
                return daemon
            daemon.lock.release()
            if daemon.detail:  # We waited for its start, so its failure is ours too.
                raise CsiError(Code.FAILED_PRECONDITION, daemon.detail)

    def _reserve(self, plan: Plan, path: str) -> tuple[Daemon, bool]:
        copy, plan = self._backend(), self._planner.fitted(plan)
        command = self._planner.command(plan, copy)
        try:
            daemon, is_new = self._pool.reserve(
                plan.key, lambda gid: self._planner.record(plan, copy, command, gid)
            )
        except PoolFull as error:
            raise CsiError(Code.RESOURCE_EXHAUSTED, str(error)) from error
        if not is_new:
            return daemon, False
        try:
            self._runner.prepare(daemon)
            put_credentials(daemon, path, plan.identity)
            daemon.run = self._runner.start(daemon, command.preflight)
        except BaseException as error:
            reason = plan.identity.redact(f"cannot mount bucket {plan.volume.bucket}: {error}")
            with suppress(Exception):
                self._pool.retire(daemon, reason)
            daemon.lock.release()
            if isinstance(error, StartError | OSError):
                raise CsiError(Code.FAILED_PRECONDITION, reason) from error
            raise
        daemon.set_state(State.RUNNING)
        pid = daemon.run.process.id.pid
        log.info("daemon started", volume=daemon.record.volume, daemon=daemon.id, pid=pid)
        return daemon, True

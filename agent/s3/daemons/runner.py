"""Starts a daemon by the FUSE descriptor hand-off."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from agent.base.logs import Log
from agent.base.units import format_bytes
from agent.helpers.jobs import Confinement, LaunchJob, StagedJob
from agent.helpers.spawn import send, spawn
from agent.linux import mounts
from agent.linux.cgroups import Cgroups
from agent.linux.connection import FuseConnection
from agent.linux.filelocks import locks_on
from agent.linux.processes import Process
from agent.linux.syscalls import ping
from agent.s3.backends import BACKENDS
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.etc import ETC_DIR, guess_trust, read_trust, write_etc
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.output import LOG_BYTES
from agent.s3.daemons.removal import remove_source, remove_unit
from agent.s3.daemons.run import Role, Run
from agent.s3.daemons.safeguards import after_trial, can_witness, lacks_guard, untried, witnessing
from agent.s3.layout import Layout
from agent.s3.model import (
    CACHE_DIR,
    CREDENTIALS_DIR,
    DAEMON_UID,
    FUSE_FD,
    UNSTORED_DIR,
    Command,
    Policy,
    Reporting,
    VolumeError,
)
from agent.s3.staged import launch
from agent.s3.startup import StartWatch, store_of
from agent.s3.startup.trial import Trial
from agent.s3.stored import Recipe, Record, Trust

log = Log(__name__)

_STATE_BYTES = 16 << 20
_EXIT_SECONDS = 3.0
_NO_GUARD = (
    "a rename could destroy a file on this store, as the agent has no working rename guard. Use "
    "the agent's own image, install it where there is a C compiler, or make the volume read-only"
)
# The fields of a record that a new process brings with it.
_OF_A_RUN = ("key", "recipe", "release", "preflight", "oom_kills", "trust")


class StartError(Exception):
    """A daemon did not start.

    The message is the daemon's own reason where it gave one, without secrets.
    """


class Runner:
    def __init__(
        self,
        layout: Layout,
        cgroups: Cgroups,
        timeout: float,
        extra_ca: Path | None,
        node_name: str,
        policy: Policy,
        *,
        hold: bool,
        explain_kill: Callable[[Daemon, Record], str | None],
        reporting: Callable[[Daemon], Reporting | None],
    ) -> None:
        """`explain_kill` says why the kernel killed a process that was within its own limit.

        `reporting` says where a process that is about to start should post its metrics.
        """
        self._layout = layout
        self._cgroups = cgroups
        self._timeout = timeout
        self._extra_ca = extra_ca
        self._policy = policy
        self._node_name = node_name
        self._hold = hold
        self._explain_kill = explain_kill
        self._reporting = reporting

    def prepare(self, daemon: Daemon) -> None:
        """Make a new daemon's folders. Its record has no target yet, so a crash undoes it."""
        folder = daemon.folder
        self._layout.daemons.mkdir(mode=0o700, exist_ok=True)
        for path, size in ((folder.path, _STATE_BYTES), (folder.log, LOG_BYTES)):
            path.mkdir(mode=0o700)
            mounts.mount_tmpfs(str(path), size)
        daemon.save()

    def refresh_etc(self, daemon: Daemon) -> None:
        # Work out what an old record's process trusts, before its files are overwritten.
        if daemon.record.trust is None and daemon.record.process:
            visible, etc = daemon.credentials.visible, daemon.folder.etc
            daemon.set_identity(daemon.record.key, guess_trust(visible, etc, self._extra_ca))
        write_etc(daemon.folder.etc, self._extra_ca)

    def trust(self, daemon: Daemon) -> Trust:
        """The keys and certificates that a process would start with now."""
        return read_trust(daemon.credentials.visible, self._extra_ca)

    def hold(self, process: Process) -> FuseConnection | None:
        """Copy a serving process's FUSE descriptor. From here on, never wait on its mount."""
        return FuseConnection.take(process, FUSE_FD) if self._hold else None

    def start(
        self,
        daemon: Daemon,
        preflight: Command | None = None,
        successor: Record | None = None,
        on_slow: Callable[[str], None] = lambda _: None,
    ) -> Run:
        """Start a process on a new source, and make it the daemon's serving run once it answers.

        A `successor` brings its own key and recipe, and gets its own cgroup and cache beside the
        running process. A failure changes nothing, and leaves no process and no such source.
        `on_slow` is told what the store does if the start is overdue but may yet succeed.
        """
        generation, record = daemon.next_generation(), successor or daemon.record
        is_heal = not successor and daemon.state is not State.STARTING
        if not is_heal and lacks_guard(
            record.recipe, self._policy, daemon.folder.copy(record.recipe.copy)
        ):
            raise StartError(_NO_GUARD)
        unit = f"{daemon.id}.{generation}" if successor else record.unit or daemon.id
        source = daemon.folder.source(generation)
        try:
            with ExitStack() as undo:
                if successor:
                    undo.callback(remove_unit, daemon.folder, self._cgroups, unit)
                undo.callback(remove_source, source)
                undo.callback(self._cgroups.kill, unit)
                self.refresh_etc(daemon)
                draft = replace(
                    record,
                    recipe=launch.upgraded(record.recipe),
                    unit=unit,
                    generation=generation,
                    oom_kills=self._cgroups.oom_kills(unit),
                    trust=self.trust(daemon),
                )
                if successor or daemon.state is State.STARTING:  # A heal has callers waiting.
                    draft = self._with_store_tried(daemon, draft, on_slow)
                run = self._start(daemon, draft, preflight, on_slow, undo)
                undo.callback(run.let_go)
                daemon.began(run, **{name: getattr(draft, name) for name in _OF_A_RUN})
                undo.pop_all()
        except OSError as error:
            raise StartError(f"cannot start the daemon: {error}") from error
        return run

    def _with_store_tried(
        self, daemon: Daemon, draft: Record, on_slow: Callable[[str], None]
    ) -> Record:
        """The draft, kept from whatever its store is declared to do and fails to do in a trial."""
        recipe, deadline = draft.recipe, time.monotonic() + self._timeout
        if not (actions := untried(recipe)):
            return draft
        confinement = self._confinement(daemon, draft)
        with Trial(actions) as trial:

            def abort() -> None:
                trial.abort()
                self._cgroups.kill(draft.unit)

            with (
                daemon.interruptible(abort),
                _watch(daemon, draft, deadline, abort, on_slow) as watch,
            ):
                failures = trial.run(
                    recipe.argv, recipe.environment, confinement, self._layout.root
                )
        if watch.ended_by or watch.timed_out:
            late = f"the store was still being tried after {self._timeout:g}s (--mount-timeout)"
            raise StartError(watch.ended_by or f"{late}; {watch.about_the_store()}".rstrip("; "))
        try:
            copy_folder = daemon.folder.copy(recipe.copy)
            return replace(draft, recipe=after_trial(recipe, failures, copy_folder))
        except VolumeError as error:
            raise StartError(str(error)) from error

    def _start(
        self,
        daemon: Daemon,
        draft: Record,
        preflight: Command | None,
        on_slow: Callable[[str], None],
        undo: ExitStack,
    ) -> Run:
        recipe, source = draft.recipe, daemon.folder.source(draft.generation)
        deadline = time.monotonic() + self._timeout
        # Our copy of the descriptor must be closed before we wait on the mount, or a dead daemon
        # would hang us instead of failing us.
        with (
            mounts.closing(os.open("/dev/fuse", os.O_RDWR)) as fuse,
            mounts.closing(daemon.output.open_for_daemon()) as output,
        ):
            launcher = spawn(daemon.mode.helper, stdout=output, stderr=output, pass_fds=[fuse])
            undo.callback(_end, launcher)
            if preflight:
                checker = spawn("launcher", stdout=subprocess.DEVNULL, stderr=output)
                undo.callback(_end, checker)
            process = Process(launcher.pid, launcher)
            confinement = self._confinement(daemon, draft)
            os.mkdir(source, 0o700)
            backend = BACKENDS.get(recipe.backend)
            name = backend.source_name if backend else recipe.backend
            mounts.mount_fuse(
                fuse,
                source,
                name,
                read_only=recipe.read_only,
                check_modes=not daemon.mode.checks_rights,
            )
            send(launcher, self._launch_job(daemon, recipe, source, confinement, fuse))
        check = None
        if preflight:
            argv, environment = [recipe.argv[0], *preflight.arguments], dict(preflight.environment)
            check = Process(checker.pid, checker)
            job = LaunchJob(
                confinement=confinement, argv=argv, environment=environment, descriptors={}
            )
            send(checker, job)

        def abort() -> None:
            """Kill the start. Nothing else frees a caller who waits on the daemon."""
            for started in filter(None, (process, check)):
                started.signal(signal.SIGKILL)
            self._cgroups.kill(draft.unit)
            mounts.detach(source, abort=True)

        with daemon.interruptible(abort):
            if check and (not check.wait(deadline - time.monotonic()) or check.exit_code):
                raise StartError(self.explain_exit(daemon, check, draft))
            with _watch(daemon, draft, deadline, abort, on_slow) as watch:
                error = ping(source)
                if not error and (
                    missing := watch.missing_bucket(source, daemon.output.last_words)
                ):
                    raise StartError(missing)
                if error and (reason := self._explain_failure(daemon, draft, process, watch)):
                    raise StartError(reason)
        device = mounts.mounted_device(source)
        if error or device is None:
            why = os.strerror(error) if error else "it was given up"
            raise StartError(f"the daemon's mount does not work: {why}")
        daemon.mode.tune(device)
        return Run(
            process,
            source,
            device,
            generation=draft.generation,
            unit=draft.unit,
            recipe=recipe,
            connection=self.hold(process),
        )

    def _explain_failure(
        self, daemon: Daemon, draft: Record, process: Process, watch: StartWatch
    ) -> str:
        """Why a process did not come to serve. Empty if it still runs."""
        ended = process.wait(_EXIT_SECONDS)
        if watch.ended_by:
            return watch.ended_by
        if not ended and not watch.timed_out:
            return ""
        reason = self.explain_exit(daemon, None if watch.timed_out else process, draft)
        about = watch.about_the_store() if watch.timed_out or (process.exit_code or 0) > 0 else ""
        return f"{reason.rstrip('.')}; {about}" if about else reason

    def _launch_job(
        self, daemon: Daemon, recipe: Recipe, source: str, confinement: Confinement, fuse: int
    ) -> LaunchJob | StagedJob:
        if folder := daemon.mode.folder:
            return launch.staged_job(
                recipe,
                folder,
                confinement,
                fuse,
                self._node_name,
                awaits_relay=_has_work_for_a_relay(daemon),
                is_first=daemon.state is State.STARTING,
            )
        environment = recipe.environment
        if can_witness(recipe, daemon.folder.copy(recipe.copy)):
            environment = witnessing(environment, source)
        command = Command(tuple(recipe.argv[1:]), environment)
        if (to := self._reporting(daemon)) and (backend := BACKENDS.get(recipe.backend)):
            command = backend.reporting(command, recipe.version, to)
        return LaunchJob(
            confinement=confinement,
            argv=[recipe.argv[0], *command.arguments],
            environment=dict(command.environment),
            descriptors={FUSE_FD: fuse},
        )

    def _confinement(self, daemon: Daemon, draft: Record) -> Confinement:
        recipe, folder = draft.recipe, daemon.folder
        binds = [
            (str(daemon.credentials.visible), CREDENTIALS_DIR, False),
            (str(folder.etc), ETC_DIR, False),
        ]
        if can_witness(recipe, folder.copy(recipe.copy)):
            folder.unstored.mkdir(mode=0o700, exist_ok=True)
            os.chown(folder.unstored, DAEMON_UID, -1)
            binds.append((str(folder.unstored), UNSTORED_DIR, True))
        tmpfs = {}
        if recipe.cache == "disk":
            cache = folder.cache_of(draft.unit)
            cache.parent.mkdir(mode=0o700, exist_ok=True)
            cache.mkdir(mode=0o700, exist_ok=True)
            os.chown(cache, DAEMON_UID, recipe.gid)
            binds.append((str(cache), CACHE_DIR, True))
        elif recipe.cache == "memory":
            tmpfs[CACHE_DIR] = recipe.cache_bytes or recipe.limits.memory // 2
        binds += daemon.mode.binds()
        shown_memory = None
        if recipe.buffers and not recipe.buffers.strict:
            shown_memory = min(recipe.buffers.shown_limit, recipe.limits.memory)
        return {
            "shown_memory": shown_memory,
            "cgroups": self._cgroups.create(draft.unit, recipe.limits),
            "cgroup_v2": self._cgroups.v2,
            "root": str(self._layout.backends / recipe.copy / "root"),
            "binds": binds,
            "tmpfs": tmpfs,
            "uid": DAEMON_UID,
            "gid": recipe.gid,
        }

    def was_oom_killed(self, daemon: Daemon, draft: Record | None = None) -> bool:
        record = draft or daemon.record
        return self._cgroups.oom_kills(record.unit or daemon.id) > record.oom_kills

    def explain_exit(
        self, daemon: Daemon, process: Process | None, draft: Record | None = None
    ) -> str:
        """Why it ended, or, without a process that has ended, that its time ran out.

        `draft` describes a process that never came to serve.
        """
        recipe = (draft or daemon.record).recipe
        program = os.path.basename(recipe.argv[0])
        if self.was_oom_killed(daemon, draft):
            own_limit = f"its limit is {format_bytes(recipe.limits.memory)}"
            why = self._explain_kill(daemon, draft or daemon.record) or own_limit
            return f"{program} ran out of memory and was killed; {why}"
        if process and process.wait(0):
            summary = f"{program} {process.describe_exit()}"
            if (process.exit_code or 0) < 0:
                return summary
        else:
            summary = f"{program} was not serving after {self._timeout:g}s (--mount-timeout)"
        backend = BACKENDS.get(recipe.backend)
        reason = backend and backend.failure_reason(daemon.output.last_words())
        return f"{summary}: {reason}" if reason else summary


def _has_work_for_a_relay(daemon: Daemon) -> bool:
    """Whether a dead process's mount has locks or writers, which the new one must wait for."""
    dead = [run for run in daemon.earlier if run.role is Role.WAITING]
    with ExitStack() as stack:
        return any(
            locks_on(run.device) or daemon.mode.unsaved_files(run.process.id.pid, stack)
            for run in dead
        )


def _watch(
    daemon: Daemon,
    draft: Record,
    deadline: float,
    abort: Callable[[], None],
    on_slow: Callable[[str], None],
) -> StartWatch:
    """The watch over one start.

    Only a first start checks its bucket: pods that have the volume are better off healed.
    """
    recipe, store = draft.recipe, None
    if recipe.backend != "rclone":  # rclone's preflight names the cause itself.
        keys, etc = daemon.credentials.visible, daemon.folder.etc
        store = store_of(recipe.argv, recipe.environment, credentials=keys, etc=etc)

    def tell(words: str) -> None:
        log.warning("a daemon is slow to start", volume=draft.volume, daemon=daemon.id, why=words)
        on_slow(words)

    is_first, seconds = daemon.state is State.STARTING, deadline - time.monotonic()
    checks = is_first and not daemon.mode.checks_store
    return StartWatch(store, seconds, check_bucket=checks, abort=abort, on_slow=tell)


def _end(helper: subprocess.Popen[bytes]) -> None:
    helper.kill()
    with suppress(subprocess.TimeoutExpired):
        helper.communicate(timeout=_EXIT_SECONDS)

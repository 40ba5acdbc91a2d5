"""Starts a daemon by the FUSE descriptor hand-off."""

import os
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from agent.base.units import format_bytes
from agent.host import mounts
from agent.host.cgroups import Cgroups
from agent.host.processes import Process
from agent.host.spawn import send, spawn
from agent.host.syscalls import ping
from agent.s3.backends import BACKENDS
from agent.s3.daemons.daemon import Daemon, Run
from agent.s3.daemons.etc import ETC_DIR, write_etc
from agent.s3.daemons.output import LOG_BYTES
from agent.s3.daemons.removal import remove_source
from agent.s3.layout import Layout
from agent.s3.model import CACHE_DIR, CREDENTIALS_DIR, DAEMON_UID, FUSE_FD, Command

_STATE_BYTES = 16 << 20
_EXIT_SECONDS = 3.0


class StartError(Exception):
    """The message is the daemon's own reason where it gave one, without secrets."""


class Runner:
    def __init__(
        self, layout: Layout, cgroups: Cgroups, timeout: float, extra_ca: Path | None
    ) -> None:
        self._layout = layout
        self._cgroups = cgroups
        self._timeout = timeout
        self._extra_ca = extra_ca

    def prepare(self, daemon: Daemon) -> None:
        """Make a new daemon's folders. Its record has no target yet, so a crash undoes it."""
        folder, recipe = daemon.folder, daemon.record.recipe
        self._layout.daemons.mkdir(mode=0o700, exist_ok=True)
        for path, size in ((folder.path, _STATE_BYTES), (folder.log, LOG_BYTES)):
            path.mkdir(mode=0o700)
            mounts.mount_tmpfs(str(path), size)
        daemon.save()
        if recipe.cache == "disk":
            self._layout.caches.mkdir(mode=0o700, exist_ok=True)
            folder.cache.mkdir(mode=0o700)
            os.chown(folder.cache, DAEMON_UID, recipe.gid)

    def refresh_etc(self, daemon: Daemon) -> None:
        write_etc(daemon.folder.etc, self._extra_ca)

    def start(self, daemon: Daemon, preflight: Command | None = None) -> Run:
        """Returns once it serves a new source. A failure leaves no process and no such source."""
        generation = daemon.next_generation()
        source = daemon.folder.source(generation)
        try:
            with ExitStack() as undo:
                undo.callback(remove_source, source)
                undo.callback(self._cgroups.kill, daemon.id)
                run = self._start(daemon, generation, preflight, undo)
                undo.pop_all()
        except OSError as error:
            raise StartError(f"cannot start the daemon: {error}") from error
        return run

    def _start(
        self, daemon: Daemon, generation: int, preflight: Command | None, undo: ExitStack
    ) -> Run:
        recipe, source = daemon.record.recipe, daemon.folder.source(generation)
        deadline = time.monotonic() + self._timeout
        # Our copy of the descriptor must be closed before anyone waits on the mount, or a dead
        # daemon would hang its callers instead of failing them.
        with (
            mounts.closing(os.open("/dev/fuse", os.O_RDWR)) as fuse,
            mounts.closing(daemon.output.open_for_daemon()) as output,
        ):
            launcher = spawn("launcher", stdout=output, stderr=output, pass_fds=[fuse])
            undo.callback(_end, launcher)
            if preflight:
                checker = spawn("launcher", stdout=subprocess.DEVNULL, stderr=output)
                undo.callback(_end, checker)
            process = Process(launcher.pid, launcher)
            job = self._job(daemon)
            oom_kills = self._cgroups.oom_kills(daemon.id)
            daemon.save(process=process.id, generation=generation, oom_kills=oom_kills)
            os.mkdir(source, 0o700)
            backend = BACKENDS.get(recipe.backend)
            name = backend.source_name if backend else recipe.backend
            mounts.mount_fuse(fuse, source, name, read_only=recipe.read_only)
            send(launcher, job | {"argv": recipe.argv, "descriptors": {FUSE_FD: fuse}})
        if preflight:
            argv, environment = [recipe.argv[0], *preflight.arguments], dict(preflight.environment)
            send(checker, job | {"argv": argv, "environment": environment, "descriptors": {}})
            check = Process(checker.pid, checker)
            if not check.wait(deadline - time.monotonic()) or check.exit_code:
                raise StartError(self.explain_exit(daemon, check))

        # Killing the daemon is the one thing that frees a caller who waits on it.
        alarm = threading.Timer(deadline - time.monotonic(), self._abort, (daemon.id, source))
        alarm.start()
        error = ping(source)
        alarm.cancel()
        device = mounts.mounted_device(source)
        if time.monotonic() >= deadline:
            raise StartError(self.explain_exit(daemon, None))
        if error or device is None:
            if process.wait(_EXIT_SECONDS):
                raise StartError(self.explain_exit(daemon, process))
            raise StartError(f"the daemon's mount does not work: {os.strerror(error)}")
        return Run(process, source, device)

    def _job(self, daemon: Daemon) -> dict[str, Any]:
        recipe, folder = daemon.record.recipe, daemon.folder
        self.refresh_etc(daemon)
        binds = [
            (str(daemon.credentials.visible), CREDENTIALS_DIR, False),
            (str(folder.etc), ETC_DIR, False),
        ]
        tmpfs = {}
        if recipe.cache == "disk":
            binds.append((str(folder.cache), CACHE_DIR, True))
        elif recipe.cache == "memory":
            tmpfs[CACHE_DIR] = recipe.cache_bytes or recipe.limits.memory // 2
        return {
            "cgroups": self._cgroups.create(daemon.id, recipe.limits),
            "cgroup_v2": self._cgroups.v2,
            "root": str(self._layout.backends / recipe.copy / "root"),
            "binds": binds,
            "tmpfs": tmpfs,
            "uid": DAEMON_UID,
            "gid": recipe.gid,
            "environment": recipe.environment,
        }

    def _abort(self, daemon_id: str, source: str) -> None:
        self._cgroups.kill(daemon_id)
        mounts.detach(source, abort=True)

    def was_oom_killed(self, daemon: Daemon) -> bool:
        return self._cgroups.oom_kills(daemon.id) > daemon.record.oom_kills

    def explain_exit(self, daemon: Daemon, process: Process | None) -> str:
        """Why it ended, or, without a process that has ended, that its time ran out."""
        recipe = daemon.record.recipe
        program = os.path.basename(recipe.argv[0])
        if self.was_oom_killed(daemon):
            return (
                f"{program} ran out of memory and was killed; its limit is "
                f"{format_bytes(recipe.limits.memory)}, within the node's --mount-budget"
            )
        if process and process.wait(0):
            summary = f"{program} {process.describe_exit()}"
            if (process.exit_code or 0) < 0:
                return summary
        else:
            summary = f"{program} was not serving after {self._timeout:g}s (--mount-timeout)"
        words = daemon.output.last_words()
        backend = BACKENDS.get(recipe.backend)
        return f"{summary}: {backend.failure_reason(words)}" if words and backend else summary


def _end(helper: subprocess.Popen[bytes]) -> None:
    helper.kill()
    with suppress(subprocess.TimeoutExpired):
        helper.communicate(timeout=_EXIT_SECONDS)

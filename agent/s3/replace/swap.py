"""Moves a daemon's pods to a new process while the old one still serves."""

import os
import time
from collections.abc import Callable

from agent.base.logs import Log
from agent.host import mounts
from agent.host.openfiles import Search
from agent.report.events import Events
from agent.s3.daemons.daemon import Busy, Daemon, State
from agent.s3.daemons.record import Record
from agent.s3.daemons.run import MOST_EARLIER
from agent.s3.daemons.runner import Runner, StartError
from agent.s3.model import Command
from agent.s3.recovery.healing import Healer
from agent.s3.recovery.remount import Outcome

log = Log(__name__)

_TURN_SECONDS = 100.0
_WAIT_FOR_WRITERS = 5.0
_WAIT_FOR_HEAL = 10.0


class NotReplaced(Exception):
    """The daemon was not replaced, and nothing has changed. The message says why."""


class _OldOneDied(NotReplaced):
    """The start was called off, so that the heal need not wait for it."""


class Replacer:
    def __init__(
        self, runner: Runner, healer: Healer, events: Events, changed: Callable[[], None]
    ) -> None:
        self._runner = runner
        self._healer = healer
        self._events = events
        self._changed = changed

    def replace(
        self, daemon: Daemon, successor: Callable[[], Record], why: str, *, refused: bool = False
    ) -> Outcome:
        """Start a new process and move the pods to it.

        Returns after the swap. `refused` says that the store refuses the old process's keys.
        """
        try:
            outcome = self._replace_in_turn(daemon, successor, refused)
        except _OldOneDied:
            deadline = time.monotonic() + _WAIT_FOR_HEAL
            while not daemon.live_run() and time.monotonic() < deadline:
                time.sleep(0.05)
            outcome = self._replace_in_turn(daemon, successor, refused)
        record = daemon.record
        log.info("daemon replaced", volume=record.volume, daemon=daemon.id, reason=why)
        message = f"Volume {record.volume} has a new daemon ({record.recipe.version}), as {why}."
        for path, target in record.targets.items():
            if path not in outcome.failures:
                self._events.normal("MountReplaced", message, target.pod)
        return outcome

    def _replace_in_turn(
        self, daemon: Daemon, successor: Callable[[], Record], refused: bool
    ) -> Outcome:
        old = None
        try:
            with daemon.turn(_TURN_SECONDS):
                old = daemon.live_run()
                return self._replace(daemon, successor, refused)
        except (Busy, StartError) as error:
            if old and old.ended:
                raise _OldOneDied("its daemon died meanwhile, and is being healed") from error
            raise NotReplaced(str(error)) from error
        finally:
            self._changed()

    def _replace(self, daemon: Daemon, successor: Callable[[], Record], refused: bool) -> Outcome:
        if daemon.state in (State.STARTING, State.STOPPING):
            raise NotReplaced(f"its daemon is {daemon.state}")
        if len(daemon.earlier) >= MOST_EARLIER:
            raise NotReplaced(f"{MOST_EARLIER} of its earlier processes still have open files")
        record, old = successor(), daemon.run
        preflight = Command(tuple(record.preflight), record.recipe.environment)
        run = self._runner.start(daemon, preflight if record.preflight else None, record)
        daemon.look_again(0)  # Should anything below fail, the supervisor finishes the swap.
        self._changed()
        if old and refused:
            old.refused = True
        elif old:
            _wait_for_writers(daemon, old.device)
        try:
            return self._healer.remount(daemon, run)
        finally:
            daemon.save(replacements=daemon.record.replacements + 1)


def take_over(daemon: Daemon, target: str, healer: Healer) -> None:
    """Swap the mount that another driver or agent made at one of the daemon's targets."""
    with daemon.turn(_TURN_SECONDS):
        run, device = daemon.live_run(), mounts.mounted_device(target)
        if not run or device is None or device == run.device:
            return
        if not daemon.has_device(device):  # As an earlier source, it is swapped like any other.
            pinned = daemon.folder.source(daemon.next_generation())
            os.mkdir(pinned, 0o700)
            mounts.bind(target, pinned, read_only=True)
        daemon.look_again(0)
        _wait_for_writers(daemon, device)
        healer.remount(daemon, run)


def _wait_for_writers(daemon: Daemon, device: int) -> None:
    """Give uploads a moment to finish. One that is under way does not show on the new mount."""
    search, deadline = Search(device, daemon.pod_uids()), time.monotonic() + _WAIT_FOR_WRITERS
    while not daemon.record.recipe.read_only and time.monotonic() < deadline:
        if any(run.ended for run in daemon.runs() if run.device == device or run is daemon.run):
            return
        if not search.writers():
            return
        time.sleep(0.05)

"""Moves a daemon's pods to a new process while the old one still serves."""

import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future

from agent.base.logs import Log
from agent.linux import mounts
from agent.report.events import Events
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.killing import seems_to_write
from agent.s3.daemons.lifecycle import State, Step, Urgency
from agent.s3.daemons.planning import preflight_of
from agent.s3.daemons.run import MOST_EARLIER, Run
from agent.s3.daemons.runner import Runner, StartError
from agent.s3.daemons.work import Busy, TryAgain, result_of
from agent.s3.recovery.healing import Healer
from agent.s3.recovery.remount import RemountResult
from agent.s3.staged.folder import StagingFolder
from agent.s3.stored import Record

log = Log(__name__)

_TURN_SECONDS = 100.0
_MOST_TRIES = 3
_WAIT_FOR_WRITERS = 5.0


class NotReplaced(Exception):
    """The daemon was not replaced, and nothing has changed. The message says why."""


class Replacer:
    def __init__(
        self, runner: Runner, healer: Healer, events: Events, changed: Callable[[], None]
    ) -> None:
        self._runner = runner
        self._healer = healer
        self._events = events
        self._changed = changed

    def replace(self, daemon: Daemon, successor: Callable[[], Record], why: str) -> RemountResult:
        """Like `ask`, but it returns after the swap. Raises NotReplaced."""
        try:
            return result_of(
                self.ask(daemon, successor, why, lambda: Urgency.AWAITED), _TURN_SECONDS
            )
        except Busy as error:
            raise NotReplaced(str(error)) from error

    def ask(
        self,
        daemon: Daemon,
        successor: Callable[[], Record],
        why: str,
        urgency: Callable[[], Urgency],
    ) -> Future[RemountResult]:
        """Have a new process started, and the pods moved to it."""
        tries = itertools.count(1)

        def work() -> RemountResult:
            old = daemon.run
            try:
                outcome = self._replace(daemon, successor, urgency() is Urgency.REFUSED)
            except StartError as error:
                # The old process died during the start, so heal the daemon before trying again.
                if old and old.ended and next(tries) < _MOST_TRIES:
                    raise TryAgain from error
                raise NotReplaced(str(error)) from error
            self._tell(daemon, outcome, why)
            return outcome

        return self._healer.work.ask(daemon, Step.REPLACE, work, urgency)

    def _replace(
        self, daemon: Daemon, successor: Callable[[], Record], refused: bool
    ) -> RemountResult:
        if len(daemon.earlier) >= MOST_EARLIER:
            raise NotReplaced(f"{MOST_EARLIER} of its earlier processes still have open files")
        record, old = successor(), daemon.run
        if daemon.state is State.DOWN:
            outcome = self._healer.restart(daemon, record)
            daemon.count_replacement()
            return outcome
        if not old or old.process.wait(0):  # It has died since this step was chosen.
            raise TryAgain
        if folder := daemon.mode.folder:
            _stop_staged(folder, old)
            outcome = self._healer.succeed(daemon, old, record)
            daemon.count_replacement()
            return outcome
        run = self._runner.start(daemon, preflight_of(record), record)
        daemon.look_again(0)  # Should anything below fail, the next step finishes the swap.
        self._changed()
        if refused:
            daemon.saw_refusal(old)
        else:
            _wait_for_writers(daemon, old.device)
        try:
            return self._healer.remount(daemon, run)
        finally:
            daemon.count_replacement()

    def _tell(self, daemon: Daemon, outcome: RemountResult, why: str) -> None:
        record = daemon.record
        log.info("daemon replaced", volume=record.volume, daemon=daemon.id, reason=why)
        message = f"Volume {record.volume} has a new daemon ({record.recipe.version}), as {why}."
        for path, target in record.targets.items():
            if path not in outcome.failures:
                self._events.normal("MountReplaced", message, target.pod)


def take_over(daemon: Daemon, target: str, healer: Healer) -> None:
    """Swap the mount that another driver or agent made at one of the daemon's targets."""

    def work() -> None:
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

    result_of(healer.work.ask(daemon, Step.TAKE_OVER, work, lambda: Urgency.AWAITED), _TURN_SECONDS)


def _stop_staged(folder: StagingFolder, run: Run) -> None:
    """Have a staged daemon exit between two writers. Two processes never share its folder."""
    deadline = time.monotonic() + _WAIT_FOR_WRITERS
    while time.monotonic() < deadline:
        folder.ask_to_stop()
        if run.process.wait(0.05):
            return
    raise NotReplaced("a staged volume's daemon is replaced only while no file is open for writing")


def _wait_for_writers(daemon: Daemon, device: int) -> None:
    """Give uploads a moment to finish. One that is under way does not show on the new mount."""
    deadline = time.monotonic() + _WAIT_FOR_WRITERS
    while time.monotonic() < deadline:
        if any(run.ended for run in daemon.runs() if run.device == device or run is daemon.run):
            return
        if not seems_to_write(daemon, device):
            return
        time.sleep(0.05)

"""Sees a daemon's earlier processes out: replaced ones that drain, and relays."""

import os
import signal
import time
from contextlib import suppress

from agent.base.logs import Log
from agent.host import mounts
from agent.host.cgroups import Cgroups
from agent.host.connection import requests_under_way
from agent.host.openfiles import Search
from agent.report.events import Events
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.removal import remove_source, remove_unit
from agent.s3.daemons.run import Role, Run
from agent.s3.recovery.losses import Losses
from agent.s3.recovery.signs import Drain, DrainSigns, judge_drain

log = Log(__name__)

_QUIET_TRIES = 10
_LONGEST_PAUSE = 30.0


class Drainer:
    """Ends a daemon's earlier processes.

    Every method needs the daemon's turn. `grace` is how long a replaced process may drain.
    """

    def __init__(
        self,
        cgroups: Cgroups,
        events: Events,
        *,
        grace: float,
        hold: float,
        losses: Losses | None = None,
    ) -> None:
        self._cgroups = cgroups
        self._losses = losses or Losses(events)
        self._grace = grace
        self._hold = hold

    def reap(self, daemon: Daemon) -> None:
        """Clear away the earlier processes that have ended."""
        for run in daemon.earlier:
            if run.role is Role.WAITING:
                daemon.earlier_ended(run)
            elif run.process.wait(0):
                role = run.role
                daemon.saw_exit(run, self._hold)
                daemon.earlier_ended(run)
                daemon.folder.relay_socket(run.generation).unlink(missing_ok=True)
                with suppress(OSError):  # The collector tries again.
                    remove_unit(daemon.folder, self._cgroups, run.unit)
                how = run.process.describe_exit()
                log.info("earlier process ended", volume=daemon.record.volume, role=role, how=how)
                self._losses.after_earlier_ended(daemon, run, role)

    def drain(self, daemon: Daemon) -> float | None:
        """Let go of each replaced process that can go. Returns when to look again, if at all."""
        pauses = []
        for run in daemon.earlier:
            is_out = run.role is Role.DRAINING and (run.swapped_out or run.refused)
            if not is_out or mounts.mounted_device(run.source) is None:
                continue
            age = time.monotonic() - run.started
            verdict = self._judge(daemon, run, age)
            if verdict is Drain.UNUSED and run.swapped_out:
                remove_source(run.source)  # It exits by itself when the last call has returned.
                continue
            if verdict is Drain.RELAY or (
                verdict is Drain.RELAY_WHEN_QUIET and _pause(daemon, run)
            ):
                log.info("a relay takes over from a replaced daemon", volume=daemon.record.volume)
                run.process.signal(signal.SIGKILL)
            pauses.append(min(max(1, age / 4), _LONGEST_PAUSE))
        return min(pauses, default=None)

    def _judge(self, daemon: Daemon, run: Run, age: float) -> Drain:
        held = Search(run.device, daemon.pod_uids()).look()
        signs = DrainSigns(
            in_use=bool(held) or run.kept_by_tenant,
            writers=any(found.writing for found in held),
            near_inner_mount=bool(daemon.covered()) and any(found.folder for found in held),
            can_relay=run.is_held(),
            overdue=age >= self._grace,
            refused=run.refused,
            read_only=daemon.record.recipe.read_only,
            resends=_kernel() >= (6, 9),
        )
        return judge_drain(signs)


def _pause(daemon: Daemon, run: Run) -> bool:
    """Stop the process at a moment with no request and no writer, if there is one soon.

    mount-s3 uploads some files after their `close` has returned, and that is such a request.
    """
    for _ in range(_QUIET_TRIES):
        if requests_under_way(run.device) == 0:
            run.process.signal(signal.SIGSTOP)
            writers = Search(run.device, daemon.pod_uids()).writers()  # Afresh: it must miss none.
            # Counted last: a file that is closed during the look leaves a request behind.
            if not writers and requests_under_way(run.device) == 0:
                return True
            run.process.signal(signal.SIGCONT)
        time.sleep(0.01)
    return False


def _kernel() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.partition("-")[0].split(".")[:2])

"""Sees a daemon's earlier processes out: replaced ones that drain, and relays."""

import os
import time
from contextlib import suppress

from agent.base.logs import Log
from agent.linux import mounts
from agent.linux.cgroups import Cgroups
from agent.linux.openfiles import Search
from agent.linux.writes import may_be_writing
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.killing import kill_if_quiet
from agent.s3.daemons.removal import remove_source, remove_unit
from agent.s3.daemons.run import Role, Run
from agent.s3.recovery.losses import Losses
from agent.s3.recovery.signs import Drain, DrainSigns, judge_drain

log = Log(__name__)

_LONGEST_PAUSE = 30.0


class Drainer:
    """Ends a daemon's earlier processes.

    Every method needs the daemon's turn. `grace` is how long a replaced process may drain.
    """

    def __init__(
        self,
        cgroups: Cgroups,
        *,
        grace: float,
        hold: float,
        losses: Losses,
    ) -> None:
        self._cgroups = cgroups
        self._losses = losses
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
                # While it is still a run, so that no pod ends before its losses are known.
                self._losses.after_earlier_ended(daemon, run, role)
                daemon.earlier_ended(run)
                daemon.folder.relay_socket(run.generation).unlink(missing_ok=True)
                with suppress(OSError):  # The collector tries again.
                    remove_unit(daemon.folder, self._cgroups, run.unit)
                how = run.process.describe_exit()
                log.info("earlier process ended", volume=daemon.record.volume, role=role, how=how)

    def drain(self, daemon: Daemon) -> float | None:
        """Let go of each replaced process that can go. Returns when to look again, if at all."""
        pauses = []
        for run in daemon.earlier:
            is_out = run.role is Role.DRAINING and (run.swapped_out or run.refused)
            if not is_out or mounts.mounted_device(run.source) is None:
                continue
            age = time.monotonic() - run.started
            verdict = self._judge(daemon, run, age)
            read_only = daemon.record.recipe.read_only
            if verdict is Drain.UNUSED and run.swapped_out:
                if read_only or not may_be_writing(run.source):
                    # The process exits by itself once its source has gone.
                    remove_source(run.source)
                    continue
            elif verdict in (Drain.RELAY, Drain.RELAY_WHEN_QUIET) and kill_if_quiet(
                daemon, run, "gave way to a relay", no_calls=verdict is Drain.RELAY_WHEN_QUIET
            ):
                log.info("a relay takes over from a replaced daemon", volume=daemon.record.volume)
            pauses.append(min(max(1, age / 4), _LONGEST_PAUSE))
        return min(pauses, default=None)

    def _judge(self, daemon: Daemon, run: Run, age: float) -> Drain:
        held = Search(run.device, daemon.pod_uids()).look()
        signs = DrainSigns(
            in_use=bool(held) or run.kept_by_tenant,
            writers=any(found.writing for found in held),
            listings=any(found.listing for found in held),
            near_inner_mount=bool(daemon.covered()) and any(found.folder for found in held),
            can_relay=run.is_held(),
            overdue=age >= self._grace,
            refused=run.refused,
            read_only=daemon.record.recipe.read_only,
            resends=_kernel() >= (6, 9),
        )
        return judge_drain(signs)


def _kernel() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.partition("-")[0].split(".")[:2])

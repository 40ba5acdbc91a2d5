"""Watches the daemons' memory, and makes one give way before the budget runs out."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.base.units import GIB, format_bytes
from agent.linux.cgroups import Cgroups
from agent.s3.backends import BACKENDS
from agent.s3.capacity.buffers import memory_cache, tightened
from agent.s3.capacity.pressure import (
    ACT_FROM,
    WATCH_FROM,
    MemoryUse,
    at_budget_kill,
    budget_users,
    fair_share,
    giving_way,
)
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.killing import kill_if_quiet, seems_to_write
from agent.s3.daemons.lifecycle import Step, Urgency
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.run import Run
from agent.s3.daemons.work import Busy, result_of
from agent.s3.model import Command
from agent.s3.stored import Recipe, Record

log = Log(__name__)

_FASTEST_GROWTH = 2 * GIB  # Bytes in a second.
_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_WAIT_FOR_TURN = 0.1
_SURVEY_EVERY = 2.0
_SURVEY_AFTER_GROWTH = 0.04
# OOM score adjustments. One point weighs as much as a thousandth of the budget.
_GOES_FIRST = 1000
_GOES_NEXT = 300


class LowMemory:
    def __init__(self, pool: Pool, cgroups: Cgroups) -> None:
        self._pool = pool
        self._cgroups = cgroups
        self._uses: list[MemoryUse] = []
        self._surveyed_at, self._surveyed_use = 0.0, 0
        self._ranked = False
        self.loop = Loop("s3-memory", self._step)

    def explain_kill(self, daemon: Daemon, record: Record) -> str | None:
        """Why the kernel killed `record`'s process, or None if that was for its own limit."""
        uses, budget = self._at_kill(daemon, record)
        return f"there was no room left in {budget_users(uses, budget)}" if uses else None

    def after_kill(self, daemon: Daemon) -> None:
        """Give a daemon that the budget has killed smaller buffers for its next start."""
        uses, budget = self._at_kill(daemon, daemon.record)
        if uses and (smaller := _smaller(daemon.record.recipe, fair_share(uses, budget))):
            _lower(daemon, smaller)

    def _at_kill(self, daemon: Daemon, record: Record) -> tuple[list[MemoryUse], int]:
        budget = self._cgroups.budget_in_force() or 0
        recent = time.monotonic() - self._surveyed_at < 2 * _SURVEY_EVERY
        killed = MemoryUse(record.unit or daemon.id, record.volume, record.recipe.limits.memory)
        now = [self._use(*each) for each in self._runs().values()]
        return at_budget_kill(killed, [*now, *(self._uses if recent else ())], budget), budget

    def _step(self) -> float:
        budget = self._cgroups.budget_in_force() if self._pool.all() else None
        if not budget:
            return _LONGEST_PAUSE / 2
        used, now = self._cgroups.memory_held(), time.monotonic()
        grown = used - self._surveyed_use > budget * _SURVEY_AFTER_GROWTH
        crossed = self._surveyed_use < budget * ACT_FROM <= used
        due = grown or crossed or now - self._surveyed_at > _SURVEY_EVERY
        if due and (self._ranked or used >= budget * WATCH_FROM):
            self._surveyed_at, self._surveyed_use = now, used
            self._survey(budget, act=used >= budget * ACT_FROM)
        pause = (budget * WATCH_FROM - used) / _FASTEST_GROWTH
        return min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _runs(self) -> dict[str, tuple[Daemon, Run]]:
        """Every run that has not ended, with its daemon, by cgroup."""
        runs = ((daemon, run) for daemon in self._pool.all() for run in daemon.runs())
        return {run.unit: (daemon, run) for daemon, run in runs if not run.ended}

    def _use(self, daemon: Daemon, run: Run) -> MemoryUse:
        request = (run.recipe and run.recipe.limits.memory_request) or 0
        return MemoryUse(
            run.unit, daemon.record.volume, self._cgroups.memory_held(run.unit), request
        )

    def _survey(self, budget: int, *, act: bool) -> None:
        runs = self._runs()
        uses = self._uses = [self._use(*each) for each in runs.values()]
        # Looking for writers is slow, so it is done only for those that are over their share.
        over = {use.unit for use in giving_way(uses, budget)}
        uses = [replace(u, writing=u.unit in over and _seems_to_write(*runs[u.unit])) for u in uses]
        order = giving_way(uses, budget)
        ranks = {use.unit: _GOES_NEXT if use.writing else _GOES_FIRST for use in order}
        for unit, (_, run) in runs.items() if ranks or self._ranked else ():
            _rank(run, ranks.get(unit, 0))
        self._ranked = bool(ranks)
        if order and self._evict_lingering(uses, runs):
            self._surveyed_at = 0  # That may be enough, so look again before anyone is restarted.
            return
        for use in order if act else ():
            daemon, run = runs[use.unit]
            if not use.writing and self._restart_smaller(daemon, run, uses, budget):
                return

    def _restart_smaller(
        self, daemon: Daemon, run: Run, uses: list[MemoryUse], budget: int
    ) -> bool:
        """Does nothing unless the connection is held: readers would fail, and perhaps in vain."""

        def shrink() -> bool:
            smaller = _smaller(daemon.record.recipe, fair_share(uses, budget))
            why = f"needs smaller buffers to fit in {budget_users(uses, budget)}"
            if smaller and run is daemon.run and run.is_held() and kill_if_quiet(daemon, run, why):
                _lower(daemon, smaller)
                return True
            return False

        asked = self._pool.work.ask(daemon, Step.SHRINK, shrink, lambda: Urgency.DEATH)
        with suppress(Busy):
            return result_of(asked, _WAIT_FOR_TURN)
        return False

    def _evict_lingering(self, uses: list[MemoryUse], runs: dict[str, tuple[Daemon, Run]]) -> bool:
        """Remove the largest daemon that no pod uses. Returns whether there was one."""
        lingering = self._pool.lingering()
        for use in sorted(uses, key=lambda use: -use.used):
            if (daemon := runs[use.unit][0]) in lingering:
                self._pool.ask_to_retire(daemon, at_once=True)
                return True
        return False


def _lower(daemon: Daemon, smaller: Recipe) -> None:
    with suppress(OSError):  # It is being removed.
        daemon.set_recipe(smaller)
        target = smaller.buffers and format_bytes(smaller.buffers.target)
        log.info("buffers lowered", volume=daemon.record.volume, target=target)


def _smaller(recipe: Recipe, share: int) -> Recipe | None:
    backend = BACKENDS.get(recipe.backend)
    if not backend or not recipe.buffers:
        return None
    buffers = tightened(recipe.buffers, share - memory_cache(recipe.cache, recipe.cache_bytes))
    if buffers == recipe.buffers:
        return None
    command = backend.sized(Command(tuple(recipe.argv[1:]), recipe.environment), buffers)
    argv = [recipe.argv[0], *command.arguments]
    return structs.replace(
        recipe, argv=argv, environment=dict(command.environment), buffers=buffers
    )


def _seems_to_write(daemon: Daemon, run: Run) -> bool:
    return seems_to_write(daemon, run.device)


def _rank(run: Run, points: int) -> None:
    if not run.process.wait(0):
        with suppress(OSError):
            Path(f"/proc/{run.process.id.pid}/oom_score_adj").write_text(str(points))

"""One required driver: its prober, its registrar if it has ours, and its recent past."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from agent.gate.checks import Drift, Trend, could_not_check, disagree, follow, follow_drift, judge
from agent.gate.linking import Move, next_move
from agent.gate.model import UNKNOWN, CsiNodeEntry, Fault, Required, Verdict
from agent.gate.prober import Prober
from agent.gate.registrar import Registrar
from agent.gate.registry import Registry

_ATTEMPTS_FOR_A_LIMIT = 3


@dataclass(frozen=True)
class DriverState:
    verdict: Verdict
    trend: Trend
    move: Move = Move.NONE
    registered_by_agent: bool = False
    rival: Path | None = None
    registration_error: str | None = None
    drift: Drift | None = None
    drift_lasts: bool = False
    taking_over: bool = False
    """Its own registrar has gone, and kubelet does not have the agent's registration yet."""


class GatedDriver:
    def __init__(
        self, required: Required, registry: Registry, prober: Prober, on_change: Callable[[], None]
    ) -> None:
        self.name = required.name
        self.prober = prober
        self.registrar = (
            Registrar(required.name, registry, prober, on_change) if required.register else None
        )
        self.state = DriverState(
            judge(self.name, prober.plugin, None), Trend(False, time.monotonic())
        )

    def assess(
        self, entry: CsiNodeEntry | None, *, may_taint: bool, debounce: float
    ) -> DriverState:
        plugin = self.prober.plugin
        failing = plugin.fault not in (None, *UNKNOWN)
        if entry and entry != self.state.verdict.entry and (failing or disagree(plugin, entry)):
            self.prober.doubt()
        in_doubt = self.prober.in_doubt  # Read before `plugin`, which the prober sets first.
        verdict = judge(self.name, self.prober.plugin, entry)
        now = time.monotonic()
        drift = follow_drift(self.state.drift, verdict, now, self.prober.info_interval)
        lasts = drift is not None and drift.due <= now
        state = DriverState(verdict, self.state.trend, drift=drift, drift_lasts=lasts)
        if self.registrar:
            state = self._as_registrar(self.registrar, state, may_taint)
        if in_doubt:
            move = Move.NONE if state.move is Move.NONE else Move.WAIT
            state = replace(state, verdict=replace(state.verdict, drift=False), move=move)
        trend = follow(state.trend, state.verdict, now, debounce)
        self.prober.set_probation(trend.down and trend.ready)
        self.state = replace(state, trend=trend)
        return self.state

    def link(self) -> None:
        assert self.registrar
        self.registrar.link(has_entry=self.state.verdict.entry is not None)
        # The gap that follows is our own doing, so the driver need not prove itself after it.
        self.state = replace(self.state, trend=replace(self.state.trend, has_worked=False))

    def withdraw(self, why: str) -> DriverState:
        """Replace the last verdict with "could not check". It can no longer be vouched for."""
        old = self.state.verdict
        verdict = judge(self.name, could_not_check(old.plugin, why), old.entry)
        self.state = replace(self.state, verdict=verdict)
        return self.state

    def restart_debounce(self) -> None:
        """Count a failing driver's time from now.

        It may have failed only because the API server did.
        """
        if not self.state.trend.ready:
            trend = replace(self.state.trend, since=time.monotonic(), down=False)
            self.state = replace(self.state, trend=trend)

    def _as_registrar(
        self, registrar: Registrar, state: DriverState, may_taint: bool
    ) -> DriverState:
        link = registrar.look()
        acts = registrar.can_link and not link.rival
        can_fix = acts and may_taint and state.drift_lasts and link.attempts < _ATTEMPTS_FOR_A_LIMIT
        verdict = judge(self.name, state.verdict.plugin, state.verdict.entry, can_fix_limit=can_fix)
        if verdict.ready and not link.rival:
            if link.age is None or link.unconfirmed_for is not None:
                detail = "CSINode lists it, but the running kubelet has not registered it yet"
                verdict = replace(verdict, fault=Fault.UNCONFIRMED, detail=detail, drift=False)
            elif not verdict.drift:
                registrar.succeeded()
        if verdict.ready:
            registrar.taken_over()
        return replace(
            state,
            verdict=verdict,
            move=next_move(verdict, link) if acts else Move.NONE,
            registered_by_agent=link.age is not None,
            rival=self.prober.rival if link.rival else None,
            taking_over=link.since_rival is not None and not verdict.ready,
            registration_error=registrar.error,
        )

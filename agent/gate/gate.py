"""The gate's loop: judge the drivers, set the taints, register, and only then tell anyone."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import tenacity

from agent.base.loop import Loop
from agent.gate.checks import entries_of
from agent.gate.driver import Driver, DriverState
from agent.gate.linking import Move
from agent.gate.model import Entry, Mode
from agent.gate.taints import (
    Storage,
    driver_taint_key,
    has_taint,
    is_lost_race,
    is_open,
    taint_patch,
    taints_of,
    wanted_taints,
)
from agent.gate.view import View
from agent.kube.client import JSON_PATCH, ApiError, Json
from agent.kube.cluster import Cluster, is_of_earlier_node
from agent.kube.retry import retrying

_QUICK_RACES = 10
_RACE_WAIT = tenacity.wait_random_exponential(multiplier=0.002, max=0.25)
_ERROR_WAIT = tenacity.wait_random_exponential(multiplier=0.25, min=0.1, max=20)
_PASS_SECONDS = 200
_IDLE = 3600.0
_WHILE_WAITING = 1.0


@dataclass(frozen=True)
class Snapshot:
    """The gate after one pass. All that people see of it is rendered from this."""

    mode: Mode
    taint_key: str
    drivers: tuple[DriverState, ...]
    known: bool = False
    """Whether the API server has shown us the Node and its CSINode."""
    tainted: bool = False
    driver_taints: tuple[str, ...] = ()
    """The required drivers' own keys that are on the Node."""
    open: bool = False
    not_required: tuple[str, ...] = ()
    error: ApiError | None = None
    """Why the taints are not as they should be."""
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    """The taint keys that this pass changed."""
    handing_back: tuple[str, ...] = ()
    """The drivers that are going back to their own registrars, under the taint."""
    earlier_csinode: bool = False
    """The CSINode is that of an earlier Node with this name, so its entries do not count."""


class Gate:
    def __init__(self, cluster: Cluster, mode: Mode, taint_key: str, debounce: float) -> None:
        self._cluster = cluster
        self._mode = mode
        self._key = taint_key
        self._debounce = debounce
        self._error: ApiError | None = None
        self._changed: tuple[set[str], set[str]] = set(), set()
        self._handing_back: set[str] = set()
        self.node = View(cluster.node, cluster.read_node)
        self.csinode = View(cluster.csinode, cluster.read_csinode)
        self.drivers: list[Driver] = []
        self.listeners: list[Callable[[Snapshot], None]] = []
        self.lost_races = 0
        self.loop = Loop(
            "gate", self.step, stuck_after=3 * _PASS_SECONDS, on_failing=self._withdraw
        )
        self._published = Snapshot(mode, taint_key, ())
        cluster.node.subscribe(self.loop.wake)
        cluster.csinode.subscribe(self.loop.wake)

    def step(self) -> float:
        """Run one pass, with retries, and return the seconds until the next.

        Every attempt reads and decides afresh.
        """
        persist = retrying(
            self._after_failure,
            stop=tenacity.stop_after_delay(_PASS_SECONDS),
            retry_error_callback=lambda _: None,
        )
        persist(self._attempt)
        return self._next_pass()

    def hold(self, driver: str) -> bool:
        """Keeps the taint on until `release`. Returns whether it is on, or may not be added."""
        if driver not in self._handing_back:
            self._handing_back.add(driver)
            self.loop.wake()
        seen = self._published
        closed = seen.tainted or seen.open or self._mode is Mode.OBSERVE
        return driver in seen.handing_back and closed

    def release(self, driver: str) -> None:
        if driver in self._handing_back:
            self._handing_back.remove(driver)
            self.loop.wake()

    def entries(self) -> dict[str, Entry]:
        """What kubelet has registered for this very Node."""
        return self._entries_for(self.node.current())

    def snapshot(self) -> Snapshot:
        node, required = self.node.current(), {driver.name for driver in self.drivers}
        before, after = self._changed
        theirs = sorted({driver_taint_key(name) for name in required} - {self._key})
        return Snapshot(
            self._mode,
            self._key,
            tuple(driver.state for driver in self.drivers),
            known=node is not None and self.csinode.known(),
            tainted=node is not None and has_taint(node, self._key),
            driver_taints=tuple(key for key in theirs if node and has_taint(node, key)),
            open=node is not None and is_open(node),
            not_required=tuple(sorted(self._entries_for(node).keys() - required)),
            error=self._error,
            added=tuple(sorted(after - before)),
            removed=tuple(sorted(before - after)),
            handing_back=tuple(sorted(self._handing_back)),
            earlier_csinode=is_of_earlier_node(self.csinode.current(), node),
        )

    def _entries_for(self, node: Json | None) -> dict[str, Entry]:
        csinode = self.csinode.current()
        return {} if is_of_earlier_node(csinode, node) else entries_of(csinode)

    def _attempt(self) -> None:
        if (node := self.node.current()) and self.csinode.known():
            storage = self._assess(node)
            relinking = any(driver.state.move is Move.RELINK for driver in self.drivers)
            if relinking or self._wanted(node, storage) != taints_of(node):
                self._act(storage, node["metadata"].get("uid"))
        self._error = None
        self._publish()

    def _act(self, storage: Storage, judged_uid: str | None) -> None:
        """Bring the Node's taints in line with `storage`.

        Lifting is one GET and one PATCH. Closing first makes sure that the watch is right.
        """
        if closing := storage.reregistering or (storage.down and self._mode is Mode.CONTINUOUS):
            self.csinode.refresh()
        if (node := self.node.refresh()) is None:
            return
        if closing or node["metadata"].get("uid") != judged_uid:
            if self._error and _is_outage(self._error):
                for driver in self.drivers:
                    driver.restart_debounce()
            storage = self._assess(node)
        if (taints := self._wanted(node, storage)) != taints_of(node):
            patch = taint_patch(node, taints)
            self.node.learn(
                lambda: self._cluster.api.patch(self._cluster.node_path, patch, JSON_PATCH)
            )
            self._changed = {t["key"] for t in taints_of(node)}, {t["key"] for t in taints}
        for driver in self.drivers:
            if driver.state.move is Move.RELINK:
                driver.link()

    def _assess(self, node: Json) -> Storage:
        entries = self._entries_for(node)
        may_taint = self._mode is not Mode.OBSERVE and not is_open(node)
        for driver in self.drivers:
            state = driver.assess(
                entries.get(driver.name), may_taint=may_taint, debounce=self._debounce
            )
            if state.move is Move.LINK:
                driver.link()
        states = [driver.state for driver in self.drivers]
        handing_back = bool(self._handing_back)
        return Storage(
            ready=frozenset(state.verdict.name for state in states if state.verdict.ready),
            all_ready=all(state.verdict.ready for state in states) and not handing_back,
            down=any(state.trend.down for state in states),
            reregistering=handing_back
            or any(s.move is Move.RELINK or s.taking_over for s in states),
        )

    def _wanted(self, node: Json, storage: Storage) -> list[Json]:
        return wanted_taints(node, storage, self._mode, self._key)

    def _after_failure(self, error: ApiError, state: tenacity.RetryCallState) -> float:
        self.lost_races += is_lost_race(error)
        if is_lost_race(error) and state.attempt_number <= _QUICK_RACES:
            return _RACE_WAIT(state)
        self._error = error
        self._publish()
        return max(error.retry_after, _ERROR_WAIT(state))

    def _publish(self) -> None:
        self._published, self._changed = self.snapshot(), (set(), set())
        for listener in self.listeners:
            listener(self._published)

    def _withdraw(self, why: str) -> None:
        drivers = tuple(driver.withdraw(why) for driver in self.drivers)
        for listener in self.listeners:
            with suppress(Exception):  # This one may be what fails. The rest must still hear.
                listener(replace(self._published, drivers=drivers, added=(), removed=()))

    def _next_pass(self) -> float:
        now, delay = time.monotonic(), _IDLE if self._error is None else _WHILE_WAITING
        for state in (driver.state for driver in self.drivers):
            if state.move is not Move.NONE:
                delay = min(delay, _WHILE_WAITING)
            if (due := state.trend.since + self._debounce) > now:
                delay = min(delay, due - now)
            if state.drift and not state.drift_lasts:
                delay = min(delay, max(0, state.drift.due - now))
        return delay


def _is_outage(error: ApiError) -> bool:
    return error.status == 0 or error.status >= 500

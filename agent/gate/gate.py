"""The gate's loop: judge the drivers, set the taints, register, and only then tell anyone."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import tenacity

from agent.base.loop import Loop
from agent.gate.checks import entries_of
from agent.gate.discovery import is_live_plugin
from agent.gate.driver import DriverState, GatedDriver
from agent.gate.holds import NodeHolds, Outlook
from agent.gate.linking import Move
from agent.gate.model import CsiNodeEntry, Fault, Mode, NodeHold
from agent.gate.taints import (
    Storage,
    driver_taint_key,
    has_restart_taint,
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
from agent.kube.fields import api_time
from agent.kube.retry import retrying
from agent.report.findings import Finding

_QUICK_RACES = 10
_RACE_WAIT = tenacity.wait_random_exponential(multiplier=0.002, max=0.25)
_ERROR_WAIT = tenacity.wait_random_exponential(multiplier=0.25, min=0.1, max=20)
_PASS_SECONDS = 200
_IDLE = 3600.0
_WHILE_WAITING = 1.0


@dataclass(frozen=True)
class GateSnapshot:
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
    holds: tuple[NodeHold, ...] = ()
    found: tuple[str, ...] = ()
    """The drivers that nobody listed, but that were found and have registered."""
    remarks: tuple[Finding, ...] = ()
    """The problems with drivers that do not hold the node."""
    down: bool = False
    """Some failure has lasted long enough to count."""


class Gate:
    def __init__(
        self,
        cluster: Cluster,
        drivers: Sequence[GatedDriver],
        holds: NodeHolds,
        mode: Mode,
        taint_key: str,
        debounce: float,
    ) -> None:
        self._cluster = cluster
        self._drivers = drivers
        self._holds = holds
        self._outlook = Outlook()
        self._added_taint = self._added_for_restart = False
        """Whether the taint is the agent's own doing, and whether a restart was its only cause."""
        self._mode = mode
        self._key = taint_key
        self._debounce = debounce
        self._error: ApiError | None = None
        self._changed: tuple[set[str], set[str]] = set(), set()
        self._handing_back: set[str] = set()
        self.node = View(cluster.node, cluster.read_node)
        self.csinode = View(cluster.csinode, cluster.read_csinode)
        self._listeners: list[Callable[[GateSnapshot], None]] = []
        self.lost_races = 0
        self.loop = Loop(
            "gate", self.step, stuck_after=3 * _PASS_SECONDS, on_failing=self._withdraw
        )
        self._published = GateSnapshot(mode, taint_key, ())
        self._plugin_pods: set[str] | None = None
        for watch in (cluster.node, cluster.csinode, cluster.csidrivers):
            watch.subscribe(self.loop.wake)
        cluster.pods.subscribe(self._wake_for_plugin_pods)

    def subscribe(self, listener: Callable[[GateSnapshot], None]) -> None:
        """Call `listener` after each pass."""
        self._listeners.append(listener)

    def step(self) -> float:
        """Run one pass, with retries, and return the seconds until the next.

        Every attempt reads and decides afresh.
        """
        persist = retrying(
            self._after_failure,
            stop=tenacity.stop_after_delay(_PASS_SECONDS),
            retry_error_callback=lambda _: None,
        )
        started = time.monotonic()
        persist(self._attempt)
        return self._next_pass(started)

    def hold(self, driver: str) -> bool:
        """Keep the taint on until `release`. Returns whether it is on, or may not be added."""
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

    def entries(self) -> dict[str, CsiNodeEntry]:
        """What kubelet has registered for this very Node."""
        return self._entries_for(self.node.current())

    def snapshot(self) -> GateSnapshot:
        node, required = self.node.current(), {driver.name for driver in self._drivers}
        before, after = self._changed
        covered = required.union(self._outlook.found, (hold.driver for hold in self._outlook.holds))
        theirs = sorted({driver_taint_key(name) for name in required} - {self._key})
        return GateSnapshot(
            self._mode,
            self._key,
            tuple(driver.state for driver in self._drivers),
            known=node is not None and self._knows_enough(),
            tainted=node is not None and has_taint(node, self._key),
            driver_taints=tuple(key for key in theirs if node and has_taint(node, key)),
            open=node is not None and is_open(node),
            not_required=tuple(sorted(self._entries_for(node).keys() - covered)),
            error=self._error,
            added=tuple(sorted(after - before)),
            removed=tuple(sorted(before - after)),
            handing_back=tuple(sorted(self._handing_back)),
            earlier_csinode=is_of_earlier_node(self.csinode.current(), node),
            holds=tuple(self._outlook.holds),
            found=tuple(self._outlook.found),
            remarks=tuple(self._outlook.findings),
            down=self._is_down(),
        )

    def _wake_for_plugin_pods(self) -> None:
        uids = {pod["metadata"]["uid"] for pod in self._cluster.pods.items() if is_live_plugin(pod)}
        if uids != self._plugin_pods or not self._published.known:
            self._plugin_pods = uids
            self.loop.wake()

    def _knows_enough(self) -> bool:
        others = self._cluster.pods, self._cluster.csidrivers
        return self.csinode.known() and all(w.synced.is_set() or w.forbidden for w in others)

    def _entries_for(self, node: Json | None) -> dict[str, CsiNodeEntry]:
        csinode = self.csinode.current()
        return {} if is_of_earlier_node(csinode, node) else entries_of(csinode)

    def _attempt(self) -> None:
        if (node := self.node.current()) and self._knows_enough():
            storage = self._assess(node)
            if self._is_restarting() and not has_taint(node, self._key) and not self._error:
                # This races with kubelet, so it reads nothing first. If it fails, `_act` does.
                with suppress(ApiError):
                    node = self._set_taints(node, self._wanted(node, storage))
            relinking = any(driver.state.move is Move.RELINK for driver in self._drivers)
            if relinking or self._wanted(node, storage) != taints_of(node):
                self._act(storage, node["metadata"].get("uid"))
        self._error = None
        self._publish()

    def _act(self, storage: Storage, judged_uid: str | None) -> None:
        """Bring the Node's taints in line with `storage`.

        Lifting the taint is one GET and one PATCH. Before adding it, read the CSINode too, in case
        its watch is stale.
        """
        if closing := storage.reregistering or (storage.down and self._mode is Mode.CONTINUOUS):
            self.csinode.refresh()
        if (node := self.node.refresh()) is None:
            return
        if closing or node["metadata"].get("uid") != judged_uid:
            if self._error and _is_outage(self._error):
                for driver in self._drivers:
                    driver.restart_debounce()
            storage = self._assess(node)
        self._set_taints(node, self._wanted(node, storage))
        for driver in self._drivers:
            if driver.state.move is Move.RELINK:
                driver.link()

    def _set_taints(self, node: Json, taints: list[Json]) -> Json:
        """Patch the Node if its taints differ, and return it as it is then."""
        if taints == taints_of(node):
            return node
        path, patch = self._cluster.node_path, taint_patch(node, taints)
        patched = self.node.learn(lambda: self._cluster.api.patch(path, patch, JSON_PATCH))
        self._changed = {t["key"] for t in taints_of(node)}, {t["key"] for t in taints}
        return patched or node

    def _assess(self, node: Json) -> Storage:
        entries = self._entries_for(node)
        may_taint = self._mode is not Mode.OBSERVE and not is_open(node)
        for driver in self._drivers:
            state = driver.assess(
                entries.get(driver.name), may_taint=may_taint, debounce=self._debounce
            )
            if state.move is Move.LINK:
                driver.link()
        tainted = has_taint(node, self._key)
        is_joining = tainted and not self._added_taint
        self._outlook = self._holds.assess(node, entries, is_joining=is_joining)

        states, down = [driver.state for driver in self._drivers], self._is_down()
        restarting = self._is_restarting()
        relinking = bool(self._handing_back) or any(
            state.move is Move.RELINK or state.taking_over for state in states
        )
        if not tainted:
            self._added_taint = restarting or relinking or (down and self._mode is Mode.CONTINUOUS)
            self._added_for_restart = restarting
        self._added_for_restart &= not relinking
        is_left_over = self._outlook.timed_out and has_restart_taint(node, self._key)
        if self._added_for_restart or (is_left_over and not relinking):
            # The node was open before the restart, so nothing else may keep it closed afterwards.
            # An earlier agent's restart is unknown, so its taint first waits as a new node's does.
            all_ready = not restarting
        else:
            is_held = self._handing_back or self._outlook.holds
            all_ready = all(state.verdict.ready for state in states) and not is_held
        is_marked = self._added_for_restart and self._mode is Mode.STARTUP
        return Storage(
            ready=frozenset(state.verdict.name for state in states if state.verdict.ready),
            all_ready=all_ready,
            down=down,
            reregistering=restarting or relinking,
            restart_time=api_time() if is_marked else None,
        )

    def _is_restarting(self) -> bool:
        return any(hold.fault is Fault.RESTARTING for hold in self._outlook.holds)

    def _is_down(self) -> bool:
        before = time.monotonic() - self._debounce
        return any(driver.state.trend.down for driver in self._drivers) or any(
            hold.endless and hold.since <= before for hold in self._outlook.holds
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
        for listener in self._listeners:
            listener(self._published)

    def _withdraw(self, why: str) -> None:
        drivers = tuple(driver.withdraw(why) for driver in self._drivers)
        for listener in self._listeners:
            with suppress(Exception):  # One listener may be the fault. The rest must hear.
                listener(replace(self._published, drivers=drivers, added=(), removed=()))

    def _next_pass(self, started: float) -> float:
        now, delay = time.monotonic(), _IDLE if self._error is None else _WHILE_WAITING
        for state in (driver.state for driver in self._drivers):
            if state.move is not Move.NONE:
                delay = min(delay, _WHILE_WAITING)
            if (due := state.trend.since + self._debounce) > now:
                delay = min(delay, due - now)
            if state.drift and not state.drift_lasts:
                delay = min(delay, max(0, state.drift.due - now))
        times = [*self._outlook.due, *(hold.since + self._debounce for hold in self._outlook.holds)]
        return min([delay, *(max(0, due - now) for due in times if due > started)])


def _is_outage(error: ApiError) -> bool:
    return error.status == 0 or error.status >= 500

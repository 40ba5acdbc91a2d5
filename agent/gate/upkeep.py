"""The gate's unhurried requests: the StorageReady condition, and reads that check the watches.

They have a thread of their own, so that a taint never waits behind one.
"""

import random
import time

import tenacity

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.gate.gate import Gate, GateSnapshot
from agent.gate.model import CONDITION
from agent.gate.summary import StorageReadiness, readiness
from agent.kube.client import STRATEGIC_PATCH, ApiError, Json
from agent.kube.cluster import Cluster
from agent.kube.fields import api_time, condition
from agent.kube.retry import retrying
from agent.report.events import Events

log = Log(__name__)

_MESSAGE_LIMIT = 1024
_REWORD_AFTER = 5.0
_FIRST_HELD_RESYNC = 5.0
_RESYNCS_PER_HEARTBEAT = 2
_BACKOFF = tenacity.wait_random_exponential(multiplier=1, min=0.5, max=60)


def wanted_condition(state: StorageReadiness, old: Json | None, now: str) -> Json:
    """The StorageReady condition that the Node should have.

    A failure too short to count, such as the agent's own restart, changes nothing.
    """
    if old and not state.settled:
        return old | {"lastHeartbeatTime": now}
    status = str(state.ready) if state.known else "Unknown"
    same = old and old["status"] == status
    return {
        "type": CONDITION,
        "status": status,
        "reason": state.reason,
        "message": state.message[:_MESSAGE_LIMIT],
        "lastHeartbeatTime": now,
        "lastTransitionTime": old.get("lastTransitionTime", now) if old and same else now,
    }


class GateUpkeep:
    def __init__(self, gate: Gate, cluster: Cluster, events: Events, resync: float) -> None:
        self._gate = gate
        self._cluster = cluster
        self._events = events
        self._resync = resync
        self._state: StorageReadiness | None = None
        self._seen: Json | None = None
        self._held_since: float | None = None
        self._written_at = -_REWORD_AFTER
        self._resynced_at = time.monotonic()
        # Agents that start together must not stay in step.
        self._jitter = random.uniform(0.2, 1.2)
        self._heartbeat_due = time.monotonic() + self._heartbeat() * random.random()
        self._failing = False
        self.loop = Loop("gate-upkeep", self._step, stuck_after=float("inf"))

    def publish(self, snapshot: GateSnapshot) -> None:
        if not snapshot.known or not (node := self._gate.node.current()):
            return
        before = self._state, self._seen, self._held_since
        self._state, self._seen = readiness(snapshot), condition(node, CONDITION)
        if self._state.ready:
            self._held_since = None
        elif self._held_since is None:
            self._held_since = time.monotonic()
        if before != (self._state, self._seen, self._held_since):
            self.loop.wake()

    def _step(self) -> float:
        persist = retrying(self._after_failure)
        due = persist(lambda: min(self._keep_resync(), self._keep_condition()))
        self._failing = False
        return max(0, due - time.monotonic())

    def _after_failure(self, error: ApiError, state: tenacity.RetryCallState) -> float:
        if not self._failing and " cannot " not in error.message:  # The client names those.
            log.warning("cannot read the Node or set its condition; retrying", error=error)
        self._failing = True
        return max(error.retry_after, _BACKOFF(state))

    def _keep_resync(self) -> float:
        """Read the Node and the CSINode again if that is due.

        Returns when it is next due. A held node looks often at first, as waiting costs most.
        """
        interval = self._resync
        if (held_since := self._held_since) is not None:
            interval = min(interval, max(_FIRST_HELD_RESYNC, (self._resynced_at - held_since) / 2))
        due = max(self._resynced_at, held_since or 0) + interval * self._jitter
        if time.monotonic() < due:
            return due
        self._gate.csinode.refresh()
        self._gate.node.refresh()
        self._gate.loop.wake()
        self._resynced_at, self._jitter = time.monotonic(), random.uniform(0.8, 1.2)
        return self._resynced_at + interval * self._jitter

    def _keep_condition(self) -> float:
        """Write the condition if that is due. Returns when it is next due."""
        state, node, now = self._state, self._gate.node.current(), time.monotonic()
        if state is None or node is None:
            return float("inf")
        old = condition(node, CONDITION)
        new = wanted_condition(state, old, api_time())
        due = self._heartbeat_due
        if flipped := old.get("status") != new["status"]:
            due = now
        elif any(old.get(key) != new.get(key) for key in ("reason", "message")):
            due = min(due, self._written_at + _REWORD_AFTER)
        if now < due:
            return due
        path, patch = f"{self._cluster.node_path}/status", {"status": {"conditions": [new]}}
        self._gate.node.learn(lambda: self._cluster.api.patch(path, patch, STRATEGIC_PATCH))
        self._written_at = now
        self._heartbeat_due = now + self._heartbeat() * random.uniform(0.8, 1.2)
        if flipped and state.ready:
            self._events.normal("StorageReady", state.message, topic=CONDITION)
        elif flipped and old:  # A new node that is not ready yet is no news.
            self._events.warning("StorageNotReady", state.message, topic=CONDITION)
        return self._heartbeat_due

    def _heartbeat(self) -> float:
        return self._resync * _RESYNCS_PER_HEARTBEAT

"""Whether a driver that has its own registrar is in the middle of a restart.

When that registrar stops, kubelet drops the driver's CSINode entry within a second, and the
scheduler then sees no volume limit. So a restart begins at its earliest sign: the deletion of the
driver's pod, or else a change to the registrar's socket. It ends once kubelet has made a new entry.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from agent.gate.discovery import FoundPlugin
from agent.gate.registry import Registry, SocketId, socket_id

SETTLE_SECONDS = 10.0
"""kubelet can drop and remake an entry unseen. It has surely done so after this long."""

_CRASH_LOOP_SECONDS = 120.0
"""A pod that loses its entry again this soon is still in the same restart."""


@dataclass(frozen=True)
class Signs:
    """What shows of a driver at one moment."""

    has_entry: bool
    socket: SocketId | None
    """The registrar's socket, if it has the usual name."""
    pods: frozenset[str]
    """The UIDs of its pods that have not ended and are not being deleted."""


@dataclass(frozen=True)
class Restart:
    before: Signs
    began: float
    socket: SocketId | None
    socket_since: float
    """The registrar's socket as last seen, and since when it has been so."""
    entry_went: bool = False
    """The entry has been seen missing, so one that is there now is this socket's."""


def follow_restart(
    state: Signs | Restart, seen: Signs, now: float, timeout: float
) -> Signs | Restart:
    """The driver's state after one more look: a Restart, or else its signs while it is steady."""
    if isinstance(state, Signs):
        if seen.has_entry and state.pods <= seen.pods and state.socket in (None, seen.socket):
            return seen
        state = Restart(state, now, state.socket, now)
    if seen.socket != state.socket:
        # An entry that is there as a socket goes or is replaced belongs to the old socket.
        entry_went = state.entry_went and state.socket is None
        state = replace(state, socket=seen.socket, socket_since=now, entry_went=entry_went)
    if not seen.has_entry:
        return replace(state, entry_went=True)
    before = state.before
    is_running = (seen.pods or not before.pods) and (seen.socket or not before.socket)
    settled = seen.socket != before.socket and now >= state.socket_since + SETTLE_SECONDS
    is_over = state.entry_went or settled or now >= state.began + timeout
    return seen if is_running and is_over else state


class RestartTracker:
    def __init__(self, registry: Registry, timeout: float) -> None:
        self._registry = registry
        self._timeout = timeout
        self._states: dict[str, Signs | Restart] = {}
        self._last: dict[tuple[str, frozenset[str]], tuple[float, float]] = {}
        """When the recent restarts began and ended, by the driver and the pods that came back."""

    def follow(
        self,
        guarded: Collection[str],
        found: Mapping[str, FoundPlugin],
        registered: Collection[str],
        now: float,
    ) -> dict[str, Restart]:
        """The restarts under way. One is followed to its end, even if it is no longer `guarded`."""
        self._last = {k: v for k, v in self._last.items() if now < v[1] + _CRASH_LOOP_SECONDS}
        states: dict[str, Signs | Restart] = {}
        for name in sorted({*guarded, *self._states}):
            plugin, socket = found.get(name), socket_id(self._registry.sidecar_socket(name))
            seen = Signs(name in registered, socket, plugin.pods if plugin else frozenset())
            # An agent that has only just started did not see a leaving pod while it was live.
            first = replace(seen, pods=seen.pods or plugin.leaving) if plugin else seen
            old = self._states.get(name, first)
            state = follow_restart(old, seen, now, self._timeout)
            if isinstance(state, Restart):
                began, _ = self._last.get((name, seen.pods), (state.began, now))
                states[name] = replace(state, began=began)
                continue
            if isinstance(old, Restart) and seen.pods:
                self._last[name, seen.pods] = old.began, now
            if name in guarded:
                states[name] = state
        self._states = states
        return {name: state for name, state in states.items() if isinstance(state, Restart)}

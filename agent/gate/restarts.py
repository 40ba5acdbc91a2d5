"""Whether a driver that has its own registrar is in the middle of a restart.

When that registrar stops, kubelet drops the driver's CSINode entry within a second, and the
scheduler then sees no volume limit. So a restart begins at its earliest sign: the deletion of the
driver's pod, or else a change to the registrar's socket. It ends once kubelet has made a new entry.
"""

from dataclasses import dataclass, replace

from agent.gate.registry import SocketId

SETTLE_SECONDS = 10.0
"""kubelet can drop and remake an entry unseen. It has surely done so after this long."""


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


def follow_restart(state: Signs | Restart, seen: Signs, now: float) -> Signs | Restart:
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
    return seen if is_running and (state.entry_went or settled) else state

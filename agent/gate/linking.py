"""When to make the link that registers a driver, and when to make it again.

Making it again leaves the scheduler without a limit for a moment, so that needs the taint.
Everything here is read from the node, so an agent that dies half-way leaves nothing to repair.
"""

from dataclasses import dataclass
from enum import Enum, auto

from agent.gate.model import Fault, Verdict

_FIRST_PATIENCE = 5.0
_LONGEST_PATIENCE = 300.0
KUBELET_BACKOFF = 150.0
"""kubelet tries a registration socket, or gives up on a NodeGetInfo, at least this often."""


class Move(Enum):
    NONE = auto()
    WAIT = auto()
    LINK = auto()
    RELINK = auto()


@dataclass(frozen=True)
class LinkState:
    age: float | None
    """Seconds since the link was made, or None without one."""
    rival: bool = False
    """Another registrar for the driver is live."""
    leftover: bool = False
    """A dead registrar's socket is there. kubelet refuses ours for as long as it stays."""
    dangled: bool = False
    """The link led nowhere, so a kubelet that started then has passed over it for good."""
    unconfirmed_for: float | None = None
    """For how long the running kubelet has not been known to have the driver."""
    kubelet_busy: bool = False
    """kubelet has asked for the driver's socket, and has not said yet how that went."""
    refused: bool = False
    """kubelet answered the last attempt with an error."""
    attempts: int = 0
    """Links made since the driver was last ready."""
    since_attempt: float = float("inf")
    since_rival: float | None = None
    """Seconds since another registrar went, if the driver has not been ready since."""


def next_move(verdict: Verdict, link: LinkState) -> Move:
    if verdict.plugin.fault or link.rival:
        return Move.NONE  # kubelet drops the entry if its NodeGetInfo fails.
    patience = min(_FIRST_PATIENCE * 2 ** min(link.attempts, 10), _LONGEST_PATIENCE)
    if link.age is None:
        if link.attempts and link.since_attempt < patience:
            return Move.WAIT
        just_left = link.since_rival is not None and link.since_rival < _FIRST_PATIENCE
        if just_left and verdict.entry and not link.leftover:
            return Move.WAIT  # kubelet is about to drop that entry, and might drop ours with it.
        disturbs = link.leftover or verdict.fault not in (None, Fault.UNCONFIRMED)
        return Move.RELINK if verdict.entry and disturbs else Move.LINK
    if verdict.ready:
        return Move.NONE
    if link.kubelet_busy or min(link.age, link.since_attempt) < patience:
        return Move.WAIT
    if verdict.fault is Fault.UNCONFIRMED and link.refused:
        return Move.WAIT  # Another socket holds the name, and kubelet retries ours by itself.
    # After a restart kubelet comes back to a link by itself, and the entry never goes.
    restarted = verdict.fault is Fault.UNCONFIRMED and not (link.dangled or link.attempts)
    if restarted and (link.unconfirmed_for or 0) < KUBELET_BACKOFF:
        return Move.WAIT
    return Move.RELINK

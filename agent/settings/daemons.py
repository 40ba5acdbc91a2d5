"""Settings of when S3 daemons start, how they are replaced, and how long they stay."""

from dataclasses import dataclass

from agent.settings import values
from agent.settings.option import option


@dataclass(frozen=True)
class DaemonSettings:
    replace_outdated: str = option(
        "--replace-outdated",
        "Which outdated daemons are replaced unasked. One with refused keys, a changed role or CA, "
        "or a fault that gives wrong results always is.",
        values.one_of("never", "read-only", "all"),
        "read-only",
        metavar="never|read-only|all",
    )
    hold: float = option(
        "--mount-hold",
        "How long callers wait for a dead daemon's heal before they fail. 0 turns relays off.",
        values.duration,
        "10s",
        metavar="DURATION",
    )
    drain: float = option(
        "--mount-drain",
        "How long a replaced daemon serves its open files before a relay may take them over.",
        values.duration,
        "1m",
        metavar="DURATION",
    )
    linger: float = option(
        "--mount-linger",
        "How long a daemon and its cache are kept for the next pod after the last one has gone.",
        values.duration,
        "0",
        metavar="DURATION",
    )
    head_start: bool = option(
        "--mount-head-start",
        "Start a PV's daemon when a new pod is bound to the node, before kubelet asks for it.",
        bool,
        True,
    )

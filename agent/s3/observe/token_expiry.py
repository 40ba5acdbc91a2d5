"""Warns a pod before the token that its volume uses expires without a successor."""

import base64
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from agent.base.loop import Loop
from agent.report.events import PodRef
from agent.report.findings import Finding, Findings
from agent.s3.credentials import Credentials
from agent.s3.daemons.pool import Pool

_LOOK_EVERY = 30.0
_NOTICE = 15 * 60
"""The seconds of warning before an expiry. Most pods with a long grace period end earlier."""
_RENEWED_WITH = 0.2
"""The share of a token's life that is left when kubelet renews it."""
_DELIVERY = 150
"""How long the new token may take to arrive: an idle pod is republished every 60 to 90 s."""
_NOT_RENEWED = "kubelet renews no token of a Terminating pod"
_END_SOONER = (
    "Let the pod finish sooner. For later pods, raise the chart's "
    "s3.csiDriver.tokenExpirationSeconds, or use another identity."
)


@dataclass(frozen=True)
class TokenUse:
    """One daemon that has a pod's identity."""

    volume: str
    tokens: Credentials
    pods: Iterable[PodRef | None]


class TokenWatch:
    """Keeps the findings current. Wake its loop when `pods`, the node's Pod objects, change."""

    def __init__(
        self, pool: Pool, pods: Callable[[], Iterable[Mapping[str, Any]]], findings: Findings
    ) -> None:
        self._pool = pool
        self._pods = pods
        self._findings = findings
        self.loop = Loop("s3-tokens", self._step)

    def _step(self) -> float:
        uses = []
        for daemon in self._pool.all():
            with suppress(OSError):  # It may be removed at any moment.
                if tokens := daemon.pod_tokens:
                    uses.append(TokenUse(daemon.record.volume, tokens, daemon.pods()))
        self._findings.set("s3/tokens", expiring_tokens(uses, self._pods(), time.time()))
        return _LOOK_EVERY


def expiring_tokens(
    uses: Iterable[TokenUse], pods: Iterable[Mapping[str, Any]], now: float
) -> Iterator[Finding]:
    """Findings about tokens that are about to expire.

    `pods` are the node's Pod objects, and `now` is in seconds since the epoch.
    """
    metadata = (pod["metadata"] for pod in pods)
    deadlines = {
        item["uid"]: datetime.fromisoformat(item["deletionTimestamp"]).timestamp()
        for item in metadata
        if "deletionTimestamp" in item
    }
    for use in uses:
        expires = use.tokens.expires
        ends = {pod: deadlines.get(pod.uid) if pod else None for pod in use.pods}
        if not expires or expires - now > _NOTICE:
            continue
        if None not in ends.values():  # One pod that stays would renew the token for all.
            for pod, end in ends.items():
                if end and end > expires:
                    why = f"the pod may run until {_time(end)}, and {_NOT_RENEWED}"
                    yield _finding(use, pod, now, why, _END_SOONER)
        elif expires - now <= max(0, _life(use.tokens) * _RENEWED_WITH - _DELIVERY):
            advice = "Check that kubelet reaches the API server, and the pod's Events."
            for pod in ends:
                yield _finding(use, pod, now, "kubelet has not brought a new one", advice)


def _finding(use: TokenUse, pod: PodRef | None, now: float, why: str, advice: str) -> Finding:
    verb = "expires" if use.tokens.expires > now else "expired"
    evidence = (
        f"The token for volume {use.volume} {verb} at {_time(use.tokens.expires)}; {why}. After "
        "that the volume fails as soon as its daemon needs new credentials."
    )
    return Finding("TokenExpiring", use.volume, evidence, advice, pod)


def _life(tokens: Credentials) -> float:
    """The seconds from a token's issue to its expiry, or 0 if it does not say."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(tokens.secrets[0].split(".")[1] + "=="))
        return tokens.expires - float(claims["iat"])
    except (ValueError, LookupError, TypeError):
        return 0


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%H:%M:%S} UTC"

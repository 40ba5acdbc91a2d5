"""Kubernetes Events, posted from one thread. Failing to post one stops nothing."""

import threading
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.kube.claims import BoundClaim
from agent.kube.client import Api, ApiError, Json, segment
from agent.report.event_queue import EventQueue, namespace_of

log = Log(__name__)

_MESSAGE_LIMIT = 1024
_QUEUE_LIMIT = 500
_REPEAT_AFTER = 600.0
_REMEMBERED = 64
_BURST = 50
_SECONDS_PER_EVENT = 2.0
_RETRY_AFTER = 10.0


@dataclass(frozen=True)
class PodRef:
    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


Subject = PodRef | BoundClaim | None
"""What an Event is posted on. None is this Node."""


@dataclass
class _Told:
    """What has been said about a topic since its state last changed."""

    state: str
    until: dict[int, float] = field(default_factory=dict)
    """When each Event may be repeated, by the hash of its reason and message."""


class Events:
    """Posts an Event on a pod, a claim or this Node.

    A repeat within 10 minutes is dropped unless the state has changed in between, so the last
    Event is always true. The state of a `topic` is its reason; otherwise it is good or bad news.
    """

    def __init__(self, api: Api, node_name: str) -> None:
        self._api = api
        self._node_name = node_name
        self._lock = threading.Lock()
        self._backlog = EventQueue(_QUEUE_LIMIT)
        self._told: dict[tuple[Subject, str], _Told] = {}
        self._allowance = float(_BURST)
        self._refilled = time.monotonic()
        self._retry_at = 0.0
        self._failing: dict[str, float] = {}
        """Namespaces whose last Event met a server error, and when to try them again."""
        self.dropped = 0
        """Events that were lost to a full queue or refused by the API server."""
        self.loop = Loop("events", self._step)

    def normal(self, reason: str, message: str, about: Subject = None, *, topic: str = "") -> None:
        self._emit("Normal", reason, message, about, topic)

    def warning(self, reason: str, message: str, about: Subject = None, *, topic: str = "") -> None:
        self._emit("Warning", reason, message, about, topic)

    def _emit(self, kind: str, reason: str, message: str, about: Subject, topic: str) -> None:
        now, state, said = time.monotonic(), reason if topic else kind, hash((reason, message))
        with self._lock:
            told = self._told.get((about, topic))
            if told is None or told.state != state:
                told = self._told[about, topic] = _Told(state)
            if now < told.until.get(said, 0):
                return
            told.until[said] = now + _REPEAT_AFTER
            if len(told.until) > _REMEMBERED:
                del told.until[min(told.until, key=told.until.__getitem__)]
            event = self._event(kind, reason, message, about)
            self.dropped += self._backlog.add(event) is not None
        self.loop.wake()

    def _event(self, kind: str, reason: str, message: str, about: Subject) -> Json:
        if about:
            subject = {
                "kind": "Pod" if isinstance(about, PodRef) else "PersistentVolumeClaim",
                "namespace": about.namespace,
                "name": about.name,
                "uid": about.uid,
            }
        else:  # kubelet's convention, which `kubectl describe node` looks for.
            subject = {"kind": "Node", "name": self._node_name, "uid": self._node_name}
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {
            "metadata": {
                "name": f"{subject['name'][:200].rstrip('.-')}.{uuid.uuid4().hex[:16]}",
                "namespace": about.namespace if about else "default",
            },
            "involvedObject": {"apiVersion": "v1"} | subject,
            "type": kind,
            "reason": reason,
            "message": message.encode(errors="replace")[:_MESSAGE_LIMIT].decode(errors="ignore"),
            "source": {"component": "csi-node-agent", "host": self._node_name},
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }

    def _step(self) -> float:
        now = time.monotonic()
        earned = (now - self._refilled) / _SECONDS_PER_EVENT
        self._allowance, self._refilled = min(_BURST, self._allowance + earned), now
        self._failing = {name: until for name, until in self._failing.items() if until > now}
        may_post = self._allowance >= 1 and now >= self._retry_at
        with self._lock:
            self._told = {k: t for k, t in self._told.items() if max(t.until.values()) > now}
            event = self._backlog.take(skip=self._failing) if may_post else None
            if event is None:
                return _SECONDS_PER_EVENT if self._backlog else _REPEAT_AFTER
        self._allowance -= 1
        path = f"/api/v1/namespaces/{segment(event['metadata']['namespace'])}/events"
        try:
            self._api.create(path, event)
        except ApiError as error:
            self._after_failure(event, error)
        return 0

    def _after_failure(self, event: Json, error: ApiError) -> None:
        log.debug("could not post an Event", reason=event["reason"], error=error)
        again_at, keep = time.monotonic() + max(_RETRY_AFTER, error.retry_after), True
        if error.status in (0, 401, 429):
            self._retry_at = again_at
        elif error.status >= 500:  # A broken webhook may fail just this namespace.
            self._failing[namespace_of(event)] = again_at
        else:
            keep = False
        with self._lock:
            self.dropped += not keep or self._backlog.add(event, first=True) is not None

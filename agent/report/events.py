"""Kubernetes Events, posted from one thread. Failing to post one stops nothing."""

import time
import uuid
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.kube.client import Api, ApiError, Json, segment

log = Log(__name__)

_MESSAGE_LIMIT = 1024
_QUEUE_LIMIT = 500
_REPEAT_AFTER = 600.0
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


class Events:
    """An Event goes on `pod`, or else on this Node.

    Repeats within 10 minutes are dropped, but not good news after new bad news, nor a change back
    in a `topic` that has states.
    """

    def __init__(self, api: Api, node_name: str) -> None:
        self._api = api
        self._node_name = node_name
        self._queue: deque[Json] = deque(maxlen=_QUEUE_LIMIT)
        self._recent: dict[tuple[PodRef | None, str, str, str], float] = {}
        self._last_reason: dict[str, str] = {}
        self._allowance = float(_BURST)
        self._refilled = time.monotonic()
        self._retry_at = 0.0
        self.loop = Loop("events", self._step)

    def normal(
        self, reason: str, message: str, pod: PodRef | None = None, *, topic: str = ""
    ) -> None:
        self._emit("Normal", reason, message, pod, topic)

    def warning(
        self, reason: str, message: str, pod: PodRef | None = None, *, topic: str = ""
    ) -> None:
        self._emit("Warning", reason, message, pod, topic)

    def _emit(self, kind: str, reason: str, message: str, pod: PodRef | None, topic: str) -> None:
        now = time.monotonic()
        changed = self._last_reason.get(topic, reason) != reason
        if topic:
            self._last_reason[topic] = reason
        if not changed and now < self._recent.get((pod, kind, reason, message), 0):
            return
        self._recent[pod, kind, reason, message] = now + _REPEAT_AFTER
        for key in self._recent.copy() if kind == "Warning" else ():
            if key[:2] == (pod, "Normal"):
                self._recent.pop(key, None)
        if pod:
            subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
        else:  # kubelet's convention, which `kubectl describe node` looks for.
            subject = {"kind": "Node", "name": self._node_name, "uid": self._node_name}
        message = message.encode(errors="replace")[:_MESSAGE_LIMIT].decode(errors="ignore")
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._queue.append(
            {
                "metadata": {
                    "name": f"{subject['name'][:200].rstrip('.-')}.{uuid.uuid4().hex[:16]}",
                    "namespace": pod.namespace if pod else "default",
                },
                "involvedObject": {"apiVersion": "v1"} | subject,
                "type": kind,
                "reason": reason,
                "message": message,
                "source": {"component": "csi-node-agent", "host": self._node_name},
                "firstTimestamp": stamp,
                "lastTimestamp": stamp,
                "count": 1,
            }
        )
        self.loop.wake()

    def _step(self) -> float:
        now = time.monotonic()
        for key, until in self._recent.copy().items():
            if until < now:
                self._recent.pop(key, None)
        if not self._queue:
            return _REPEAT_AFTER
        earned = (now - self._refilled) / _SECONDS_PER_EVENT
        self._allowance, self._refilled = min(_BURST, self._allowance + earned), now
        if self._allowance < 1 or now < self._retry_at:
            return _SECONDS_PER_EVENT
        self._allowance -= 1
        event = self._queue.popleft()
        path = f"/api/v1/namespaces/{segment(event['metadata']['namespace'])}/events"
        try:
            self._api.create(path, event)
        except ApiError as error:
            log.debug("could not post an Event", reason=event["reason"], error=error)
            if error.status in (0, 401, 429) or error.status >= 500:
                self._queue.appendleft(event)
                self._retry_at = now + max(_RETRY_AFTER, error.retry_after)
        return 0

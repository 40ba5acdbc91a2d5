"""The Events that wait to be posted, kept so that no pod or namespace can crowd out another.

The Node's go first. Namespaces then take turns, and so do the pods within each.
"""

from collections import Counter
from collections.abc import Collection

from agent.kube.client import Json

NODE = ""
"""Stands for the Node where a namespace is expected."""

_POD_LIMIT = 25


class EventQueue:
    """A bounded queue, for one thread at a time. Each subject's Events keep their order."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waiting: dict[str, dict[str, list[Json]]] = {}
        """By namespace, then by pod, each in the order of their turns."""
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, event: Json, *, first: bool = False) -> Json | None:
        """Queues `event`. Past a limit, drops one of whoever has the most, and returns it."""
        namespace, uid = namespace_of(event), event["involvedObject"]["uid"]
        events = self._waiting.setdefault(namespace, {}).setdefault(uid, [])
        events.insert(0 if first else len(events), event)
        self._size += 1
        if namespace == NODE or len(events) <= _POD_LIMIT:
            if self._size <= self._limit:
                return None
            namespace = max(self._waiting, key=lambda n: sum(map(len, self._waiting[n].values())))
            uid, events = max(self._waiting[namespace].items(), key=lambda item: len(item[1]))
        reasons = [each["reason"] for each in events]
        [(commonest, _)] = Counter(reasons).most_common(1)
        return self._remove(namespace, uid, reasons.index(commonest))

    def take(self, skip: Collection[str] = ()) -> Json | None:
        """Removes and returns the Event whose turn it is, passing over the namespaces in `skip`."""
        for namespace in (NODE, *self._waiting):
            if namespace in self._waiting and namespace not in skip:
                pods = self._waiting[namespace] = self._waiting.pop(namespace)
                uid = next(iter(pods))
                pods[uid] = pods.pop(uid)
                return self._remove(namespace, uid, 0)
        return None

    def _remove(self, namespace: str, uid: str, index: int) -> Json:
        pods = self._waiting[namespace]
        event = pods[uid].pop(index)
        self._size -= 1
        if not pods[uid]:
            del pods[uid]
        if not pods:
            del self._waiting[namespace]
        return event


def namespace_of(event: Json) -> str:
    return str(event["involvedObject"].get("namespace", NODE))

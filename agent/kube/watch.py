"""A cache of a few objects, kept current by a list and a watch."""

import random
import threading
import time
from collections.abc import Callable

import tenacity

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.kube.client import Api, ApiError, Json
from agent.kube.retry import retrying

log = Log(__name__)

_WATCH_SECONDS = (300, 600)
_RELIST_SECONDS = 1200
_RELIST_SPREAD = 5
_HEALTHY_AFTER = 10
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, min=0.2, max=30)


class Watched:
    """Objects at `path` that match `selector`. Treat what it returns as read-only.

    `trim` drops what nobody reads. That saves memory, and listeners are called only when the
    trimmed object changes in more than its version, so heartbeats wake nobody.
    """

    def __init__(self, api: Api, path: str, selector: str, trim: Callable[[Json], Json]) -> None:
        self._api = api
        self._path = path
        self._selector = selector
        self._trim = trim
        self._objects: dict[str, Json] = {}
        self._listeners: list[Callable[[], None]] = []
        self._version = "0"
        self._listed_version = ""
        self._list_due = 0.0
        self.synced = threading.Event()
        """Set once the first list has arrived. Until then an empty cache means "unknown"."""
        self.error: str | None = None
        """Why the cache may be stale, or None while the watch is healthy."""
        self.forbidden = False
        """The agent lacks the permission, so there is no use in waiting for a list."""
        name = f"watch-{path.rsplit('/', 1)[1]}"
        self.loop = Loop(name, self.step, stuck_after=float("inf"), on_failing=self._go_stale)

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Call `listener` at each change.

        It runs on the watch's thread, so it should only wake a loop.
        """
        self._listeners.append(listener)

    def items(self) -> list[Json]:
        return list(self._objects.values())

    def one(self) -> Json | None:
        return next(iter(self._objects.values()), None)

    def step(self) -> float:
        """Run one watch, listing first if need be. Returns the seconds until the next."""
        retrying(self._after_failure)(self._follow)
        # An API server that restarts ends every node's watch at once. A list costs it the most.
        return random.uniform(0.1, 1 if self._list_due else _RELIST_SPREAD)

    def _go_stale(self, why: str) -> None:
        self.error, self._list_due = why, 0

    def _after_failure(self, error: ApiError, state: tenacity.RetryCallState) -> float:
        if self.error is None and error.status != 403:  # The client names a missing permission.
            log.warning("watch failed; retrying", watch=self.loop.name, error=error)
        self.error = str(error)
        if error.status == 403 and not self.forbidden:
            self.forbidden = True
            self._notify()
        return max(error.retry_after, _BACKOFF(state))

    def _follow(self) -> None:
        """List if that is due, then watch. A watch that breaks after a while is simply resumed."""
        if time.monotonic() >= self._list_due:
            self._list()
        started = time.monotonic()
        events = self._api.watch(
            self._path,
            random.randint(*_WATCH_SECONDS),
            fieldSelector=self._selector,
            resourceVersion=self._version,
        )
        try:
            for event in events:
                self._apply(event["type"], event["object"])
        except ApiError as error:
            if error.status == 410:
                self._list_due = 0
            elif time.monotonic() - started < _HEALTHY_AFTER:
                self._list_due = 0
                raise

    def _list(self) -> None:
        """List the objects from the API server's cache, which spares etcd.

        Paging would bypass it.
        """
        if self._list_due and self._version == self._listed_version:
            self._version = ""  # Not even a bookmark since the last one: that cache may be stuck.
        cached = {"resourceVersion": self._version, "resourceVersionMatch": "NotOlderThan"}
        try:
            page = self._api.get(
                self._path, fieldSelector=self._selector, **(cached if self._version else {})
            )
        except ApiError as error:
            if "Too large resource version" in error.message:  # As after a restore of etcd.
                self._version = ""
            raise
        self._objects = {item["metadata"]["uid"]: self._trim(item) for item in page["items"] or ()}
        self._version = self._listed_version = page["metadata"]["resourceVersion"]
        self._list_due = time.monotonic() + _RELIST_SECONDS
        self.error, self.forbidden = None, False
        self.synced.set()
        self._notify()

    def _apply(self, kind: str, item: Json) -> None:
        self._version = item["metadata"]["resourceVersion"]
        if kind == "BOOKMARK":
            return
        # Readers on other threads keep the old dictionary, so none sees it change.
        objects = dict(self._objects)
        before = objects.pop(item["metadata"]["uid"], None)
        after = None
        if kind != "DELETED":
            after = objects[item["metadata"]["uid"]] = self._trim(item)
        self._objects = objects
        if _unversioned(before) != _unversioned(after):
            self._notify()

    def _notify(self) -> None:
        for listener in self._listeners:
            listener()


def _unversioned(item: Json | None) -> Json | None:
    return item and item | {"metadata": item["metadata"] | {"resourceVersion": ""}}

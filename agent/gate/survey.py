"""What the gate needs to know of the cluster beyond its watches.

No agent watches DaemonSets or VolumeAttachments, as every change would then go to every node. The
gate asks only while it holds the node, and the requests have a thread of their own, so that a
taint never waits behind one.
"""

import itertools
import random
import time
from collections.abc import Callable, Mapping

from agent.base.loop import Loop
from agent.kube.client import Api, ApiError
from agent.kube.plugins import (
    DaemonSetName,
    PluginDaemonSet,
    list_plugin_daemonsets,
    read_plugin_daemonset,
)

_ATTACHMENT_PAGES = 4
_LONGEST_RETRY = 60.0
_IDLE = 3600.0


class Survey:
    """Each question is answered from memory. `on_change` is called when an answer has come."""

    def __init__(self, api: Api, on_change: Callable[[], None]) -> None:
        self._api = api
        self._on_change = on_change
        self._wants_list = self._wants_attachers = self._listed = False
        self._attachers: frozenset[str] | None = None
        self._answers: dict[DaemonSetName, tuple[float, PluginDaemonSet | None]] = {}
        """Each DaemonSet that was read, with the time of asking. None is one that has gone."""
        self._followed: Mapping[DaemonSetName, float] = {}
        self._failures = 0
        self._retry_at = 0.0
        self.error: ApiError | None = None
        """Why the last request failed."""
        self.loop = Loop("gate-survey", self.step)

    def daemonsets(self) -> list[PluginDaemonSet] | None:
        """The plugins' DaemonSets, or None until they are known. They are listed once."""
        if not self._wants_list:
            self._wants_list = True
            self.loop.wake()
        return [found for _, found in self._answers.values() if found] if self._listed else None

    def attachers(self) -> frozenset[str] | None:
        """The drivers that are seen to have an attacher at work, or None until they are known."""
        if not self._wants_attachers:
            self._wants_attachers = True
            self.loop.wake()
        return self._attachers

    def follow(self, intervals: Mapping[DaemonSetName, float]) -> None:
        """From now on, read these DaemonSets and no others, each with so many seconds between."""
        if intervals != self._followed:
            self._followed = intervals
            self.loop.wake()

    def shows(
        self, name: DaemonSetName, since: float, test: Callable[[PluginDaemonSet | None], bool]
    ) -> bool:
        """Whether the DaemonSet has been read after `since`, and passed the test."""
        answer = self._answers.get(name)
        return answer is not None and answer[0] >= since and test(answer[1])

    def step(self) -> float:
        if (wait := self._retry_at - time.monotonic()) > 0:
            return wait
        try:
            self._ask()
        except ApiError as error:
            self.error, self._failures = error, self._failures + 1
            backoff = min(_LONGEST_RETRY, 0.25 * 2 ** min(self._failures, 10))
            wait = max(error.retry_after, backoff * random.uniform(0.5, 1))
            self._retry_at = time.monotonic() + wait
            self._on_change()
            return wait
        self.error, self._failures = None, 0
        now = time.monotonic()
        return min((self._due(*each) - now for each in self._followed.items()), default=_IDLE)

    def _ask(self) -> None:
        now = time.monotonic()
        if self._wants_attachers and self._attachers is None:
            self._attachers = self._read_attachers()
            self._on_change()
        if self._wants_list and not self._listed:
            self._answers = {each.name: (now, each) for each in list_plugin_daemonsets(self._api)}
            self._listed = True
            self._on_change()
        for name, interval in self._followed.items():
            if self._due(name, interval) <= now:
                answer = now, read_plugin_daemonset(self._api, name)
                self._answers = self._answers | {name: answer}
                self._on_change()

    def _due(self, name: DaemonSetName, interval: float) -> float:
        return self._answers[name][0] + interval if name in self._answers else 0

    def _read_attachers(self) -> frozenset[str]:
        pages = self._api.pages("/apis/storage.k8s.io/v1/volumeattachments")
        return frozenset(
            item["spec"]["attacher"]
            for page in itertools.islice(pages, _ATTACHMENT_PAGES)
            for item in page["items"] or ()
            if (item.get("status") or {}).get("attached")
        )

"""The last error of each publish that has not yet succeeded, as a finding on its pod."""

import threading
from collections.abc import Iterable

from agent.kube.client import Json
from agent.report.events import PodRef
from agent.report.findings import Finding, Findings

_ERROR_LIMIT = 1000


class PublishFailures:
    """Keeps the findings about failed publishes.

    They post no Event, because kubelet's FailedMount has the same words.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._lock = threading.Lock()
        self._by_path: dict[str, Finding] = {}

    def record(
        self, path: str, volume: str, pod: PodRef | None, error: Exception, *, inline: bool
    ) -> None:
        if pod is None:
            return
        cause = str(error)[:_ERROR_LIMIT].rstrip(".")
        finding = Finding(
            "PublishFailed",
            volume,
            f"The last attempt to mount volume {volume} failed: {cause}.",
            "Fix that cause. kubelet tries again by itself, at most 2 minutes apart.",
            pod,
            event=False,
            inline=inline,
        )
        with self._lock:
            self._by_path[path] = finding
            self._post()

    def forget(self, path: str) -> None:
        with self._lock:
            if self._by_path.pop(path, None):
                self._post()

    def keep_only(self, pods: Iterable[Json]) -> None:
        """Forgets the errors of pods that have ended. No unpublish follows a final error."""
        over = ("Succeeded", "Failed")
        uids = {pod["metadata"]["uid"] for pod in pods if pod["status"].get("phase") not in over}
        with self._lock:
            self._by_path = {p: f for p, f in self._by_path.items() if f.pod and f.pod.uid in uids}
            self._post()

    def _post(self) -> None:
        self._findings.set("s3/publish", self._by_path.values())

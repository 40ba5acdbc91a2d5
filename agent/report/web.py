"""The health and metrics routes. They are on a host port, so they name no pod or bucket."""

import threading
import time
from urllib.parse import parse_qs, urlsplit

from prometheus_client import CollectorRegistry, generate_latest

from agent.base.logs import Log
from agent.report.bounded import BoundedHandler, BoundedServer
from agent.report.health import Checks

log = Log(__name__)

_LONGEST_RENDER = 2.0
_REUSE_FACTOR = 4
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


class _MetricsPage:
    """Renders the metrics. A page is reused briefly, so scrapes take at most a fifth of a core."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._lock = threading.Lock()
        self._body = b""
        self._fresh_until = 0.0

    def get(self) -> bytes | None:
        """The page, or None if another client's rendering takes too long."""
        if not self._lock.acquire(timeout=_LONGEST_RENDER):
            return None
        try:
            if time.monotonic() >= self._fresh_until:
                started = time.thread_time()
                self._body = generate_latest(self._registry)
                cost = time.thread_time() - started
                self._fresh_until = time.monotonic() + _REUSE_FACTOR * cost
            return self._body
        finally:
            self._lock.release()


class WebServer(BoundedServer):
    def __init__(
        self, host: str, port: int, live: Checks, ready: Checks, registry: CollectorRegistry
    ) -> None:
        self.checks = {"/healthz": live, "/livez": live, "/readyz": ready}
        self.registry = registry
        self.metrics = _MetricsPage(registry)
        super().__init__(host, port, _WebHandler)


class _WebHandler(BoundedHandler):
    server: WebServer

    def do_GET(self) -> None:
        try:
            url = urlsplit(self.path)
        except ValueError:
            self.answer(400, b"that is not a URL\n")
            return
        if url.path == "/metrics":
            page = self.server.metrics.get()
            if page is None:
                self.answer(503, b"the metrics are being rendered; try again\n")
            else:
                self.answer(200, page, _METRICS)
        elif checks := self.server.checks.get(url.path):
            verbose = "verbose" in parse_qs(url.query, keep_blank_values=True)
            passed, body = checks.render(verbose=verbose)
            self.answer(200 if passed else 503, body.encode(errors="replace"))
        else:
            self.answer(404, b"routes: /healthz /livez /readyz /metrics\n")

    do_HEAD = do_GET

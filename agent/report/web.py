"""The health and metrics routes. They are on a host port, so they name no pod or bucket.

Any pod can reach that port, so all that a client can cost is bounded: the size of its request,
the number of threads, the kernel's buffers, and the time spent on rendering metrics.
"""

import io
import select
import socket
import socketserver
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, urlsplit

from prometheus_client import CollectorRegistry, generate_latest

from agent.base.logs import Log
from agent.report.health import Checks

log = Log(__name__)

_MAX_CONNECTIONS = 64
_BACKLOG = 512
_REQUEST_LIMIT = 16 << 10
_SECONDS = 10
_LONGEST_RENDER = 2.0
_REUSE_FACTOR = 4
_TEXT = "text/plain; charset=utf-8"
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


class WebServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _BACKLOG

    def __init__(
        self, host: str, port: int, live: Checks, ready: Checks, registry: CollectorRegistry
    ) -> None:
        self.checks = {"/healthz": live, "/livez": live, "/readyz": ready}
        self.registry = registry
        self.metrics = _MetricsPage(registry)
        self._clients: dict[socket.socket, str] = {}
        self._threads_left = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        self.socket = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
        # Connections inherit these. What the kernel buffers counts against the agent's memory.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _REQUEST_LIMIT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 1)

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Admits every connection. At the limit, the address with the most loses its oldest."""
        if not self._threads_left.acquire(blocking=False):
            clients = self._clients.copy()
            counts = Counter(clients.values())
            with suppress(OSError, ValueError):  # They have just ended by themselves.
                max(clients, key=lambda each: counts[clients[each]]).shutdown(socket.SHUT_RDWR)
            self._threads_left.acquire()
        self._clients[request] = client_address[0]
        return True

    def close_request(self, request: Any) -> None:
        if self._clients.pop(request, None) is not None:
            self._threads_left.release()
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("could not answer an HTTP request")


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = _SECONDS

    def handle(self) -> None:
        with suppress(OSError):
            head = _read_head(self.connection)
            if head is None:
                self.command, self.requestline, self.request_version = "", "", "HTTP/1.0"
                problem = f"a request may have at most {_REQUEST_LIMIT} bytes\n"
                self._send(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, _TEXT, problem.encode())
            elif head:  # No route reads a header, so only the first line is parsed.
                self.rfile.close()
                self.rfile = io.BytesIO(head.partition(b"\n")[0] + b"\n\n")
                self.handle_one_request()

    def do_GET(self) -> None:
        try:
            url = urlsplit(self.path)
        except ValueError:
            self._send(400, _TEXT, b"that is not a URL\n")
            return
        if url.path == "/metrics":
            page = self.server.metrics.get()
            if page is None:
                self._send(503, _TEXT, b"the metrics are being rendered; try again\n")
            else:
                self._send(200, _METRICS, page)
        elif checks := self.server.checks.get(url.path):
            verbose = "verbose" in parse_qs(url.query, keep_blank_values=True)
            passed, body = checks.render(verbose=verbose)
            self._send(200 if passed else 503, _TEXT, body.encode(errors="replace"))
        else:
            self._send(404, _TEXT, b"routes: /healthz /livez /readyz /metrics\n")

    do_HEAD = do_GET

    def _send(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            _deliver(self.connection, body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: probes and scrapes are not news."""


def _read_head(connection: socket.socket) -> bytes | None:
    """A request up to its blank line. Empty if the client leaves first, None if it is too long."""
    head, deadline = b"", time.monotonic() + _SECONDS
    while b"\n\r\n" not in head and b"\n\n" not in head:
        if len(head) >= _REQUEST_LIMIT:
            return None
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (more := connection.recv(_REQUEST_LIMIT - len(head))):
            return b""
        head += more
    connection.settimeout(_SECONDS)
    return head


def _deliver(connection: socket.socket, body: bytes) -> None:
    """Sends `body`. What the client does not take is dropped at the close, not left queued."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.sendall(body)
    all_sent = select.poll()
    all_sent.register(connection, select.POLLOUT)
    if [events for _, events in all_sent.poll(_SECONDS * 1000)] == [select.POLLOUT]:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 0, 0))

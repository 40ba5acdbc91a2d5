"""The health and metrics routes. They are on a host port, so they name no pod or bucket."""

import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, urlsplit

from prometheus_client import CollectorRegistry, generate_latest

from agent.report.health import Checks

_MAX_CONNECTIONS = 64
_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


class WebServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(
        self, host: str, port: int, live: Checks, ready: Checks, registry: CollectorRegistry
    ) -> None:
        self.checks = {"/healthz": live, "/livez": live, "/readyz": ready}
        self.registry = registry
        self._connections: dict[socket.socket, None] = {}
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        self.socket = socket.create_server((host, port), family=family, dualstack_ipv6=both)

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Past the limit the oldest connection goes, so idle ones cannot lock probes out."""
        for oldest in list(self._connections)[: -_MAX_CONNECTIONS + 1]:
            self._connections.pop(oldest, None)
            try:
                oldest.shutdown(socket.SHUT_RDWR)
            except OSError:
                continue
        self._connections[request] = None
        return True

    def close_request(self, request: Any) -> None:
        self._connections.pop(request, None)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 10

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            return

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/metrics":
            self._send(200, _METRICS, generate_latest(self.server.registry))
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
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes are not news."""

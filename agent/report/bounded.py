"""An HTTP server for a port that any pod can reach.

All that a client can cost is bounded: the size of its request, its time, the number of threads
and the kernel's buffers.
"""

import io
import re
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

from agent.base.logs import Log

log = Log(__name__)

_MAX_CONNECTIONS = 64
_BACKLOG = 512
_BUFFER_BYTES = 16 << 10
_SECONDS = 10


class BoundedServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _BACKLOG

    def __init__(self, host: str, port: int, handler: type["BoundedHandler"]) -> None:
        self._clients: dict[socket.socket, str] = {}
        """Each one's address, or empty once it is trusted."""
        self._threads_left = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__((host, port), handler, bind_and_activate=False)
        self.socket.close()
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        self.socket = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
        # Connections inherit these. What the kernel buffers counts against the agent's memory.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 1)

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True).start()

    def trust(self, connection: socket.socket) -> None:
        """Let this connection be the last to give way to a new one."""
        self._clients[connection] = ""

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return self.socket.accept()
        except OSError:
            time.sleep(0.01)  # Out of descriptors, and the listener stays ready.
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Admits every connection. At the limit, the address with the most loses its oldest."""
        if not self._threads_left.acquire(blocking=False):
            clients = self._clients.copy()
            counts = Counter(filter(None, clients.values()))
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


class BoundedHandler(BaseHTTPRequestHandler):
    """Answers one request. Only its first line is parsed; the headers are in `head`."""

    head_limit = 16 << 10

    def handle(self) -> None:
        self._deadline, data = time.monotonic() + _SECONDS, b""
        with suppress(OSError):
            while not (end := re.search(rb"\n\r?\n", data)):
                if len(data) >= self.head_limit:
                    self.command, self.requestline, self.request_version = "", "", "HTTP/1.0"
                    problem = f"the headers may have at most {self.head_limit} bytes\n"
                    self.answer(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, problem.encode())
                    return
                data += self._receive(self.head_limit - len(data))
            first, _, self.head = data[: end.end()].partition(b"\n")
            self._body = bytearray(data[end.end() :])
            self.rfile.close()
            self.rfile = io.BytesIO(first + b"\n\n")
            self.handle_one_request()

    def body(self, length: int) -> bytes:
        while len(self._body) < length:
            self._body += self._receive(length - len(self._body))
        return bytes(self._body[:length])

    def _receive(self, most: int) -> bytes:
        if (left := self._deadline - time.monotonic()) > 0:
            self.connection.settimeout(left)
            if data := self.connection.recv(most):
                return bytes(data)
        raise ConnectionAbortedError

    def answer(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.connection.settimeout(_SECONDS)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            _deliver(self.connection, body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: probes and scrapes are not news."""


def _deliver(connection: socket.socket, body: bytes) -> None:
    """Sends `body`. What the client does not take is dropped at the close, not left queued."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.sendall(body)
    all_sent = select.poll()
    all_sent.register(connection, select.POLLOUT)
    if [events for _, events in all_sent.poll(_SECONDS * 1000)] == [select.POLLOUT]:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 0, 0))

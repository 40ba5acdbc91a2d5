"""Takes the daemons' OTLP posts on a loopback port.

Any process in the node's network can connect. So one thread serves a bounded number of
connections, and keeps a body only for a client that has shown a daemon's token.
"""

import http.client
import io
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from agent.s3.observe.traffic.report import BadReport, Report, read_report

HOST = "127.0.0.1"
TOKEN_HEADER = "x-daemon-token"

_HEAD_LIMIT = 4 << 10
_BODY_LIMIT = 64 << 10
_MOST_CONNECTIONS = 64
_PATIENCE = 10.0

Sink = Callable[[Report], None]


class _Refused(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class _Post:
    deadline: float
    data: bytes = b""
    sink: Sink | None = None
    """Known once the head has been read. `data` is the body from then on."""
    length: int = 0


class Receiver:
    """A small HTTP server for the daemons' reports.

    `sink_for` gives where a token's reports go, or None if no daemon has that token.
    """

    def __init__(self, port: int, sink_for: Callable[[str], Sink | None]) -> None:
        self._sink_for = sink_for
        self.refused = 0
        self._listener = socket.create_server((HOST, port), backlog=512)
        self._listener.setblocking(False)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
        self.port: int = self._listener.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._posts: dict[socket.socket, _Post] = {}

    def serve(self, seconds: float, rest: float = 0) -> None:
        """Answer posts for that long.

        With nothing to do it lets posts gather for `rest` seconds. Waking costs more than a post.
        """
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            if not self._posts and not self._selector.select(0):
                time.sleep(min(rest, left))
            ready = {key.fileobj for key, _ in self._selector.select(until - time.monotonic())}
            for connection in [each for each in self._posts if each in ready]:
                self._read(connection)
            if self._listener in ready:
                self._accept()
        for connection in [each for each, post in self._posts.items() if post.deadline < until]:
            self._close(connection)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # Out of descriptors, and the listener stays ready.
            return
        if len(self._posts) >= _MOST_CONNECTIONS:  # The oldest that has shown no token goes.
            self._close(min(self._posts, key=lambda each: self._posts[each].sink is not None))
        connection.setblocking(False)
        self._posts[connection] = _Post(time.monotonic() + _PATIENCE)
        self._selector.register(connection, selectors.EVENT_READ)

    def _read(self, connection: socket.socket) -> None:
        post = self._posts[connection]
        try:
            more = connection.recv(_BODY_LIMIT if post.sink else _HEAD_LIMIT)
            post.data += more
            if more and not self._advance(post):
                return
            if more:
                _answer(connection, HTTPStatus.OK)
        except BlockingIOError:
            return
        except OSError:
            pass
        except _Refused as refused:
            self.refused += 1
            _answer(connection, refused.status, f"{refused}\n")
        self._close(connection)

    def _advance(self, post: _Post) -> bool:
        """Whether the post is complete, in which case its report has been delivered."""
        if post.sink is None:
            head, complete, body = post.data.partition(b"\r\n\r\n")
            if len(head) >= _HEAD_LIMIT:
                limit = f"the headers must be under {_HEAD_LIMIT} bytes"
                raise _Refused(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, limit)
            if not complete:
                return False
            post.sink, post.length = self._admit(head)
            post.data = body
        if len(post.data) < post.length:
            return False
        try:
            post.sink(read_report(post.data[: post.length]))
        except BadReport as error:
            raise _Refused(HTTPStatus.BAD_REQUEST, str(error)) from error
        return True

    def _admit(self, head: bytes) -> tuple[Sink, int]:
        request, _, rest = head.partition(b"\r\n")
        if request.split()[:2] != [b"POST", b"/v1/metrics"]:
            raise _Refused(HTTPStatus.NOT_FOUND, "the only route is POST /v1/metrics")
        try:
            headers = http.client.parse_headers(io.BytesIO(rest))
        except http.client.HTTPException as error:
            raise _Refused(HTTPStatus.BAD_REQUEST, "there are too many headers") from error
        sink = self._sink_for(str(headers.get(TOKEN_HEADER, "")))
        if sink is None:
            raise _Refused(HTTPStatus.FORBIDDEN, "no daemon has that token")
        length = str(headers.get("content-length", ""))
        if not (length.isascii() and length.isdecimal()):
            raise _Refused(HTTPStatus.BAD_REQUEST, "it needs a Content-Length")
        if int(length) > _BODY_LIMIT:
            limit = f"a post may have at most {_BODY_LIMIT} bytes"
            raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit)
        return sink, int(length)

    def _close(self, connection: socket.socket) -> None:
        del self._posts[connection]
        self._selector.unregister(connection)
        connection.close()


def _answer(connection: socket.socket, status: HTTPStatus, text: str = "") -> None:
    head = f"HTTP/1.1 {status:d} {status.phrase}\r\nContent-Length: {len(text)}\r\n"
    with suppress(OSError):
        connection.send(f"{head}Connection: close\r\n\r\n{text}".encode())

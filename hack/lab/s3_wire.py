"""Just enough of HTTP and S3 to pass requests on, and to tell what each one is for.

Large bodies go from socket to socket inside the kernel. An HTTP library would copy them through
Python, and a benchmark on a small machine would then measure its proxy.
"""

import fcntl
import functools
import os
import re
import select
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote

_PIECE = 1 << 20
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.IGNORECASE)
_CHANGES = {"PUT", "COPY", "COMPLETE", "DELETE", "DELETE_MANY"}


@dataclass
class Request:
    head: bytes = field(repr=False)
    method: str
    kind: str
    """GET, HEAD, LIST, PUT, COPY, DELETE or DELETE_MANY. An upload in parts has BEGIN, PART,
    PART_COPY, COMPLETE and ABORT."""
    bucket: str
    key: str
    status: int | None = None
    ended: float | None = None
    """When the proxy was done with it, by `time.monotonic`."""

    @classmethod
    def parse(cls, head: bytes) -> Self:
        method, target, _ = head.decode("latin-1").split(" ", 2)
        path, _, query = target.partition("?")
        bucket, _, key = unquote(path)[1:].partition("/")
        names = {pair.partition("=")[0] for pair in query.split("&")}
        copies = b"\r\nx-amz-copy-source:" in head.lower()
        if method == "GET" and not key:
            kind = "LIST"
        elif "uploadId" in names:
            part = "PART_COPY" if copies else "PART"
            kind = {"PUT": part, "POST": "COMPLETE", "DELETE": "ABORT"}.get(method, method)
        elif method == "POST":
            kind = "DELETE_MANY" if "delete" in names else "BEGIN"
        else:
            kind = "COPY" if copies else method
        return cls(head, method, kind, bucket, key)

    @property
    def expects_continue(self) -> bool:
        return b"\r\nexpect: 100-continue" in self.head.lower()

    @property
    def changes_objects(self) -> bool:
        return self.kind in _CHANGES

    def is_like(self, method: str = "", kind: str = "", key: str = "") -> bool:
        """Whether it has this method, this kind, and a key that contains `key`."""
        return method in ("", self.method) and kind in ("", self.kind) and key in self.key


def error_answer(status: int, code: str) -> bytes:
    body = f"<Error><Code>{code}</Code><Message>The proxy refused it.</Message></Error>"
    head = f"HTTP/1.1 {status} {code}\r\nContent-Type: application/xml\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


class Wire:
    """One end of a connection. Bodies are read from it at `rate` bytes a second, if that is set."""

    def __init__(self, connection: socket.socket, rate: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._rate = connection, rate
        self._unread = b""
        self._due = 0.0  # When the bytes so far would have arrived, at the rate.
        self.send = connection.sendall

    def close(self) -> None:
        self._socket.close()
        for end in vars(self).pop("_pipe", ()):
            os.close(end)

    def hang_up(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)

    def has_hung_up(self) -> bool:
        """Only for a store that owes no answer."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def read_head(self) -> bytes:
        return self._read_through(b"\r\n\r\n")

    def read_answer(self, request: Request) -> bytes:
        """Returns the head of the store's final answer, and notes its status in `request`."""
        while (head := self.read_head()).startswith(b"HTTP/1.1 100"):
            pass
        request.status = int(head.split(None, 2)[1])
        return head

    def read_body(self, head: bytes) -> bytes:
        pieces: list[bytes] = []
        self._move_body(head, pieces.append, lambda size: self._read_to(pieces.append, size))
        return b"".join(pieces)

    def pass_body(self, head: bytes, to: Self) -> None:
        self._move_body(head, to.send, lambda size: self._splice_to(to, size))

    def _move_body(self, head: bytes, write: Callable, move: Callable[[int], int]) -> None:
        self._due = time.monotonic()
        if not _CHUNKED.search(head):
            length = _LENGTH.search(head)
            self._move(int(length[1]) if length else 0, write, move)
            return
        while size := int((line := self._read_through(b"\r\n")).split(b";")[0], 16):
            write(line)
            self._move(size + 2, write, move)
        while not line.endswith(b"\r\n\r\n"):
            line += self._read_through(b"\r\n")
        write(line)

    def _move(self, size: int, write: Callable, move: Callable[[int], int]) -> None:
        first, self._unread = self._unread[:size], self._unread[size:]
        if first:
            write(first)
        size -= len(first)
        while size:
            if not (moved := move(min(size, _PIECE))):
                raise OSError("The sender left in the middle of a body.")
            size -= moved
            if self._rate:
                # A connection that stood idle has saved up for one piece at most.
                now = time.monotonic()
                self._due = max(self._due, now - _PIECE / self._rate) + moved / self._rate
                if self._due > now + 0.002:
                    time.sleep(self._due - now)

    def _read_to(self, write: Callable, size: int) -> int:
        write(data := self._socket.recv(size))
        return len(data)

    def _splice_to(self, to: Self, size: int) -> int:
        moved = left = os.splice(self._socket.fileno(), self._pipe[1], size)
        while left:
            left -= os.splice(self._pipe[0], to._socket.fileno(), left)
        return moved

    @functools.cached_property
    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, _PIECE)
        return ends

    def _read_through(self, end: bytes) -> bytes:
        while end not in self._unread:
            if not (data := self._socket.recv(65536)):
                raise OSError("The other end has left.")
            self._unread += data
        text, _, self._unread = self._unread.partition(end)
        return text + end

"""Servers to put before a store: distant, counting, faulty, proxying or deaf ones."""

import select
import socket
import socketserver
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Self

from hack.lab.minio import Minio
from hack.lab.s3_wire import Request, Wire, error_answer

DISTANT = {"delay": 0.02, "rate": 90 << 20}
"""The arguments of a `Front` that is about as far away as S3 is from a node in its region."""


class _Server(socketserver.ThreadingTCPServer):
    """Gives each connection to `serve`, in a thread of its own."""

    daemon_threads, request_queue_size = True, 1024

    def __init__(self, serve: Callable[[socket.socket], None], host: str = "127.0.0.1") -> None:
        super().__init__((host, 0), socketserver.BaseRequestHandler)
        self._serve, self.port = serve, self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request: socket.socket, _address: object) -> None:
        with suppress(OSError):  # Either end may go away.
            self._serve(request)

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


@dataclass
class Fault:
    """What happens to the requests that match, until `end` or the end of a `with` block."""

    matches: Callable[[Request], bool]
    times: int | None = None
    """It catches at most this many requests."""
    answer: bytes | None = None
    """The client gets this in place of the store's answer. Empty bytes hang up."""
    holds: bool = False
    """The store gets the request only when the fault ends, even if the client has left."""
    reaches_store: bool = True
    caught: list[Request] = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)

    def end(self) -> None:
        self.ended.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class Front(_Server):
    """A proxy before a plain HTTP store, which counts requests and injects faults.

    Each answer comes `delay` seconds late, and each connection carries `rate` bytes a second.
    A fault takes the arguments of `Request.is_like`, `when=` for any other test, and `times=`.
    Of the faults that match a request, the newest catches it.
    """

    def __init__(
        self, minio: Minio, *, delay: float = 0, rate: float = 0, host: str = "127.0.0.1"
    ) -> None:
        self.delay, self.rate = delay, rate
        self.requests: list[Request] = []
        """Every request so far, in the order of arrival."""
        self._store = (minio.host, minio.port)
        self._faults: list[Fault] = []
        self._lock = threading.Lock()  # It guards `_faults`, and what each has caught.
        super().__init__(self._converse, host)
        self.endpoint = f"http://{host}:{self.port}"
        self.option = f"endpoint-url={self.endpoint}"

    def counts(self, since: int = 0) -> Counter[str]:
        """The requests by kind, from the index `since` of `requests` on."""
        return Counter(request.kind for request in self.requests[since:])

    def silence(self, **which) -> Fault:
        """Requests wait, and go on when the fault ends."""
        return self._inject(which, holds=True)

    def refuse(self, status: int = 403, code: str = "AccessDenied", **which) -> Fault:
        """Requests get this error, and never reach the store."""
        return self._inject(which, answer=error_answer(status, code), reaches_store=False)

    def carry_out_late(self, **which) -> Fault:
        """The client is hung up on, and the store gets its request when the fault ends."""
        return self._inject(which, answer=b"", holds=True)

    def lose_answers(self, **which) -> Fault:
        """The store carries requests out, and then the client is hung up on."""
        return self._inject(which, answer=b"")

    def __exit__(self, *_: object) -> None:
        for fault in self._faults:
            fault.end()
        super().__exit__()

    def _inject(self, which: dict, **effect) -> Fault:
        times, when = which.pop("times", None), which.pop("when", lambda _: True)
        fault = Fault(lambda request: request.is_like(**which) and when(request), times, **effect)
        with self._lock:
            self._faults.append(fault)
        return fault

    def _fault_for(self, request: Request) -> Fault | None:
        with self._lock:
            self.requests.append(request)
            for fault in reversed(self._faults):
                is_over = fault.ended.is_set() or len(fault.caught) == fault.times
                if not is_over and fault.matches(request):
                    fault.caught.append(request)
                    return fault
        return None

    def _converse(self, connection: socket.socket) -> None:
        with closing(Wire(connection, self.rate)) as client, ExitStack() as stores:
            store = None
            while True:
                request = Request.parse(client.read_head())
                try:
                    fault = self._fault_for(request)
                    if request.expects_continue:
                        time.sleep(self.delay)
                        client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
                    if fault:
                        stays_open = self._suffer(fault, request, client)
                    else:
                        if store is None or store.has_hung_up():
                            stores.close()
                            store = stores.enter_context(self._connect())
                        stays_open = self._pass_on(request, client, store)
                finally:
                    request.ended = time.monotonic()
                if not stays_open:
                    return

    def _connect(self) -> closing[Wire]:
        return closing(Wire(socket.create_connection(self._store), self.rate))

    def _pass_on(self, request: Request, client: Wire, store: Wire) -> bool:
        store.send(request.head)
        try:
            client.pass_body(request.head, store)
        except ConnectionError:  # A store that refuses may not wait for the whole body.
            self._answer(request, store.read_answer(request), client, store)
            return False
        return self._answer(request, store.read_answer(request), client, store)

    def _answer(self, request: Request, head: bytes, client: Wire, store: Wire) -> bool:
        """Returns whether the client's connection can take another request."""
        time.sleep(self.delay)
        client.send(head)
        if request.method != "HEAD" and request.status not in (204, 304):
            store.pass_body(head, client)
        return b"\r\nconnection: close" not in (head + request.head).lower()

    def _suffer(self, fault: Fault, request: Request, client: Wire) -> bool:
        body = client.read_body(request.head)
        if not fault.reaches_store:
            request.status = int(fault.answer.split()[1])
            client.send(
                fault.answer.partition(b"<")[0] if request.method == "HEAD" else fault.answer
            )
            return True
        if fault.holds:
            if fault.answer is not None:
                client.hang_up()
            fault.ended.wait()
        with self._connect() as store:
            with suppress(ConnectionError):
                store.send(request.head + body)
            head = store.read_answer(request)
            return fault.answer is None and self._answer(request, head, client, store)


class Stall(Front):
    """While `flowing` is clear, a request whose first line holds `marker` waits."""

    def __init__(self, minio: Minio, marker: bytes) -> None:
        super().__init__(minio)
        self._fault = self.silence(when=lambda request: marker in request.head.split(b"\r\n")[0])
        self.flowing = self._fault.ended
        self.flowing.set()

    @property
    def held(self) -> bool:
        return bool(self._fault.caught)


@contextmanager
def front(store_port: int, before=lambda client, first: first) -> Iterator[int]:
    """A port that passes connections on to the store's, whatever they speak.

    `before` gets the first bytes of each, and returns what to pass on, or None to hang up.
    """

    def serve(client: socket.socket) -> None:
        if (first := before(client, client.recv(65536))) is not None:
            with socket.create_connection(("127.0.0.1", store_port)) as store:
                store.sendall(first)
                _relay({client: store, store: client})

    with _Server(serve) as server:
        yield server.port


def _relay(peers):
    while True:
        for ready in select.select(list(peers), [], [])[0]:
            if not (data := ready.recv(65536)):
                return
            peers[ready].sendall(data)


def proxy(store_port, asked, needs=b""):
    """An HTTP proxy whose every tunnel leads to the store. `asked` collects their targets."""

    def tunnel(client, request):
        asked.append(request.split()[1].decode())
        allowed = needs in request
        client.sendall(b"HTTP/1.1 %d -\r\n\r\n" % (200 if allowed else 407))
        return b"" if allowed else None

    return front(store_port, tunnel)


@contextmanager
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@contextmanager
def dropping_port():
    """The kernel drops what is sent to open a connection here, as the queue is full."""
    with ExitStack() as sockets:
        server = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        sockets.enter_context(socket.create_connection(server.getsockname()))
        yield server.getsockname()[1]

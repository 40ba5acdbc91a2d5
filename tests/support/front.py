"""Small servers to put before a store, on the caller's loopback: slow, proxying or deaf ones."""

import select
import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def front(store_port, before=lambda client, first: first):
    """A port that passes connections on to the store's.

    `before` gets the first bytes of each, and returns what to pass on, or None to hang up.
    """

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                first = before(self.request, self.request.recv(65536))
                if first is not None:
                    with socket.create_connection(("127.0.0.1", store_port)) as store:
                        store.sendall(first)
                        _relay({self.request: store, store: self.request})

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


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

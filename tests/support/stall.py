"""A store that stalls on some requests and answers the rest: a proxy in front of MinIO."""

import socket
import socketserver
import threading
from contextlib import suppress


class Stall(socketserver.ThreadingTCPServer):
    """While `flowing` is clear, a request that holds `marker` waits."""

    daemon_threads = True

    def __init__(self, minio, marker):
        super().__init__(("127.0.0.1", 0), _Pipe)
        self.store, self.marker, self.held = (minio.host, minio.port), marker, False
        self.option = f"endpoint-url=http://127.0.0.1:{self.server_address[1]}"
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Pipe(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.store) as store, suppress(OSError):
            threading.Thread(target=self._answers, args=(store,), daemon=True).start()
            while data := self.request.recv(65536):
                if self.server.marker in data.partition(b"\r\n")[0]:
                    self.server.held |= not self.server.flowing.is_set()
                    self.server.flowing.wait()
                store.sendall(data)

    def _answers(self, store):
        with suppress(OSError):
            while data := store.recv(65536):
                self.request.sendall(data)

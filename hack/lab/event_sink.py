"""An API server that takes Events and is down for all else, so a bare node shows what it posts."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hack.lab.bare_node import KUBECONFIG


class EventSink(ThreadingHTTPServer):
    """Enter it before the node's agent starts."""

    def __init__(self, node):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.events = []
        cluster = {"name": "none", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}
        (node.folder / "kubeconfig").write_text(json.dumps(KUBECONFIG | {"clusters": [cluster]}))
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(OSError, ValueError):  # The agent was killed in the middle.
            super().handle()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.events.append(json.loads(body))
        self._answer(201, body)

    def do_GET(self):
        self._answer(503, b"{}")

    def _answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """`events` is the log."""

"""A proxy in front of the real API server, for races, lying watches, refusals and outages."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import urllib3
import yaml

from hack.lab.waiting import wait_until


@dataclass
class Request:
    verb: str
    """The HTTP method, or WATCH."""
    path: str
    body: bytes
    time: float = field(default_factory=time.monotonic)
    status: int | None = None

    @property
    def patches_taints(self) -> bool:
        return self.verb == "PATCH" and b"/spec/taints" in self.body


@dataclass(frozen=True)
class Refusal:
    status: int
    """Zero drops the connection."""
    message: str = "refused by the proxy"
    retry_after: int = 0


class ApiProxy:
    """Clients use `kubeconfig`. Replace either hook at any time."""

    def __init__(self, upstream: Path, folder: Path) -> None:
        self.before: Callable[[Request], Refusal | None] = lambda request: None
        """Runs before a request is passed on, which is the moment to race with it."""
        self.rewrite: Callable[[dict], list[dict]] = lambda event: [event]
        """Turns each event of a watch into the events that the client gets."""
        self.requests: list[Request] = []
        config = yaml.safe_load(upstream.read_text())
        cluster = config["clusters"][0]["cluster"]
        self._upstream = cluster["server"]
        self._pool = urllib3.PoolManager(ca_certs=cluster["certificate-authority"], maxsize=8)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        config["clusters"][0]["cluster"] = {
            "server": f"http://127.0.0.1:{self._server.server_port}"
        }
        self.kubeconfig = folder / "proxy.conf"
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def taint_patches(self) -> list[Request]:
        """Each with its status. A test can see a patch's effect before the proxy sees that."""
        patches = [request for request in self.requests if request.patches_taints]
        wait_until(lambda: all(patch.status is not None for patch in patches), interval=0.01)
        return patches

    def forward(self, method: str, target: str, **options) -> urllib3.BaseHTTPResponse:
        return self._pool.request(
            method, self._upstream + target, preload_content=False, retries=False, **options
        )

    def __enter__(self) -> "ApiProxy":
        return self

    def __exit__(self, *_) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError, urllib3.exceptions.HTTPError):  # Either end may go away.
            super().handle()

    def _relay(self) -> None:
        proxy, url = self.server.proxy, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request("WATCH" if "watch=true" in url.query else self.command, url.path, body)
        proxy.requests.append(request)
        if refusal := proxy.before(request):
            request.status = refusal.status
            self._refuse(refusal)
            return
        kept = ("Authorization", "Content-Type", "Accept", "User-Agent")
        headers = {name: self.headers[name] for name in kept if name in self.headers}
        answer = proxy.forward(self.command, self.path, body=body or None, headers=headers)
        request.status = answer.status
        if request.verb == "WATCH" and answer.status == 200:
            with answer:
                self._stream(answer)
        else:
            self._send(answer.status, answer.data)

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = _relay

    def _refuse(self, refusal: Refusal) -> None:
        if not refusal.status:
            self.close_connection = True
            return
        body = {"kind": "Status", "code": refusal.status, "message": refusal.message}
        self._send(refusal.status, json.dumps(body).encode(), refusal.retry_after)

    def _send(self, status: int, body: bytes, retry_after: int = 0) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if retry_after:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, answer: urllib3.BaseHTTPResponse) -> None:
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for line in answer:
            for event in self.server.proxy.rewrite(json.loads(line)):
                chunk = json.dumps(event).encode() + b"\n"
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_) -> None:
        """`requests` is the log."""

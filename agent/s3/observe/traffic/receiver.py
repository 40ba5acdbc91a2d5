"""Takes the daemons' OTLP posts on a loopback port.

Any process in the node's network can connect, so a body is read only after a daemon's token.
"""

import http.client
import io
import time
from collections.abc import Callable

from agent.report.bounded import BoundedHandler, BoundedServer
from agent.s3.observe.traffic.report import BadReport, Report, read_report

HOST = "127.0.0.1"
TOKEN_HEADER = "x-daemon-token"

_BODY_LIMIT = 64 << 10

Sink = Callable[[Report], None]


class Receiver(BoundedServer):
    """`sink_for` gives where a token's reports go, or None if no daemon has that token."""

    def __init__(self, port: int, sink_for: Callable[[str], Sink | None]) -> None:
        super().__init__(HOST, port, _ReportHandler)
        self.sink_for = sink_for
        self.refused = 0
        self.port: int = self.socket.getsockname()[1]

    def serve(self, seconds: float) -> None:
        """Take posts for that long."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.timeout = left
            self.handle_request()


class _ReportHandler(BoundedHandler):
    server: Receiver
    head_limit = 4 << 10

    def do_POST(self) -> None:
        try:
            status, text = self._take()
        except http.client.HTTPException:
            status, text = 400, "there are too many headers"
        except BadReport as error:
            status, text = 400, str(error)
        self.answer(status, text.encode())

    do_GET = do_POST

    def _take(self) -> tuple[int, str]:
        if (self.command, self.path) != ("POST", "/v1/metrics"):
            return 404, "the only route is POST /v1/metrics"
        headers = http.client.parse_headers(io.BytesIO(self.head))
        sink = self.server.sink_for(str(headers.get(TOKEN_HEADER, "")))
        if sink is None:
            return 403, "no daemon has that token"
        length = str(headers.get("content-length", ""))
        if not (length.isascii() and length.isdecimal()):
            return 400, "it needs a Content-Length"
        if int(length) > _BODY_LIMIT:
            return 413, f"a post may have at most {_BODY_LIMIT} bytes"
        self.server.trust(self.connection)
        sink(read_report(self.body(int(length))))
        return 200, ""

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        self.server.refused += code != 200

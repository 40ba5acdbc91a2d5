"""A store that only lists and reads, for keys that MinIO would not take, or would take long to.

Each object's bytes are its own key. It checks no signature.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_LAST = "\U0010ffff"


class MadeUpStore(ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 1024

    def __init__(self, keys: Iterable[str]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.keys, self.requests = sorted(keys), 0
        self.changes: list[str] = []
        """The first lines of the requests that would have changed it. They are refused."""
        self.option = f"endpoint-url=http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def listing(self, query: dict[str, str]) -> str:
        prefix, found = query.get("prefix", ""), []
        shown = quote if query.get("encoding-type") else str
        after = unquote(query.get("continuation-token") or query.get("marker") or "")
        at = bisect_left(
            self.keys, max(prefix, after and after + _LAST * after.endswith("/") + "\0")
        )
        while at < len(self.keys) and (key := self.keys[at]).startswith(prefix):
            if len(found) == int(query.get("max-keys", 1000)):
                token = f"<NextContinuationToken>{quote(after)}</NextContinuationToken>"
                found.append(
                    f"<IsTruncated>true</IsTruncated>{token}<NextMarker>{after}</NextMarker>"
                )
                break
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                after, at = f"{prefix}{name}/", bisect_left(self.keys, f"{prefix}{name}/{_LAST}")
                found.append(f"<CommonPrefixes><Prefix>{shown(after)}</Prefix></CommonPrefixes>")
            else:
                after, at = key, at + 1
                found.append(
                    f'<Contents><Key>{shown(key)}</Key><Size>{len(key)}</Size><ETag>"1"</ETag>'
                    "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
                )
        encoding = "<EncodingType>url</EncodingType>" * (shown is quote)
        return f"<ListBucketResult>{encoding}{''.join(found)}</ListBucketResult>"


class _Handler(BaseHTTPRequestHandler):
    server: MadeUpStore
    protocol_version, wbufsize = "HTTP/1.1", 1 << 20

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def do_GET(self) -> None:
        self.server.requests += 1
        url, keys = urlsplit(self.path), self.server.keys
        if not (key := unquote(url.path[1:].partition("/")[2])):
            self._answer(200, self.server.listing(dict(parse_qsl(url.query))))
        elif keys[(at := bisect_left(keys, key)) : at + 1] == [key]:
            self._answer(200, key)
        else:
            self._answer(404, "<Error><Code>NoSuchKey</Code></Error>")

    def do_PUT(self) -> None:
        self.server.changes.append(self.requestline)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._answer(403, "<Error><Code>AccessDenied</Code></Error>")

    do_HEAD = do_GET
    do_POST = do_DELETE = do_PUT

    def _answer(self, status: int, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else text.encode())

    def log_message(self, *_: object) -> None:
        """`requests` counts them."""

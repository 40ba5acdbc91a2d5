"""A store may send an empty page in the middle of a listing. MinIO never does, so one is played."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from hack.lab.bare_node import PROGRAM
from hack.lab.process import run

PAGES = [["first"], [], [], ["last"]]
OBJECT = (
    "<Contents><Key>{}</Key><Size>1</Size><ETag>1</ETag>"
    "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
)


class Listing(BaseHTTPRequestHandler):
    def do_GET(self):
        query = parse_qs(urlsplit(self.path).query)
        page = int(query.get("continuation-token", query.get("marker", ["0"]))[0])
        body, more = "".join(map(OBJECT.format, PAGES[page])), page + 1 < len(PAGES)
        body += f"<IsTruncated>{str(more).lower()}</IsTruncated>"
        for tag in ("NextContinuationToken", "NextMarker") if more else ():
            body += f"<{tag}>{page + 1}</{tag}>"
        body = f"<ListBucketResult>{body}</ListBucketResult>"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.mark.parametrize("mode", ["direct", "staged"])
def test_a_listing_goes_on_past_empty_pages(node, mode):
    version = run([PROGRAM, "--version"]).stdout
    if mode == "direct" and version.startswith(("mount-s3 1.23.", "mount-s3 1.24.")):
        pytest.skip("mount-s3 stops at an empty page before 1.25")
    with ThreadingHTTPServer(("127.0.0.1", 0), Listing) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        endpoint = f"endpoint-url=http://127.0.0.1:{store.server_port}"
        pod = node.start().pod("paged", endpoint, writeMode=mode).publish()
        assert sorted(os.listdir(pod.target)) == ["first", "last"]
        store.shutdown()

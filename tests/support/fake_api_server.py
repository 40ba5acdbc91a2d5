"""An API server on loopback that only reads, for the states that one real node cannot show."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

AGENT_LABELS = {
    "app.kubernetes.io/part-of": "csi-node-agent",
    "app.kubernetes.io/component": "agent",
}


class FakeApiServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = []
        self.metrics = {}
        """The page of each agent's pod, by its name. The port of any other pod is closed."""
        self.refusals = {}
        """By a word in the path: the statuses with which to refuse it, one for each request."""
        self.requests = []
        """The path and the headers of each."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, resource, name, namespace=None, *, metadata=None, **body):
        names = {"name": name, "uid": f"uid-{name}", "resourceVersion": "1"}
        names |= {"creationTimestamp": "2020-01-01T00:00:00Z"}
        names |= {"namespace": namespace} if namespace else {}
        item = {"metadata": names | (metadata or {}), "spec": {}, "status": {}} | body
        self.objects.append((resource, item))
        return item

    def answer(self, path, query):
        for word, statuses in self.refusals.items():
            if word in path and (status := next(statuses, None)):
                return status, {"message": "refused"}
        parts = path.split("/")[3 if path.startswith("/api/") else 4 :]
        namespace = None
        if parts[0] == "namespaces" and len(parts) > 2:
            _, namespace, *parts = parts
        if "proxy" in parts:
            page = self.metrics.get(parts[1].partition(":")[0])
            return (200, page) if page else (503, {"message": "dial tcp: i/o timeout"})
        items = [
            item
            for resource, item in self.objects
            if resource == parts[0] and namespace in (None, item["metadata"].get("namespace"))
        ]
        if len(parts) == 1:
            return 200, {"metadata": {}, "items": [i for i in items if _is_selected(i, query)]}
        found = next((item for item in items if item["metadata"]["name"] == parts[1]), None)
        return (200, found) if found else (404, {"message": f'{parts[0]} "{parts[1]}" not found'})


def _is_selected(item, query):
    labels = item["metadata"].get("labels") or {}
    for term in filter(None, query.get("labelSelector", "").split(",")):
        if labels.get(term.split("=")[0]) != term.split("=")[1]:
            return False
    for term in filter(None, query.get("fieldSelector", "").split(",")):
        field, wanted = term.split("=")
        value = item
        for key in ("source.component" if field == "source" else field).rstrip("!").split("."):
            value = (value or {}).get(key)
        if ((value or "") == wanted) == field.endswith("!"):
            return False
    return True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((url.path, self.headers))
        status, body = self.server.answer(url.path, dict(parse_qsl(url.query)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass

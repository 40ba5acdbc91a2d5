"""JSON requests to the API server, each with a deadline, and none retried unasked."""

import json
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

import urllib3

from agent import __version__
from agent.base.logs import Log
from agent.base.loop import OutsideError

if TYPE_CHECKING:
    from agent.kube.kubeconfig import Login

log = Log(__name__)

Json = dict[str, Any]

JSON_PATCH = "application/json-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

_CONNECT_TIMEOUT = 5.0
_READ_TIMEOUT = 15.0
_WHILE_THROTTLED = urllib3.Retry(
    status=6,
    connect=False,
    read=False,
    other=0,
    status_forcelist=[429],
    backoff_factor=0.25,
    raise_on_status=False,
)


class ApiError(OutsideError):
    """A failed request. `status` is 0 when no answer came."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(f"HTTP {status}: {message}" if status else message)
        self.status = status
        self.message = message
        self.retry_after = retry_after


def segment(name: str) -> str:
    """An object's name as one segment of a path."""
    return quote(name, safe="")


class Api:
    def __init__(
        self,
        source: "Login | str | None",
        *,
        connections: int = 8,
        waits_if_throttled: bool = False,
    ) -> None:
        """`source` may be a kubeconfig's path, or None for this pod's identity. Raises ConfigError.

        Only a command waits when it is throttled. The agent's loops pace themselves.
        """
        # The Kubernetes client is slow to load, and many modules need only this one's types.
        from agent.kube.kubeconfig import Login

        if not isinstance(source, Login):
            source = Login.of_kubeconfig(source) if source else Login.of_this_pod()
        self._login = source
        self._pool = source.pool(connections)
        self._retries = _WHILE_THROTTLED if waits_if_throttled else False
        self._lock = threading.Lock()
        self._denied: set[str] = set()
        self._counts: dict[tuple[str, int], int] = {}

    def request_counts(self) -> dict[tuple[str, int], int]:
        """Requests so far by verb (WATCH apart from GET) and status."""
        with self._lock:
            return dict(self._counts)

    def get(self, path: str, **query: str | int) -> Json:
        return self._json("GET", path, query)

    def text(self, path: str, timeout: float = _READ_TIMEOUT, **query: str | int) -> str:
        """What is not an object, such as a log."""
        return self._send("GET", path, query, None, "", timeout).data.decode(errors="replace")

    def find(self, path: str) -> Json | None:
        """Like `get`, but an object that does not exist is None."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def pages(self, path: str, **query: str | int) -> Iterator[Json]:
        """A list, one page at a time, so that memory does not follow the cluster's size."""
        query = {"limit": 250, **query}
        while True:
            page = self.get(path, **query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    def items(self, path: str, **query: str | int) -> Iterator[Json]:
        for page in self.pages(path, **query):
            yield from page["items"] or ()

    def create(self, path: str, body: Json) -> Json:
        return self._json("POST", path, {}, body)

    def patch(self, path: str, body: Json | list[Json], content_type: str) -> Json:
        return self._json("PATCH", path, {}, body, content_type)

    def delete(self, path: str, options: Json) -> Json:
        return self._json("DELETE", path, {}, options)

    def watch(self, path: str, seconds: int, **query: str | int) -> Iterator[Json]:
        """Events until the server ends the stream. A silent connection raises soon after."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        response = self._send("WATCH", path, query, None, "", seconds + _READ_TIMEOUT)
        try:
            for line in response:
                event = json.loads(line)
                if not (isinstance(event, dict) and "type" in event):
                    raise ValueError("it sent something that is not an event")
                _require_object(event.get("object"))
                if event["type"] == "ERROR":
                    raise ApiError(event["object"].get("code", 0), event["object"].get("message"))
                yield event
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise ApiError(0, f"the watch broke: {_cause(error)}") from error
        finally:
            response.close()
            response.release_conn()

    def _json(
        self,
        verb: str,
        path: str,
        query: Mapping[str, str | int],
        body: object = None,
        content_type: str = "application/json",
    ) -> Json:
        response = self._send(verb, path, query, body, content_type, _READ_TIMEOUT)
        try:
            answer: Json = json.loads(response.data)
        except ValueError as error:
            raise ApiError(0, "the API server's answer is not JSON") from error
        _require_object(answer)
        return answer

    def _send(
        self,
        verb: str,
        path: str,
        query: Mapping[str, str | int],
        body: object,
        content_type: str,
        read_timeout: float,
    ) -> urllib3.BaseHTTPResponse:
        headers = urllib3.HTTPHeaderDict()
        headers |= {"Accept": "application/json", "User-Agent": f"csi-node-agent/{__version__}"}
        if body is not None:
            headers["Content-Type"] = content_type
        status = 0
        try:
            headers.extend(self._login.headers())
            response: urllib3.BaseHTTPResponse = self._pool.request(
                "GET" if verb == "WATCH" else verb,
                self._login.configuration.host + path + (f"?{urlencode(query)}" if query else ""),
                body=None if body is None else json.dumps(body),
                headers=headers,
                timeout=urllib3.Timeout(connect=_CONNECT_TIMEOUT, read=read_timeout),
                retries=self._retries,
                redirect=False,
                preload_content=verb != "WATCH",
            )
            status = response.status
            if status >= 300:
                raise self._refusal(response)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ApiError(0, f"cannot reach the API server: {_cause(error)}") from error
        finally:
            with self._lock:
                self._counts[verb, status] = self._counts.get((verb, status), 0) + 1
        return response

    def _refusal(self, response: urllib3.BaseHTTPResponse) -> ApiError:
        try:
            message = str(json.loads(response.data)["message"])
        except (ValueError, KeyError, TypeError):
            message = response.reason or "no reason given"
        if response.status == 403 and " cannot " in message:
            # RBAC's own words name the verb and the resource. Callers need not log them again.
            permission = "cannot " + message.split(" cannot ", 1)[1].split(" in the namespace")[0]
            if permission not in self._denied:
                self._denied.add(permission)
                log.error("missing permission; add it to the agent's ClusterRole", agent=permission)
        wait = response.headers.get("Retry-After", "")
        return ApiError(response.status, message, min(int(wait), 60) if wait.isdecimal() else 0)


def _require_object(answer: object) -> None:
    """Refuses JSON of another shape, as from a proxy, which would make a loop raise."""
    if not (isinstance(answer, dict) and isinstance(answer.get("metadata"), dict)):
        raise ApiError(0, "the API server's answer is not a Kubernetes object")


def _cause(error: BaseException) -> str:
    """The innermost reason, without the object addresses that would make each one look new."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return str(error) or type(error).__name__

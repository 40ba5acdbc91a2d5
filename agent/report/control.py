"""The socket behind `status` and `explain`: one line of JSON each way, for its owner only."""

import json
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agent.base.logs import Log
from agent.base.sockets import is_listening, short_address

log = Log(__name__)

Handler = Callable[[dict[str, Any]], dict[str, Any]]

SCHEMA_VERSION = 1
"""Of the answers in docs/reference/output.md. Adding a field does not change it."""

_REQUEST_LIMIT = 4096


class ControlError(Exception):
    """A message for the person who asked. Handlers raise it too."""


class ControlServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path: Path, handlers: Mapping[str, Handler]) -> None:
        self.handlers = handlers
        if is_listening(path):
            raise OSError("another agent is listening on it")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.is_socket():
            path.unlink()
        with short_address(path) as address:
            super().__init__(address, _ControlHandler, bind_and_activate=False)
            self.server_bind()
        os.chmod(path, 0o600)  # Before listen, so nobody else ever connects.
        self.server_activate()

    def start(self) -> None:
        threading.Thread(
            target=self.serve_forever, args=(3600,), name="control", daemon=True
        ).start()


class _ControlHandler(socketserver.StreamRequestHandler):
    server: ControlServer
    timeout = 10

    def handle(self) -> None:
        try:
            if line := self.rfile.readline(_REQUEST_LIMIT):
                self.wfile.write(json.dumps(self._answer(line), default=str).encode() + b"\n")
        except OSError:
            return

    def _answer(self, line: bytes) -> dict[str, Any]:
        try:
            request = json.loads(line)
            handler, arguments = self.server.handlers[request["command"]], request["arguments"]
        except (ValueError, KeyError, TypeError):
            return {"error": f"the agent does not know this request (limit {_REQUEST_LIMIT} bytes)"}
        try:
            return {"result": handler(arguments)}
        except ControlError as error:
            return {"error": str(error)}
        except Exception:
            log.exception("control request failed", command=request["command"])
            return {"error": "the agent failed to answer; its log says why"}


def ask(path: Path, command: str, timeout: float = 120, **arguments: Any) -> dict[str, Any]:
    try:
        with short_address(path) as address, socket.socket(socket.AF_UNIX) as client:
            client.settimeout(timeout)
            client.connect(address)
            client.sendall(
                json.dumps({"command": command, "arguments": arguments}).encode() + b"\n"
            )
            answer = json.loads(client.makefile("rb").readline())
    except (OSError, ValueError) as error:
        raise ControlError(
            f"no agent answers at {path} ({getattr(error, 'strerror', None) or error}). Run this "
            "as root in the agent's pod, or give the agent's --control-socket. From elsewhere, "
            "set KUBECONFIG or give --kubeconfig."
        ) from error
    if "error" in answer:
        raise ControlError(answer["error"])
    result: dict[str, Any] = answer["result"]
    return result

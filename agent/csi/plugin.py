"""Serves a CSI plugin that is written as plain functions from request to response."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import grpc

from agent.base.logs import Log
from agent.csi.gen import csi_pb2
from agent.csi.server import SocketServer

log = Log(__name__)

Code = grpc.StatusCode
Method = Callable[[Any], Any]
Observer = Callable[[str, str, float], None]
"""Takes the method's name, the result code's name and the seconds taken."""

# kubelet makes one call per pod and volume at a time. Threads start only when all are busy, and
# there must be enough that the pods of one slow volume leave some for the others.
_WORKERS = 512
_MESSAGE_LIMIT = 1500


class CsiError(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def serve_plugin(path: Path, methods: Mapping[str, Method], observe: Observer) -> SocketServer:
    """Serve a CSI plugin on the socket `path`.

    `methods` is keyed by rpc name. Any other rpc answers UNIMPLEMENTED.
    """

    def add_services(server: grpc.Server) -> None:
        for service in csi_pb2.DESCRIPTOR.services_by_name.values():
            handlers = {
                name: _handler(name, method, observe)
                for name, method in methods.items()
                if name in service.methods_by_name
            }
            generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
            server.add_generic_rpc_handlers([generic])

    return SocketServer(path, add_services, _WORKERS)


def _handler(name: str, method: Method, observe: Observer) -> "grpc.RpcMethodHandler[Any, Any]":
    def call(request: Any, context: grpc.ServicerContext) -> Any:
        started, code = time.monotonic(), Code.OK
        try:
            response = method(request)
        except CsiError as error:
            code, message = error.code, str(error)
        except Exception as error:
            # Not UNKNOWN: after a final code kubelet forgets a volume that may be half published.
            log.exception("CSI call failed", method=name)
            code, message = Code.UNAVAILABLE, f"{type(error).__name__} in the agent; see its log"
        observe(name, code.name, time.monotonic() - started)
        if code is not Code.OK:
            context.abort(code, message[:_MESSAGE_LIMIT].encode(errors="replace").decode())
        return response

    asked = getattr(csi_pb2, f"{name}Request")
    serialize = getattr(csi_pb2, f"{name}Response").SerializeToString
    return grpc.unary_unary_rpc_method_handler(call, asked.FromString, serialize)

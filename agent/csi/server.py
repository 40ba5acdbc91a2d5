"""A gRPC server on a Unix socket that stays in place when the agent exits."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc

from agent.base.sockets import short_address

# kubelet opens a connection for every call, so what a connection costs is paid all day.
_OPTIONS = (("grpc.enable_channelz", 0), ("grpc.http2.bdp_probe", 0))


class SocketServer:
    """A gRPC server that binds under a temporary name and renames its socket over `path`.

    So the path never goes missing, which matters to a symlink that kubelet follows, and stopping
    cannot unlink a successor's socket, as grpcio otherwise would.
    """

    def __init__(
        self, path: Path, add_services: Callable[[grpc.Server], None], workers: int
    ) -> None:
        path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        pool = ThreadPoolExecutor(workers, thread_name_prefix=path.name)
        self._server = grpc.server(pool, options=_OPTIONS)
        add_services(self._server)
        staged = path.with_name(f".{path.name}")
        self._cleanup = ExitStack()
        address = self._cleanup.enter_context(short_address(staged))
        try:
            self._server.add_insecure_port(f"unix:{address}")
        except RuntimeError as error:
            self._cleanup.close()
            raise OSError(f"cannot listen on {path}") from error
        os.chmod(staged, 0o600)
        self._server.start()
        os.replace(staged, path)

    def stop(self, grace: float = 0) -> None:
        self._server.stop(grace).wait(grace + 1)
        self._cleanup.close()

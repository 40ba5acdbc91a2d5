"""The agent's side of the node's holder: starts it, adopts it, and asks it to hold and release."""

import errno
import json
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from agent.base.loop import OutsideError
from agent.base.sockets import is_listening, short_address
from agent.helpers.jobs import HolderJob
from agent.helpers.spawn import Helper, send, spawn
from agent.linux.cgroups import Cgroups
from agent.linux.mounts import closing
from agent.s3.layout import Layout

_ANSWER_SECONDS = 10.0


class Holder:
    """Only one thread may use it."""

    def __init__(self, layout: Layout, cgroups: Cgroups) -> None:
        self._socket = layout.holder_socket
        self._cgroup = layout.holder_cgroup
        self._cgroups = cgroups
        self._child: Helper | None = None

    def notes(self) -> dict[str, str]:
        """The note of each hold, by its name."""
        with suppress(FileNotFoundError, ConnectionError):
            return dict(self._ask({})["notes"])
        return {}

    def hold(self, name: str, pause: int, note: str, keep_open: Sequence[int]) -> None:
        """Keep the PID namespace of the process `pause` from ending."""
        self.start()
        with closing(os.open(f"/proc/{pause}/ns/pid", os.O_RDONLY)) as namespace:
            self._ask({"hold": name, "note": note}, namespace, *keep_open)

    def release(self, name: str) -> None:
        with suppress(FileNotFoundError, ConnectionError):
            self._ask({"release": name})

    def stop(self) -> None:
        """End the holder, and with it every hold."""
        self._cgroups.remove(self._cgroup)
        self._socket.unlink(missing_ok=True)
        if self._child:
            self._child.kill()
            self._child.wait()
            self._child = None

    def start(self) -> None:
        """Start the holder, unless it runs."""
        if is_listening(self._socket):
            return
        self.stop()
        with socket.socket(socket.AF_UNIX) as listener, short_address(self._socket) as address:
            listener.bind(address)
            self._socket.chmod(0o600)
            listener.listen()
            quiet, fd = subprocess.DEVNULL, listener.fileno()
            self._child = spawn("holder", stdout=quiet, stderr=quiet, pass_fds=[fd])
            send(self._child, HolderJob(cgroups=self._cgroups.create(self._cgroup), socket=fd))

    def _ask(self, request: dict[str, str], *descriptors: int) -> Any:
        with short_address(self._socket) as address, socket.socket(socket.AF_UNIX) as to:
            to.settimeout(_ANSWER_SECONDS)
            try:
                to.connect(address)
                socket.send_fds(to, [json.dumps(request).encode()], descriptors)
                with to.makefile("rb") as file:
                    data = file.read()
            except (TimeoutError, BlockingIOError) as error:
                self._cgroups.resume(self._cgroup)
                raise OutsideError("the holder does not answer") from error
        answer = json.loads(data) if data else {"errno": errno.ECONNRESET}
        if code := answer.get("errno"):
            raise OSError(code, os.strerror(code))
        return answer

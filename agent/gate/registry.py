"""kubelet's plugins_registry folder: who registers what there, and where our own files go."""

import contextlib
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agent.base.logs import Log
from agent.base.sockets import is_listening
from agent.csi.client import CallError, PluginClient, Registration
from agent.csi.registration import CSI_PLUGIN
from agent.linux.processes import boot_id
from agent.linux.syscalls import watch_names

log = Log(__name__)

_LINK_SUFFIX = "-agent.sock"
_SOCKET_NAME = "agent-reg.sock"
_GET_INFO_TIMEOUT = 1.0
_WATCH_RETRY = 60.0

SocketId = tuple[int, int]


def socket_id(path: Path) -> SocketId | None:
    """A socket's identity, which changes when the path is bound anew. None if there is none."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_ino, status.st_mtime_ns) if stat.S_ISSOCK(status.st_mode) else None


@dataclass(frozen=True)
class OurFiles:
    """What the agent keeps on the node to register one driver."""

    link: Path
    """kubelet drops the driver's CSINode entry when this goes, so it outlives the agent."""
    socket: Path
    receipt: Path
    """Two lines: the run of kubelet that knows the driver, and the socket that it was given."""

    def read_receipt(self) -> str:
        try:
            return self.receipt.read_text()
        except (OSError, ValueError):
            return ""

    def endpoint(self) -> Path | None:
        socket = self.read_receipt().partition("\n")[2].strip()
        return Path(socket) if socket else None

    def remove(self) -> None:
        for path in (self.link, self.socket, self.receipt):
            if os.path.lexists(path):
                path.unlink()
        with contextlib.suppress(OSError):  # The plugin's own files keep the folder.
            self.socket.parent.rmdir()


class Registry:
    def __init__(self, kubelet_dir: Path) -> None:
        self._kubelet_dir = kubelet_dir
        self._folder = kubelet_dir / "plugins_registry"
        self._answers: dict[Path, tuple[SocketId, Registration]] = {}

    def default_socket(self, driver: str) -> Path:
        return self._kubelet_dir / "plugins" / driver / "csi.sock"

    def sidecar_socket(self, driver: str) -> Path:
        """Where the stock registrar listens."""
        return self._folder / f"{driver}-reg.sock"

    def our_files(self, driver: str) -> OurFiles:
        socket = self.default_socket(driver).with_name(_SOCKET_NAME)
        link = self._folder / f"{driver}{_LINK_SUFFIX}"
        return OurFiles(link, socket, socket.with_suffix(".receipt"))

    def linked_drivers(self) -> list[str]:
        """The drivers that this agent, or an earlier one, has registered."""
        links = self._folder.glob(f"*{_LINK_SUFFIX}")
        return sorted(link.name.removesuffix(_LINK_SUFFIX) for link in links if _is_ours(link))

    def kubelet_run(self) -> str:
        """Text that changes when kubelet restarts, as it then binds this socket anew."""
        return f"{boot_id()} {socket_id(self._kubelet_dir / 'pod-resources' / 'kubelet.sock')}"

    def live_registrar(self, driver: str) -> tuple[Path, Path] | None:
        """Another process's registration socket for `driver`, and the CSI socket that it names."""
        answers = self._registrations()
        for path, answer in answers.items():
            if (answer.kind, answer.name) == (CSI_PLUGIN, driver):
                return path, _endpoint(path, answer)
        silent = self.sidecar_socket(driver)
        if silent not in answers and is_listening(silent):
            return silent, self.default_socket(driver)
        return None

    def drivers_by_folder(self) -> dict[str, str]:
        """The name of each driver that has a live registrar, by the folder of its CSI socket."""
        return {
            str(_endpoint(path, answer).parent): answer.name
            for path, answer in self._registrations().items()
            if answer.kind == CSI_PLUGIN
        }

    def watch(self, on_change: Callable[[], None]) -> float:
        """Call `on_change` whenever a socket comes or goes. This is a step for a loop of its own.

        It returns only if the folder cannot be watched, with the seconds until the next attempt.
        """
        try:
            with open(watch_names(str(self._folder)), "rb", buffering=0) as changes:
                while True:
                    on_change()
                    changes.read(4096)
        except OSError as error:
            log.debug("cannot watch kubelet's registration folder", error=error)
            return _WATCH_RETRY

    def _registrations(self) -> dict[Path, Registration]:
        answers = {}
        for path, identity in self._live_sockets().items():
            known = self._answers.get(path)
            if known and known[0] == identity:
                answers[path] = known
                continue
            with contextlib.suppress(CallError), PluginClient(path) as client:
                answers[path] = identity, client.registration(_GET_INFO_TIMEOUT)
        self._answers = answers
        return {path: answer for path, (_, answer) in answers.items()}

    def _live_sockets(self) -> dict[Path, SocketId]:
        found = {}
        for folder, subfolders, names in os.walk(self._folder):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for path in (Path(folder, name) for name in names if not name.startswith(".")):
                if not _is_ours(path) and (identity := socket_id(path)) and is_listening(path):
                    found[path] = identity
        return found


def _endpoint(registrar: Path, answer: Registration) -> Path:
    return Path(answer.endpoint.removeprefix("unix://") or registrar)


def _is_ours(path: Path) -> bool:
    try:
        return path.name.endswith(_LINK_SUFFIX) and path.readlink().name == _SOCKET_NAME
    except OSError:
        return False

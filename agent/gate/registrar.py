"""Registers one driver with kubelet, through a link that stays when the agent restarts."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from agent.base.logs import Log
from agent.base.sockets import is_listening
from agent.csi.registration import serve_registration
from agent.csi.server import SocketServer
from agent.gate.linking import KUBELET_BACKOFF, LinkState
from agent.gate.prober import Prober
from agent.gate.registry import Registry, SocketId, socket_id

log = Log(__name__)

_LOOKOUT_SECONDS = 0.025


class Registrar:
    def __init__(
        self, name: str, registry: Registry, prober: Prober, on_change: Callable[[], None]
    ) -> None:
        self.name = name
        self._registry = registry
        self._prober = prober
        self._on_change = on_change
        self._files = registry.our_files(name)
        self._server: SocketServer | None = None
        self._served: SocketId | None = None
        self._dangled = self._refused = False
        self._attempted_at = float("-inf")
        self._asked_at: float | None = None
        self._unconfirmed_since: float | None = None
        self._receipt = self._files.read_receipt()
        self._attempts = 0
        self._had_rival = False
        self._rival_left_at: float | None = None
        self._lookout: threading.Thread | None = None
        self.error: str | None = None
        """Why the last attempt failed, in kubelet's words or the file system's."""

    def offer(self) -> Path | None:
        """The plugin's socket for kubelet, or None unless the plugin works.

        kubelet retries a refusal here, but drops the entry if it finds the plugin dead.
        """
        plugin = self._prober.plugin
        if plugin.fault or not plugin.socket or not is_listening(plugin.socket):
            return None
        self._asked_at = time.monotonic()
        return plugin.socket

    def answered(self, error: str | None) -> None:
        self._asked_at, self._refused = None, bool(error)
        self.error = error and f"kubelet refused it: {error[:500]}"
        if not error:
            log.info("kubelet registered the driver", driver=self.name)
            self._keep_receipt(self._expected_receipt())
        self._on_change()

    def look(self) -> LinkState:
        """The state of the link.

        This also serves the registration socket, from the moment that the plugin first works.
        """
        now = time.monotonic()
        try:
            age = abs(time.time() - self._files.link.lstat().st_mtime)
        except OSError:
            age = None
        served = socket_id(self._files.socket)
        if not self._prober.plugin.fault and (served is None or served != self._served):
            self._dangled |= age is not None and served is None
            self._serve()
        if self._receipt == self._expected_receipt():
            self._unconfirmed_since = None
        elif self._unconfirmed_since is None or self._prober.plugin.fault:
            self._unconfirmed_since = now
        sidecar, asked_at = self._registry.sidecar_socket(self.name), self._asked_at
        rival = self._follow_rival(now)
        return LinkState(
            age,
            rival=rival,
            leftover=age is None and socket_id(sidecar) is not None,
            dangled=self._dangled,
            unconfirmed_for=self._unconfirmed_since and now - self._unconfirmed_since,
            kubelet_busy=asked_at is not None and now - asked_at < KUBELET_BACKOFF,
            refused=self._refused,
            attempts=self._attempts,
            since_attempt=now - self._attempted_at,
            since_rival=self._rival_left_at and now - self._rival_left_at,
        )

    @property
    def can_link(self) -> bool:
        return self._served is not None

    def link(self, *, has_entry: bool) -> None:
        """Make the link anew, so that kubelet registers the driver.

        Without an entry, the next one to appear is proof enough that kubelet has the driver.
        """
        sidecar = self._registry.sidecar_socket(self.name)
        if is_listening(sidecar):
            self._prober.loop.wake()
            return
        self._attempts += 1
        self._attempted_at, self._dangled, self._refused = time.monotonic(), False, False
        self._keep_receipt("" if has_entry else self._expected_receipt())
        try:
            sidecar.unlink(missing_ok=True)
            self._files.link.unlink(missing_ok=True)
            self._files.link.parent.mkdir(mode=0o750, exist_ok=True)
            self._files.link.symlink_to(self._files.socket)
        except OSError as error:
            self.error = f"cannot make {self._files.link}: {error.strerror}"
        else:
            log.info("registering the driver with kubelet", driver=self.name)

    def taken_over(self) -> None:
        self._rival_left_at = None

    def succeeded(self) -> None:
        self._attempts, self._dangled = 0, False
        if self.can_link:
            self.error = None

    def _follow_rival(self, now: float) -> bool:
        """Whether the plugin's own registrar is live. Notes when it goes."""
        rival = self._prober.rival
        live = rival is not None and socket_id(rival) is not None
        if live or self._had_rival:
            self._rival_left_at = None if live else now
        self._had_rival = live
        if live and not (self._lookout and self._lookout.is_alive()):
            self._lookout = threading.Thread(target=self._await_rivals_exit, daemon=True)
            self._lookout.start()
        return live

    def _await_rivals_exit(self) -> None:
        """Wait until the other registrar's socket goes, and wake the gate.

        kubelet drops the entry within a second of the socket going. The taint must be faster.
        """
        while (rival := self._prober.rival) and socket_id(rival):
            time.sleep(_LOOKOUT_SECONDS)
        self._on_change()
        self._prober.loop.wake()

    def _serve(self) -> None:
        if self._server:
            self._server.stop()
        self._server = self._served = None
        try:
            self._server = serve_registration(self._files.socket, self)
        except OSError as error:
            self.error = f"cannot listen on {self._files.socket}: {error.strerror or 'bind failed'}"
            return
        self._served = socket_id(self._files.socket)
        if self._receipt:
            self._keep_receipt(self._receipt)

    def _expected_receipt(self) -> str:
        return f"{self._registry.kubelet_run()}\n{self._prober.plugin.socket}\n"

    def _keep_receipt(self, text: str) -> None:
        """Save the receipt of a registration.

        A receipt that is lost or torn only costs the next agent one registration.
        """
        self._receipt = text
        with contextlib.suppress(OSError):
            self._files.receipt.write_text(text)

"""Asks one driver how it is. Each driver has a thread, so one that hangs delays no other."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agent.base.loop import Loop
from agent.csi.client import CallError, NodeInfo, PluginClient
from agent.gate.checks import could_not_check
from agent.gate.model import Fault, Plugin, Required
from agent.gate.registry import Registry, SocketId, socket_id
from agent.report.health import STARTING

_CALL_TIMEOUT = 5.0
_INFO_TIMEOUT = 30.0
_FASTEST = 0.1
_ON_PROBATION = 1.0
_INFO_RETRY = (1.0, 60.0)
_LARGEST_COUNT = 2**31 - 1  # kubelet clamps to this.
_NODE_ID_BYTES = 256
# The built-in driver adopts daemons as it starts. That is our own restart, not an outage.
_LONGEST_START = 300.0


class _Failed(Exception):
    def __init__(self, fault: Fault, detail: str) -> None:
        self.fault = fault
        self.detail = detail


@dataclass
class _Connection:
    """One run of the plugin. A restart may bring a new limit, so nothing carries over."""

    client: PluginClient
    socket: Path
    identity: SocketId
    info: NodeInfo | None = None
    limit_moved: bool = False
    info_error: str = ""
    info_due: float = 0
    info_retry: float = _INFO_RETRY[0]


class Prober:
    def __init__(
        self,
        required: Required,
        registry: Registry,
        on_change: Callable[[], None],
        *,
        interval: float,
        info_interval: float,
        problem: Callable[[], str | None],
    ) -> None:
        self._required = required
        self._registry = registry
        self._on_change = on_change
        self._interval = interval
        self.info_interval = info_interval
        self._on_probation = self._afresh = False
        self._problem = problem
        self._connection: _Connection | None = None
        self._socket = required.socket or registry.default_socket(required.name)
        self._failing_since = time.monotonic()
        self._started_by = time.monotonic() + _LONGEST_START
        self._doubts = self._doubts_settled = 0
        self.plugin = Plugin()
        self.rival: Path | None = None
        """The plugin's own registration socket, if it is live though we should register it."""
        self.loop = Loop(f"probe-{required.name}", self.step, on_failing=self._withdraw)

    @property
    def in_doubt(self) -> bool:
        return self._doubts != self._doubts_settled

    def doubt(self) -> None:
        """Call NodeGetInfo again now: kubelet may have had a newer answer than ours."""
        self._doubts += 1
        self.loop.wake()

    def start_afresh(self) -> None:
        """Probe now, as if the plugin had restarted, so that a new limit counts at once."""
        self._afresh = True
        self.loop.wake()

    def set_probation(self, on: bool) -> None:
        """Turn frequent probing on or off.

        Without it, the taint could be lifted on a verdict from before the next crash.
        """
        begins, self._on_probation = on and not self._on_probation, on
        if begins:
            self.loop.wake()

    def step(self) -> float:
        doubts, before = self._doubts, (self.plugin, self.rival, self._doubts_settled)
        try:
            plugin = self._probe(ask_again=self.in_doubt)
        except _Failed as failure:
            plugin = Plugin(failure.fault, failure.detail, self._socket)
        self.plugin, self._doubts_settled = plugin, doubts
        # A registrar's files can change with no word from anyone, so they get a look each time.
        if self._required.register or before != (plugin, self.rival, doubts):
            self._on_change()
        now = time.monotonic()
        if not plugin.fault:
            self._failing_since = now
            return min(self._interval, _ON_PROBATION) if self._on_probation else self._interval
        # A driver that is starting is seen at once; one that never comes costs little.
        return min(self._interval, max(_FASTEST, (now - self._failing_since) / 100))

    def _withdraw(self, why: str) -> None:
        self.plugin = could_not_check(self.plugin, why)
        self._on_change()

    def _probe(self, *, ask_again: bool) -> Plugin:
        if problem := self._problem():
            self._disconnect()
            starting = problem == STARTING and time.monotonic() < self._started_by
            raise _Failed(Fault.UNCHECKED if starting else Fault.BUILT_IN, problem)
        if self._afresh:
            self._afresh = False
            self._disconnect()
        if self._connection and socket_id(self._socket) != self._connection.identity:
            self._disconnect()
        if self._required.register or not (self._connection or self._required.socket):
            self._look_in_registry()
        connection = self._connection = self._connection or self._connect()
        try:
            ready = connection.client.is_ready(_CALL_TIMEOUT)
        except CallError as error:
            self._disconnect()
            raise _Failed(Fault.UNHEALTHY, f"Probe failed ({error})") from error
        if not ready:
            raise _Failed(Fault.UNHEALTHY, "Probe says that it is still starting")
        if ask_again or time.monotonic() >= connection.info_due:
            self._ask_for_info(connection)
        if connection.info is None:
            raise _Failed(Fault.BAD_INFO, connection.info_error)
        limit = min(connection.info.limit, _LARGEST_COUNT) or None
        return Plugin(
            None, "", connection.socket, connection.info.node_id, limit, connection.limit_moved
        )

    def _look_in_registry(self) -> None:
        registrar = self._registry.live_registrar(self._required.name)
        self.rival = registrar[0] if registrar and self._required.register else None
        if self._connection or self._required.socket:
            return
        # A registrar names a path on the host, which may lead nowhere in our pod.
        usual = self._registry.default_socket(self._required.name)
        named = [registrar[1]] if registrar else []
        present = filter(socket_id, (*named, self._socket, usual))
        self._socket = next(present, named[0] if named else usual)

    def _connect(self) -> _Connection:
        socket, client = self._socket, None
        if not (identity := socket_id(socket)):
            raise _Failed(Fault.NO_SOCKET, f"it has no socket at {socket}")
        try:
            client = PluginClient(socket)
            if (name := client.name(_CALL_TIMEOUT)) == self._required.name:
                return _Connection(client, socket, identity)
            failure = _Failed(Fault.WRONG_NAME, f"GetPluginInfo on {socket} gives {name[:63]!r}")
        except CallError as error:
            failure = _Failed(Fault.NO_ANSWER, f"GetPluginInfo on {socket} failed ({error})")
        if client:
            client.close()
        raise failure

    def _ask_for_info(self, connection: _Connection) -> None:
        """Call NodeGetInfo, and set when to call it again.

        A call that fails keeps the last answer: a cloud API's bad minute harms no mount.
        """
        try:
            info = connection.client.node_info(_INFO_TIMEOUT)
        except CallError as error:
            connection.info_error = f"NodeGetInfo failed ({error})"
        else:
            connection.info_error = _fault_in(info)
            connection.limit_moved |= (connection.info or info).limit != info.limit
            connection.info = None if connection.info_error else info
        if connection.info_error:
            delay = min(connection.info_retry, self.info_interval)
            connection.info_retry = min(connection.info_retry * 2, _INFO_RETRY[1])
        else:
            delay, connection.info_retry = self.info_interval, _INFO_RETRY[0]
        connection.info_due = time.monotonic() + delay

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.client.close()
            self._connection = None


def _fault_in(info: NodeInfo) -> str:
    if info.limit < 0:
        return f"NodeGetInfo gives a limit of {info.limit}, which kubelet would take as no limit"
    if not 0 < len(info.node_id.encode()) <= _NODE_ID_BYTES:
        return f"NodeGetInfo gives a node ID that is empty or longer than {_NODE_ID_BYTES} bytes"
    return ""

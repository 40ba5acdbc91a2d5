"""Settings of the gate."""

import re
from dataclasses import dataclass
from pathlib import Path

from agent.gate.model import Mode, Required
from agent.settings import values
from agent.settings.option import SettingError, option

_KEY_NAME = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_KUBERNETES_OWN = ("node.kubernetes.io", "node.cloudprovider.kubernetes.io")


def _driver(text: str) -> Required:
    name, equals, socket = (part.strip() for part in text.partition("="))
    socket = re.sub(r"^unix:(//)?", "", socket)
    if equals and not socket.startswith("/"):
        raise ValueError(f"{text!r}: the socket must be an absolute path")
    return Required(values.driver_name(name), Path(socket) if equals else None)


def _taint_key(text: str) -> str:
    prefix, slash, name = text.rpartition("/")
    if not _KEY_NAME.fullmatch(name):
        raise ValueError(
            f"{text!r} is not a taint key; write it like example.com/not-ready, with no value "
            "or effect and at most 63 characters after the slash"
        )
    if slash and values.subdomain(prefix) in _KUBERNETES_OWN:
        raise ValueError(f"{text!r} belongs to Kubernetes; the agent needs a key of its own")
    return text


def _mode(text: str) -> Mode:
    return Mode(values.one_of(*Mode)(text))


@dataclass(frozen=True)
class GateSettings:
    drivers: tuple[Required, ...] = option(
        "--driver",
        "A CSI plugin that the node must wait for. Without a socket, the one that it registers, "
        "or else plugins/NAME/csi.sock.",
        _driver,
        metavar="NAME[=SOCKET]",
        repeatable=True,
    )
    register: tuple[str, ...] = option(
        "--register",
        "Require this plugin, and register it with kubelet in place of its registrar sidecar.",
        values.driver_name,
        metavar="NAME",
        repeatable=True,
    )
    discover: bool = option(
        "--discover",
        "Also wait for each CSI plugin whose DaemonSet is meant for this node.",
        bool,
        True,
    )
    discover_timeout: float = option(
        "--discover-timeout",
        "The longest that a plugin which was found, or any plugin's restart, holds the node.",
        values.positive_duration,
        "5m",
        metavar="DURATION",
    )
    taint_key: str = option(
        "--taint-key",
        "The taint that holds the node.",
        _taint_key,
        "csi-node-agent/not-ready",
        metavar="KEY",
    )
    mode: Mode = option(
        "--gate",
        "startup lifts the taint; continuous also adds it while storage is not ready; observe "
        "changes no taint.",
        _mode,
        "startup",
        metavar="startup|continuous|observe",
    )
    debounce: float = option(
        "--gate-debounce",
        "How long a driver must fail before that counts, and then work before it counts as back.",
        values.duration,
        "10s",
        metavar="DURATION",
    )
    resync: float = option(
        "--gate-resync",
        "How often the Node and CSINode are read again, in case a watch missed a change.",
        values.positive_duration,
        "2m30s",
        metavar="DURATION",
    )
    probe_interval: float = option(
        "--driver-probe-interval",
        "How often a working driver is probed.",
        values.positive_duration,
        "10s",
        metavar="DURATION",
    )
    info_interval: float = option(
        "--driver-info-interval",
        "How often a running driver is asked for its volume limit, which may call a cloud API.",
        values.positive_duration,
        "10m",
        metavar="DURATION",
    )

    def __post_init__(self) -> None:
        sockets: dict[str, Path] = {}
        for driver in self.drivers:
            if driver.socket and sockets.setdefault(driver.name, driver.socket) != driver.socket:
                raise SettingError(f"--driver: {driver.name} is given with two different sockets")

    @property
    def required(self) -> tuple[Required, ...]:
        """Each driver that --driver or --register names, once."""
        sockets = {driver.name: driver.socket for driver in self.drivers if driver.socket}
        names = dict.fromkeys([*(driver.name for driver in self.drivers), *self.register])
        return tuple(Required(name, sockets.get(name), name in self.register) for name in names)

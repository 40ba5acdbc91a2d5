"""Settings that are not about one feature."""

from dataclasses import dataclass
from pathlib import Path

from agent.settings import values
from agent.settings.option import SettingError, option


@dataclass(frozen=True)
class NodeSettings:
    node_name: str = option(
        "--node-name",
        "This node's name. Required.",
        values.subdomain,
        metavar="NAME",
        other_env=("NODE_NAME",),
    )
    kubeconfig: str | None = option(
        "--kubeconfig", "A kubeconfig file. Without it, the pod's service account.", metavar="FILE"
    )
    kubelet_dir: Path = option(
        "--kubelet-dir",
        "kubelet's root folder: the same path on the host and in the pod.",
        values.absolute_path,
        "/var/lib/kubelet",
        metavar="PATH",
    )

    def __post_init__(self) -> None:
        if not self.node_name:
            raise SettingError("--node-name: not set; give it, or set NODE_NAME")
        if not self.kubelet_dir.is_dir():
            raise SettingError(f"--kubelet-dir: {str(self.kubelet_dir)!r} is not a folder")


@dataclass(frozen=True)
class ControlSettings:
    socket: Path = option(
        "--control-socket",
        "The root-only socket behind `status` and `explain`.",
        values.absolute_path,
        "/run/csi-node-agent/control.sock",
        metavar="PATH",
    )


@dataclass(frozen=True)
class ProcessSettings:
    listen: tuple[str, int] = option(
        "--listen",
        "Where to serve /healthz, /livez, /readyz and /metrics.",
        values.listen_address,
        ":9807",
        metavar="[HOST]:PORT",
    )
    log_level: str = option(
        "--log-level",
        "The least severe level to log.",
        values.one_of("debug", "info", "warning", "error"),
        "info",
        metavar="debug|info|warning|error",
    )
    log_format: str = option(
        "--log-format",
        "How log lines are written.",
        values.one_of("text", "json"),
        "text",
        metavar="text|json",
    )
    start_jitter: float = option(
        "--start-jitter",
        "Wait a random time up to this long before the first API request. It spreads the restart "
        "of a large fleet, and holds a new node for as long.",
        values.duration,
        "0",
        metavar="DURATION",
    )
    shutdown_grace: float = option(
        "--shutdown-grace",
        "How long to keep serving terminating pods' S3 volumes after SIGTERM on a draining node.",
        values.duration,
        "290s",
        metavar="DURATION",
    )

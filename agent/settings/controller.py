"""Settings of `controller`."""

from dataclasses import dataclass
from pathlib import Path

from agent.settings import values
from agent.settings.core import NodeSettings, ProcessSettings
from agent.settings.option import SettingError, option, same_option
from agent.settings.s3 import S3Settings


def _socket(text: str) -> Path:
    path = text.removeprefix("unix://") if "://" in text else text.removeprefix("unix:")
    if "://" in path or not path or path.endswith("/"):
        raise ValueError(f"{text!r} is not a Unix socket; write it like unix:///csi/csi.sock")
    return values.absolute_path(path)


@dataclass(frozen=True)
class ControllerSettings:
    endpoint: Path = option(
        "--endpoint",
        "The socket that csi-provisioner calls. Required.",
        _socket,
        metavar="unix://PATH",
    )
    kubeconfig: str | None = same_option(NodeSettings, "kubeconfig")
    ca_bundle: Path | None = same_option(S3Settings, "ca_bundle")
    log_level: str = same_option(ProcessSettings, "log_level")
    log_format: str = same_option(ProcessSettings, "log_format")

    def __post_init__(self) -> None:
        if not self.endpoint:
            raise SettingError("--endpoint: not set; write it like unix:///csi/csi.sock")
        if self.endpoint.exists() and not self.endpoint.is_socket():
            raise SettingError(f"--endpoint: {str(self.endpoint)!r} exists and is no socket")

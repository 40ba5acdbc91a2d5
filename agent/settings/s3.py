"""Settings of the built-in S3 driver."""

import re
from dataclasses import dataclass
from pathlib import Path

from agent.base.units import MIB, parse_bytes
from agent.s3.budget import NO_LIMIT
from agent.s3.model import Policy
from agent.settings import values
from agent.settings.option import option


def _memory(text: str) -> int:
    size = parse_bytes(text)
    if size < 32 * MIB:
        raise ValueError(f"{text!r} is less than 32Mi, in which no daemon starts")
    return size


def _volume_limit(text: str) -> int:
    if text.lower() in ("none", "unlimited"):
        return NO_LIMIT
    try:
        return values.positive_int(text)
    except ValueError as error:
        raise ValueError(f"{error}; for no limit, write none") from None


def _existing_path(text: str) -> Path:
    path = values.absolute_path(text)
    if not path.exists():
        raise ValueError(f"{text!r} does not exist")
    return path


def _pem_file(text: str) -> Path:
    path = _existing_path(text)
    if not path.is_file() or path.stat().st_size > MIB:
        raise ValueError(f"{text!r} is not a file of at most 1Mi")
    if b"-----BEGIN CERTIFICATE-----" not in path.read_bytes():
        raise ValueError(f"{text!r} holds no PEM certificate")
    return path


def _option_name(text: str) -> str:
    name = text.removeprefix("--")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise ValueError(f"{text!r} is not the long name of an option, like max-threads")
    return name


def _endpoint(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@]+\S*", text, re.IGNORECASE):
        raise ValueError("write an endpoint like https://s3.example.com, with no user name")
    return text


@dataclass(frozen=True)
class VolumeSettings:
    """All that decides what a volume may ask for. `check` takes these too."""

    driver_name: str = option(
        "--s3-driver-name",
        "The S3 driver's name. s3.csi.aws.com serves that driver's PVs unchanged.",
        values.driver_name,
        "s3.csi-node-agent",
        metavar="NAME",
    )
    backend: str = option(
        "--s3-backend",
        "Run mount-s3 or rclone, from PATH.",
        values.one_of("mountpoint", "rclone"),
        "mountpoint",
        metavar="mountpoint|rclone",
    )
    extra_options: tuple[str, ...] = option(
        "--s3-allow-option",
        "A mount option to allow besides the built-in list.",
        _option_name,
        metavar="NAME",
        repeatable=True,
    )
    inline_volumes: bool = option(
        "--s3-inline-volumes", "Serve `csi:` volumes written in pod specs.", bool, False
    )
    inline_endpoints: tuple[str, ...] = option(
        "--s3-inline-endpoint",
        "An endpoint that inline volumes may name.",
        _endpoint,
        metavar="URL",
        repeatable=True,
    )
    memory_limit: int = option(
        "--mount-memory-limit",
        "One daemon's memory ceiling, unless its PV sets one.",
        _memory,
        "2Gi",
        metavar="SIZE",
    )

    @property
    def policy(self) -> Policy:
        return Policy(
            frozenset(self.extra_options), self.inline_volumes, frozenset(self.inline_endpoints)
        )


@dataclass(frozen=True)
class S3Settings:
    enabled: bool = option("--s3", "Run the built-in S3 driver, and gate on it.", bool, True)
    budget: int | None = option(
        "--mount-budget",
        "Memory for all daemons together. Default: a quarter of the node's.",
        _memory,
        metavar="SIZE",
    )
    max_volumes: int | None = option(
        "--max-volumes",
        "The volume limit to advertise, or none. Default: one per 256Mi of the budget.",
        _volume_limit,
        metavar="N|none",
    )
    max_daemons: int | None = option(
        "--max-daemons",
        "Refuse to start more daemons than this. Default: twice the volume limit.",
        values.positive_int,
        metavar="N",
    )
    mount_timeout: float = option(
        "--mount-timeout",
        "How long a daemon may take to start serving. kubelet gives up after 2m.",
        values.positive_duration,
        "60s",
        metavar="DURATION",
    )
    probe_interval: float = option(
        "--mount-probe-interval",
        "How often each mount is probed. One that takes this long to answer is reported.",
        values.positive_duration,
        "1m",
        metavar="DURATION",
    )
    replace_after: float = option(
        "--mount-replace-after",
        "Replace a running daemon that has not answered for this long, losing its uploads. "
        "0 never does.",
        values.duration,
        "0",
        metavar="DURATION",
    )
    max_backoff: float = option(
        "--mount-max-backoff",
        "The longest wait before a daemon that keeps dying is started again.",
        values.positive_duration,
        "30s",
        metavar="DURATION",
    )
    ca_bundle: Path | None = option(
        "--s3-ca-bundle",
        "PEM certificates that every daemon trusts besides the image's.",
        _pem_file,
        metavar="FILE",
    )
    backend_extras: tuple[Path, ...] = option(
        "--s3-backend-extra",
        "A file or folder that the backend needs in its private root.",
        _existing_path,
        metavar="PATH",
        repeatable=True,
    )

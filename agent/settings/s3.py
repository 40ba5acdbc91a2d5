"""Settings of the built-in S3 driver."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from agent.base.units import MIB, parse_bytes
from agent.s3.capacity.budget import NO_LIMIT
from agent.s3.model import Policy, VolumeError
from agent.s3.volume.defaults import parse_defaults
from agent.s3.volume.proxies import parse_proxy
from agent.s3.volume.stores import declaration
from agent.s3.volume.types import Option
from agent.s3.volume.values import url
from agent.settings import values
from agent.settings.option import SettingError, option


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


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port from 1 to 65535, or 0 for none")
    return int(text)


def _folder(text: str) -> Path:
    path = _existing_path(text)
    if not path.is_dir():
        raise ValueError(f"{text!r} is not a folder")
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
    """All that decides what a volume may ask for, and gets unasked. `check` takes these too."""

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
    memory_limit: int | None = option(
        "--mount-memory-limit",
        "One daemon's memory ceiling, unless its PV sets one. Default: a third of the budget, and "
        "at least 2Gi.",
        _memory,
        metavar="SIZE",
    )
    secret_endpoints: tuple[str, ...] = option(
        "--s3-secret-endpoint",
        "An endpoint that a volume's Secret may name.",
        url,
        metavar="URL",
        repeatable=True,
        optional=True,
    )
    default_options: tuple[str, ...] = option(
        "--default-mount-option",
        "A mount option for every volume that does not set it, like region=eu-west-1.",
        metavar="OPTION",
        repeatable=True,
        optional=True,
    )
    default_endpoint: str | None = option(
        "--default-endpoint",
        "The store of every volume that names none, unless a default mount option does.",
        metavar="URL",
        other_env=("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        optional=True,
    )
    default_https_proxy: str | None = option(
        "--default-https-proxy",
        "The proxy of every volume that names none. Give one with a password as a variable.",
        metavar="URL",
        other_env=("HTTPS_PROXY", "https_proxy"),
        optional=True,
    )
    default_no_proxy: str | None = option(
        "--default-no-proxy",
        "Hosts, domains and address ranges that bypass the default proxy. `*` turns it off.",
        metavar="LIST",
        other_env=("NO_PROXY", "no_proxy"),
        optional=True,
    )
    store_supports: tuple[str, ...] = option(
        "--store-supports",
        "What a store other than AWS's really does. With a default endpoint, only that store.",
        declaration,
        metavar="rename,append",
        repeatable=True,
        optional=True,
    )
    inline_staging: int | None = option(
        "--s3-inline-staging-size",
        "Let an inline volume have `writeMode: staged`, with at most this stagingSize.",
        parse_bytes,
        metavar="SIZE",
        optional=True,
    )

    @functools.cached_property
    def policy(self) -> Policy:
        """What volumes may ask for, and their defaults. Raises SettingError for a bad default.

        They are checked only here, as their variables may be meant for other programs.
        """
        return Policy(
            frozenset(self.extra_options),
            self.inline_volumes,
            frozenset(self.inline_endpoints),
            frozenset(self.secret_endpoints),
            self._default_options(),
            self._default_proxy(),
            frozenset(word for entry in self.store_supports for word in entry.split(",")),
            self.inline_staging or 0,
        )

    def _default_options(self) -> tuple[Option, ...]:
        entries, allowed = self.default_options, frozenset(self.extra_options)
        origin = "--default-mount-option"
        try:
            options = parse_defaults(entries, allowed)
            if self.default_endpoint and "endpoint-url" not in dict(options):
                origin = "--default-endpoint (or AWS_ENDPOINT_URL)"
                endpoint = f"endpoint-url={url(self.default_endpoint)}"
                options = parse_defaults((*entries, endpoint), allowed)
        except (VolumeError, ValueError) as error:
            raise SettingError(f"{origin}: {error}") from None
        return options

    def _default_proxy(self) -> tuple[tuple[str, str], ...]:
        if not self.default_https_proxy or self.default_no_proxy == "*":
            return ()
        try:
            variables = [("HTTPS_PROXY", parse_proxy(self.default_https_proxy))]
        except ValueError as error:
            raise SettingError(
                f"--default-https-proxy (or HTTPS_PROXY): {error}, or give volumes none with "
                "--default-no-proxy='*'"
            ) from None
        if self.default_no_proxy:  # mount-s3 splits it at commas only.
            variables.append(("NO_PROXY", re.sub(r"[,\s]+", ",", self.default_no_proxy)))
        return tuple(variables)


@dataclass(frozen=True)
class S3Settings:
    enabled: bool = option("--s3", "Run the built-in S3 driver, and gate on it.", bool, True)
    budget: int | None = option(
        "--mount-budget",
        "Memory for all daemons together. Default: a quarter of the node's memory.",
        _memory,
        metavar="SIZE",
    )
    max_volumes: int | None = option(
        "--max-volumes",
        "The volume limit to advertise, or none. Default: one per 256Mi of the budget, and at "
        "least 16 unless the budget is set.",
        _volume_limit,
        metavar="N|none",
    )
    max_daemons: int | None = option(
        "--max-daemons",
        "How many daemons may run, besides outdated ones. Default: twice the volume limit.",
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
        "Kill and restart a daemon that has not answered for this long, losing its uploads. "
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
    cache_dir: Path | None = option(
        "--cache-dir",
        "A folder on the disk that should hold the disk caches. Default: kubelet's disk.",
        _folder,
        metavar="PATH",
        optional=True,
    )
    metrics_port: int | None = option(
        "--mount-metrics-port",
        "The port on the node's loopback to which daemons post their I/O metrics, or 0.",
        _port,
        "9817",
        metavar="PORT",
        optional=True,
    )

"""The plain types that pass between the parts of the S3 driver."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from agent.s3.stored import Staging

AWS_DRIVER = "s3.csi.aws.com"
"""The Mountpoint for S3 CSI driver, whose name the agent can take over."""

DAEMON_UID = 1000

# Paths as a daemon sees them, in its private root.
CREDENTIALS_DIR = "/credentials"
CACHE_DIR = "/cache"
UNSTORED_DIR = "/unstored"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
FUSE_FD = 3


class AccessMode(IntEnum):
    UNKNOWN = 0
    SINGLE_NODE_WRITER = 1
    SINGLE_NODE_READER_ONLY = 2
    MULTI_NODE_READER_ONLY = 3
    MULTI_NODE_SINGLE_WRITER = 4
    MULTI_NODE_MULTI_WRITER = 5
    SINGLE_NODE_SINGLE_WRITER = 6
    SINGLE_NODE_MULTI_WRITER = 7


ACCESS_MODES = {
    "ReadWriteOnce": AccessMode.SINGLE_NODE_WRITER,
    "ReadWriteOncePod": AccessMode.SINGLE_NODE_WRITER,
    "ReadOnlyMany": AccessMode.MULTI_NODE_READER_ONLY,
    "ReadWriteMany": AccessMode.MULTI_NODE_MULTI_WRITER,
}
"""By the names that a PV or a claim has for them."""


@dataclass(frozen=True)
class VolumeRequest:
    """One publish, as kubelet sent it. Tokens can be in `context` as well as in `secrets`."""

    volume_id: str
    name: str
    """The PV's name, or the inline volume's, from the target path."""
    context: Mapping[str, str] = field(repr=False)
    secrets: Mapping[str, str] = field(repr=False)
    mount_flags: tuple[str, ...]
    access_mode: AccessMode
    read_only: bool
    fs_group: str
    """Decimal text, or empty."""


@dataclass(frozen=True)
class Policy:
    """What the operator lets volumes ask for, and gives to those that do not."""

    extra_options: frozenset[str] = frozenset()
    inline_volumes: bool = False
    inline_endpoints: frozenset[str] = frozenset()
    secret_endpoints: frozenset[str] = frozenset()
    default_options: tuple[tuple[str, str | None], ...] = ()
    """Checked names and values, as in a Volume."""
    default_proxy: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """HTTPS_PROXY, which may hold a password, and NO_PROXY."""
    store_supports: frozenset[str] = frozenset()
    """What the operator says that the cluster's store really does: rename, append."""
    inline_staging_bytes: int = 0
    """The most that an inline volume may stage."""


@dataclass(frozen=True)
class Resources:
    """What one daemon may use. None is the node's default."""

    memory_limit: int | None = None
    memory_request: int | None = None
    cpu_limit_millis: int | None = None
    cpu_request_millis: int | None = None
    cache: str = ""
    """Empty, `disk` or `memory`. It appears at CACHE_DIR."""
    cache_bytes: int | None = None


@dataclass(frozen=True)
class Command:
    """How to run a daemon. It is stored on the node and shown to people, so it holds no secret."""

    arguments: tuple[str, ...]
    """Without the program. The mount point is /dev/fd/FUSE_FD."""
    environment: Mapping[str, str]
    preflight: "Command | None" = None
    """A run that must exit 0, for a backend that mounts even with wrong keys."""
    staging: Staging | None = None


@dataclass(frozen=True)
class Reporting:
    """Where a daemon posts its metrics. It is added at each start, and is in no record."""

    endpoint: str
    interval: int
    header: str = field(repr=False)
    """`name=value`, with the secret by which the agent knows the daemon."""


class VolumeError(Exception):
    """The volume cannot work as written. The message names the cause and the fix, and no secret."""


class IdentityUnavailable(Exception):
    """The identity could not be worked out this time, for a reason that may pass."""

"""The allow-list: every mount option that the agent knows, and who may use it."""

from dataclasses import dataclass
from enum import Enum, auto

from agent.base.units import GIB, MIB
from agent.s3.volume import values


class Audience(Enum):
    ANYONE = auto()
    """Inline volumes too, which any pod's author can write."""
    PV = auto()
    OPT_IN = auto()
    """PVs, once the operator has named the option."""


@dataclass(frozen=True)
class Rule:
    check: values.Check | None = None
    """None for a switch."""
    audience: Audience = Audience.ANYONE


_PART_SIZE = values.size(1, "bytes", 5 * MIB, 5 * GIB)

RULES = {
    "read-only": Rule(),
    "allow-delete": Rule(),
    "allow-overwrite": Rule(),
    "allow-other": Rule(),
    "allow-root": Rule(),
    "incremental-upload": Rule(),
    "force-path-style": Rule(),
    "transfer-acceleration": Rule(),
    "dual-stack": Rule(),
    "requester-pays": Rule(),
    "no-sign-request": Rule(),
    "infer-content-type": Rule(),
    "prefix": Rule(values.prefix),
    "region": Rule(values.region),
    "endpoint-url": Rule(values.url),
    "storage-class": Rule(values.matching(r"[A-Za-z0-9_-]{1,64}", "a class, like STANDARD_IA")),
    "expected-bucket-owner": Rule(values.matching(r"[0-9]{12}", "an account ID of 12 digits")),
    "bucket-type": Rule(values.one_of("general-purpose", "directory")),
    "uid": Rule(values.owner),
    "gid": Rule(values.owner),
    "dir-mode": Rule(values.mode),
    "file-mode": Rule(values.mode),
    "metadata-ttl": Rule(values.time_to_live),
    "negative-metadata-ttl": Rule(values.time_to_live),
    "sse": Rule(values.one_of("aws:kms", "aws:kms:dsse", "AES256")),
    "sse-kms-key-id": Rule(values.kms_key),
    "upload-checksums": Rule(values.one_of("crc32c", "crc64nvme", "off")),
    "aws-max-attempts": Rule(values.integer(1, 64)),
    # These spend the node's memory, disk or log.
    "max-threads": Rule(values.integer(1), Audience.PV),
    "maximum-throughput-gbps": Rule(values.integer(1), Audience.PV),
    "part-size": Rule(_PART_SIZE, Audience.PV),
    "read-part-size": Rule(_PART_SIZE, Audience.PV),
    "write-part-size": Rule(_PART_SIZE, Audience.PV),
    "memory-target": Rule(values.size(MIB, "MiB", 512), Audience.PV),
    "cache": Rule(values.text, Audience.PV),
    "max-cache-size": Rule(values.size(MIB, "MiB", 0), Audience.PV),
    "cache-xz": Rule(values.cache_bucket, Audience.PV),
    "debug": Rule(None, Audience.PV),
    "debug-crt": Rule(None, Audience.PV),
    "log-metrics": Rule(None, Audience.PV),
    "no-log": Rule(None, Audience.PV),
    # These reach into the node's network, or exist only in special builds.
    "bind": Rule(values.matching(r"[\w.:@-]{1,15}", "a network interface"), Audience.OPT_IN),
    "otlp-endpoint": Rule(values.url, Audience.OPT_IN),
    "otlp-export-interval": Rule(values.integer(1), Audience.OPT_IN),
    "cache-block-size": Rule(values.size(1024, "KiB", 1), Audience.OPT_IN),
}

ALIASES = {"ro": "read-only", "readonly": "read-only", "-d": "debug", "-l": "log-directory"}
REPEATABLE = frozenset({"bind"})

# The agent decides these itself, or they say what is true of every mount.
DROPPED = frozenset(
    {"foreground", "help", "version", "-f", "-h", "-v", "user-agent-prefix"}
    | {"rw", "defaults", "noatime", "nodev", "nosuid", "default-permissions"}
)
IGNORED = {
    "auto-unmount": "the agent unmounts the volume",
    "log-directory": "the daemon's output goes to the agent's log",
}
# The operator cannot allow these.
REFUSED = {
    "-o": "write each option as an entry of its own, without -o",
    "ca-bundle": "it names a file on the node; put the certificates under ca.crt in the volume's "
    "Secret, or give them to the agent's --s3-ca-bundle",
    "profile": "it names a file on the node; put the keys in a Secret and name that in "
    "nodePublishSecretRef",
}

CONFLICTS = (
    ("part-size", "read-part-size"),
    ("part-size", "write-part-size"),
    ("no-log", "debug"),
    ("no-log", "debug-crt"),
    ("no-log", "log-metrics"),
    ("endpoint-url", "dual-stack"),
    ("endpoint-url", "transfer-acceleration"),
    ("force-path-style", "transfer-acceleration"),
)
NOT_WITH_ARN = ("force-path-style", "transfer-acceleration")
NEEDS = (("sse-kms-key-id", "sse"), ("otlp-export-interval", "otlp-endpoint"))

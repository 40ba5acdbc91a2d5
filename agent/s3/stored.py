"""Every type that the S3 driver writes to a node. All later releases must open what one stored.

Each field names its key, so Python names may change and keys may not. A new field needs a default;
any other change needs a new format and a migration. `tests/unit/s3/data/` has files that the
releases really wrote, and `layout.py` says where each is kept.

`Limits`, `ProcessId` and `PodRef` belong to lower layers. Their field names are their keys.
The others are no dataclasses, so copy one with `msgspec.structs.replace`.
"""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from agent.base.units import MIB
from agent.linux.cgroups import Limits
from agent.linux.files import write_atomic
from agent.linux.processes import ProcessId
from agent.report.events import PodRef

_T = TypeVar("_T")
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Group = Annotated[int, Meta(ge=0, lt=2**32 - 1)]

_DIRECT_FORMAT, _RCLONE_STAGED_FORMAT, _STAGED_FORMAT = 1, 2, 3
_FORMATS = (_DIRECT_FORMAT, _RCLONE_STAGED_FORMAT, _STAGED_FORMAT)
"""Those of a record. A release leaves a daemon alone if it does not know that daemon's format."""


class Unreadable(Exception):
    """A stored file is there, but cannot be used. The message says why, and quotes none of it."""


# A daemon's record.json: what the mount table cannot tell the next agent.


class Buffers(Struct, frozen=True):
    """The sizes of one mount-s3's buffers."""

    target: _Count = field(name="target")
    """The memory that mount-s3 is told to keep to."""
    share: _Count = field(name="share")
    """What the budget has promised it. Below the least target, `window` and `gbps` enforce that."""
    window: _Count | None = field(name="window")
    """How far it may read ahead in one file. None is mount-s3's own 2Gi."""
    read_part: _Count = field(name="read_part")
    write_part: _Count = field(name="write_part")
    strict: bool = field(name="strict")
    """Whether it waits at its target, as 1.24 does. Earlier releases only read less far ahead."""
    pinned: bool = field(name="pinned", default=False)
    """The volume set the target itself."""
    gbps: _Count | None = field(name="gbps", default=None)
    """A ceiling on its throughput setting, which decides how many parts it sends at once."""

    @property
    def shown_limit(self) -> int:
        """The memory limit from which mount-s3, if it is given no target, arrives at this one."""
        return self.target * 100 // 95

    @property
    def writers(self) -> int:
        """How many files can be open for writing."""
        room = self.target - max(128 * MIB, self.target // 8) - self.read_part
        # Without a cap to wait at, a file fills its next part while the last is being sent.
        return max(0, room // (self.write_part * (1 if self.strict else 2)))


class Staging(Struct, frozen=True):
    """The terms on which a pod has a staged volume."""

    size: _Count = field(name="size")
    ttl: _Count = field(name="ttl")
    """For how many seconds a folder's listing holds."""
    uid: _Count | None = field(name="uid")
    """None shows each caller as the owner."""
    gid: _Count = field(name="gid")
    folder_mode: _Count = field(name="folder_mode")
    file_mode: _Count = field(name="file_mode")
    read_only: bool = field(name="read_only", default=False)
    allow_delete: bool = field(name="allow_delete", default=True)
    allow_overwrite: bool = field(name="allow_overwrite", default=True)
    rclone_remote: str = field(name="remote", default="")
    """Only in format 2, whose daemon has no journal and runs rclone."""
    longest_key: _Count = field(name="longest_key", default=0)
    """Likewise. It is kept so that the record stays readable after a rollback."""


class Recipe(Struct, frozen=True):
    """All that it takes to start the same daemon again, whatever the agent's settings by then."""

    backend: str = field(name="backend")
    version: str = field(name="version")
    copy: str = field(name="copy")
    """The folder under `backends/`."""
    argv: list[str] = field(name="argv")
    environment: dict[str, str] = field(name="environment")
    gid: _Group = field(name="gid")
    read_only: bool = field(name="read_only")
    limits: Limits = field(name="limits")
    cache: str = field(name="cache")
    cache_bytes: _Count | None = field(name="cache_bytes")
    buffers: Buffers | None = field(name="buffers", default=None)
    """The sizes that `argv` and `environment` hold."""
    store_supports: str = field(name="store_supports", default="")
    """What the volume itself declares of its store."""
    staging: Staging | None = field(name="staging", default=None)
    staged_in: str = field(name="staged_in", default="")
    """The folder of its pending files. No two daemons have the same."""
    store_trials: dict[str, str] = field(name="store_trials", default_factory=dict)
    """For each declared action that was tried: why it failed, or empty text if it worked."""


class Target(Struct, frozen=True):
    pod_uid: str = field(name="pod_uid")
    pod: PodRef | None = field(name="pod")
    read_only: bool = field(name="read_only")
    volume_id: str = field(name="volume_id", default="")
    """A staged target's own handle, since several PVs can share a daemon. Else the record's."""


class Earlier(Struct, frozen=True):
    """A process that still serves open files: a replaced one that drains, or a relay."""

    role: str = field(name="role")
    generation: _Count = field(name="generation")
    device: _Count = field(name="device")
    process: ProcessId = field(name="process")
    unit: str = field(name="unit")
    recipe: Recipe | None = field(name="recipe")


class Trust(Struct, frozen=True):
    """Digests of the files that a process reads only when it starts. Empty for an absent file."""

    keys: str = field(name="keys")
    volume_ca: str = field(name="volume_ca")
    agent_ca: str = field(name="agent_ca")
    has_token: bool = field(name="has_token", default=False)
    """Whether it has a token for a role. Tokens themselves are read again at each use."""

    @property
    def has_own_identity(self) -> bool:
        return bool(self.keys) or self.has_token


class Record(Struct, frozen=True):
    key: str = field(name="key")
    volume: str = field(name="volume")
    volume_id: str = field(name="volume_id")
    bucket: str = field(name="bucket")
    recipe: Recipe = field(name="recipe")
    targets: dict[str, Target] = field(name="targets")
    process: ProcessId | None = field(name="process", default=None)
    generation: _Count = field(name="generation", default=0)
    """Which source folder `process` serves."""
    restarts: _Count = field(name="restarts", default=0)
    oom_kills: _Count = field(name="oom_kills", default=0)
    """The cgroup's count when `process` started."""
    unit: str = field(name="unit", default="")
    """The name of `process`'s cgroup and cache folder. Empty means the daemon's ID."""
    trust: Trust | None = field(name="trust", default=None)
    """What `process` started with."""
    release: str = field(name="release", default="")
    """The version of the agent that wrote the recipe. Empty means 0.1.0."""
    preflight: list[str] = field(name="preflight", default_factory=list)
    """The arguments of a run that must pass before a replacement is trusted."""
    replacements: _Count = field(name="replacements", default=0)
    earlier: list[Earlier] = field(name="earlier", default_factory=list)
    inner: dict[str, list[str]] = field(name="inner", default_factory=dict)
    """By target: where its pod's containers were seen to have a mount inside the volume."""
    covered: dict[str, list[str]] = field(name="covered", default_factory=dict)
    """By target: the volume's paths that such mounts cover. A relay never serves them."""
    inline: bool = field(name="inline", default=False)
    namespace: str = field(name="namespace", default="")
    """The namespace of the pod that it was started for."""


class _Formatted(Struct):
    format: _Count = field(name="format")


def read_record(path: Path) -> Record:
    """Raises FileNotFoundError or Unreadable."""
    document = _read_json(path)
    if (number := _convert(document, _Formatted).format) not in _FORMATS:
        raise Unreadable(f"it has format {number}, which only a later release reads")
    return _convert(document, Record)


def write_record(path: Path, record: Record) -> None:
    number = _DIRECT_FORMAT
    if staging := record.recipe.staging:
        number = _RCLONE_STAGED_FORMAT if staging.rclone_remote else _STAGED_FORMAT
    write(path, {"format": number, **msgspec.to_builtins(record)})


# A daemon's credentials/state.json.


class Offer(Struct, frozen=True):
    """The credentials that one target last brought."""

    owner: str = field(name="owner")
    files: dict[str, _Count] = field(name="files")
    """By name, each file's index in `CredentialState.contents`."""
    secrets: tuple[str, ...] = field(name="secrets")
    expires: float = field(name="expires")


class CredentialState(Struct, frozen=True):
    owner: str = field(name="owner")
    contents: list[str] = field(name="contents")
    """Each text is stored once, since a hundred pods may bring one large CA bundle."""
    offers: dict[str, Offer] = field(name="offers")
    secrets: list[str] = field(name="secrets")
    """The latest values, which messages must still hide."""

    def __post_init__(self) -> None:
        indexes = (index for offer in self.offers.values() for index in offer.files.values())
        if max(indexes, default=-1) >= len(self.contents):
            raise ValueError("an offer names a file that is not there")


# The about.json of a backend's copy.


class BackendDescription(Struct, frozen=True):
    version: str = field(name="version")
    help_text: str = field(name="help")


# A staging folder's about.json. Each file under its pods/ is a `PodRef`, or null.


class StagedRequest(Struct, frozen=True):
    """The publish that made the folder, without its secrets and tokens."""

    volume_id: str = field(name="volume_id")
    name: str = field(name="name")
    context: dict[str, str] = field(name="context")
    mount_flags: tuple[str, ...] = field(name="mount_flags")
    access_mode: Annotated[int, Meta(ge=0, le=7)] = field(name="access_mode")
    read_only: bool = field(name="read_only")
    fs_group: str = field(name="fs_group")
    no_secrets: dict[str, str] = field(name="secrets", default_factory=dict)


class StagingDescription(Struct, frozen=True):
    request: StagedRequest = field(name="request")
    needs_pod: bool = field(name="needsPod")


class TargetTerms(Struct, frozen=True):
    """A file under a staging folder's terms/."""

    pod_uid: str = field(name="pod_uid")
    volume: str = field(name="volume")
    staging: Staging = field(name="staging")


class LeaseReceipt(Struct, frozen=True):
    lease: dict[str, Any] = field(name="lease")
    """The Kubernetes object, which `agent.kube.leases` reads and writes."""
    folders: list[str] = field(name="folders")


def read(path: Path, kind: type[_T]) -> _T:
    """Raises FileNotFoundError or Unreadable. Callers must report the latter, never skip it."""
    return _convert(_read_json(path), kind)


def read_pod(path: Path) -> PodRef | None:
    document = _read_json(path)
    return None if document is None else _convert(document, PodRef)


def write(path: Path, value: object, *, durable: bool = False) -> None:
    write_atomic(path, json.dumps(msgspec.to_builtins(value)).encode(), durable=durable)


def _read_json(path: Path) -> Any:
    """msgspec's own JSON would refuse the escapes of a path that is not UTF-8."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise
    except OSError as error:
        raise Unreadable(error.strerror) from error
    except (ValueError, RecursionError):
        raise Unreadable("it is damaged") from None


def _convert(document: Any, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError:
        raise Unreadable("it is damaged") from None

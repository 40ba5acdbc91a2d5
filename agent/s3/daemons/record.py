"""What the mount table cannot tell the next agent about a daemon.

These classes are the stored format. Fields may be added with a default; any other change needs
a new FORMAT and a migration.
"""

import dataclasses
import json
import types
import typing
from dataclasses import dataclass, field
from typing import Any

from agent.linux.cgroups import Limits
from agent.linux.processes import ProcessId
from agent.report.events import PodRef
from agent.s3.capacity.buffers import Buffers
from agent.s3.capacity.slots import SlotUser
from agent.s3.model import Staging
from agent.s3.volume.parse import is_inline_handle

FORMAT = 1
_STAGED_FORMAT = 2
"""The same fields. Earlier releases cannot read it, so they leave such a daemon as it is."""


class UnreadableRecord(Exception):
    pass


@dataclass(frozen=True)
class Recipe:
    """All that it takes to start the same daemon again, whatever the agent's settings by then."""

    backend: str
    version: str
    copy: str
    """The folder under `backends/`."""
    argv: list[str]
    environment: dict[str, str]
    gid: int
    read_only: bool
    limits: Limits
    cache: str
    cache_bytes: int | None
    buffers: Buffers | None = None
    """The sizes that `argv` and `environment` hold."""
    store_supports: str = ""
    """What the volume itself declares of its store."""
    staging: Staging | None = None
    staged_in: str = ""
    """The folder of its pending files. No two daemons have the same."""


@dataclass(frozen=True)
class Target:
    pod_uid: str
    pod: PodRef | None
    read_only: bool


@dataclass(frozen=True)
class Earlier:
    """A process that still serves open files: a replaced one that drains, or a relay."""

    role: str
    generation: int
    device: int
    process: ProcessId
    unit: str
    recipe: Recipe | None


@dataclass(frozen=True)
class Trust:
    """Digests of the files that a process reads only when it starts. Empty for an absent file."""

    keys: str
    volume_ca: str
    agent_ca: str
    has_token: bool = False
    """Whether it has a token for a role. Tokens themselves are read again at each use."""

    @property
    def has_own_identity(self) -> bool:
        return bool(self.keys) or self.has_token


@dataclass(frozen=True)
class Record:
    key: str
    volume: str
    volume_id: str
    bucket: str
    recipe: Recipe
    targets: dict[str, Target]
    process: ProcessId | None = None
    generation: int = 0
    """Which source folder `process` serves."""
    restarts: int = 0
    oom_kills: int = 0
    """The cgroup's count when `process` started."""
    unit: str = ""
    """The name of `process`'s cgroup and cache folder. Empty means the daemon's ID."""
    trust: Trust | None = None
    """What `process` started with."""
    release: str = ""
    """The version of the agent that wrote the recipe. Empty means 0.1.0."""
    preflight: list[str] = field(default_factory=list)
    """The arguments of a run that must pass before a replacement is trusted."""
    replacements: int = 0
    earlier: list[Earlier] = field(default_factory=list)
    inner: dict[str, list[str]] = field(default_factory=dict)
    """By target: where its pod's containers were seen to have a mount inside the volume."""
    covered: dict[str, list[str]] = field(default_factory=dict)
    """By target: the volume's paths that such mounts cover. A relay never serves them."""
    inline: bool = False
    namespace: str = ""
    """Of the pod that it was started for."""


def encode(record: Record) -> bytes:
    number = _STAGED_FORMAT if record.recipe.staging else FORMAT
    return json.dumps({"format": number, **vars(record)}, default=vars).encode()


def decode(data: bytes) -> Record:
    try:
        document = json.loads(data)
        if document["format"] not in (FORMAT, _STAGED_FORMAT):
            found = repr(document["format"])[:20]
            raise UnreadableRecord(f"it has format {found}, and this release reads 1 and 2")
        record: Record = _build(Record, document)
        if not 0 <= record.recipe.gid < 2**32 - 1:
            raise ValueError(record.recipe.gid)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UnreadableRecord("it is damaged") from error
    return record


def _build(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _build(arguments[0], value)
    is_class = dataclasses.is_dataclass(kind)
    if type(value) is not (dict if is_class else origin):
        raise TypeError(kind)
    if isinstance(value, int) and not 0 <= value < 2**63:
        raise ValueError(value)
    if is_class:
        fields = {entry.name: entry.type for entry in dataclasses.fields(kind)}
        return kind(**{name: _build(fields[name], value[name]) for name in fields.keys() & value})
    if origin is dict:
        return {key: _build(arguments[1], item) for key, item in value.items()}
    if origin is list:
        return [_build(arguments[0], item) for item in value]
    return value


def is_inline_record(record: Record) -> bool:
    return record.inline or is_inline_handle(record.volume_id)


def slot_user_of(record: Record) -> SlotUser:
    inline = is_inline_record(record)
    pods = (target.pod.namespace for target in record.targets.values() if target.pod)
    return SlotUser(
        record.key, None if inline else record.volume_id, record.namespace or next(pods, "")
    )

"""What the agent and each helper tell each other. They travel as plain dictionaries, by marshal.

A helper on the path of a mount imports this only for type checking, since `typing` is slow to load.
"""

from typing import Any, TypedDict


class Confinement(TypedDict):
    """The cgroups, the root and the user of a daemon."""

    cgroups: list[str]
    cgroup_v2: bool
    root: str
    binds: list[tuple[str, str, bool]]
    """Each folder on the node, where the daemon sees it, and whether it is writable."""
    tmpfs: dict[str, int]
    """The size of each tmpfs, by where the daemon sees it."""
    uid: int
    gid: int
    shown_memory: int | None
    """A lower memory limit, which the daemon is shown in place of its own."""


class LaunchJob(TypedDict):
    confinement: Confinement
    argv: list[str]
    environment: dict[str, str]
    descriptors: dict[int, int]
    """The descriptors that the helper inherits, by the number that the program expects."""


class StagedJob(TypedDict):
    confinement: Confinement
    environment: dict[str, str]
    descriptors: dict[int, int]
    bucket: str
    options: dict[str, str]
    """The mount options that concern the store. A switch has empty text."""
    checks_store: bool
    """Whether it must reach the bucket before it serves."""
    awaits_relay: bool
    """Whether the last daemon's mount has locks or writers, which its relay will bring."""
    folder: str
    node_name: str
    keep_free: int
    """How much of the node's disk it must leave."""
    memory: int
    terms: list[dict[str, Any]]
    """The fields of each pod's `stagedfs.terms.Terms`."""


class HolderJob(TypedDict):
    cgroups: list[str]
    socket: int
    """The descriptor on which it takes requests."""


class ProbeJob(TypedDict):
    cgroups: list[str]
    paths: list[str]


class SelfTestJob(TypedDict):
    cgroups: list[str]
    folder: str
    uid: int


class RenameJob(TypedDict):
    launch: LaunchJob
    folder: str
    descriptor: int
    """The number under which the daemon expects its FUSE descriptor."""


class TrialJob(RenameJob):
    actions: list[str]
    """Some of `rename` and `append`."""


class HealJob(TypedDict):
    cgroups: list[str]
    dead: list[int]
    """The devices of the mounts to replace."""
    targets: dict[str, str]
    """The UID of each target's pod."""
    inner: dict[str, list[str]]
    """By target: where earlier heals saw a mount inside the volume."""


class HealStart(TypedDict):
    """The healer's second message, once the new daemon serves."""

    source: str


class HealReport(TypedDict):
    replaced: int
    failures: dict[str, str]
    """By target: why one of its pod's mounts is still the earlier one."""
    still_dead: set[int]
    left_to_tenants: dict[str, set[int]]
    """By target: the earlier devices that a user namespace of the pod's own still shows."""
    inner: dict[str, list[str]]
    covered: dict[str, list[str]]


class UnsavedFile(TypedDict):
    """A file that was open for writing when its staged daemon died."""

    slot: bytes
    """A packed `writer_notes.WriterNote`."""
    data: bytes
    layer: int | None
    """The descriptor of the file with its unsaved bytes, unless they are in `data`."""


class RelayJob(TypedDict):
    cgroups: list[str]
    socket: int
    source: str
    pods: set[str]
    read_only: bool
    users: tuple[int, ...] | None
    """Who may enter the volume. None is anyone."""
    owners: list[tuple[int, int, int, int]]
    """For a staged volume, the fields of each pod's `fuse.access.Owner`."""
    may_not_delete: set[str]
    """The pods of a staged volume that lack allow-delete. Its daemon sees only the relay."""
    may_not_overwrite: set[str]
    unsaved: list[UnsavedFile]
    barrier: str
    """The name that waits for a staged volume's uploads."""
    strict_modes: bool
    """The volume's file mode denies even the owner something."""
    uid: int
    gid: int
    patience: float


class RelayStart(TypedDict):
    """The relay's last message, once pods have the new mount.

    If it has unsaved files, an empty message comes before, once the new daemon serves.
    """

    covered: list[str]

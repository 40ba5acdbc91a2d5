"""Which mounts on the node keep a daemon in use, by the kernel's mount table."""

from agent.linux.mountinfo import Mount
from agent.s3.backends import BACKENDS
from agent.s3.layout import daemon_of_source, parse_target


def sources_of(daemon_id: str, table: list[Mount]) -> list[Mount]:
    """The daemon's source mounts in the table, whether live or dead."""
    return [m for m in table if daemon_id in m.path and daemon_of_source(m.path) == daemon_id]


def users_of(sources: list[Mount], table: list[Mount]) -> list[Mount]:
    """The targets and subPath binds that show one of these sources."""
    devices = {source.device for source in sources}
    return [m for m in table if m.device in devices and "/pods/" in m.path and m not in sources]


def is_used(daemon_id: str, table: list[Mount]) -> bool:
    return bool(users_of(sources_of(daemon_id, table), table))


def unexplained_targets(table: list[Mount]) -> list[Mount]:
    """S3 mounts of pods that belong to no source we can see. Any orphan may be serving them."""
    explained = {mount.device for mount in table if daemon_of_source(mount.path)}
    names = {backend.source_name for backend in BACKENDS.values()}
    return [
        mount
        for mount in table
        if mount.fstype == "fuse"
        and mount.source in names
        and mount.device not in explained
        and parse_target(mount.path)
    ]


def sources_under(root: str, table: list[Mount]) -> list[Mount]:
    return [m for m in table if m.path.startswith(f"{root}/") and m.fstype == "fuse"]

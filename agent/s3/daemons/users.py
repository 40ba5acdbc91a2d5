"""Which mounts on the node keep a daemon in use, by the kernel's mount table."""

from agent.host.mountinfo import Mount
from agent.s3.daemons.runner import SOURCE_NAMES
from agent.s3.layout import parse_target


def users_of(daemon_id: str, table: list[Mount]) -> list[Mount]:
    """Targets and subPath binds of any of its sources, live or dead."""
    # A kubelet folder that is a bind mount shows each source under two paths.
    marker = f"/daemons/{daemon_id}/source-"
    devices = {mount.device for mount in table if marker in mount.path}
    return [m for m in table if m.device in devices and "/pods/" in m.path and marker not in m.path]


def has_sources(daemon_id: str, table: list[Mount]) -> bool:
    return any(f"/daemons/{daemon_id}/source-" in mount.path for mount in table)


def unexplained_targets(table: list[Mount]) -> list[Mount]:
    """S3 mounts of pods that belong to no source we can see. Any orphan may be serving them."""
    explained = {m.device for m in table if "/daemons/" in m.path and "/source-" in m.path}
    return [
        mount
        for mount in table
        if mount.fstype == "fuse"
        and mount.source in SOURCE_NAMES.values()
        and mount.device not in explained
        and parse_target(mount.path)
    ]

"""Finds the path of each node that processes hold on the dead mount, from the kernel's cache.

The daemon that knew them is gone, but a file handle names a cached node, and opening that handle
on the dead source gives its path in the volume, whichever bind or subPath the holder went through.

This runs in a child of the relay, with root's privileges and without the FUSE descriptor.
"""

import os
import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from agent.host import syscalls as linux
from agent.host.mounts import closing, device_of, fd_path
from agent.host.openfiles import Search
from agent.host.relay import wire

_SOURCE_FLAGS = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOATIME
_IDS_TO_TRY = 20_000


def cached_attributes(fd: int) -> wire.Attributes:
    flags = linux.AT_EMPTY_PATH | linux.AT_STATX_DONT_SYNC
    found = linux.statx(fd, "", flags, linux.STATX_BASIC_STATS)
    mtime = found.mtime * 10**9 + found.mtime_ns
    return wire.Attributes(found.inode, found.size, mtime, found.mode, found.uid, found.gid)


def survey(
    source: str, pods: Collection[str], read_only: bool, wait_for_relay: Callable[[], list[str]]
) -> dict[str, Any]:
    """Find what processes hold on the dead mount.

    Returns `nodes`, as (ID, generation, path, attributes), and whether there are `writers`. The
    first look overlaps the new daemon's start. The second finds the files whose `open` the daemon
    had answered but that were not yet in their process's table. `wait_for_relay` comes between the
    two, and returns the paths that inner mounts cover.
    """
    with closing(os.open(source, os.O_PATH)) as root:
        search = Search(device_of(root), pods)
        held = search.look()
        covered = wait_for_relay()
        held += search.look()
        writers = not read_only and _has_writers(source)
        # The relay answers these. On old kernels it needs one request to learn their numbers.
        linux.ping(source)
        os.fchdir(root)
        prefix = os.readlink(fd_path(root))
    # What was being written is lost, so it stays unknown and every call on it fails.
    written = {found.handle for found in held if found.writing}
    nodes: dict[int, tuple[Any, ...]] = {}
    for handle in {found.handle for found in held} - written:
        with suppress(OSError), closing(linux.open_handle(handle)) as fd:
            _note(fd, prefix, nodes)
    if any(found.folder for found in held):
        _find_mount_points(set(covered), prefix, nodes)
    return {"nodes": list(nodes.values()), "writers": writers}


def _note(fd: int, prefix: str, nodes: dict[int, tuple[Any, ...]]) -> None:
    """Add this node and, for a folder, those above it, which `..` leads to."""
    node, generation = wire.node_of_handle(linux.file_handle(fd))
    path = os.readlink(fd_path(fd))
    if node in nodes or not path.startswith(f"{prefix}/") or path.endswith(" (deleted)"):
        return
    attributes = cached_attributes(fd)
    nodes[node] = (node, generation, path.removeprefix(prefix), tuple(attributes))
    if stat.S_ISDIR(attributes.mode):
        with closing(os.open("..", os.O_PATH, dir_fd=fd)) as parent:
            _note(parent, prefix, nodes)


def _find_mount_points(paths: set[str], prefix: str, nodes: dict[int, tuple[Any, ...]]) -> None:
    """Add the nodes that inner mounts are on. The kernel keeps such a mount only with its node.

    No process can hold one, so the first IDs are tried in turn. A container's start makes them,
    which is usually early in the daemon's life.
    """
    for number in range(wire.ROOT + 1, _IDS_TO_TRY):
        if not paths:
            return
        with suppress(OSError), closing(linux.open_handle(wire.handle_of_node(number))) as fd:
            if (path := os.readlink(fd_path(fd)).removeprefix(prefix)) in paths:
                paths.remove(path)
                _note(fd, prefix, nodes)


def _has_writers(source: str) -> bool:
    """Whether any file is open for writing, even one whose `close` is under way.

    The kernel refuses to make a file system read-only exactly then. Its callers are all waiting,
    so none sees the moment for which it is.
    """
    try:
        linux.mount(None, source, None, linux.MS_REMOUNT | _SOURCE_FLAGS | linux.MS_RDONLY)
    except OSError:
        return True
    linux.mount(None, source, None, linux.MS_REMOUNT | _SOURCE_FLAGS)
    return False

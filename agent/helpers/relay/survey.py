"""Finds the path of each node that processes hold on the dead mount, from the kernel's cache.

The daemon that knew them is gone, but a file handle names a cached node, and opening that handle
on the dead source gives its path in the volume, whichever bind or subPath the holder went through.

This runs in a child of the relay, with root's privileges and without the FUSE descriptor.
"""

import os
import stat
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypedDict

from agent.helpers.fuse import wire
from agent.helpers.relay.report import Loss
from agent.helpers.relay.samples import cached_samples
from agent.linux import syscalls as linux
from agent.linux.mounts import attach_in_scratch, closing, device_of, fd_path
from agent.linux.openfiles import Search
from agent.linux.writes import has_writers

_IDS_TO_TRY = 20_000
_MOST_SAMPLED, _LONGEST_SAMPLE = 32 << 20, 512 << 10
_CACHED = linux.AT_EMPTY_PATH | linux.AT_STATX_DONT_SYNC


class HeldFiles(TypedDict):
    """What the survey found. It travels by marshal, so it has only plain tuples."""

    nodes: list[tuple[int, int, str, tuple[int, ...]]]
    """Each node's ID, generation, path and `wire.Attributes`."""
    samples: dict[int, list[tuple[Any, ...]]]
    """By node, the `Sample`s of what its readers have had."""
    writers: bool
    """Whether any file was open for writing."""
    losses: list[tuple[Any, ...]]
    closed: dict[int, tuple[Any, ...]]
    """By node, the `Loss` that a file would be if a writer was closing it."""


def cached_attributes(fd: int) -> wire.Attributes:
    found = linux.statx(fd, "", _CACHED, linux.STATX_BASIC_STATS)
    mtime = found.mtime * 10**9 + found.mtime_ns
    return wire.Attributes(found.inode, found.size, mtime, found.mode, found.uid, found.gid)


def survey(
    source: str,
    pods: Collection[str],
    read_only: bool,
    wait_for_relay: Callable[[], list[str]],
    closed: Collection[tuple[int, int]],
    patience: float,
    announce: Callable[[wire.Attributes], None],
) -> HeldFiles:
    """Find what processes hold on the dead mount, well within `patience` seconds.

    The first look overlaps the new daemon's start. The second finds the files whose `open` the
    daemon had answered but that were not yet in their process's table. `wait_for_relay` comes
    between the two. It returns the paths that inner mounts cover, and fills `closed` with pairs of
    node and thread. `announce` gives the relay the attributes of a file that is about to be opened.
    """
    with closing(os.open(source, os.O_PATH)) as root:
        search = Search(device_of(root), pods, other_pods=True)
        held = search.look(patience / 5)
        unfinished = search.unfinished & {*pods}
        covered = wait_for_relay()
        held += search.look(patience / 20)
        # The relay answers the survey's requests. On old kernels it needs one, to learn how far the
        # requests' IDs have counted.
        linux.ping(source)
        os.fchdir(root)
        prefix = os.readlink(fd_path(root))
    # What was being written is lost, so it stays unknown and every call on it fails.
    written = {found.handle for found in held if found.writing}
    open_writers = [(f.handle, Loss(f.pod_uid, _name(f.handle, prefix))) for f in held if f.writing]
    losses = [loss for _, loss in open_writers]
    by_node = {
        node: Loss(search.pod_of(str(thread)), _name(wire.handle_of_node(node), prefix))
        for node, thread in closed
    } | {wire.node_of_handle(handle)[0]: loss for handle, loss in open_writers}
    # Ask for writers last: that remount makes the kernel forget the names of closed files.
    writers = not read_only and has_writers(source)
    losses += (Loss(uid, written=kind) for uid in unfinished for kind in {False, writers})
    nodes: dict[int, tuple[Any, ...]] = {}
    for handle in {found.handle for found in held} - written:
        with suppress(OSError), closing(linux.open_handle(handle)) as fd:
            _note(fd, prefix, nodes)
    if any(found.folder for found in held):
        _find_mount_points(set(covered), prefix, nodes)
    return {
        "nodes": list(nodes.values()),
        "samples": _sample(nodes, announce, patience / 20),
        "writers": writers,
        "losses": list(map(tuple, losses)),
        "closed": {node: tuple(loss) for node, loss in by_node.items()},
    }


def _sample(
    nodes: dict[int, tuple[Any, ...]], announce: Callable[[wire.Attributes], None], seconds: float
) -> dict[int, list[tuple[Any, ...]]]:
    """Sample what the kernel has cached of each open file, for at most `seconds`."""
    known = ((n, generation, wire.Attributes(*rest)) for n, generation, _, rest in nodes.values())
    files = [each for each in known if stat.S_ISREG(each[2].mode) and each[2].size]
    deadline, samples = time.monotonic() + seconds, {}
    for node, generation, attributes in files:
        if time.monotonic() > deadline:
            break
        announce(attributes)
        most = min(_LONGEST_SAMPLE, _MOST_SAMPLED // len(files) // 2)
        with (
            suppress(OSError),
            closing(linux.open_handle(wire.handle_of_node(node, generation))) as path,
            closing(os.open(fd_path(path), os.O_RDONLY)) as fd,
        ):
            samples[node] = [tuple(each) for each in cached_samples(fd, attributes.size, most)]
    return samples


def _name(handle: bytes, prefix: str) -> str:
    """A file's path in the volume. Empty if the kernel has forgotten it."""
    with suppress(OSError), closing(linux.open_handle(handle)) as fd:
        return os.readlink(fd_path(fd)).partition(f"{prefix}/")[2]
    return ""


def _note(fd: int, prefix: str, nodes: dict[int, tuple[Any, ...]]) -> None:
    """Add this node and, for a folder, those above it, which `..` leads to."""
    node, generation = wire.node_of_handle(linux.file_handle(fd))
    path = os.readlink(fd_path(fd))
    if node in nodes or not path.startswith(f"{prefix}/"):
        return
    if path.endswith(" (deleted)") and not _has_its_name(fd):
        return
    attributes = cached_attributes(fd)
    nodes[node] = (node, generation, path.removeprefix(prefix), tuple(attributes))
    if stat.S_ISDIR(attributes.mode):
        with closing(os.open("..", os.O_PATH, dir_fd=fd)) as parent:
            _note(parent, prefix, nodes)


def _has_its_name(fd: int) -> bool:
    """Whether " (deleted)" is part of a name, and not the kernel's mark on one that has gone.

    Only a file that still has its name can be mounted. The thread's mount ends with the thread.
    """
    attached = threading.Event()

    def attach() -> None:
        with suppress(OSError), closing(linux.clone_tree(fd)) as tree:
            attach_in_scratch(tree)
            attached.set()

    if linux.statx(fd, "", _CACHED, linux.STATX_BASIC_STATS).links:
        thread = threading.Thread(target=attach)
        thread.start()
        thread.join()
    return attached.is_set()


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

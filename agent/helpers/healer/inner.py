"""Which mounts a container has inside a volume, and where on the node each one comes from.

A failed lookup on a dead FUSE mount makes the kernel drop the mounts beneath that name. So the
mount table may have lost one, and the container runtime's own spec is asked too.
"""

import errno
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from agent.linux import syscalls as linux
from agent.linux.mountinfo import Mount, is_within
from agent.linux.runtime import spec_of


class Requested(NamedTuple):
    """One of the mounts that a runtime was asked for, in its order."""

    path: str
    source: str
    options: frozenset[str]


class Inner(NamedTuple):
    place: str
    """Relative to the outer mount."""
    source: str
    """A path on the node."""
    subtree: str
    """Beneath `source`. It may be a tenant's, so no symlink in it is followed."""
    flags: int
    propagation: int
    recursive: bool = False
    """The mounts inside the source come too."""
    all_read_only: bool = False


def requested_mounts(pid: str, host: Callable[[], list[Mount]]) -> list[Requested] | None:
    """The mounts in containerd's or CRI-O's spec of a process's container.

    None if there is no spec to read.
    """
    with suppress(KeyError, TypeError):
        return [
            Requested(
                os.path.normpath("/" + entry["destination"].lstrip("/")),
                entry.get("source", ""),
                frozenset(entry.get("options", ())),
            )
            for entry in (spec_of(pid, host) or {})["mounts"]
        ]
    return None


def in_pods_folder(path: str) -> str:
    """A kubelet path without the kubelet folder, which symlinks give several spellings."""
    return path.rpartition("/pods/")[2]


class Nesting:
    """The mounts inside one container's mounts of one volume.

    `subtrees` has, for the volume's target and subPath binds on the node (by `in_pods_folder`),
    the part of the volume that each shows. `remembered` are inner mounts that were seen earlier.
    """

    def __init__(
        self,
        table: list[Mount],
        outers: list[Mount],
        requested: list[Requested] | None,
        subtrees: Mapping[str, str],
        remembered: Collection[str],
    ) -> None:
        self._table = table
        self._by_id = {mount.id: mount for mount in table}
        self._outers = outers
        self._remembered = remembered if requested is None else ()
        self._requested: list[tuple[str, str, list[Requested]]] = []
        """For each requested mount of the volume: its path, its subtree and what is inside it."""
        for index, entry in enumerate(requested or ()):
            if (subtree := subtrees.get(in_pods_folder(entry.source))) is not None:
                later = (requested or [])[index + 1 :]
                inside = [other for other in later if _is_inside(other.path, entry.path)]
                self._requested.append((entry.path, subtree, inside))

    def outermost(self) -> list[Mount]:
        """Those of `outers` that are not inside another, which would carry them along."""
        nested = {mount.id for outer in self._outers for mount in self._visible(outer)}
        return [outer for outer in self._outers if outer.id not in nested]

    def paths(self, leave_out: Callable[[Mount], bool]) -> set[str]:
        """Where the table shows an inner mount."""
        outers = (outer for outer in self.outermost() if not leave_out(outer))
        return {mount.path for outer in outers for mount in self._visible(outer)}

    def covered(self) -> set[str]:
        """The paths of the volume that an inner mount covers, or did."""
        pairs = [(path, root, e.path) for path, root, inside in self._requested for e in inside]
        for outer in self._outers:
            paths = [*(mount.path for mount in self._visible(outer)), *self._remembered]
            pairs += [(outer.path, outer.root, p) for p in paths if _is_inside(p, outer.path)]
        return {os.path.join(root, os.path.relpath(inner, path)) for path, root, inner in pairs}

    def inside(self, outer: Mount, host: Callable[[], list[Mount]]) -> list[Inner]:
        """What to mount on `outer`'s replacement, in order. Raises OSError if that is not known."""
        visible = {os.path.relpath(m.path, outer.path): m for m in self._visible(outer)}
        for path in self._remembered:
            if _is_inside(path, outer.path) and os.path.relpath(path, outer.path) not in visible:
                raise _refusal(path, "has vanished")
        inners = {}
        for path, entry in self._requested_inside(outer):
            place = os.path.relpath(entry.path, path)
            inners[place] = _as_requested(entry, place, visible.get(place))
        whole = list(inners)
        for place, mount in visible.items():
            if not any(is_within(place, other) for other in whole):
                inners[place] = _as_seen(mount, place, host())
        return sorted(inners.values(), key=lambda inner: inner.place.count("/"))

    def _visible(self, outer: Mount) -> list[Mount]:
        def descends(mount: Mount | None) -> bool:
            while mount and mount.id != outer.id and is_within(mount.path, outer.path):
                mount = self._by_id.get(mount.parent) if mount.parent != mount.id else None
            return mount is not None and mount.id == outer.id

        return [m for m in self._table if _is_inside(m.path, outer.path) and descends(m)]

    def _requested_inside(self, outer: Mount) -> list[tuple[str, Requested]]:
        """The mounts that the runtime was asked to put inside `outer`.

        A symlink in the image, or a rename since, gives a mount another path than was asked.
        """
        same = [(path, inside) for path, root, inside in self._requested if root == outer.root]
        mounted = {mount.path for mount in self._table}
        exact = [pair for pair in same if pair[0] == outer.path]
        candidates = exact or [pair for pair in same if pair[0] not in mounted]
        if len(candidates) > 1 and (lost := [e for _, inside in candidates for e in inside]):
            raise _refusal(lost[0].path, "could belong to more than one mount of this volume")
        return [(path, entry) for path, inside in candidates for entry in inside]


def _as_requested(entry: Requested, place: str, seen: Mount | None) -> Inner:
    options = entry.options
    if not options & {"bind", "rbind"}:
        raise _refusal(entry.path, "does not come from the node")
    if options & {"shared", "rshared"}:
        raise _refusal(entry.path, "has Bidirectional propagation")
    flags = (linux.MS_RDONLY if options & {"ro", "rro"} else 0) | (seen.flags if seen else 0)
    propagation = linux.MS_SLAVE if options & {"slave", "rslave"} else linux.MS_PRIVATE
    return Inner(place, entry.source, "/", flags, propagation, "rbind" in options, "rro" in options)


def _as_seen(mount: Mount, place: str, host: list[Mount]) -> Inner:
    if mount.shared:
        raise _refusal(mount.path, "has Bidirectional propagation")
    shows_it = (m for m in host if m.device == mount.device and is_within(mount.root, m.root))
    # A bind keeps its source's restrictions, and a daemon's own source mount is read-only.
    source = max(shows_it, key=lambda m: (not m.flags & ~mount.flags, len(m.root)), default=None)
    if source is None or mount.deleted:
        raise _refusal(mount.path, "does not come from the node")
    subtree = mount.root.removeprefix(source.root)
    propagation = linux.MS_SLAVE if mount.slave else linux.MS_PRIVATE
    return Inner(place, source.path, subtree, mount.flags, propagation)


def _is_inside(path: str, folder: str) -> bool:
    return path != folder and is_within(path, folder)


def _refusal(path: str, why: str) -> OSError:
    return OSError(errno.EBUSY, f"another mount is inside it, {path}, which {why}")

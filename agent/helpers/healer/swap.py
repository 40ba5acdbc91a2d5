"""Replaces dead mounts in one namespace. Like `Namespace`, it is for the healer process only."""

import errno
import os

from agent.helpers.healer.carry import Cargo
from agent.helpers.healer.namespace import Namespace, open_beneath
from agent.linux import mounts
from agent.linux.mountinfo import Mount
from agent.linux.mounts import closing

_NESTED = "another mount is inside it, and would be lost"


class Swapper:
    """Replaces mounts in one namespace.

    `dead` are the devices to replace; `ours` are those and the live one.
    """

    def __init__(self, namespace: Namespace, dead: set[int], ours: set[int | None]) -> None:
        self._namespace = namespace
        self._dead = dead
        self._ours = ours
        self._read_table()

    def replace(
        self, old: Mount, origin: str, subtree: str, propagation: int, cargo: Cargo | None = None
    ) -> bool:
        """Put `subtree` of our mount `origin` in its place. Returns whether it was still dead.

        A mount with others inside it needs them as `cargo`.
        """
        self._refuse_nested(old, cargo)
        replaced = False
        while True:
            with closing(open_beneath(self._namespace.root, old.path)) as top:
                device = mounts.device_of(top)
                if device not in self._dead:
                    # Attaching under a shared parent has made it shared.
                    if replaced and device in self._ours and not self._namespace.is_home:
                        self._namespace.set_propagation(top, propagation)
                    return replaced
                mount, below = self._locate(top, old.path, afresh=replaced)
                if cargo and (mount.shared or below.shared):
                    raise OSError(errno.EBUSY, f"{_NESTED} under Bidirectional propagation")
                # After an interrupted swap its replacement is already beneath it.
                if below.path != mount.path or below.device not in self._ours:
                    tree = self._clone(origin, subtree, top, mount.read_only, propagation)
                    with (
                        closing(tree),
                        closing(cargo.load(tree) if cargo else os.dup(tree)) as all_,
                    ):
                        self._namespace.put_beneath(all_, top, mount, below, unshared=bool(cargo))
                if cargo:
                    self._namespace.set_aside(top)
                else:
                    self._namespace.detach(top)
            replaced = True

    def _read_table(self) -> None:
        self._table = {mount.id: mount for mount in self._namespace.mounts()}
        inner = (m for m in self._table.values() if m.parent in self._table)
        self._nested = {m.id: m.parent for m in inner if self._table[m.parent].path != m.path}
        self._outer = set(self._nested.values())

    def _refuse_nested(self, old: Mount, cargo: Cargo | None) -> None:
        if old.id in self._outer and not cargo:
            raise OSError(errno.EBUSY, _NESTED)
        if old.id in self._nested and self._table[self._nested[old.id]].device in self._dead:
            raise OSError(errno.EBUSY, "it is inside another mount of this volume")

    def _locate(self, top: int, path: str, *, afresh: bool) -> tuple[Mount, Mount]:
        """The mount that `top` is the root of, and its parent."""
        top_id = mounts.mount_id(top)
        if afresh or top_id not in self._table:
            self._read_table()
        mount = self._table.get(top_id)
        if mount is None or mount.parent not in self._table or mount.path != path:
            raise OSError(errno.EAGAIN, "it moved during the heal")
        return mount, self._table[mount.parent]

    def _clone(self, origin: str, subtree: str, top: int, read_only: bool, propagation: int) -> int:
        """A detached bind mount of `subtree` of `origin`, to replace `top`.

        A subPath folder that has no objects left is made again, as kubelet would.
        """
        was_folder, is_source = mounts.is_folder(top), self._namespace.is_home
        with closing(os.open(origin, os.O_PATH | os.O_NOFOLLOW)) as root:
            if mounts.device_of(root) not in self._ours - self._dead:
                raise OSError(errno.ENOTCONN, "the pod's mount on the node is not healed")
            try:
                if was_folder and is_source and subtree != "/":  # A source itself is read-only.
                    tree = mounts.clone(
                        root, read_only=False, propagation=mounts.PRIVATE, exactly=True
                    )
                    with closing(tree):
                        os.close(open_beneath(tree, subtree, create=True))
                found = open_beneath(root, subtree, create=was_folder)
            except OSError as error:
                raise OSError(error.errno, f"cannot open its subPath ({error.strerror})") from error
        with closing(found):
            if mounts.is_folder(found) != was_folder:
                raise OSError(errno.ENOTDIR, "its subPath has changed between file and folder")
            return mounts.clone(
                found, read_only=read_only, propagation=propagation, exactly=is_source
            )

"""Replacing a mount in a mount namespace, ours or a container's, without uncovering its folder.

Only a single-threaded helper process may use this. A container's files are untrusted, so paths
in it are walked one name at a time with no symlink followed, and our root stays our own.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from agent.linux import mounts
from agent.linux import syscalls as linux
from agent.linux.mountinfo import Mount, parse_mountinfo
from agent.linux.mounts import closing, fd_path

_GET_OWNER = 0xB701  # NS_GET_USERNS
_ASIDE = ".csi-node-agent-replaced-"


def is_set_aside(mount: Mount) -> bool:
    """Whether `Namespace.set_aside` has moved this mount."""
    return os.path.basename(mount.path).startswith(_ASIDE)


def open_beneath(folder: int, path: str, *, create: bool = False) -> int:
    """An O_PATH descriptor for `path` under `folder`. `create` makes missing folders."""
    current = os.dup(folder)
    for name in filter(None, path.split("/")):
        with closing(current) as parent:
            if name == "..":
                raise OSError(errno.EINVAL, "the path leaves its folder", path)
            try:
                current = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            except FileNotFoundError:
                if not create:
                    raise
                os.mkdir(name, dir_fd=parent)
                current = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    # A symlink on the way fails the next step with ENOTDIR. One at the end is opened as itself.
    try:
        os.readlink("", dir_fd=current)
    except OSError:
        return current
    os.close(current)
    raise OSError(errno.ELOOP, "the path is a symlink", path)


class Namespace:
    def __init__(self, pid: int | str, home: "Namespace | None" = None) -> None:
        """Open the mount namespace of `pid`.

        The first must be our own, the `home` of the others.
        """
        self._home = home or self
        self.is_home = home is None
        self._fd = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        self.name = os.readlink(fd_path(self._fd))
        with closing(os.open("/proc/self", os.O_PATH)) as myself:
            linux.setns(self._fd)
            try:  # Both are relative to the root that setns has just given us.
                self.root = os.open("/", os.O_PATH)
                self._table = os.open("mountinfo", os.O_RDONLY, dir_fd=myself)
            finally:
                linux.setns(self._home._fd)

    def __enter__(self) -> "Namespace":
        return self

    def __exit__(self, *_: object) -> None:
        for fd in (self._table, self.root, self._fd):
            os.close(fd)

    def mounts(self) -> list[Mount]:
        with open(self._table, "rb", buffering=0, closefd=False) as file:
            file.seek(0)
            return parse_mountinfo(file.readall())

    def is_tenants(self) -> bool:
        """Whether a user namespace other than ours owns it, as one that a pod made for itself."""
        with closing(fcntl.ioctl(self._fd, _GET_OWNER)) as owner:
            return not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user"))

    def return_to(self) -> None:
        """Come back to this namespace, as from a scratch one."""
        linux.setns(self._fd)

    def clone(self, fd: int, *, recursive: bool) -> int:
        with self._entered():
            return linux.clone_tree(fd, recursive=recursive)

    def detach(self, top: int) -> None:
        with self._entered():
            linux.umount(fd_path(top), linux.MNT_DETACH)

    def set_aside(self, top: int) -> None:
        """Move a mount, with the mounts inside it, to a new folder under the container's /dev.

        An unmount would part them. A call that is under way, or one from a working directory,
        would then miss an inner mount, and its write would land in the outer one.
        """
        has_dev = any(mount.path == "/dev" for mount in self.mounts())
        name = _ASIDE + os.urandom(8).hex()
        with closing(open_beneath(self.root, "/dev" if has_dev else "/")) as holder:
            os.mkdir(name, 0o700, dir_fd=holder)
            try:
                with closing(open_beneath(holder, name)) as place, self._entered():
                    linux.move_mount(top, place, "")
            except OSError:
                os.rmdir(name, dir_fd=holder)
                raise

    def discard(self, aside: Mount) -> None:
        """Remove what `set_aside` left.

        When a mount point is removed from another namespace, as here, the kernel never uncovers
        the folders that the inner mounts were on.
        """
        folder, name = os.path.split(aside.path)
        with closing(open_beneath(self.root, folder)) as holder:
            os.rmdir(name, dir_fd=holder)

    def put_beneath(
        self, tree: int, top: int, mount: Mount, parent: Mount, *, unshared: bool = False
    ) -> None:
        """Attach `tree` under the mount that `top` is the root of.

        `unshared` keeps it from becoming shared on old kernels, which `set_aside` needs.
        """
        try:
            with self._entered():
                linux.move_mount(tree, top, "", beneath=True)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._tuck(tree, mount, parent, unshared)

    def set_propagation(self, fd: int, propagation: int) -> None:
        with self._entered():
            linux.mount(None, fd_path(fd), None, propagation)

    def _tuck(self, tree: int, mount: Mount, parent: Mount, unshared: bool) -> None:
        """MOVE_MOUNT_BENEATH for kernels before 6.5.

        A mount that arrives by propagation goes under one that is already there. So mount on a
        peer of the parent in a scratch namespace, sharing the parent for that moment if need be.
        """
        folder, name = os.path.split(mount.path)
        with (
            closing(open_beneath(self.root, parent.path)) as parent_root,
            closing(open_beneath(self.root, folder)) as holder,
        ):
            if {mounts.mount_id(parent_root), mounts.mount_id(holder)} != {parent.id}:
                raise OSError(errno.EBUSY, "another mount covers its parent", mount.path)
            if not parent.shared:
                self.set_propagation(parent_root, mounts.SHARED)
            try:
                with self._entered():
                    peer = linux.clone_tree(holder)
                with closing(peer):
                    if unshared:  # It still receives the mount, but as a slave.
                        self.set_propagation(parent_root, mounts.SLAVE)
                    mounts.attach_in_scratch(peer)
                    linux.move_mount(tree, peer, name)
            finally:
                linux.setns(self._home._fd)
                if not parent.shared:
                    before = mounts.SLAVE if parent.slave else mounts.PRIVATE
                    self.set_propagation(parent_root, before)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        linux.setns(self._fd)
        try:
            os.fchdir(self._home.root)
            os.chroot(".")
            yield
        finally:
            linux.setns(self._home._fd)

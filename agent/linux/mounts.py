"""Making and removing mounts. None of this sends a request to a FUSE daemon."""

import errno
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from agent.linux import syscalls as linux
from agent.linux.mountinfo import read_mountinfo

PRIVATE = linux.MS_PRIVATE
SLAVE = linux.MS_SLAVE
SHARED = linux.MS_SHARED

DISCONNECTED = (errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNREFUSED)
"""What `syscalls.ping` returns once a FUSE connection has lost its daemon."""

_T = TypeVar("_T")
_SAFE = linux.MS_NOSUID | linux.MS_NODEV
# Any folder that every system has. It is covered only inside a scratch namespace.
_SCRATCH = "/sys"


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def fd_path(fd: int) -> str:
    """A path to exactly what `fd` holds, for calls that take no descriptor."""
    return f"/proc/self/fd/{fd}"


def mounted_device(path: str) -> int | None:
    """The device of the mount at `path`, or None if it is no mount point or does not exist."""
    try:
        info = linux.statx(
            linux.AT_FDCWD, path, linux.AT_SYMLINK_NOFOLLOW | linux.AT_STATX_DONT_SYNC, 0
        )
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_mount = info.attributes & linux.STATX_ATTR_MOUNT_ROOT
    return os.makedev(info.major, info.minor) if is_mount else None


def device_of(fd: int) -> int:
    info = linux.statx(fd, "", linux.AT_EMPTY_PATH | linux.AT_STATX_DONT_SYNC, 0)
    return os.makedev(info.major, info.minor)


def exists(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_PATH | os.O_NOFOLLOW))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def mount_fuse(
    fuse: int, path: str, source: str, *, read_only: bool, check_modes: bool = True
) -> None:
    """Mount a FUSE connection. The mount is read-only even where its file system is not.

    So whoever deletes the folders around it, as a node's reset does, deletes nothing in it. Writers
    get a clone. Without `check_modes` the kernel leaves it to the daemon who may do what.
    """
    options = [f"source={source}", f"fd={fuse}", "rootmode=40000"]
    options += [f"user_id={os.geteuid()}", f"group_id={os.getegid()}", "allow_other"]
    options += ["default_permissions"] if check_modes else []
    options += ["ro"] if read_only else []
    with closing(linux.mount_detached("fuse", *options, flags=_SAFE | linux.MS_RDONLY)) as tree:
        linux.move_mount(tree, linux.AT_FDCWD, path)


def set_read_ahead(device: int, size: int) -> None:
    """A FUSE daemon can only lower this. It applies to files that are opened from now on."""
    name = f"{os.major(device)}:{os.minor(device)}"
    with open(f"/sys/class/bdi/{name}/read_ahead_kb", "w") as setting:
        setting.write(str(size >> 10))


def protect_on_host(paths: Collection[str]) -> None:
    """Make the node's own mounts at `paths` read-only. A flag does not propagate from ours."""

    def work() -> None:
        linux.unshare(linux.CLONE_FS)
        with closing(os.open("/proc/1/ns/mnt", os.O_RDONLY)) as host:
            linux.setns(host)
        for path in paths:
            flags = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | _SAFE
            linux.mount(None, path, None, flags)

    _in_a_thread(work)


def mount_tmpfs(path: str, size: int) -> None:
    """Mount a tmpfs for root. It may hold keys, so from Linux 6.4 it is never swapped out."""
    flags, options = _SAFE | linux.MS_NOEXEC, f"size={size},mode=700"
    try:
        linux.mount("tmpfs", path, "tmpfs", flags, f"{options},noswap")
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        linux.mount("tmpfs", path, "tmpfs", flags, options)


def detach(path: str, *, abort: bool = False) -> None:
    """Unmount every layer at `path`, if any. `abort` also fails all FUSE requests under way."""
    while True:
        try:
            linux.umount(
                path, linux.MNT_DETACH | linux.UMOUNT_NOFOLLOW | (linux.MNT_FORCE if abort else 0)
            )
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOENT, errno.ENOTDIR):
                return
            raise


def bind(source: str, target: str, *, read_only: bool) -> None:
    """Bind `source` at `target`.

    The mount appears with its flags already set, whatever those of `source`, and is no peer of it.
    """
    with (
        closing(os.open(source, os.O_PATH | os.O_NOFOLLOW)) as fd,
        closing(clone(fd, read_only=read_only, propagation=PRIVATE, exactly=True)) as tree,
    ):
        linux.move_mount(tree, linux.AT_FDCWD, target)


def clone(
    fd: int, *, read_only: bool, propagation: int, exactly: bool = False, symlinks: bool = True
) -> int:
    """A detached bind mount of `fd`: nosuid, nodev, and read-only if asked.

    Without `exactly` it is also read-only if `fd`'s mount is. Without `symlinks` none on it is
    followed.
    """
    flags = _SAFE | (linux.MS_RDONLY if read_only else 0)
    flags |= 0 if symlinks else linux.MS_NOSYMFOLLOW
    lift = linux.MS_RDONLY if exactly and not read_only else 0
    with closing(linux.clone_tree(fd)) as tree:

        def by_remount() -> int:
            """Before Linux 5.12 only an attached mount takes flags, and before 5.14 nosymfollow."""
            attach_in_scratch(tree)
            restrict(tree, flags, lift=lift)
            linux.mount(None, fd_path(tree), None, propagation)
            return linux.clone_tree(tree)

        if not symlinks:
            return _in_a_thread(by_remount)
        try:
            linux.mount_setattr(tree, flags, propagation, lift=lift)
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            return _in_a_thread(by_remount)
        return os.dup(tree)


def attach_in_scratch(tree: int) -> None:
    """Move this thread to a new mount namespace and attach `tree` where nothing else sees it."""
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount(None, "/", None, linux.MS_REC | linux.MS_PRIVATE)
    mount_tmpfs(_SCRATCH, 4096)
    place = f"{_SCRATCH}/tree"
    if is_folder(tree):
        os.mkdir(place)
    else:
        os.mknod(place)
    linux.move_mount(tree, linux.AT_FDCWD, place)


def is_folder(fd: int) -> bool:
    try:
        os.close(os.open(fd_path(fd), os.O_PATH | os.O_DIRECTORY))
    except NotADirectoryError:
        return False
    return True


def _in_a_thread(work: Callable[[], _T]) -> _T:
    """Run `work`, which may move to another mount namespace, in a thread that ends with it."""
    # Imported here, since helpers load this module and seldom need that one.
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "mount") as thread:
        return thread.submit(work).result()


def restrict(fd: int, flags: int, *, lift: int = 0) -> None:
    """Add flags to an attached mount. A remount replaces them, so it repeats those it had."""
    wanted = mount_id(fd)
    had = next(mount.flags for mount in read_mountinfo("thread-self") if mount.id == wanted)
    linux.mount(None, fd_path(fd), None, linux.MS_REMOUNT | linux.MS_BIND | had & ~lift | flags)


def mount_id(fd: int) -> int:
    """The ID, as in the mount table, of the mount that `fd` is on."""
    with open(f"/proc/self/fdinfo/{fd}", "rb") as file:
        return int(file.read().partition(b"mnt_id:")[2].split()[0])

"""Linux calls that the standard library lacks. The launcher imports this, so it imports little."""

import ctypes
import errno
import os

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_NOSYMFOLLOW = 0x100
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SLAVE = 0x80000
MS_SHARED = 0x100000

MNT_FORCE = 0x1
MNT_DETACH = 0x2
UMOUNT_NOFOLLOW = 0x8

CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWNET = 0x40000000

SIGPIPE = 13
_PUNCH_HOLE_AND_KEEP_SIZE = 0x3
SIGXFSZ = 25

PR_SET_KEEPCAPS = 8
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_EMPTY_PATH = 0x1000
AT_STATX_FORCE_SYNC = 0x2000
AT_STATX_DONT_SYNC = 0x4000
STATX_BASIC_STATS = 0x7FF
STATX_ATTR_MOUNT_ROOT = 0x2000

_AT_RECURSIVE = 0x8000
_CLONE_VM, _CLONE_FILES, _CLONE_VFORK, _SIGCHLD = 0x100, 0x400, 0x4000, 17
_RESOLVE_IN_ROOT = 0x10
_FSCONFIG_SET_FLAG, _FSCONFIG_SET_STRING = 0, 1
_FSCONFIG_CMD_CREATE, _FSCONFIG_CMD_RECONFIGURE = 6, 7
_FSPICK_CLOEXEC_NOFOLLOW = 0x3
_MOUNT_ATTR_NOATIME = 0x10
_PROT_READ, _MAP_PRIVATE, _MADV_RANDOM = 1, 2, 1
_HANDLE_BYTES = 128
_OPEN_TREE_CLONE = 0x1
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_MOVE_MOUNT_T_EMPTY_PATH = 0x40
_MOVE_MOUNT_BENEATH = 0x200

# Calls added since Linux 5.1 have one number on every architecture.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_FSOPEN = 430
_FSCONFIG = 431
_FSMOUNT = 432
_FSPICK = 433
_OPENAT2 = 437
_PIDFD_GETFD = 438
_MOUNT_SETATTR = 442

_KCMP = {"x86_64": 312, "aarch64": 272}.get(os.uname().machine)
_KCMP_FILES = 2

_libc = ctypes.CDLL(None, use_errno=True)


class Statx(ctypes.Structure):
    _fields_ = (
        ("_before_attributes", ctypes.c_uint32 * 2),
        ("attributes", ctypes.c_uint64),
        ("links", ctypes.c_uint32),
        ("uid", ctypes.c_uint32),
        ("gid", ctypes.c_uint32),
        ("mode", ctypes.c_uint16),
        ("inode", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("_before_mtime", ctypes.c_uint64 * 8),
        ("mtime", ctypes.c_int64),
        ("mtime_ns", ctypes.c_uint32),
        ("_before_device", ctypes.c_uint32),
        ("rdev_major", ctypes.c_uint32),
        ("rdev_minor", ctypes.c_uint32),
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("_rest", ctypes.c_uint8 * 112),
    )


def _call(name: str, subject: object, *arguments: object, number: int | None = None) -> int:
    converted = [
        os.fsencode(a) if isinstance(a, str) else ctypes.c_long(a) if isinstance(a, int) else a
        for a in (arguments if number is None else (number, *arguments))
    ]
    result: int = getattr(_libc, name if number is None else "syscall")(*converted)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}", subject or None)
    return result


def mount(source: str | None, target: str, fstype: str | None, flags: int, data: str = "") -> None:
    _call("mount", target, source, target, fstype, flags, data or None)


def umount(target: str, flags: int) -> None:
    _call("umount2", target, target, flags)


def pivot_root(new_root: str, put_old: str) -> None:
    _call("pivot_root", new_root, new_root, put_old)


def unshare(flags: int) -> None:
    _call("unshare", None, flags)


def setns(fd: int) -> None:
    _call("setns", None, fd, 0)


def prctl(option: int, argument: int) -> None:
    _call("prctl", None, option, argument, 0, 0, 0)


def set_capabilities(mask: int) -> None:
    """Keep only these of the first 32 capabilities."""
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(mask, mask)
    _call("capset", None, header, sets)


def reset_signal(number: int) -> None:
    """Give a signal its default action.

    The `signal` module would do, but importing it takes a third of the launcher's time.
    """
    _call("signal", None, number, 0)


def statx(folder: int, path: str, flags: int, mask: int) -> Statx:
    answer = Statx()
    _call("statx", path, folder, path, flags, mask, ctypes.byref(answer))
    return answer


def cached_device(path: str) -> int | None:
    """The file system that `path` leads to, from the kernel's cache. None if it leads nowhere.

    It runs for each open file on the node, so it does without `_call`.
    """
    answer = Statx()
    if _libc.statx(AT_FDCWD, path.encode(), AT_STATX_DONT_SYNC, 0, ctypes.byref(answer)):
        return None
    return os.makedev(answer.major, answer.minor)


def ping(path: str) -> int:
    """Ask a FUSE daemon about its root, which costs no S3 request, and return the errno or 0.

    This can block until the daemon dies, whatever signal the caller gets.
    """
    try:
        statx(AT_FDCWD, path, AT_STATX_FORCE_SYNC, STATX_BASIC_STATS)
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def share_descriptors(one: int, other: int) -> bool:
    """Whether two threads are known to have the same descriptor table."""
    if _KCMP is None:
        return False
    try:
        return _call("kcmp", None, one, other, _KCMP_FILES, 0, 0, number=_KCMP) == 0
    except OSError:
        return False


def pidfd_getfd(pidfd: int, number: int) -> int:
    """A copy of another process's descriptor."""
    return _call("pidfd_getfd", None, pidfd, number, 0, number=_PIDFD_GETFD)


def open_in_root(root: int, path: str) -> int:
    """An O_PATH descriptor for `path`, with its symlinks resolved as if `root` were `/`."""
    how = (ctypes.c_uint64 * 3)(os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
    return _call("openat2", path, root, path, how, ctypes.sizeof(how), number=_OPENAT2)


def file_handle(fd: int) -> bytes:
    """The `struct file_handle` of an open file, which asks its file system nothing."""
    handle = ctypes.create_string_buffer(8 + _HANDLE_BYTES)
    ctypes.c_uint32.from_buffer(handle).value = _HANDLE_BYTES
    _call("name_to_handle_at", None, fd, "", handle, ctypes.byref(ctypes.c_int()), AT_EMPTY_PATH)
    return handle.raw[: 8 + ctypes.c_uint32.from_buffer(handle).value]


def open_handle(handle: bytes) -> int:
    """An O_PATH descriptor for that file, on the mount of the working directory."""
    return _call("open_by_handle_at", None, AT_FDCWD, handle, os.O_PATH | os.O_CLOEXEC)


def map_without_readahead(fd: int, length: int) -> int:
    """Map a file for reading, and return the address, which Python's `mmap` does not show."""
    _libc.mmap.restype = ctypes.c_long
    address = _call("mmap", None, 0, length, _PROT_READ, _MAP_PRIVATE, fd, 0)
    _call("madvise", None, address, length, _MADV_RANDOM)
    return address


def resident_pages(address: int, length: int) -> bytes:
    """A byte for each page of a mapping, whose lowest bit says whether the kernel has its data."""
    pages = ctypes.create_string_buffer(-(-length // os.sysconf("SC_PAGESIZE")))
    _call("mincore", None, address, length, pages)
    return pages.raw


def unmap(address: int, length: int) -> None:
    _call("munmap", None, address, length)


def rename(folder: int, old: str, new: str, flags: int) -> None:
    _call("renameat2", old, folder, old, folder, new, flags)


def punch_hole(fd: int, length: int) -> None:
    """Free the room of a file's first bytes. It keeps its size, and they read as zeros."""
    _call("fallocate", None, fd, _PUNCH_HOLE_AND_KEEP_SIZE, 0, length)


def close_in_child(fd: int) -> None:
    """Close `fd` from another process. Unlike a fork's, that one's exit closes nothing else.

    It runs only libc's `close`, with this thread's descriptors and memory, errno included.
    """
    stack = ctypes.create_string_buffer(1 << 16)
    flags = _CLONE_VM | _CLONE_FILES | _CLONE_VFORK | _SIGCHLD
    child = _call("clone", None, _libc.close, ctypes.byref(stack, len(stack)), flags, fd)
    if os.waitpid(child, 0)[1]:
        code = ctypes.get_errno() or errno.EIO
        raise OSError(code, os.strerror(code))


def read_folder(fd: int) -> bytes:
    """The next `struct linux_dirent64`s of an open folder, with its own offsets."""
    entries = ctypes.create_string_buffer(32768)
    size = _call("getdents64", None, fd, entries, len(entries))
    return entries.raw[:size]


def mount_detached(fstype: str, *options: str, flags: int = 0) -> int:
    """The root of a new mount that is attached nowhere, and goes when it is closed.

    `options` are the file system's, as `name` or `name=value`. `flags` are the mount's, as for
    `mount_setattr`. It keeps no access times.
    """
    context = _call("fsopen", fstype, fstype, 1, number=_FSOPEN)
    try:
        for option in options:
            name, _, value = option.partition("=")
            _configure(context, _FSCONFIG_SET_STRING if value else _FSCONFIG_SET_FLAG, name, value)
        _configure(context, _FSCONFIG_CMD_CREATE)
        return _call("fsmount", fstype, context, 1, flags | _MOUNT_ATTR_NOATIME, number=_FSMOUNT)
    finally:
        os.close(context)


def prepare_remount(path: str, flag: str) -> int:
    """A context in which `remount` gives the file system at `path` a flag. No mount's changes."""
    context = _call("fspick", path, AT_FDCWD, path, _FSPICK_CLOEXEC_NOFOLLOW, number=_FSPICK)
    try:
        _configure(context, _FSCONFIG_SET_FLAG, flag)
    except OSError:
        os.close(context)
        raise
    return context


def remount(context: int) -> None:
    _configure(context, _FSCONFIG_CMD_RECONFIGURE)


def _configure(context: int, command: int, name: str = "", value: str = "") -> None:
    _call("fsconfig", name, context, command, name or None, value or None, 0, number=_FSCONFIG)


def clone_tree(fd: int, *, recursive: bool = False) -> int:
    """A detached bind mount of what `fd` points at. `recursive` takes the mounts inside it too."""
    flags = _OPEN_TREE_CLONE | AT_EMPTY_PATH | os.O_CLOEXEC | (_AT_RECURSIVE if recursive else 0)
    return _call("open_tree", None, fd, "", flags, number=_OPEN_TREE)


def move_mount(tree: int, folder: int, path: str, *, beneath: bool = False) -> None:
    """Attach `tree` at `path`, following no final symlink. An empty path means `folder` itself."""
    flags = _MOVE_MOUNT_F_EMPTY_PATH | (0 if path else _MOVE_MOUNT_T_EMPTY_PATH)
    flags |= _MOVE_MOUNT_BENEATH if beneath else 0
    _call("move_mount", path, tree, "", folder, path, flags, number=_MOVE_MOUNT)


def mount_setattr(
    tree: int, flags: int, propagation: int, *, recursive: bool = False, lift: int = 0
) -> None:
    """Add, or `lift`, MS_RDONLY, MS_NOSUID, MS_NODEV or MS_NOEXEC, which equal MOUNT_ATTR_'s."""
    where = AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    attributes = (ctypes.c_uint64 * 4)(flags, lift, propagation, 0)
    size = ctypes.sizeof(attributes)
    _call("mount_setattr", None, tree, "", where, attributes, size, number=_MOUNT_SETATTR)


def watch_names(folder: str) -> int:
    """A descriptor that has something to read whenever a name in the folder comes or goes."""
    created_or_deleted = 0x100 | 0x200
    fd = _call("inotify_init1", None, os.O_CLOEXEC)
    try:
        _call("inotify_add_watch", folder, fd, folder, created_or_deleted)
    except OSError:
        os.close(fd)
        raise
    return fd

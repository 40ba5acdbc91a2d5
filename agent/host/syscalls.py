"""Linux calls that the standard library lacks. The launcher imports this, so it imports little."""

import ctypes
import errno
import os

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_NOATIME = 0x400
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SLAVE = 0x80000
MS_SHARED = 0x100000

MNT_FORCE = 0x1
MNT_DETACH = 0x2
UMOUNT_NOFOLLOW = 0x8

CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWIPC = 0x8000000

SIGPIPE = 13
SIGXFSZ = 25

PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_EMPTY_PATH = 0x1000
AT_STATX_FORCE_SYNC = 0x2000
AT_STATX_DONT_SYNC = 0x4000
STATX_BASIC_STATS = 0x7FF
STATX_ATTR_MOUNT_ROOT = 0x2000

_OPEN_TREE_CLONE = 0x1
_MOVE_MOUNT_F_EMPTY_PATH = 0x4
_MOVE_MOUNT_T_EMPTY_PATH = 0x40
_MOVE_MOUNT_BENEATH = 0x200

# Calls added since Linux 5.1 have one number on every architecture.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_MOUNT_SETATTR = 442

_KCMP = {"x86_64": 312, "aarch64": 272}.get(os.uname().machine)
_KCMP_FILES = 2

_libc = ctypes.CDLL(None, use_errno=True)


class Statx(ctypes.Structure):
    _fields_ = (
        ("_before_attributes", ctypes.c_uint32 * 2),
        ("attributes", ctypes.c_uint64),
        ("_before_mode", ctypes.c_uint32 * 3),
        ("mode", ctypes.c_uint16),
        ("_before_device", ctypes.c_uint8 * 98),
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


def reset_signal(number: int) -> None:
    """The `signal` module would do, but importing it takes a third of the launcher's time."""
    _call("signal", None, number, 0)


def statx(folder: int, path: str, flags: int, mask: int) -> Statx:
    answer = Statx()
    _call("statx", path, folder, path, flags, mask, ctypes.byref(answer))
    return answer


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


def clone_tree(fd: int) -> int:
    """A detached bind mount of what `fd` points at, without the mounts inside it."""
    flags = _OPEN_TREE_CLONE | AT_EMPTY_PATH | os.O_CLOEXEC
    return _call("open_tree", None, fd, "", flags, number=_OPEN_TREE)


def move_mount(tree: int, folder: int, path: str, *, beneath: bool = False) -> None:
    """Attach `tree` at `path`, following no final symlink. An empty path means `folder` itself."""
    flags = _MOVE_MOUNT_F_EMPTY_PATH | (0 if path else _MOVE_MOUNT_T_EMPTY_PATH)
    flags |= _MOVE_MOUNT_BENEATH if beneath else 0
    _call("move_mount", path, tree, "", folder, path, flags, number=_MOVE_MOUNT)


def mount_setattr(tree: int, flags: int, propagation: int) -> None:
    """Add MS_RDONLY, MS_NOSUID or MS_NODEV, whose MOUNT_ATTR_ twins have the same values."""
    attributes = (ctypes.c_uint64 * 4)(flags, 0, propagation, 0)
    size = ctypes.sizeof(attributes)
    _call("mount_setattr", None, tree, "", AT_EMPTY_PATH, attributes, size, number=_MOUNT_SETATTR)

"""Whether anything may be being written to a FUSE file system, by the kernel's own account.

Descriptor tables cannot tell: `close` has already removed the descriptor, and a writer may be in
any pod or thread. But the kernel makes a file system read-only only while no file is open for
writing, and an upload that goes on after `close` is a request that has no answer yet.
"""

import functools
import os
from contextlib import suppress

from agent.linux import syscalls as linux
from agent.linux.mounts import closing, mounted_device


@functools.cache
def _control_files() -> int:
    """The kernel's FUSE control files. They stay mounted: mounting costs more than a read."""
    return linux.mount_detached("fusectl")


def requests_under_way(device: int) -> int | None:
    """How many requests of this FUSE file system have no answer yet. None if that is unknown."""
    with suppress(OSError):
        name = f"{os.major(device) << 20 | os.minor(device)}/waiting"
        with closing(os.open(name, os.O_RDONLY, dir_fd=_control_files())) as fd:
            return int(os.read(fd, 32))
    return None


def may_be_writing(source: str, *, seal: bool = False) -> bool:
    """Whether a file on the mount `source` may be unfinished. True if that cannot be found out.

    `seal` is as for `has_writers`.
    """
    device = mounted_device(source)
    if device is None or requests_under_way(device) != 0:
        return True
    # Counted again: a file that was closed meanwhile has left a request behind.
    return has_writers(source, seal=seal) or requests_under_way(device) != 0


def has_writers(source: str, *, seal: bool = False) -> bool:
    """Whether a writable file system has a file open for writing, even one that is being closed.

    If it has none it is read-only for some microseconds, in which an `open` for writing fails. So
    ask only just before its daemon is ended. With `seal` it stays read-only.
    """
    try:
        with (
            closing(linux.prepare_remount(source, "ro")) as there,
            closing(linux.prepare_remount(source, "rw")) as back,
        ):
            linux.remount(there)
            if not seal:
                linux.remount(back)
    except OSError:
        return True
    return False


def allow_writes(source: str) -> None:
    """Make a file system writable again, in case an agent was killed within `has_writers`."""
    with closing(linux.prepare_remount(source, "rw")) as context:
        linux.remount(context)

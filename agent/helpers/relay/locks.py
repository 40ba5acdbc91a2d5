"""Holds on a staged volume's new mount the locks that programs hold on the dead one.

The kernel keeps each mount's locks apart, so a second program could otherwise take the same lock.
Locks on a range of bytes are left: a database that has one gets an error from its next call.
"""

import fcntl
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from agent.helpers.relay.upstream import Descriptor, Upstream
from agent.linux.filelocks import FileLock, locks_on

_WHILE_HELD, _WHILE_NONE = 0.02, 0.5


class CarriedLocks:
    def __init__(self, device: int, upstream: Upstream, path_of: Callable[[int], str]) -> None:
        """`path_of` gives a node's path from the volume's root, or raises OSError."""
        self._device, self._upstream, self._path_of = device, upstream, path_of
        self._held: dict[FileLock, Descriptor] = {}

    def keep_following(self) -> NoReturn:
        while True:
            time.sleep(_WHILE_HELD if self._held else _WHILE_NONE)
            self.follow()

    def follow(self) -> None:
        wanted = locks_on(self._device)
        self._held = {lock: file for lock, file in self._held.items() if lock in wanted}
        for lock in wanted - self._held.keys():
            with suppress(OSError):
                self._held[lock] = self._take(lock)

    def _take(self, lock: FileLock) -> Descriptor:
        path = f".{self._path_of(lock.inode)}"
        access = os.O_WRONLY if lock.is_exclusive and not lock.is_flock else os.O_RDONLY
        flags = access | os.O_NOFOLLOW
        file = Descriptor(self._upstream.once(lambda root: os.open(path, flags, dir_fd=root.fd)))
        if lock.is_flock:
            kind = fcntl.LOCK_EX if lock.is_exclusive else fcntl.LOCK_SH
            fcntl.flock(file.fd, kind | fcntl.LOCK_NB)
        else:
            kind = fcntl.F_WRLCK if lock.is_exclusive else fcntl.F_RDLCK
            fcntl.fcntl(file.fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, 0, 0, 0))
        return file

"""Who may do what on a staged volume. The kernel cannot check that, so its daemon and relays do."""

import errno
import os
import stat
import struct
from contextlib import suppress
from typing import NamedTuple

from agent.helpers.fuse import wire
from agent.helpers.fuse.wire import Request

_CHANGES_A_FOLDER = frozenset(
    {wire.CREATE, wire.MKNOD, wire.MKDIR, wire.UNLINK, wire.RMDIR}
    | {wire.RENAME, wire.RENAME2, wire.SYMLINK}
)


class Owner(NamedTuple):
    uid: int | None
    """None shows each caller as the owner, and gives the owner's rights to this process's user."""
    gid: int
    folder_mode: int
    file_mode: int

    def mode_of(self, kind: int) -> int:
        return {stat.S_IFDIR: self.folder_mode, stat.S_IFREG: self.file_mode}.get(kind, 0o777)

    def require(self, request: Request, kind: int, wanted: int) -> None:
        """Raise EACCES unless the caller has these rights to a node of this kind."""
        mode = self.mode_of(kind)
        as_owner = request.uid == (self.uid or os.geteuid()) and mode >> 6 & wanted == wanted
        if not request.uid or as_owner or mode & wanted == wanted:
            return
        groups = _groups_of(request.pid)
        is_relay = os.getegid() in groups  # Only this daemon's own processes have its group.
        if not is_relay and not (self.gid in groups and mode >> 3 & wanted == wanted):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def rights_needed(request: Request) -> int:
    """What a request needs on its node, as for `os.access`."""
    if request.opcode in _CHANGES_A_FOLDER:
        return os.W_OK | os.X_OK
    if request.opcode not in (wire.OPEN, wire.SETATTR):
        return {wire.LOOKUP: os.X_OK, wire.OPENDIR: os.R_OK}.get(request.opcode, 0)
    (flags,) = struct.unpack_from("<I", request.body)
    if request.opcode == wire.OPEN:
        return os.W_OK if flags & (os.O_ACCMODE | os.O_TRUNC) else os.R_OK
    truncates_by_path = flags & wire.SET_SIZE and not flags & wire.SET_HANDLE
    return os.W_OK if flags & wire.SET_MTIME or truncates_by_path else 0


def _groups_of(thread: int) -> set[int]:
    with suppress(OSError), open(f"/proc/{thread}/status", "rb") as file:
        lines = (line.split() for line in file if line.startswith((b"Gid:", b"Groups:")))
        return {int(word) for line in lines for word in line[1:]}
    return set()

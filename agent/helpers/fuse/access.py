"""Who may do what on a staged volume. The kernel cannot check that, so its daemon and relays do."""

import errno
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from agent.helpers.fuse import requests
from agent.helpers.fuse.requests import Request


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
    if isinstance(request, requests.FolderChange):
        return os.W_OK | os.X_OK
    if isinstance(request, requests.Open):
        return os.W_OK if request.writes else os.R_OK
    if isinstance(request, requests.SetAttributes):
        truncates_by_path = request.size is not None and request.handle is None
        return os.W_OK if request.mtime_ns is not None or truncates_by_path else 0
    if isinstance(request, requests.Lookup):
        return os.X_OK
    return os.R_OK if isinstance(request, requests.OpenFolder) else 0


def _groups_of(thread: int) -> set[int]:
    with suppress(OSError), open(f"/proc/{thread}/status", "rb") as file:
        lines = (line.split() for line in file if line.startswith((b"Gid:", b"Groups:")))
        return {int(word) for line in lines for word in line[1:]}
    return set()

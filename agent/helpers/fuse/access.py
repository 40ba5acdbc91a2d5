"""Who may do what on a staged volume. The kernel cannot check that, so its daemon and relays do."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from agent.helpers.fuse import requests
from agent.helpers.fuse.requests import Request
from agent.helpers.fuse.wire import Attributes

RELAY_IS_READY = ".csi-node-agent-locks-are-back"
"""A relay looks this name up once it has the dead mount's locks and writers."""
GIVE_UP = 1 << 62
"""A relay truncates a file to this size to drop what it has written since the last version."""

_KILL_OR_ALARM = 1 << 9 - 1 | 1 << 14 - 1


class Owner(NamedTuple):
    uid: int | None
    """None shows each caller as the owner, and gives the owner's rights to this process's user."""
    gid: int
    folder_mode: int
    file_mode: int

    def mode_of(self, kind: int) -> int:
        return {stat.S_IFDIR: self.folder_mode, stat.S_IFREG: self.file_mode}.get(kind, 0o777)

    def gives_member(
        self, uid: int, groups: Callable[[], set[int]], kind: int, wanted: int
    ) -> bool:
        """Whether a caller has these rights as root, as the volume's owner or by its group."""
        mode = self.mode_of(kind)
        if not uid or (uid == (self.uid or os.geteuid()) and mode >> 6 & wanted == wanted):
            return True
        return is_relay(groups()) or (self.gid in groups() and mode >> 3 & wanted == wanted)

    def gives_anyone(self, kind: int, wanted: int) -> bool:
        return self.mode_of(kind) & wanted == wanted


def require(owners: Iterable[Owner], request: Request, file: Attributes, wanted: int) -> None:
    """Raise EACCES unless one of the volume's owners gives the caller these rights."""
    groups, kind = partial(groups_of, request.pid), stat.S_IFMT(file.mode)
    is_anothers = file.uid not in (request.uid, os.geteuid())  # One with no owner shows as ours.
    is_private = kind == stat.S_IFREG and is_anothers and not file.mode & stat.S_IROTH
    for owner in owners:
        is_open_to_all = owner.gives_anyone(kind, wanted) and not is_private
        if is_open_to_all or owner.gives_member(request.uid, groups, kind, wanted):
            return
    raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def is_relay(groups: set[int]) -> bool:
    """Only a daemon's own processes have its group."""
    return os.getegid() in groups


def rights_needed(request: Request) -> int:
    """What a request needs on its node, as for `os.access`."""
    if isinstance(request, requests.FolderChange):
        return os.W_OK | os.X_OK
    if isinstance(request, requests.Open):
        return os.W_OK if request.writes else os.R_OK
    if isinstance(request, requests.SetAttributes):
        truncates_by_path = request.size is not None and request.handle is None
        marks = (request.mtime_ns, request.mode, request.new_uid, request.new_gid)
        return os.W_OK if truncates_by_path or marks != (None,) * 4 else 0
    if isinstance(request, requests.Lookup):
        return os.X_OK
    return os.R_OK if isinstance(request, requests.OpenFolder) else 0


def groups_of(thread: int) -> set[int]:
    status = status_of(thread)
    return {int(word) for name in ("Gid", "Groups") for word in status.get(name, "").split()}


def process_of(thread: int) -> str:
    """Empty text if the thread has gone."""
    return status_of(thread).get("Tgid", "")


def was_killed(thread: int) -> bool:
    """Whether its process has been killed. That shows even while the kernel closes its files."""
    return bool(int(status_of(thread).get("ShdPnd", "0"), 16) & _KILL_OR_ALARM)


def status_of(thread: int) -> dict[str, str]:
    with suppress(OSError), open(f"/proc/{thread}/status", "rb") as file:
        lines = file.read().decode("latin-1").split("\n")
        return {name: value for name, _, value in (line.partition(":\t") for line in lines)}
    return {}

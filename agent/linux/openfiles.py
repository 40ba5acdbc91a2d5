"""What processes hold on one FUSE file system. Looking sends it no request, so it may be dead.

Helper processes import this, so it imports little.
"""

import os
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from agent.linux import proc
from agent.linux import syscalls as linux

_LINKS_PER_TURN = 1000


class Held(NamedTuple):
    """An open file or folder, a mapping or a working directory. A pod has each once."""

    pid: str
    pod_uid: str
    """Empty for a process of the node itself."""
    handle: bytes
    """For `syscalls.open_handle`."""
    writing: bool
    folder: bool
    listing: bool
    """It is an open folder, of which some entries have been read."""
    path: str
    """As its process sees it. Only a file that is being written has it."""


class Search:
    """Finds what the processes of `pods` hold and those that are in no pod.

    `other_pods` adds all the rest, which can reach a volume by a hostPath.
    """

    def __init__(self, device: int, pods: Collection[str], *, other_pods: bool = False) -> None:
        self._device = device
        self._pods = pods
        self._other_pods = other_pods
        self._the_nodes = proc.pods_of("1")
        self._ruled_out: set[str] = set()
        self.unfinished: set[str] = set()
        """The pods of which the last look may have missed something."""

    def look(self, cpu_seconds: float = float("inf")) -> list[Held]:
        """Look now. A later look is quick: it skips the strangers that held nothing before.

        Pods take turns, so if the time runs out, it is only for those with the most descriptors.
        """
        deadline = time.thread_time() + cpu_seconds
        walks = {uid: self._walk(uid, threads) for uid, threads in self._threads().items()}
        found: dict[tuple[str, bytes, bool, bool], Held] = {}
        self.unfinished = set()
        while walks:
            for uid, walk in list(walks.items()):
                turn = list(islice(walk, _LINKS_PER_TURN))
                found |= {(uid, h.handle, h.writing, h.listing): h for h in turn if h}
                if len(turn) < _LINKS_PER_TURN:
                    del walks[uid]
            if time.thread_time() > deadline:
                break
        self.unfinished.update(walks)
        return list(found.values())

    def writers(self) -> set[str]:
        """The UIDs of the pods that have a file open for writing now. Empty text is the node."""
        return {held.pod_uid for held in self.look() if held.writing}

    def pod_of(self, thread: str) -> str:
        """The UID of a thread's pod. Empty for the node's, and for one that has gone."""
        try:
            uids = proc.pods_of(thread) - self._the_nodes
        except OSError:
            return ""
        return next((uid for uid in uids if uid in self._pods), min(uids, default=""))

    def _threads(self) -> dict[str, list[str]]:
        """By pod, a living thread of each process that is to be looked at."""
        by_pod: dict[str, list[str]] = {}
        for pid in proc.process_ids():
            if pid not in self._ruled_out and (thread := _living_thread(pid)):
                uid = self.pod_of(thread)
                if not uid or uid in self._pods or self._other_pods:
                    by_pod.setdefault(uid, []).append(thread)
                else:
                    self._ruled_out.add(pid)
        return by_pod

    def _walk(self, uid: str, threads: list[str]) -> Iterator[Held | None]:
        """One item for each link, which is None unless it leads to the file system."""
        for thread in threads:
            matters = uid in self._pods
            try:
                for link in _links(thread, self._device):
                    held = _look(link, self._device, thread, uid)
                    matters = matters or held is not None
                    yield held
            except (FileNotFoundError, ProcessLookupError):
                pass
            except OSError:
                self.unfinished.add(uid)
            if not matters:
                self._ruled_out.add(thread)


def _living_thread(pid: str) -> str | None:
    """The main thread or, if that has exited, another. None for a zombie or a kernel thread."""
    try:
        os.readlink(f"/proc/{pid}/exe")
    except (FileNotFoundError, ProcessLookupError):
        with suppress(OSError):
            return next((tid for tid in os.listdir(f"/proc/{pid}/task") if tid != pid), None)
    except OSError:  # The walk will meet this too.
        pass
    return pid


def _links(pid: str, device: int) -> Iterator[str]:
    yield from (f"/proc/{pid}/cwd", f"/proc/{pid}/root")
    yield from proc.descriptors(pid)
    yield from (mapped.link for mapped in proc.mapped_files(pid, only_on=device))


def _look(link: str, device: int, pid: str, uid: str) -> Held | None:
    if linux.cached_device(link) != device:
        return None
    try:
        fd = os.open(link, os.O_PATH)
    except OSError:
        return None
    try:
        info = linux.statx(fd, "", linux.AT_EMPTY_PATH | linux.AT_STATX_DONT_SYNC, 0)
        if os.makedev(info.major, info.minor) != device:  # The number has been reused.
            return None
        folder = stat.S_ISDIR(info.mode)
        # The link's own mode tells how the file was opened.
        writing = not folder and bool(os.lstat(link).st_mode & stat.S_IWUSR)
        listing = folder and "/fd/" in link and bool(proc.descriptor_field(link, b"pos"))
        path = os.readlink(link) if writing else ""
        return Held(pid, uid, linux.file_handle(fd), writing, folder, listing, path)
    except OSError:
        return None
    finally:
        os.close(fd)

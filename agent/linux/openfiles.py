"""What processes hold on one FUSE file system. Looking sends it no request, so it may be dead.

Helper processes import this, so it imports little.
"""

import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from agent.linux import syscalls as linux

_POD_CGROUP = re.compile(rb"pod([0-9a-f][0-9a-f_-]{30,34}[0-9a-f])")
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
    path: str = ""
    """As its process sees it. Only a file that is being written has it."""


def pods_of(pid: str) -> set[str]:
    """The UIDs in a process's cgroup path. More than one where a cluster runs inside a pod."""
    groups = _read(f"/proc/{pid}/cgroup")
    return {uid.decode().replace("_", "-") for uid in set(_POD_CGROUP.findall(groups))}


class Search:
    """Finds what the processes of `pods` hold and, with `node`, those that are in no pod.

    `other_pods` adds all the rest, which can reach a volume by a hostPath.
    """

    def __init__(
        self, device: int, pods: Collection[str], *, node: bool = True, other_pods: bool = False
    ) -> None:
        self._device = device
        self._pods = pods
        self._node = node
        self._other_pods = other_pods
        self._the_nodes = pods_of("1")
        self._ruled_out: set[str] = set()
        self.unfinished: set[str] = set()
        """The pods of which the last look may have missed something."""

    def look(self, cpu_seconds: float = float("inf")) -> list[Held]:
        """Look now. A later look is quick: it skips the strangers that held nothing before.

        Pods take turns, so if the time runs out, it is only for those with the most descriptors.
        """
        deadline = time.thread_time() + cpu_seconds
        walks = {uid: self._walk(uid, threads) for uid, threads in self._threads().items()}
        found: dict[tuple[str, bytes, bool], Held] = {}
        self.unfinished = set()
        while walks:
            for uid, walk in list(walks.items()):
                turn = list(islice(walk, _LINKS_PER_TURN))
                found |= {(uid, held.handle, held.writing): held for held in turn if held}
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
            uids = pods_of(thread) - self._the_nodes
        except OSError:
            return ""
        return next((uid for uid in uids if uid in self._pods), min(uids, default=""))

    def _threads(self) -> dict[str, list[str]]:
        """By pod, a living thread of each process that is to be looked at."""
        by_pod: dict[str, list[str]] = {}
        for pid in os.listdir("/proc"):
            if pid.isdigit() and pid not in self._ruled_out and (thread := _living_thread(pid)):
                uid = self.pod_of(thread)
                if (uid in self._pods or self._other_pods) if uid else self._node:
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


def _read(path: str) -> bytes:
    """A file's bytes. This runs for every process, so it makes no file object."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
    finally:
        os.close(fd)


def _links(pid: str, device: int) -> Iterator[str]:
    folder = f"/proc/{pid}"
    yield from (f"{folder}/cwd", f"{folder}/root")
    yield from (f"{folder}/fd/{number}" for number in os.listdir(f"{folder}/fd"))
    maps = _read(f"{folder}/maps")
    wanted = b"%02x:%02x" % (os.major(device), os.minor(device))
    for line in maps.splitlines() if b" %s " % wanted in maps else ():
        span, _, _, numbers, _ = line.split(maxsplit=4)
        if numbers == wanted:
            start, end = (int(address, 16) for address in span.split(b"-"))
            yield f"{folder}/map_files/{start:x}-{end:x}"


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
        path = os.readlink(link) if writing else ""
        return Held(pid, uid, linux.file_handle(fd), writing, folder, path)
    except OSError:
        return None
    finally:
        os.close(fd)

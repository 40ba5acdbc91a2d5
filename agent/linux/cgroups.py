"""Cgroups for daemons, under one top-level group outside every pod's, on cgroup v1 or v2."""

import errno
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.base.logs import Log
from agent.linux.mountinfo import Mount, is_within, read_mountinfo
from agent.linux.processes import Process
from agent.linux.runtime import pod_cgroups

log = Log(__name__)

TOP = "csi-node-agent"

_HOST_ROOT = "/proc/1/root"
_CPU_PERIOD = 100_000
_MAX_TASKS = 4096
_PAGE = os.sysconf("SC_PAGE_SIZE")
_HEADROOM = 0.9


@dataclass(frozen=True)
class Limits:
    memory: int
    memory_request: int | None = None
    cpu_millis: int | None = None
    cpu_request_millis: int | None = None


@dataclass(frozen=True)
class Hierarchy:
    path: Path
    controllers: frozenset[str]
    v2: bool


def find_hierarchies(mounts: list[Mount], root: str = _HOST_ROOT) -> list[Hierarchy]:
    """The host's cgroup hierarchies.

    Every one counts: a runtime finds a pod's processes through whichever it likes.
    """
    by_device = {
        mount.device: mount
        for mount in sorted(mounts, key=lambda mount: -len(mount.path))
        if mount.fstype in ("cgroup", "cgroup2") and is_within(mount.path, "/sys/fs/cgroup")
    }
    hierarchies = []
    for mount in {mount.path: mount for mount in by_device.values()}.values():
        path = Path(root + mount.path)
        v2 = mount.fstype == "cgroup2"
        if not (path / ("cgroup.controllers" if v2 else "tasks")).exists():
            continue  # Covered by another mount.
        names = (path / "cgroup.controllers").read_text() if v2 else mount.super_options
        hierarchies.append(Hierarchy(path, frozenset(names.replace(",", " ").split()), v2))
    return hierarchies


def limit_files(limits: Limits, hierarchy: Hierarchy) -> dict[str, str]:
    """The value for each cgroup file. A kernel cannot enforce a CPU quota under 1 ms a period."""
    quota = limits.cpu_millis and max(1000, limits.cpu_millis * _CPU_PERIOD // 1000)
    millis = limits.cpu_request_millis
    shares = millis and min(262144, max(2, millis * 1024 // 1000))
    files: dict[str, object]
    if hierarchy.v2:
        files = {
            "memory.max": limits.memory,
            "memory.low": limits.memory_request,
            "cpu.max": quota and f"{quota} {_CPU_PERIOD}",
            "cpu.weight": shares and min(10000, max(1, shares * 100 // 1024)),
        }
    else:
        files = {
            "memory.limit_in_bytes": limits.memory,
            "memory.soft_limit_in_bytes": limits.memory_request,
            "cpu.cfs_quota_us": quota,
            "cpu.shares": shares,
        }
    files["pids.max"] = _MAX_TASKS
    return {
        name: str(value)
        for name, value in files.items()
        if value and name.partition(".")[0] in hierarchy.controllers
    }


class Cgroups:
    """Makes, reads and removes the daemons' cgroups.

    The top-level group holds the node's budget, and exists only while it has a child.
    """

    def __init__(self, budget: int | None) -> None:
        self._budget = budget
        self._budget_waits = False
        self._lock = threading.Lock()
        self._hierarchies = find_hierarchies(read_mountinfo(1))
        self._memory = next((h for h in self._hierarchies if "memory" in h.controllers), None)
        self.v2 = bool(self._memory and self._memory.v2)

    @property
    def can_limit_memory(self) -> bool:
        return self._memory is not None

    def create(self, name: str, limits: Limits | None = None) -> list[str]:
        """Make a cgroup if it is missing, and return the folders that a process must join."""
        with self._lock:
            for hierarchy in self._hierarchies:
                top = hierarchy.path / TOP
                if not (top / name).exists():
                    _make_child(hierarchy, top)
                    if hierarchy is self._memory:
                        _forbid_swap(hierarchy, top)
                        self.apply_budget()
                _make_child(hierarchy, top / name)
                for file, value in (limit_files(limits, hierarchy) if limits else {}).items():
                    _write(top / name / file, value)
        return [str(hierarchy.path / TOP / name) for hierarchy in self._hierarchies]

    def apply_budget(self) -> None:
        """Set the top-level group's memory limit to the budget.

        A budget below what is in use has to wait. v1 refuses it, but v2 would kill for it.
        """
        if not self._memory or not self._budget:
            return
        top = self._memory.path / TOP
        file = top / ("memory.max" if self.v2 else "memory.limit_in_bytes")
        present = _read(file).strip()
        if not present or (present.isdecimal() and 0 <= self._budget - int(present) < _PAGE):
            return
        waits = self.v2 and _unreclaimable(top) > self._budget * _HEADROOM
        try:
            if not waits:
                _write(file, str(self._budget))
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT):
                raise
            waits = error.errno == errno.EBUSY
        if waits and not self._budget_waits:
            log.warning("daemons use more than --mount-budget; the old budget stays until they fit")
        self._budget_waits = waits

    def budget_in_force(self) -> int | None:
        """The top-level group's memory limit, or None while no daemon runs.

        It is above the configured budget while that waits to be applied.
        """
        file = "memory.max" if self.v2 else "memory.limit_in_bytes"
        text = _read(self._memory.path / TOP / file).strip() if self._memory else ""
        return int(text) if text.isdecimal() else None

    def memory_held(self, name: str = "") -> int:
        """What the kernel cannot reclaim from one group, or else from all."""
        return _unreclaimable(self._memory.path / TOP / name) if self._memory else 0

    def names(self) -> set[str]:
        tops = (hierarchy.path / TOP for hierarchy in self._hierarchies)
        return {name for top in tops for name in next(os.walk(top), ("", [], []))[1]}

    def of_pods(self) -> dict[str, str]:
        """The folder of each pod's cgroup, by its UID."""
        return pod_cgroups(str(self._memory.path)) if self._memory else {}

    def oom_kills(self, name: str) -> int:
        if not self._memory:
            return 0
        file = "memory.events" if self.v2 else "memory.oom_control"
        return _counters(self._memory.path / TOP / name / file).get("oom_kill", 0)

    def pids(self, name: str) -> set[int]:
        files = (hierarchy.path / TOP / name / "cgroup.procs" for hierarchy in self._hierarchies)
        return {int(pid) for file in files for pid in _read(file).split()} - {0}

    def is_frozen(self, name: str) -> bool:
        return any(_read(file).strip() not in ("", thawed) for file, thawed in self._freezers(name))

    def resume(self, name: str) -> None:
        """Let its processes run, if they are frozen or stopped."""
        for file, thawed in self._freezers(name):
            with suppress(OSError):
                _write(file, thawed)
        self._signal(name, signal.SIGCONT)

    def _freezers(self, name: str) -> Iterator[tuple[Path, str]]:
        """The files that freeze a group, each with its value when thawed."""
        for hierarchy in self._hierarchies:
            if hierarchy.v2:
                yield hierarchy.path / TOP / name / "cgroup.freeze", "0"
            elif "freezer" in hierarchy.controllers:
                yield hierarchy.path / TOP / name / "freezer.state", "THAWED"

    def kill(self, name: str) -> None:
        self._signal(name, signal.SIGKILL)

    def _signal(self, name: str, number: int) -> None:
        held = []
        for pid in self.pids(name):
            with suppress(OSError):
                held.append(Process(pid))
        members = self.pids(name) if held else ()  # A PID may have been reused before we held it.
        for process in held:
            if process.id.pid in members:
                process.signal(number)

    def remove(self, name: str, patience: float = 5) -> None:
        """Kill what is in it and delete it. Raises EBUSY if something will not die."""
        deadline = time.monotonic() + patience
        for hierarchy in self._hierarchies:
            while not _remove_if_empty(hierarchy.path / TOP / name):
                self.kill(name)
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, f"a process in cgroup {TOP}/{name} does not exit")
                time.sleep(0.01)
        with self._lock:
            for hierarchy in self._hierarchies:
                _remove_if_empty(hierarchy.path / TOP)


def _make_child(hierarchy: Hierarchy, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if hierarchy.v2:
        wanted = hierarchy.controllers & {"memory", "cpu", "pids"}
        control = folder.parent / "cgroup.subtree_control"
        for controller in wanted - set(_read(control).split()):
            try:
                _write(control, f"+{controller}")
            except OSError:
                if controller != "cpu":  # Refused while real-time tasks run; few volumes need it.
                    raise
    elif "cpuset" in hierarchy.controllers:
        for file in ("cpuset.cpus", "cpuset.mems"):
            if not _read(folder / file).strip():
                _write(folder / file, _read(folder.parent / file))


def _forbid_swap(hierarchy: Hierarchy, top: Path) -> None:
    """Keep the groups below `top` from swapping, which would take them past their limits."""
    with suppress(FileNotFoundError):  # The kernel has no swap, or does not account for it.
        _write(top / ("memory.swap.max" if hierarchy.v2 else "memory.swappiness"), "0")


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _read(file).splitlines())}


def _unreclaimable(folder: Path) -> int:
    usage = _counters(folder / "memory.stat")
    names = ("total_rss", "total_shmem") if "total_rss" in usage else ("anon", "shmem")
    return sum(usage.get(name, 0) for name in names)


def _remove_if_empty(folder: Path) -> bool:
    try:
        folder.rmdir()
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.ENOTEMPTY):
            return False
        if error.errno != errno.ENOENT and folder.exists():  # EROFS comes before ENOENT.
            raise
    return True


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
        return ""


def _write(file: Path, text: str) -> None:
    fd = os.open(file, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.name) from error
    finally:
        os.close(fd)

"""A cgroup subtree for one machine, which sees it as the whole hierarchy. For v1 and v2."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from hack.lab import linux

ROOT = Path("/sys/fs/cgroup")
_V2_LEAF = "init.scope"  # On v2 a cgroup that hands controllers down may hold no process itself.


def unified() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def plan(name: str) -> list[Path]:
    """The cgroup folders for a new machine.

    On v1 they are beneath the caller's, and so within its limits. On v2 there is one, at the top.
    """
    if unified():
        return [ROOT / name]
    groups = []
    for controllers, path in _v1_memberships():
        hierarchy = ROOT / controllers.removeprefix("name=")
        if hierarchy.is_dir():
            own = hierarchy / path.lstrip("/")
            groups.append((own if own.is_dir() else hierarchy) / name)
    return groups


def create(groups: list[Path]) -> None:
    if unified():
        _hand_down_controllers(ROOT)
    for group in groups:
        group.mkdir()
        if not unified() and (group / "cpuset.cpus").exists():
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (group / setting).write_text((group.parent / setting).read_text())


def process_lists(groups: list[Path]) -> list[Path]:
    """The files through which a process joins the running machine."""
    return [group / (_V2_LEAF if unified() else "") / "cgroup.procs" for group in groups]


def mount_own_view(v2: bool) -> None:
    """Mount the machine's own view of the cgroups.

    Called by the machine's first process, in its new cgroup namespace and on a fresh /sys.
    """
    if v2:
        linux.mount("cgroup2", ROOT, "cgroup2")
        (ROOT / _V2_LEAF).mkdir()
        (ROOT / _V2_LEAF / "cgroup.procs").write_text("0")
        _hand_down_controllers(ROOT)
        return
    linux.mount("tmpfs", ROOT, "tmpfs", options="mode=755")
    for controllers, _ in _v1_memberships():
        named = controllers.startswith("name=")
        folder = ROOT / controllers.removeprefix("name=")
        folder.mkdir()
        linux.mount("cgroup", folder, "cgroup", options=("none," if named else "") + controllers)
        if "," in controllers:
            for controller in controllers.split(","):
                (ROOT / controller).symlink_to(controllers)


def remove(groups: list[Path], timeout: float = 60) -> None:
    """Kill whatever is left in the subtrees, frozen or not, and delete them."""
    deadline = time.monotonic() + timeout
    while left := [Path(path) for top in groups for path, _, _ in os.walk(top, topdown=False)]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Processes in {left[0]} outlive SIGKILL")
        for group in left:
            with suppress(OSError):
                _kill_members(group)
                group.rmdir()
        time.sleep(0.05)


def _kill_members(group: Path) -> None:
    for pid in map(int, (group / "cgroup.procs").read_text().split()):
        if pid:  # Zero stands for a process that we cannot see.
            os.kill(pid, signal.SIGKILL)
    if (freezer := group / "freezer.state").exists():
        freezer.write_text("THAWED")


def _v1_memberships() -> list[tuple[str, str]]:
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return [(controllers, path) for _, controllers, path in lines if controllers]


def _hand_down_controllers(group: Path) -> None:
    available = set((group / "cgroup.controllers").read_text().split())
    enabled = set((group / "cgroup.subtree_control").read_text().split())
    wanted = (available - enabled) & {"cpu", "cpuset", "hugetlb", "io", "memory", "pids"}
    try:
        if wanted:
            (group / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in wanted))
    except OSError as error:
        raise OSError(
            f"Cannot enable {', '.join(sorted(wanted))} in {group}: {error.strerror}. "
            "In a container, first move its processes into a child cgroup."
        ) from error

"""Becomes a daemon that owes nothing to the agent's pod: own cgroup, private root, no privilege."""

import os
import stat
import sys

from agent.helpers import enter_host_namespace, join_cgroups, read_job
from agent.linux import confine
from agent.linux import syscalls as linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.helpers.jobs import Confinement, LaunchJob

_SAFE = linux.MS_NOSUID | linux.MS_NODEV
_DATA = _SAFE | linux.MS_NOEXEC
_DEVICES = {"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9}
_TMP_BYTES = 16 << 20


def main() -> None:
    job: LaunchJob = read_job()
    try:
        enter(job["confinement"])
        _execute(job["argv"], job["environment"], job["descriptors"])
    except OSError as error:
        print(f"Error: the launcher failed: {error}", file=sys.stderr)
        sys.exit(125)


def enter(job: "Confinement") -> None:
    """Move to the daemon's cgroups, root and user."""
    join_cgroups(job["cgroups"])
    enter_host_namespace("net")
    confine.give_up_oom_protection()
    confine.raise_file_limit()
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWIPC | linux.CLONE_NEWCGROUP)
    linux.mount(None, "/", None, linux.MS_REC | linux.MS_PRIVATE)
    os.umask(0)
    _build_root(job["root"], job["binds"], job["tmpfs"], job["uid"], job["gid"])
    _mount_kernel_views(job["root"], job["cgroup_v2"])
    if shown := job["shown_memory"]:
        _show_memory_limit(job["root"], job["cgroup_v2"], shown)
    confine.pivot(job["root"])
    confine.drop_privileges(job["uid"], job["gid"])


def _bind(source: str, target: str, flags: int) -> None:
    """Bind `source` at `target`.

    The remount sets exactly `flags`, which also lifts a noexec of the kubelet folder.
    """
    linux.mount(source, target, None, linux.MS_BIND)
    linux.mount(None, target, None, linux.MS_REMOUNT | linux.MS_BIND | flags)


def _build_root(
    root: str, binds: list[tuple[str, str, bool]], tmpfs: dict[str, int], uid: int, gid: int
) -> None:
    _bind(root, root, _SAFE | linux.MS_RDONLY)
    for source, target, writable in binds:
        _bind(source, root + target, _DATA | (0 if writable else linux.MS_RDONLY))
    if not os.listdir(f"{root}/tmp"):  # Otherwise part of the backend is installed there.
        tmpfs = {"/tmp": _TMP_BYTES} | tmpfs
    for target, size in tmpfs.items():
        options = f"size={size},mode=700,uid={uid},gid={gid}"
        linux.mount("tmpfs", root + target, "tmpfs", _DATA, options)
    linux.mount("tmpfs", f"{root}/dev", "tmpfs", linux.MS_NOSUID, "size=64k,mode=755")
    for name, minor in _DEVICES.items():
        os.mknod(f"{root}/dev/{name}", stat.S_IFCHR | 0o666, os.makedev(1, minor))
    os.symlink("/proc/self/fd", f"{root}/dev/fd")


def _mount_kernel_views(root: str, cgroup_v2: bool) -> None:
    """Mount /proc, /sys and the daemon's cgroup in its root, read-only.

    mount-s3 reads callers' thread IDs from /proc and its memory limit from /sys.
    """
    linux.mount("proc", f"{root}/proc", "proc", _DATA | linux.MS_RDONLY)
    _bind("/sys", f"{root}/sys", _DATA | linux.MS_RDONLY)
    view = f"{root}/sys/fs/cgroup"
    if cgroup_v2:
        linux.mount("cgroup2", view, "cgroup2", _DATA)
    else:
        linux.mount("tmpfs", view, "tmpfs", _DATA, "size=4k,mode=755")
        view += "/memory"
        os.mkdir(view, 0o755)
        linux.mount("cgroup", view, "cgroup", _DATA, "memory")
    linux.mount(None, view, None, linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | _DATA)


def _show_memory_limit(root: str, cgroup_v2: bool, size: int) -> None:
    """Covers the cgroup's limit with a lower one, by which mount-s3 1.23 sizes its buffers."""
    cover = f"{root}/dev/memory-limit"
    with open(cover, "w") as file:
        print(size, file=file)
    limit = "memory.max" if cgroup_v2 else "memory/memory.limit_in_bytes"
    _bind(cover, f"{root}/sys/fs/cgroup/{limit}", _DATA | linux.MS_RDONLY)


def place_descriptors(descriptors: dict[int, int]) -> None:
    for wanted, held in descriptors.items():
        if held != wanted:
            os.dup2(held, wanted)
            os.close(held)
    os.dup2(os.open("/dev/null", os.O_RDONLY), 0)


def _execute(argv: list[str], environment: dict[str, str], descriptors: dict[int, int]) -> None:
    place_descriptors(descriptors)
    for number in (linux.SIGPIPE, linux.SIGXFSZ):  # Python ignores these, and exec keeps that.
        linux.reset_signal(number)
    os.execve(argv[0], argv, environment)

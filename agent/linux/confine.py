"""How a helper that outlives the agent gives up the agent's root folder and privileges."""

import errno
import os
import resource

from agent.linux import syscalls as linux

_CAP_DAC_OVERRIDE, _CAP_FOWNER = 1, 3
_EMPTY_ROOT = "/sys"  # Any folder that every system has.


def give_up_oom_protection() -> None:
    """Raise a negative OOM score adjustment to 0.

    The agent's protection is not for a process that serves one volume.
    """
    with open("/proc/self/oom_score_adj", "r+b", buffering=0) as file:
        if int(file.read()) < 0:
            file.write(b"0")


def raise_file_limit() -> None:
    """Lift the soft limit on open files, since this process has those of whole pods."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def pivot(root: str) -> None:
    """Make `root` the root folder, and let go of every mount outside it."""
    os.chdir(root)
    linux.pivot_root(".", ".")
    linux.umount(".", linux.MNT_DETACH)
    os.chdir("/")


def isolate(*, with_proc: bool) -> None:
    """Move to an empty root, with no network."""
    raise_file_limit()
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWIPC | linux.CLONE_NEWNET)
    linux.mount(None, "/", None, linux.MS_REC | linux.MS_PRIVATE)
    flags = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
    linux.mount("tmpfs", _EMPTY_ROOT, "tmpfs", flags, "size=4k,mode=555")
    if with_proc:
        os.mkdir(f"{_EMPTY_ROOT}/proc")
        linux.mount("proc", f"{_EMPTY_ROOT}/proc", "proc", flags | linux.MS_RDONLY)
    pivot(_EMPTY_ROOT)


def drop_privileges(uid: int, gid: int, *, ignore_file_modes: bool = False) -> None:
    """Become that user with no capability, or with only those that ignore modes and owners."""
    for capability in range(64):
        try:
            linux.prctl(linux.PR_CAPBSET_DROP, capability)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Past the last one that this kernel has.
                raise
            break
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    linux.prctl(linux.PR_SET_KEEPCAPS, ignore_file_modes)
    os.setresuid(uid, uid, uid)
    if ignore_file_modes:
        linux.set_capabilities(1 << _CAP_DAC_OVERRIDE | 1 << _CAP_FOWNER)
    os.umask(0o077)

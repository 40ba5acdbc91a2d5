"""Tries the privileged steps of a mount and a heal, where nothing else can see the result.

Prints each step's name before it, and the error after it if it fails, so that a step which the
kernel answers with a signal is named too.
"""

import os
import signal

from agent.helpers import join_cgroups, read_job
from agent.helpers.jobs import SelfTestJob
from agent.linux import mounts
from agent.linux import syscalls as linux


def main() -> None:
    job: SelfTestJob = read_job()
    try:
        print("cgroup", flush=True)
        join_cgroups(job["cgroups"])
        print("mount", flush=True)
        _mount(job["folder"])
        print("namespace", flush=True)
        _enter_namespace()
        print("descriptor", flush=True)
        _copy_descriptor(job["uid"])
    except OSError as error:
        print(error, flush=True)
        os._exit(1)


def private_mount_points(folder: str) -> tuple[str, str]:
    """Two empty folders under `folder`, in a mount namespace that ends with this process."""
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount(None, "/", None, linux.MS_REC | linux.MS_PRIVATE)
    mounts.mount_tmpfs(folder, 4096)
    source, target = f"{folder}/source", f"{folder}/target"
    os.mkdir(source)
    os.mkdir(target)
    return source, target


def _mount(folder: str) -> None:
    source, target = private_mount_points(folder)
    with mounts.closing(os.open("/dev/fuse", os.O_RDWR)) as fuse:  # Closed, so nothing waits on it.
        mounts.mount_fuse(fuse, source, "selftest", read_only=False)
    mounts.bind(source, target, read_only=True)
    mounts.detach(target)


def _enter_namespace() -> None:
    """Enters the node's mount namespace, as a heal enters a container's."""
    with mounts.closing(os.open("/proc/1/ns/mnt", os.O_RDONLY)) as namespace:
        linux.setns(namespace)
    os.chroot("/")


def _copy_descriptor(uid: int) -> None:
    """Copies a descriptor of another user's process, as the agent copies a daemon's.

    The child stops once it is that user. After a denial it is killed with the cgroup.
    """
    if not (child := os.fork()):
        os.closerange(0, 3)  # Or the agent would wait for its output.
        os.pipe()
        os.setuid(uid)
        os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)
    os.waitpid(child, os.WUNTRACED)
    linux.pidfd_getfd(os.pidfd_open(child), 0)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)

"""The daemon as a person would start it: no sandbox, no cgroup, no record."""

import os
import subprocess
import sys

from agent.linux import mounts
from agent.linux.cgroups import find_hierarchies
from agent.linux.mountinfo import read_mountinfo
from agent.linux.syscalls import ping

OWN_CGROUP = "own-cgroup"
"""A mount point of this name gets a CPU cgroup with the default weight."""
_THE_AGENTS_OWN = ("--profile", "--otlp-")


def start(argv: list[str], path: str, keys: dict[str, str]) -> subprocess.Popen:
    """Start a daemon on a new mount at `path`.

    `argv` is that of one of the agent's daemons. Returns once the mount answers.
    """
    os.makedirs(path, exist_ok=True)
    with mounts.closing(os.open("/dev/fuse", os.O_RDWR)) as fuse:
        mounts.mount_fuse(fuse, path, "by-hand", read_only=False)
        environment = keys | {"AWS_EC2_METADATA_DISABLED": "true"}
        words = (word for word in argv[:-1] if not word.startswith(_THE_AGENTS_OWN))
        command = [*words, f"/dev/fd/{fuse}"]
        daemon = subprocess.Popen(
            command, env=environment, pass_fds=[fuse], stderr=subprocess.DEVNULL
        )
    if error := ping(path):
        raise OSError(error, os.strerror(error), path)
    return daemon


def _enter_cpu_cgroup() -> None:
    top = next(h.path for h in find_hierarchies(read_mountinfo(), "") if "cpu" in h.controllers)
    (top / OWN_CGROUP).mkdir()
    (top / OWN_CGROUP / "cgroup.procs").write_text("0")


if __name__ == "__main__":
    if os.path.basename(sys.argv[1]) == OWN_CGROUP:
        _enter_cpu_cgroup()
    start(sys.argv[2:], sys.argv[1], {k: v for k, v in os.environ.items() if "ACCESS_KEY" in k})

"""A container as a runtime would build it: a pod's cgroup, a mount namespace, a root of its own.

Run as a script with one JSON argument. It prints a line when it is up, then waits for its input
to close. Tests reach its files through /proc/PID/root.
"""

import json
import os
import sys

from agent.linux import mounts
from agent.linux import syscalls as linux

PROPAGATION = {"private": linux.MS_PRIVATE, "slave": linux.MS_SLAVE}


def main(spec):
    with open(f"{spec['cgroup']}/cgroup.procs", "w") as file:
        file.write("0")
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount(None, "/", None, linux.MS_REC | linux.MS_SLAVE)
    root = spec["root"]
    linux.mount("tmpfs", root, "tmpfs", 0)
    for mount in spec["mounts"]:
        place = root + mount["path"]
        if os.path.isdir(mount["source"]):
            os.makedirs(place, exist_ok=True)
        elif not os.path.exists(place):
            os.mknod(place)
        linux.mount(mount["source"], place, None, linux.MS_BIND)
        linux.mount(None, place, None, PROPAGATION[mount.get("propagation", "private")])
        if mount.get("read_only"):
            with mounts.closing(os.open(place, os.O_PATH)) as fd:
                mounts.restrict(fd, linux.MS_RDONLY)
    if spec["pause_before_pivot"]:
        print("paused", flush=True)
        sys.stdin.readline()
    os.chdir(root)
    linux.pivot_root(".", ".")
    linux.umount(".", linux.MNT_DETACH)
    os.chdir("/")
    print("up", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

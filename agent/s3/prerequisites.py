"""What the node must give the driver. Each answer says what is missing and how to give it."""

import os

from agent.host.access import host_access_problem
from agent.host.cgroups import Cgroups
from agent.host.mountinfo import mount_holding, read_mountinfo
from agent.s3.layout import Layout


def host_problem(layout: Layout, cgroups: Cgroups) -> str | None:
    if os.geteuid() != 0:
        return "mounting needs root. Run as root, or pass --no-s3."
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError as error:
        return (
            f"/dev/fuse cannot be opened ({error.strerror}). Load the fuse module on the node, "
            "and run the pod privileged."
        )
    mount = mount_holding(read_mountinfo(), str(layout.root))
    if not mount or not mount.shared:
        return (
            f"{layout.root} is not on a mount with shared propagation, so pods would not see our "
            "mounts. Mount the kubelet folder with mountPropagation: Bidirectional."
        )
    if problem := host_access_problem():
        return f"{problem}. Run the pod privileged, with hostPID: true."
    if mount.device not in {entry.device for entry in read_mountinfo(1)}:
        return f"{layout.root} is not the node's folder. Mount the kubelet folder as a hostPath."
    if not cgroups.can_limit_memory:
        return "the node has no memory cgroup controller, so daemons could not be limited."
    return None

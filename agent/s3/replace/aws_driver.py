"""What the Mountpoint for S3 CSI driver has left on a node that the agent took over from it.

That driver's controller goes on making a Mountpoint pod for each new workload, also here. Such a
pod fails and restarts for ever unless the node's plugin writes `mount.exit` into its `comm`
volume. With that file it succeeds once it has nothing to serve, and the controller deletes it.
"""

import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from agent.base.logs import Log
from agent.base.loop import Loop
from agent.kube.client import Json
from agent.linux import mounts
from agent.linux.mountinfo import Mount, read_mountinfo
from agent.s3.daemons.users import sources_under, unexplained_targets, users_of
from agent.s3.layout import Layout, parse_target
from agent.s3.model import AWS_DRIVER

log = Log(__name__)

_WHILE_ANY_RUNS = 2.0
_OTHERWISE = 3600.0  # A change to the node's pods wakes the loop.


class AwsDriver:
    """Ends the other driver's Mountpoint pods, and lists what it has left.

    While `problem` says something the other driver may be live, so its pods are left alone.
    """

    def __init__(
        self, kubelet_dir: Path, pods: Callable[[], list[Json]], problem: Callable[[], str | None]
    ) -> None:
        self._kubelet_dir = kubelet_dir
        self._pods = pods
        self._problem = problem
        self.loop = Loop("s3-predecessor", self.step)

    def step(self) -> float:
        """Let each Mountpoint pod end when it is done. One that serves a mount goes on."""
        running = [] if self._problem() else _mountpoint_pods(self._pods())
        for pod in running:
            volumes = self._kubelet_dir / "pods" / pod["metadata"]["uid"] / "volumes"
            with suppress(OSError):  # It has not started, or has gone. The next pass tries again.
                if _dismiss(volumes / "kubernetes.io~empty-dir/comm"):
                    log.info("told a Mountpoint pod to end when it is done", pod=_name(pod))
        return _WHILE_ANY_RUNS if running else _OTHERWISE

    def remains(self, table: list[Mount] | None = None) -> Json:
        """For `status`: the pods' mounts that are still the other driver's, and its pods."""
        pods = self._pods()
        names = {pod["metadata"]["uid"]: _name(pod) for pod in pods}
        table = read_mountinfo() if table is None else table
        sources = sources_under(str(Layout(self._kubelet_dir, AWS_DRIVER).inherited), table)
        # Version 1 of that driver has no sources, and mounts straight at a pod's target.
        targets = users_of(sources, table) + unexplained_targets(table)
        found = sorted({target for mount in targets if (target := parse_target(mount.path))})
        return {
            "mounts": [{"volume": volume, "pod": names.get(uid)} for uid, volume in found],
            "mountpointPods": sorted(map(_name, _mountpoint_pods(pods))),
        }


def _mountpoint_pods(pods: Iterable[Json]) -> list[Json]:
    """The Mountpoint pods that have not ended.

    A pod that only looks like one can harm nothing but itself.
    """
    return [
        pod
        for pod in pods
        if pod["metadata"]["name"].startswith("mp-")
        and pod["status"].get("phase") not in ("Succeeded", "Failed")
        and any(each["name"] == "mountpoint" for each in pod["status"]["containerStatuses"])
    ]


def _dismiss(comm: Path) -> bool:
    """Tell a Mountpoint pod to exit, by a file in its folder.

    Returns whether the file is new. The pod can write to the folder, so no link is followed.
    """
    with mounts.closing(os.open(comm, os.O_PATH | os.O_DIRECTORY)) as folder:
        try:
            os.close(os.open("mount.exit", os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))
            is_new = True
        except FileExistsError:
            is_new = False
        # A pod with no mount yet listens here, and would keep its slot for two minutes. A caller
        # that sends nothing ends the wait.
        with (
            suppress(OSError),
            mounts.closing(os.open("mount.sock", os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as at,
            socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as caller,
        ):
            caller.connect(mounts.fd_path(at))
    return is_new


def _name(pod: Json) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"

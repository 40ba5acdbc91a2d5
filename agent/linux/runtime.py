"""What the container runtime has set up on the node: containers' specs, and pods' sandboxes."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from agent.linux.mountinfo import Mount

_CONTAINER_ID = re.compile(r"pod[0-9a-f_-]{32,36}\b.*?([0-9a-f]{64})")
_BUNDLES = (
    "/run/containerd/io.containerd.runtime.v2.task/k8s.io/{}",
    "/run/containers/storage/overlay-containers/{}/userdata",
)
_KINDS = ("io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType")
_POD_FOLDER = re.compile(r"pod([0-9a-f_-]{32,36})(?:\.slice)?$")


def spec_of(pid: str, host: Callable[[], list[Mount]]) -> dict[str, Any] | None:
    """containerd's or CRI-O's OCI spec of a process's container. None if there is none to read."""
    with open(f"/proc/{pid}/cgroup", errors="replace") as file:
        match = _CONTAINER_ID.search(file.read())
    for bundle in _bundles(match[1], host) if match else ():
        with suppress(OSError, ValueError), open(f"/proc/1/root{bundle}/config.json", "rb") as spec:
            return dict(json.load(spec))
    return None


def _bundles(container: str, host: Callable[[], list[Mount]]) -> Iterator[str]:
    yield from (bundle.format(container) for bundle in _BUNDLES)
    for mount in host():  # containerd, wherever its state is.
        if mount.path.endswith(f"/{container}/rootfs"):
            yield os.path.dirname(mount.path)


def pod_cgroups(hierarchy: str) -> dict[str, str]:
    """The pods' cgroups in a hierarchy, by UID. kubelet may mount a volume before it makes one."""
    found = {}
    for path, folders, _ in os.walk(hierarchy):
        for name in folders.copy():
            if match := _POD_FOLDER.search(name):
                found[match[1].replace("_", "-")] = f"{path}/{name}"
                folders.remove(name)
    return found


def containers_in(pod_cgroup: str) -> dict[str, list[str]]:
    """The IDs of the processes in each of a pod's containers, by its cgroup."""
    found = {}
    for path, _, _ in os.walk(pod_cgroup):
        with suppress(OSError), open(f"{path}/cgroup.procs") as file:
            if pids := file.read().split():
                found[path] = pids
    return found


def is_pause(pid: str, host: Callable[[], list[Mount]]) -> bool:
    """Whether the process is a sandbox's, and the first in a PID namespace of its own."""
    with open(f"/proc/{pid}/status", errors="replace") as file:
        numbers = next(line for line in file if line.startswith("NSpid:")).split()[1:]
    if len(numbers) < 2 or numbers[-1] != "1":
        return False
    annotations = (spec_of(pid, host) or {}).get("annotations") or {}
    return any(annotations.get(name) == "sandbox" for name in _KINDS)


def has_ended(pid: int) -> bool:
    """Whether a process has begun to exit. That shows even while its exit is held up."""
    try:
        os.readlink(f"/proc/{pid}/exe")
    except (FileNotFoundError, ProcessLookupError):
        return True
    return False

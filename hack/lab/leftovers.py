"""What S3 volumes leave on the node, seen without asking the agent."""

import os

from hack.lab.cluster import Lab
from hack.lab.node import KUBELET_DIR
from hack.lab.objects import S3_DRIVER

_DAEMON_UID = "1000"


def leftovers(lab: Lab, driver: str = S3_DRIVER) -> list[str]:
    """Mounts, daemons, cgroups, state and credentials. Empty when no pod uses a volume."""
    folder = f"{KUBELET_DIR}/plugins/{driver}"
    found = [
        f"mount {path}"
        for path in (line.split()[4] for line in lab.mounts() if " - fuse" in line)
        if path.startswith(KUBELET_DIR)
    ]
    if found:
        return found  # Do not walk into a mount, which may hang.
    processes = lab.run("ps", "-o", "pid=,args=", "-u", _DAEMON_UID, check=False).stdout
    found += [f"process {line.strip()}" for line in processes.splitlines()]
    cgroups = lab.path("/sys/fs/cgroup")
    for pattern in ("csi-node-agent/*/", "*/csi-node-agent/*/"):
        found += [f"cgroup {path.relative_to(cgroups)}" for path in cgroups.glob(pattern)]
    state = lab.path(f"{folder}/daemons")
    found += [
        f"file {folder}/daemons/{name}" for name in (os.listdir(state) if state.exists() else [])
    ]
    if lab.options.minio:
        search = ["grep", "-rlsIF", "--devices=skip", "-f-", folder]
        holders = lab.run(*search, input=lab.minio.keys.access_key, check=False).stdout
        found += [f"credentials in {path}" for path in holders.splitlines()]
    return found

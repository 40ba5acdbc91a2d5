"""What S3 volumes leave on the node, seen without asking the agent."""

from hack.lab.cluster import Lab
from hack.lab.node import KUBELET_DIR
from hack.lab.objects import S3_DRIVER

_DAEMON_UID = "1000"


def leftovers(lab: Lab, driver: str = S3_DRIVER) -> list[str]:
    """A line for each thing that is left.

    Each starts with its kind: mount, process, cgroup, file or credentials.
    """
    folder = f"{KUBELET_DIR}/plugins/{driver}"
    mounts = (line.split()[4] for line in lab.mounts())
    found = [f"mount {path}" for path in mounts if folder in path or "kubernetes.io~csi" in path]
    processes = lab.run("ps", "-o", "pid=,args=", "-u", _DAEMON_UID, check=False).stdout
    found += [f"process {line.strip()}" for line in processes.splitlines()]
    cgroups = lab.path("/sys/fs/cgroup")
    for pattern in ("csi-node-agent", "*/csi-node-agent"):
        found += [f"cgroup {path.relative_to(cgroups)}" for path in cgroups.glob(pattern)]
    for part in ("daemons", "cache"):
        found += [f"file {part}/{path.name}" for path in lab.path(f"{folder}/{part}").glob("*")]
    staged = lab.path(f"{KUBELET_DIR}/csi-node-agent-staged/{driver}")
    found += [f"file staged/{path.name}" for path in staged.glob("*")]
    if lab.options.minio:
        # Not into the FUSE mounts, which may hang, nor through the large copies of the backend.
        search = [
            "grep",
            "-rlsF",
            "--exclude-dir=source-*",
            "--exclude-dir=backends",
            "-f-",
            folder,
        ]
        holders = lab.run(*search, input=lab.minio.keys.access_key, check=False).stdout
        found += [f"credentials in {path}" for path in holders.splitlines()]
    return found

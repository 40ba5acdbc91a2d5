"""The programs that the lab runs, installed into the cache on first use."""

import asyncio
import os
import re
import shutil
from pathlib import Path

from hack import apt
from hack.lab.network import host_network
from hack.paths import CACHE, locked, say

KUBERNETES = os.environ.get("CSI_LAB_KUBERNETES") or "1.34.3"
if not re.fullmatch(r"1\.\d+\.\d+", KUBERNETES):
    raise SystemExit(f"CSI_LAB_KUBERNETES must be a version such as 1.30.3; it is {KUBERNETES!r}.")
MINOR = int(KUBERNETES.split(".")[1])
BIN = CACHE / f"bin-{KUBERNETES}"

_CONDA = {
    f"kubernetes-server=={KUBERNETES}": "kube-apiserver kube-controller-manager kube-scheduler",
    f"kubernetes-node=={KUBERNETES}": "kubelet",
    f"kubernetes-client=={KUBERNETES}": "kubectl",
    "kubernetes-helm==4.2.0": "helm",
    "etcd==3.4.16": "etcd",
    "coredns==1.8.4": "coredns",
    "minio-server==2025.01.20.14.49.07": "minio",
    "minio-client==2025.08.13.08.35.41": "mc",
    "actionlint==1.7.12": "actionlint",
    "prometheus==2.34.0": "prometheus",  # Debian's cannot discover pods, but has promtool.
    "rclone==1.73.3": "rclone",
    "seaweedfs==4.18": "weed",
    "garage==2.2.0": "garage",
    "crane==0.21.6": "crane",
    "cosign==3.0.4": "cosign",
    "syft==1.44.0": "syft",
}
# These follow the host's release, because they are linked against its libraries.
_DEBIAN = {
    "containerd": "containerd containerd-shim-runc-v2 ctr",
    "runc": "runc",
    "netavark": "netavark",
    "containernetworking-plugins": "bridge host-local loopback",
    "busybox-static": "busybox",
    "prometheus": "promtool",
}
_PACKAGE_OF = {
    program: package
    for package, programs in (_CONDA | _DEBIAN).items()
    for program in programs.split()
}


def tool(program: str) -> Path:
    """The path of a program such as `helm`. Those from conda-forge need no root."""
    package = _PACKAGE_OF[program]
    folder = CACHE / "tools" / package.replace("==", "-")
    with locked(folder.name):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            with host_network():
                _fetch(package, folder)
            (folder / ".complete").touch()
    places = ("bin", "usr/bin", "usr/sbin", "usr/lib/cni", "usr/lib/podman")
    return next(path for place in places if (path := folder / place / program).exists())


def require(*programs: str) -> None:
    """Make programs available in BIN, which leads the PATH inside the lab."""
    for program in programs:
        path, link = tool(program), BIN / program
        with locked("bin"):
            if not link.is_symlink() or link.readlink() != path:
                BIN.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(path)


def _fetch(package: str, folder: Path) -> None:
    if package in _DEBIAN:
        say(f"Unpacking the distribution's {package} into {folder}")
        apt.unpack(package, folder)
        if package == "prometheus" and not (folder / "usr/bin/promtool").exists():
            apt.unpack("promtool", folder)  # A package of its own since Debian 13.
    else:
        say(f"Installing {package} from conda-forge into {folder}")
        asyncio.run(_conda_install(package, folder))


async def _conda_install(package: str, folder: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [package],
        gateway=rattler.Gateway(cache_dir=CACHE / "conda" / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, folder, cache_dir=CACHE / "conda" / "packages", show_progress=False
    )

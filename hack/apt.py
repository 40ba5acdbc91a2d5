"""Debian packages, fetched without starting, restarting or removing anything on the host."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from hack.paths import locked, say

_ENVIRONMENT = {
    "DEBIAN_FRONTEND": "noninteractive",
    "NEEDRESTART_SUSPEND": "1",
    "SYSTEMD_OFFLINE": "1",
}


def install(*packages: str) -> None:
    """Install those that are missing. Only for packages that ship no service."""
    with locked("apt"):
        missing = [package for package in packages if not _installed(package)]
        if not missing:
            return
        if os.geteuid() != 0:
            raise SystemExit(f"Missing packages. Run: sudo apt-get install {' '.join(missing)}")
        say(f"Installing with apt: {' '.join(missing)}")
        _update()
        _apt_get("install", "-y", "--no-install-recommends", "--no-remove", *missing)


def unpack(package: str, folder: Path) -> None:
    """Extract a package's files. Installing containerd would start it and displace Docker's."""
    with locked("apt"), tempfile.TemporaryDirectory() as scratch:
        _update()
        _apt_get("download", package, cwd=scratch)
        subprocess.run(["dpkg-deb", "-x", *Path(scratch).glob("*.deb"), folder], check=True)


def _installed(package: str) -> bool:
    query = ["dpkg-query", "-W", "-f=${db:Status-Status}\n", package]
    return "installed" in subprocess.run(query, capture_output=True, text=True).stdout.split()


@functools.cache
def _update() -> None:
    try:
        _apt_get("update")
    except RuntimeError:
        # Usually a third-party source. If it was one that we need, the next step says so.
        say("apt-get update failed for some sources; going on with the rest")


def _apt_get(*arguments: str, cwd: str | None = None) -> None:
    result = subprocess.run(
        ["apt-get", "-o", "DPkg::Lock::Timeout=300", "-o", "Acquire::Retries=3", *arguments],
        cwd=cwd,
        env=os.environ | _ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(f"apt-get {' '.join(arguments)} failed:\n{result.stdout}{result.stderr}")

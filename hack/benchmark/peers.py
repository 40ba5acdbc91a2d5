"""The file systems that a staged volume is measured beside, mounted as their manuals say."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agent.linux import mounts
from hack.lab.machine import clean_environment
from hack.lab.minio import REGION, Keys
from hack.lab.process import Process
from hack.lab.waiting import wait_until

PEERS = ("geesefs", "rclone", "mount-s3")
ONLY_READS = ("mount-s3",)
TRUST_SECONDS = 60
"""How long each file system, and a staged volume beside it, may trust a name."""


def installed(wanted: list[str]) -> list[str]:
    """Those of `wanted`, or else of all the peers, that are on PATH. The lab brings rclone."""
    peers = [peer for peer in PEERS if peer in (wanted or PEERS)]
    return [peer for peer in peers if peer == "rclone" or shutil.which(peer)]


def command(peer: str, endpoint: str, bucket: str, path: str, cache: str) -> list[str]:
    return {
        "geesefs": [
            *("geesefs", "-f", f"--endpoint={endpoint}", f"--region={REGION}"),
            *(f"--stat-cache-ttl={TRUST_SECONDS}s", bucket, path),
        ],
        "rclone": [
            *("rclone", "mount2", "--config=", "--s3-provider=Other", "--s3-env-auth"),
            *(f"--s3-endpoint={endpoint}", "--use-server-modtime", "--vfs-cache-mode=full"),
            *("--vfs-write-back=1s", "--transfers=16", f"--dir-cache-time={TRUST_SECONDS}s"),
            *(f"--cache-dir={cache}", f":s3:{bucket}", path),
        ],
        "mount-s3": [
            *("mount-s3", "--foreground", f"--endpoint-url={endpoint}", f"--region={REGION}"),
            *("--force-path-style", f"--metadata-ttl={TRUST_SECONDS}", bucket, path),
        ],
    }[peer]


def environment(keys: Keys) -> dict[str, str]:
    return {"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key}


@contextmanager
def mounted(peer: str, endpoint: str, bucket: str, keys: Keys) -> Iterator[tuple[Path, int]]:
    """Yields a new mount with empty caches, and its daemon's PID. Call it in a sandbox."""
    with tempfile.TemporaryDirectory(dir="/var/lib") as folder:
        (path := Path(folder, "mount")).mkdir()
        argv = command(peer, endpoint, bucket, str(path), f"{folder}/cache")
        daemon = Process(argv, Path(folder, "log"), clean_environment() | environment(keys))

        def is_mounted() -> bool:
            if daemon.poll() is not None:
                raise RuntimeError(f"{peer} exited:\n{daemon.output()}")
            return os.path.ismount(path)

        try:
            wait_until(is_mounted, f"{peer} to mount", interval=0.05)
            yield path, daemon.pid
        finally:
            daemon.kill()
            mounts.detach(str(path))

"""The released mount-s3, for a machine that has none.

The Dockerfile's own stage downloads it, so the version, the site and the trusted keys stand once.
"""

import os
import shutil
from pathlib import Path

from hack import apt
from hack.lab import buildah, images
from hack.lab.process import CommandError
from hack.paths import CACHE, REPO, fingerprint, locked, say

HELP = (
    "Download the signed release of mount-s3 as the Dockerfile does, and use it. The variables "
    "MOUNTPOINT_VERSION, MOUNTPOINT_URL and MOUNTPOINT_KEYS replace its build arguments."
)
_ARGUMENTS = ("MOUNTPOINT_VERSION", "MOUNTPOINT_URL", "MOUNTPOINT_KEYS")
_DOWNLOADS = CACHE / "mountpoint"


def use_release() -> None:
    """Put the released mount-s3 first on this process's PATH.

    It is downloaded unless it is cached.
    """
    if os.geteuid() != 0:
        raise SystemExit("Downloading mount-s3 builds an image, which needs root. Use sudo.")
    arguments = {name: os.environ[name] for name in _ARGUMENTS if os.environ.get(name)}
    folder = _DOWNLOADS / fingerprint(REPO / "Dockerfile", repr(arguments))
    with locked("mountpoint"):
        if not folder.exists():
            _download(folder, arguments)
    apt.install("libfuse2")
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


def _download(folder: Path, arguments: dict[str, str]) -> None:
    say(f"Downloading mount-s3 into {folder}, and checking its signature")
    image, partial = f"localhost/download:{folder.name}", folder.with_suffix(".partial")
    try:
        images.verify_release(image, arguments)
    except CommandError as error:
        reason = error.stderr.partition("Error: building at STEP")[0].strip() or error.stderr
        raise SystemExit(f"Could not get a signed mount-s3:\n{reason}") from None
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    buildah.extract(image, "/release/bin/mount-s3", partial)
    partial.rename(folder)

"""The programs and libraries that a test runs on a volume. Only that test needs them."""

import shutil
import sys
from pathlib import Path

from hack.lab.process import run
from hack.paths import CACHE, REPO, fingerprint, locked, say

_LOCK = REPO / "hack/locks/programs.txt"


def libraries() -> Path:
    """A folder for PYTHONPATH. The first call installs it, and so cannot be in a sandbox."""
    folder = CACHE / "programs" / fingerprint(_LOCK, sys.version)
    with locked("programs"):
        if not (folder / ".complete").exists():
            say(f"Installing the Python packages in {_LOCK.relative_to(REPO)} into {folder}")
            shutil.rmtree(folder, ignore_errors=True)
            pip = [sys.executable, "-m", "uv", "pip", "install", "--system-certs", "--no-cache"]
            run([*pip, "--no-deps", "--require-hashes", f"--target={folder}", "-r", _LOCK])
            (folder / ".complete").touch()
    return folder

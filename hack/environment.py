"""The virtual environment that the commands in hack/ run in. Needs only the standard library."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from hack import apt
from hack.paths import CACHE, REPO, fingerprint, locked, say

_LOCK = REPO / "hack/locks/dev.txt"


def enter() -> None:
    """Run the current script again inside the environment, creating it on first use."""
    if sys.version_info < (3, 11):  # noqa: UP036 (an older Python gets this far)
        raise SystemExit(f"Python 3.11 or newer is needed; this is {sys.version.split()[0]}.")
    folder = CACHE / "venvs" / fingerprint(_LOCK, str(REPO), sys.version)
    if Path(sys.prefix) == folder:
        os.chdir(REPO)
        return
    with locked(f"venv-{folder.name}"):
        if not (folder / ".complete").exists():
            _create(folder)
    os.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    # An installed agent has bytecode. Without it, each of the tests' many starts takes longer.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execv(folder / "bin/python", [str(folder / "bin/python"), *sys.argv])


def _create(folder: Path) -> None:
    if not importlib.util.find_spec("ensurepip"):
        apt.install(f"python3.{sys.version_info.minor}-venv", "ca-certificates")
    say(f"Installing the Python packages in {_LOCK.relative_to(REPO)} into {folder}")
    shutil.rmtree(folder, ignore_errors=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    for step in (
        [sys.executable, "-m", "venv", folder],
        [*pip, "--no-deps", "--require-hashes", "--requirement", _LOCK],
        [*pip, "--no-deps", "--no-build-isolation", "--editable", REPO],
    ):
        if subprocess.run(step).returncode:
            raise SystemExit(f"Could not set up {folder}; see the error above.")
    (folder / ".complete").touch()

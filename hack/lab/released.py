"""The last release's code, to upgrade from and to measure against."""

import tempfile
from pathlib import Path

from hack.lab.process import run
from hack.paths import CACHE, REPO, locked

COMMIT = "0a1e491"
_GIT = ["git", "-c", f"safe.directory={REPO}"]


def source() -> Path:
    """A folder with the release's package `agent`, taken from this repository's history."""
    folder = CACHE / "released" / COMMIT
    with locked("released"):
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            partial = Path(tempfile.mkdtemp(dir=folder.parent))
            run([*_GIT, "archive", f"--output={partial}/agent.tar", COMMIT, "agent"], cwd=REPO)
            run(["tar", "-xf", "agent.tar"], cwd=partial)
            partial.rename(folder)
    return folder


def text_of(path: str) -> str:
    """One file of this repository, as it was released."""
    return run([*_GIT, "show", f"{COMMIT}:{path}"], cwd=REPO).stdout

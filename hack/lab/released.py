"""Released code, to upgrade from and to measure against."""

import tempfile
from pathlib import Path

from hack.lab.process import run
from hack.paths import CACHE, REPO, locked
from hatch_build import GUARD, compile_guard

RELEASES = {"0.1.0": "0a1e491", "0.2.0": "9b556d6", "0.3.0": "6f69605"}
LAST = "0.3.0"
_GIT = ["git", "-c", f"safe.directory={REPO}"]


def source(release: str = LAST) -> Path:
    """A folder with the release's files, taken from this repository's history."""
    commit = RELEASES[release]
    folder = CACHE / "releases" / commit
    with locked("released"):
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            partial = Path(tempfile.mkdtemp(dir=folder.parent))
            run([*_GIT, "archive", f"--output={partial}/all.tar", commit], cwd=REPO)
            run(["tar", "-xf", "all.tar"], cwd=partial)
            partial.rename(folder)
        guard = folder / GUARD  # The release's own install would have built it.
        if guard.with_suffix(".c").exists() and not guard.exists():
            compile_guard(folder)
    return folder


def text_of(path: str, release: str = LAST) -> str:
    """One file of this repository, as it was released."""
    return run([*_GIT, "show", f"{RELEASES[release]}:{path}"], cwd=REPO).stdout


def wrapper(release: str = LAST) -> tuple[str, ...]:
    """What to put before `python -m agent`, so that it runs the release's code."""
    return "env", f"--chdir={source(release)}"

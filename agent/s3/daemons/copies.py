"""Copies of the backend on the node. One is a daemon's whole root, so no old image is needed."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from agent import __version__
from agent.base.logs import Log
from agent.linux.files import names_in, remove_tree, write_atomic
from agent.linux.processes import boot_id
from agent.linux.programs import files_needed
from agent.s3 import backends, stored
from agent.s3.backends import BACKENDS, STAGED
from agent.s3.daemons.etc import ETC_DIR, LINKED_FILES
from agent.s3.layout import Layout
from agent.s3.model import CACHE_DIR, CREDENTIALS_DIR, DAEMON_UID, UNSTORED_DIR

log = Log(__name__)

RENAME_GUARD = "/rename-guard.so"
"""Where a copy of mount-s3 has the rename guard, if the agent was built with it."""

_BUILT_GUARD = Path(backends.__file__).with_name("rename_guard.so")
_GUARD_FAILED = "guard-failed"
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/tmp")
_MOUNT_POINTS = (*_SYSTEM_FOLDERS, CACHE_DIR, CREDENTIALS_DIR, ETC_DIR, UNSTORED_DIR)
_FIXED_FILES = {
    "/etc/nsswitch.conf": "passwd: files\nhosts: files dns\n",
    "/etc/passwd": f"daemon:x:{DAEMON_UID}:{DAEMON_UID}::/tmp:/nonexistent\n",
}


class BackendUnusable(Exception):
    pass


@dataclass(frozen=True)
class Copy:
    backend: str
    digest: str
    program: str
    version: str
    help_text: str
    has_guard: bool = False

    def serving(self, *, staged: bool) -> "Copy":
        """What runs a volume. A staged one's daemon is the agent's own code, in the same root."""
        return (
            Copy(STAGED, self.digest, BACKENDS[STAGED].program, __version__, "") if staged else self
        )


def install(layout: Layout, backend: str, extras: Sequence[Path]) -> Copy:
    """Copy the backend that is on PATH, unless the same files are there already."""
    name = BACKENDS[backend].program
    found = shutil.which(name)
    if not found:
        raise BackendUnusable(
            f"{name} is not on PATH. Use an image that has it, or change --s3-backend."
        )
    program = os.path.realpath(found)
    guard = [_BUILT_GUARD] if backend == "mountpoint" and _BUILT_GUARD.exists() else []
    try:
        files = sorted(files_needed([Path(program), *extras, *guard]))
        folder = layout.backends / _digest(files)
        try:
            about = stored.read(folder / "about.json", stored.BackendDescription)
        except FileNotFoundError:
            about = _describe(backend, program)
            remove_tree(folder)
            _build_root(folder / "root", files)
            stored.write(folder / "about.json", about)
        except stored.Unreadable as error:  # Daemons may run from the copy, so that stays.
            log.warning("a backend's description is unreadable", folder=folder, why=error)
            stored.write(folder / "about.json", about := _describe(backend, program))
    except (OSError, subprocess.SubprocessError) as error:
        raise BackendUnusable(f"cannot copy {name} to {layout.backends}: {error}") from error
    return Copy(backend, folder.name, program, about.version, about.help_text, bool(guard))


def guard_works(folder: Path) -> bool:
    """Whether the copy there has the rename guard, and it has not failed its latest self-test."""
    return (folder / f"root{RENAME_GUARD}").exists() and not (folder / _GUARD_FAILED).exists()


def note_guard_test(layout: Layout, digest: str, *, passed: bool) -> None:
    """Keep the result with the copy, whose daemons outlive this agent."""
    mark = layout.backends / digest / _GUARD_FAILED
    if passed:
        mark.unlink(missing_ok=True)
    else:
        mark.touch()


def remove_unused(layout: Layout, in_use: Collection[str]) -> None:
    for name in names_in(layout.backends):
        if name not in in_use:
            # First, so that a half-removed copy is never taken for a whole one.
            remove_tree(layout.backends / name / "about.json")
            remove_tree(layout.backends / name)


def _digest(files: Sequence[Path]) -> str:
    """The name of a copy of these files.

    It covers the boot, so a copy needs no fsync: one from before a power cut is never used.
    """
    digest = hashlib.sha256(repr((boot_id(), _MOUNT_POINTS, _FIXED_FILES, LINKED_FILES)).encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(bytes(path) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _describe(backend: str, program: str) -> stored.BackendDescription:
    def output(*arguments: str) -> str:
        run = subprocess.run(
            [program, *arguments], capture_output=True, text=True, errors="replace", timeout=120
        )
        if run.returncode:
            raise BackendUnusable(f"`{program} {arguments[0]}` failed: {run.stderr.strip()[-300:]}")
        return run.stdout

    help_arguments = BACKENDS[backend].help_arguments
    return stored.BackendDescription(
        BACKENDS[backend].version(output("--version")),
        output(*help_arguments) if help_arguments else "",
    )


def _build_root(root: Path, files: Sequence[Path]) -> None:
    def place(path: Path | str) -> Path:
        inside = root / Path(path).relative_to("/")
        inside.parent.mkdir(parents=True, exist_ok=True)
        return inside

    root.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for file in files:
        inside = place(RENAME_GUARD if file == _BUILT_GUARD else file)
        shutil.copyfile(file, inside)
        inside.chmod(0o555 if file.stat().st_mode & 0o100 else 0o444)
    for path, text in _FIXED_FILES.items():
        write_atomic(place(path), text.encode(), mode=0o444)
    for path in LINKED_FILES:
        place(path).unlink(missing_ok=True)
        place(path).symlink_to(f"{ETC_DIR}/{os.path.basename(path)}")
    for path in _MOUNT_POINTS:
        place(path).mkdir(exist_ok=True)
    for folder, _, _ in os.walk(root):  # Whatever our umask is.
        os.chmod(folder, 0o755)

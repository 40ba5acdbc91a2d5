"""Tries whether a store really renames and appends, through a mount-s3 that no pod can see.

It prints a JSON object with, for each action, why it does not work, or empty text if it does.
"""

import errno
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from agent.helpers import join_cgroups, read_job
from agent.helpers.jobs import TrialJob
from agent.helpers.selftest import private_mount_points
from agent.helpers.spawn import send, spawn
from agent.linux import mounts

_T = TypeVar("_T")
_PATIENCE = 20.0
_RELEASE_SECONDS = 2.0
_ABANDONED_AFTER = 3600.0


def main() -> None:
    job: TrialJob = read_job()
    launch = job["launch"]
    join_cgroups(launch["confinement"]["cgroups"])
    with mounts.closing(os.open("/dev/fuse", os.O_RDWR)) as fuse:
        quiet = subprocess.DEVNULL
        daemon = spawn("launcher", stdout=quiet, stderr=quiet, pass_fds=[fuse])
        source, target = private_mount_points(job["folder"])
        mounts.mount_fuse(fuse, source, "trial", read_only=False)
        mounts.bind(source, target, read_only=False)
        launch["descriptors"] = {job["descriptor"]: fuse}
        send(daemon, launch)
    timer = threading.Timer(_PATIENCE, daemon.kill)  # That fails whatever call is waiting.
    try:
        os.statvfs(target)
        timer.start()
        failures = try_actions(Path(target), job["actions"])
    except OSError as error:
        failures = dict.fromkeys(job["actions"], f"no file could be written ({error.strerror})")
    finally:
        timer.cancel()
        daemon.kill()
        daemon.wait()
    print(json.dumps(failures))


def try_actions(folder: Path, actions: list[str]) -> dict[str, str]:
    """Try each action on a file in `folder`, and remove the files.

    Other nodes may be at work in the folder, so a trial has names of its own. An identity that
    may not delete uses the same names each time, so that its files do not pile up.
    """
    file = folder / "file"
    file.write_bytes(b"-")  # An empty file would be uploaded only after its close.
    if may_delete := _delete(file):
        file = folder / os.urandom(8).hex()
    renamed, failures = file.with_suffix(".renamed"), {}
    for action in actions:
        try:
            works = _renames(file, renamed) if action == "rename" else _appends(file)
            failures[action] = "" if works else "the store reports success and destroys the file"
        except OSError as error:
            failures[action] = f"it fails ({error.strerror})"
    if may_delete:
        _delete(file)
        _delete(renamed)
        _delete_abandoned(folder)
    return failures


def _renames(file: Path, renamed: Path) -> bool:
    content = os.urandom(16)
    _soon(file.write_bytes, content)
    _soon(file.rename, renamed)
    return renamed.exists() and _soon(renamed.read_bytes) == content and not file.exists()


def _appends(file: Path) -> bool:
    first, second = os.urandom(16), os.urandom(16)
    _soon(file.write_bytes, first)
    with _soon(lambda: file.open("ab")) as stream:
        stream.write(second)
    return _soon(file.read_bytes) == first + second


def _soon(call: Callable[..., _T], *arguments: object) -> _T:
    """Make a call on a file that was just closed.

    mount-s3 answers EPERM until it has heard that the file is released, which is after the close.
    """
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            return call(*arguments)
        except OSError as error:
            if error.errno != errno.EPERM or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _delete(file: Path) -> bool:
    try:
        with suppress(FileNotFoundError):
            _soon(file.unlink)
    except OSError:
        return False
    return True


def _delete_abandoned(folder: Path) -> None:
    """Remove what a trial left when its node or its store failed."""
    with suppress(OSError):
        for file in folder.iterdir():
            if time.time() - file.stat().st_mtime > _ABANDONED_AFTER:
                _delete(file)

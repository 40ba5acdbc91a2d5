"""Tries whether a store really renames and appends, through a mount-s3 that no pod can see.

It prints a JSON object with, for each action, why it does not work, or empty text if it does.
"""

import errno
import json
import os
import random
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
_RENAMED = ".renamed"
_TRIES = 5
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
        failures = dict.fromkeys(job["actions"], f"it could not begin ({error.strerror})")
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
    with suppress(OSError):  # Another node may be writing it too.
        file.write_bytes(b"-")  # An empty file would be uploaded only after its close.
    if not _delete(file):
        return {action: _try_among_others(action, file) for action in actions}
    file = folder / os.urandom(8).hex()
    failures = {action: _try(action, file) for action in actions}
    _delete(file)
    _delete(file.with_suffix(_RENAMED))
    _delete_abandoned(folder)
    return failures


def _try(action: str, file: Path) -> str:
    try:
        works = _renames(file) if action == "rename" else _appends(file)
    except OSError as error:
        return f"it fails ({error.strerror})"
    return "" if works else "the store reports success and destroys the file"


def _try_among_others(action: str, file: Path) -> str:
    """Try again after a failure, as another node's trial on the same file can cause one."""
    for _ in range(_TRIES - 1):
        if not _try(action, file):
            return ""
        time.sleep(random.random())
    return _try(action, file)


def _renames(file: Path) -> bool:
    content, renamed = os.urandom(16), file.with_suffix(_RENAMED)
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
    """Returns whether the file is gone, by this call or by another node's."""
    try:
        _soon(file.unlink)
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESTALE)
    return True


def _delete_abandoned(folder: Path) -> None:
    """Remove what a trial left when its node or its store failed."""
    with suppress(OSError):
        for file in folder.iterdir():
            if time.time() - file.stat().st_mtime > _ABANDONED_AFTER:
                _delete(file)

"""Removes all trace of a daemon."""

import errno
import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from agent.base.logs import Log
from agent.linux import mounts
from agent.linux.cgroups import Cgroups
from agent.linux.files import remove_tree
from agent.linux.processes import Process
from agent.linux.writes import may_be_writing
from agent.s3.layout import DaemonFolder, daemon_of_unit
from agent.s3.stored import Unreadable, read_record

log = Log(__name__)

_LAST_UPLOADS_SECONDS = 30.0


def remove_source(source: str) -> None:
    """Unmount a source and remove its folder.

    Removing the folder also unmounts the copies that other namespaces took of it.
    """
    mounts.detach(source)
    with suppress(FileNotFoundError):
        os.rmdir(source)


def units_of(folder: DaemonFolder, cgroups: Cgroups) -> set[str]:
    """The names of the daemon's cgroups and cache folders."""
    names = {*cgroups.names(), *folder.cache_units()}
    return {name for name in names if daemon_of_unit(name) == folder.id}


def remove_unit(folder: DaemonFolder, cgroups: Cgroups, unit: str) -> None:
    """Kill what runs in one of the daemon's cgroups, and remove that cgroup and its cache."""
    cgroups.remove(unit)
    remove_tree(folder.cache_of(unit))


def end_unfinished_starts(folder: DaemonFolder, cgroups: Cgroups) -> None:
    """Kill the processes that an earlier agent was still starting. Never call it during a start.

    A process is recorded once it answers, and only then gets a pod, so these have no writer. Until
    they go, every call on their sources hangs.
    """
    with suppress(FileNotFoundError, Unreadable):
        record = read_record(folder.record)
        recorded = {run.unit: run.process for run in record.earlier}
        if record.process:
            recorded[record.unit or folder.id] = record.process
        for unit in units_of(folder, cgroups):
            if unit not in recorded or not Process.adopt(recorded[unit]):
                cgroups.kill(unit)


def await_uploads(folder: DaemonFolder, cgroups: Cgroups, sources: Collection[str]) -> bool:
    """Wait a while for the uploads on these sources, and let no more begin. Whether they ended.

    mount-s3 sends an empty file, or one that another process closed, after the close has returned.
    """
    units = units_of(folder, cgroups)
    for unit in units:
        cgroups.resume(unit)
    deadline = time.monotonic() + _LAST_UPLOADS_SECONDS
    for source in sources:
        while _is_served(source, units, cgroups) and may_be_writing(source, seal=True):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


def destroy(
    folder: DaemonFolder,
    cgroups: Cgroups,
    process: Process | None = None,
    on_exit: Callable[[], None] = lambda: None,
    *,
    awaited: bool = False,
) -> None:
    """Remove whatever is left of a daemon that nothing uses. Any step can be repeated.

    Raises EBUSY, and leaves it running, if an upload does not end soon. `awaited` says that the
    caller has seen to that. `on_exit` is called while its log is there.
    """
    sources = [folder.source(generation) for generation in folder.generations()]
    if not awaited and not await_uploads(folder, cgroups, sources):
        raise OSError(errno.EBUSY, "a file may still be being written to it")
    units = units_of(folder, cgroups)
    deadline = time.monotonic() + _LAST_UPLOADS_SECONDS
    alarm = threading.Timer(_LAST_UPLOADS_SECONDS, lambda: list(map(cgroups.kill, units)))
    alarm.start()  # The last unmount itself can wait for the daemon.
    try:
        for source in sources:
            remove_source(source)
        if process:
            process.wait(deadline - time.monotonic())
        while sources and any(map(cgroups.pids, units)) and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        alarm.cancel()
    if time.monotonic() >= deadline:
        log.warning("daemon did not exit after its last unmount, and is killed", daemon=folder.id)
    on_exit()
    for unit in units | {folder.id}:
        remove_unit(folder, cgroups, unit)
    # Unmounting alone would leave the keys in any namespace that has a copy of the mount.
    remove_tree(folder.credentials)
    for path in (folder.log, folder.path):
        mounts.detach(str(path))
    remove_tree(folder.path)


def _is_served(source: str, units: Collection[str], cgroups: Cgroups) -> bool:
    return mounts.mounted_device(source) is not None and any(map(cgroups.pids, units))

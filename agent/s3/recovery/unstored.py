"""Which pods have written a file to a `direct` volume that its bucket does not have.

The notes are empty folders, `unstored/<digest of the path>/<pid>.<pod's UID>`, so they outlast both
the daemon and the agent. The pid is that of the process that is uploading the file, or 0 once the
upload has failed. The UID is empty for a writer in no pod. Writing a file anew removes its notes.

A *witness* is a mount-s3 process that keeps the notes itself: see `backends/unstored.c`. It
leaves the mark `unstored/witness.<its source's name>`. For any other process, the agent notes the
losses that it hears of.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from agent.linux.files import names_in
from agent.linux.mounts import closing
from agent.linux.writes import requests_under_way
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.run import Run
from agent.s3.model import DAEMON_UID


class Outcome(Enum):
    STORED = auto()
    UPLOADING = auto()
    BUSY = auto()
    """An upload may be under way, and nothing tells whose it is."""
    LOST = auto()


class _Note(NamedTuple):
    place: str
    pid: str
    pod_uid: str
    made: float


def outcome_for(daemon: Daemon, pod_uid: str, since: float) -> Outcome:
    """What has become of the files of a pod that has ended. It began at `since`, by the wall clock.

    A writer in no pod, such as a relay, may have acted for any pod that ran at that time.
    """
    live = [run for run in daemon.runs() if not run.process.wait(0)]
    if unwatched := unwitnessed_runs(daemon):
        if any(run not in live or requests_under_way(run.device) for run in unwatched):
            return Outcome.BUSY
        daemon.output.forward()  # It may say that the last upload has failed.
    notes = [
        note
        for note in _notes(daemon)
        if note.pod_uid == pod_uid or (not note.pod_uid and note.made >= since)
    ]
    live_pids = {str(run.process.id.pid) for run in live}
    if any(note.pod_uid and note.pid in live_pids for note in notes):
        return Outcome.UPLOADING
    if any(note.pid not in live_pids for note in notes):
        return Outcome.LOST
    return Outcome.BUSY if notes else Outcome.STORED


def unwitnessed_runs(daemon: Daemon) -> list[Run]:
    """The runs that upload files and keep no notes."""
    uploading = (run for run in daemon.runs() if run.recipe)  # A relay has no recipe.
    return [run for run in uploading if not is_witnessed(daemon, run.source)]


def is_witnessed(daemon: Daemon, source: str) -> bool:
    """Whether the daemon process of this source is a witness, or was one until it ended."""
    return os.path.lexists(daemon.folder.unstored / f"witness.{os.path.basename(source)}")


def pods_with_losses(daemon: Daemon) -> set[str]:
    """Their UIDs. Empty text stands for a writer in no pod."""
    live = {str(run.process.id.pid) for run in daemon.runs() if not run.process.wait(0)}
    return {note.pod_uid for note in _notes(daemon) if note.pid not in live}


def note_lost(daemon: Daemon, pod_uid: str, path: str) -> None:
    """With no `path`, nothing that is stored later can make up for the loss."""
    folder = daemon.folder.unstored
    place = folder / (_digest(path) if path else secrets.token_hex(8))
    with suppress(OSError):  # It has been noted already, or the daemon has been removed.
        folder.mkdir(0o700, exist_ok=True)
        place.mkdir(0o700, exist_ok=True)
        # The daemon can change these folders, so no link of its making is followed.
        with closing(os.open(place, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)) as fd:
            os.fchown(fd, DAEMON_UID, -1)
            os.mkdir(f"0.{pod_uid}", 0o700, dir_fd=fd)


def forget_pod(daemon: Daemon, pod_uid: str) -> None:
    """Remove the notes of a pod that has gone, so that they do not pile up."""
    for place in {note.place for note in _notes(daemon) if note.pod_uid == pod_uid}:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        with suppress(OSError), closing(os.open(place, flags)) as fd:
            for name in os.listdir(fd):
                if name.endswith(f".{pod_uid}"):
                    os.rmdir(name, dir_fd=fd)
            os.rmdir(place)  # This fails if another pod has a note there.


def _notes(daemon: Daemon) -> Iterator[_Note]:
    folder = daemon.folder.unstored
    for place in (f"{folder}/{name}" for name in names_in(folder)):
        with suppress(OSError):  # Its file has just been stored.
            made = os.stat(place).st_mtime  # A note that comes or goes moves this time on.
            for name in os.listdir(place):
                pid, _, pod_uid = name.partition(".")
                yield _Note(place, pid, pod_uid, made)


def _digest(path: str) -> str:
    """FNV-1a, which the witness can work out name by name."""
    value = 0xCBF29CE484222325
    for byte in os.fsencode(f"/{path}"):
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return f"{value:016x}"

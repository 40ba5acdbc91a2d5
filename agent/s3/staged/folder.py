"""The folder in which one volume and identity keep their pending files. It is a stored format.

<kubelet>/csi-node-agent-staged/<driver>/<name>/
    about.json     the volume, with no secret, so that its uploads can go on after a reboot
    pods/<digest>  for each target that has not been let go yet, its pod
    terms/<digest> for each of them, what its PV and its pod ask for
    aliases/<name> an empty file for each name by which `places.py` finds the folder
    keys           a digest of the keys that its Secret last had, if it has one
    work/          the daemon's own, with its journal: see `agent.helpers.stagedfs`

It is outside `plugins/`, which resets of a node and earlier releases remove.
"""

import fcntl
import hashlib
import json
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from agent.base.sockets import short_address
from agent.helpers.stagedfs import CONTROL, DATA, HOLDS, JOURNAL, PENDING_MARK, UPLOADS
from agent.helpers.stagedfs.notices import Notice
from agent.linux.files import names_in, remove_tree
from agent.linux.mounts import closing
from agent.report.events import PodRef
from agent.s3 import stored
from agent.s3.credentials.types import KEYS_FILE, Credentials
from agent.s3.model import DAEMON_UID, AccessMode, VolumeRequest
from agent.s3.staged.unserved import PendingFile, journal_files, plain_files
from agent.s3.volume import Authentication
from agent.s3.volume.parse import KUBELET_PREFIX

_ANSWER_SECONDS = 2.0
_NAMES_SHOWN = 10
_SENDING_TERMS = threading.Lock()
"""So that an earlier list of terms never follows a later one."""


class NoAnswer(Exception):
    """The folder's daemon is down, or does not answer."""


@dataclass(frozen=True)
class Pending:
    """What the bucket does not have yet. A delete counts as a file, and so may an empty folder."""

    files: int = 0
    bytes: int = 0
    open: int = 0
    """How many of them are still open for writing."""
    holding_up: int = 0
    """How many were closed before the time that was asked about."""
    seconds: float = 0
    """The longest that a closed one has waited."""
    unsaved_seconds: float = 0
    """The age of the oldest bytes that the bucket lacks, also in a file that is still open."""
    names: list[str] = field(default_factory=list)
    failure: str = ""
    """Why an upload failed, in the store's own words. They are not redacted yet."""
    refused: float | None = None
    """When a write last found no room, by the monotonic clock."""
    served: bool = True


@dataclass(frozen=True)
class Discarded:
    sizes: dict[str, int]
    pod_uids: list[str]
    """Whose files they are. Empty text stands for any pod."""


@dataclass(frozen=True)
class About:
    request: VolumeRequest
    needs_pod: bool
    """Only a pod's publish brings its keys, its token or its certificates."""


def as_terms(staging: stored.Staging, pod_uid: str) -> dict[str, Any]:
    """The fields of the daemon's `Terms`."""
    return asdict(staging) | {"pod": pod_uid}


def folders_in(root: Path) -> "list[StagingFolder]":
    return [StagingFolder(root / name) for name in names_in(root)]


@dataclass(frozen=True)
class StagingFolder:
    path: Path

    @property
    def work(self) -> Path:
        return self.path / "work"

    def create(self, about: About) -> None:
        """Make the folder, or keep the one that an earlier daemon left."""
        self.path.parent.parent.mkdir(mode=0o700, exist_ok=True)
        for folder in (self.work, self.path / "pods"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.chown(self.work, DAEMON_UID, -1)
        tokens = f"{KUBELET_PREFIX}serviceAccount.tokens"
        context = {name: value for name, value in about.request.context.items() if name != tokens}
        asked = about.request
        request = stored.StagedRequest(
            asked.volume_id,
            asked.name,
            context,
            asked.mount_flags,
            asked.access_mode,
            asked.read_only,
            asked.fs_group,
        )
        volume = stored.StagingDescription(request, about.needs_pod)
        stored.write(self.path / "about.json", volume, durable=True)

    def about(self) -> About | None:
        """None if it cannot be read, which `unreadable` then explains."""
        try:
            volume = stored.read(self.path / "about.json", stored.StagingDescription)
        except (FileNotFoundError, stored.Unreadable):
            return None
        kept = volume.request
        request = VolumeRequest(
            kept.volume_id,
            kept.name,
            kept.context,
            {},
            kept.mount_flags,
            AccessMode(kept.access_mode),
            kept.read_only,
            kept.fs_group,
        )
        return About(request, volume.needs_pod)

    def unreadable(self) -> Iterator[tuple[Path, str]]:
        """Each of the folder's descriptions that cannot be read, and why."""
        about = self.path / "about.json"
        readers: dict[Path, Callable[[Path], object]] = {
            about: partial(stored.read, kind=stored.StagingDescription),
            **dict.fromkeys(self._files_in("pods"), stored.read_pod),
            **dict.fromkeys(self._files_in("terms"), partial(stored.read, kind=stored.TargetTerms)),
        }
        for file, read in readers.items():
            try:
                read(file)
            except stored.Unreadable as error:
                yield file, str(error)
            except FileNotFoundError:
                if file == about and not self.is_empty():
                    yield file, "it is missing"
        try:
            with suppress(OSError), self._locked():  # A daemon that has it can read it.
                journal_files(self.work)
        except sqlite3.Error as error:
            yield self.work / JOURNAL, str(error)

    def add_target(self, path: str, pod: PodRef | None) -> None:
        stored.write(self._file_of(path), pod, durable=True)

    def set_terms(self, path: str, terms: stored.TargetTerms, aliases: Collection[str]) -> None:
        """Tell the daemon, and any later one, on what terms a target has the volume."""
        for folder in (self.path / "terms", self.path / "aliases"):
            folder.mkdir(mode=0o700, exist_ok=True)
        for alias in aliases:
            (self.path / "aliases" / alias).touch()
        stored.write(self._file_of(path, "terms"), terms, durable=True)
        self._send_terms()

    def has_alias(self, alias: str) -> bool:
        return (self.path / "aliases" / alias).exists()

    def note_keys(self, credentials: Credentials) -> None:
        if credentials.owner == Authentication.SECRET and not self.has_keys(credentials):
            stored.write(self.path / "keys", self._digest_of(credentials), durable=True)

    def has_keys(self, credentials: Credentials) -> bool:
        with suppress(FileNotFoundError, stored.Unreadable):
            return stored.read(self.path / "keys", str) == self._digest_of(credentials)
        return False

    def _digest_of(self, credentials: Credentials) -> str:
        text = self.path.name + credentials.files[KEYS_FILE]
        return hashlib.sha256(text.encode()).hexdigest()

    def target_terms(self) -> list[stored.TargetTerms]:
        found = []
        for file in self._files_in("terms"):
            with suppress(FileNotFoundError, stored.Unreadable):  # `unreadable` tells.
                found.append(stored.read(file, stored.TargetTerms))
        return found

    def terms(self) -> list[dict[str, Any]]:
        return [as_terms(each.staging, each.pod_uid) for each in self.target_terms()]

    def _send_terms(self) -> None:
        """A daemon that is down gets them at its start. With no pod left, it keeps the last."""
        with _SENDING_TERMS, suppress(NoAnswer):
            if terms := self.terms():
                self._ask("terms", terms=terms)

    def has_target(self, path: str) -> bool:
        return self._file_of(path).exists()

    def remove_target(self, path: str) -> None:
        for folder in ("terms", "pods"):
            self._file_of(path, folder).unlink(missing_ok=True)
        self._send_terms()

    def pods(self) -> list[PodRef | None]:
        """One for each target. None stands for a pod whose name is not known."""
        pods: list[PodRef | None] = []
        for file in self._files_in("pods"):
            try:
                pods.append(stored.read_pod(file))
            except stored.Unreadable:
                pods.append(None)
            except FileNotFoundError:  # It has just been let go.
                continue
        return pods

    def _files_in(self, name: str) -> list[Path]:
        folder = self.path / name  # It can go at any moment, which `glob` does not allow for.
        return [folder / name for name in names_in(folder) if not name.startswith(".")]

    def _file_of(self, path: str, folder: str = "pods") -> Path:
        return self.path / folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]

    def set_writers(self, pod_uids: Collection[str]) -> None:
        """Tell the daemon which pods may write. Each counts as held while `lock_for` lasts."""
        with self._holds() as holds:
            for uid in set(os.listdir(holds)) - set(pod_uids):
                os.unlink(uid, dir_fd=holds)
            for uid in pod_uids:
                os.close(_open_hold(holds, uid))

    @contextmanager
    def lock_for(self, pod_uid: str) -> Iterator[int]:
        """A descriptor for the holder to keep. Raises BlockingIOError while the daemon tests it."""
        with self._holds() as holds, closing(_open_hold(holds, pod_uid)) as fd:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield fd

    @contextmanager
    def _holds(self) -> Iterator[int]:
        with suppress(FileExistsError):
            os.mkdir(self.work / HOLDS)
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW  # The daemon can change `work`.
        with closing(os.open(self.work / HOLDS, flags)) as fd:
            os.fchmod(fd, 0o755)
            yield fd

    def is_empty(self) -> bool:
        with suppress(FileNotFoundError), os.scandir(self.work / UPLOADS) as found:
            return next(found, None) is None
        return True

    def pending(self, before: float = 0, pod_uid: str = "") -> Pending:
        """What waits, by the daemon's word. With no answer, all that is on the disk does."""
        with suppress(NoAnswer, TypeError):
            return Pending(**self._ask("describe", before, pod=pod_uid))
        files = self._unserved_files()
        oldest = min((each.since for each in files.values()), default=time.time())
        count = len(files) or int(not self.is_empty())
        return Pending(
            files=count,
            bytes=sum(each.size for each in files.values()),
            holding_up=count,
            seconds=max(0, time.time() - oldest),
            names=sorted(files)[:_NAMES_SHOWN],
            served=False,
        )

    def _unserved_files(self) -> dict[str, PendingFile]:
        """While a daemon has the journal and is silent, only its mark is known."""
        files = plain_files(self.work)
        with suppress(OSError, sqlite3.Error), self._locked():
            return files | journal_files(self.work)
        with suppress(FileNotFoundError):
            return files or {
                "(unknown)": PendingFile(0, os.lstat(self.work / PENDING_MARK).st_mtime)
            }
        return files

    def take_notices(self) -> list[Notice]:
        """What the daemon has to tell its pods. Each is given out once."""
        with suppress(NoAnswer):
            if isinstance(notices := self._ask("notices"), list):
                return notices
        return []

    def ask_to_stop(self) -> None:
        """Have the daemon exit, unless a file is open for writing."""
        with suppress(NoAnswer):
            self._ask("stop")

    def discard(self, *, really: bool = True) -> Discarded:
        """Give up what is pending, or only say what that would be. Raises NoAnswer.

        A daemon first gives up only what the store refuses, if there is such a thing.
        """
        with suppress(BlockingIOError), self._locked():
            files = plain_files(self.work)
            with suppress(sqlite3.Error):
                files |= journal_files(self.work)
            # The mark goes last, and the log first, so that a crash leaves no part of a journal.
            for name in (f"{JOURNAL}-wal", JOURNAL, DATA, UPLOADS) if really else ():
                remove_tree(self.work / name)
            return Discarded(_sizes(files), [""])
        answer = self._ask("discard" if really else "files", patience=60)
        if isinstance(answer, dict) and "pods" in answer:
            return Discarded(answer["files"], answer["pods"])
        # It is a daemon from before the journal.
        return Discarded(dict(answer) if really else _sizes(plain_files(self.work)), [""])

    def remove_if_empty(self) -> None:
        """The caller makes sure that no daemon is about to start on it."""
        with suppress(OSError), self._locked():
            if self.is_empty():
                remove_tree(self.path)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep daemons out. Raises BlockingIOError while one has the folder."""
        self.work.mkdir(mode=0o700, exist_ok=True)
        with closing(os.open(self.work, os.O_RDONLY)) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def _ask(
        self, command: str, before: float = 0, patience: float = _ANSWER_SECONDS, **more: object
    ) -> Any:
        try:
            with short_address(self.work / CONTROL) as address, socket.socket(socket.AF_UNIX) as to:
                to.settimeout(patience)
                to.connect(address)
                to.sendall(json.dumps({"command": command, "before": before} | more).encode())
                with to.makefile("rb") as answer:
                    return json.load(answer)
        except (OSError, ValueError) as error:
            raise NoAnswer(f"its daemon does not answer ({error})") from error


def _open_hold(holds: int, pod_uid: str) -> int:
    flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    fd = os.open(pod_uid, flags, dir_fd=holds)
    os.fchmod(fd, 0o444)
    return fd


def _sizes(files: dict[str, PendingFile]) -> dict[str, int]:
    return {key: each.size for key, each in files.items() if not key.endswith("/")}

"""The folder in which one volume and identity keep their pending files. It is a stored format.

<kubelet>/csi-node-agent-staged/<driver>/<name>/
    about.json     the volume, with no secret, so that its uploads can go on after a reboot
    pods/<digest>  for each target that has not been let go yet, its pod
    work/          the daemon's own: `files/` has each pending file, whole and under its own path

It is outside `plugins/`, which resets of a node and earlier releases remove.
"""

import fcntl
import hashlib
import json
import os
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent.base.sockets import short_address
from agent.helpers.stagedfs import CONTROL, HOLDS, UPLOADS
from agent.linux.files import names_in, remove_tree
from agent.linux.mounts import closing
from agent.report.events import PodRef
from agent.s3 import stored
from agent.s3.model import DAEMON_UID, AccessMode, VolumeRequest
from agent.s3.volume.parse import KUBELET_PREFIX

_ANSWER_SECONDS = 2.0
_NAMES_SHOWN = 10


class NoAnswer(Exception):
    """The folder's daemon is down, or does not answer."""


@dataclass(frozen=True)
class Pending:
    """What the bucket does not have yet. An empty folder counts as a file."""

    files: int = 0
    bytes: int = 0
    open: int = 0
    """How many of them are still open for writing."""
    holding_up: int = 0
    """How many were closed before the time that was asked about."""
    seconds: float = 0
    """The longest that a closed one has waited."""
    names: list[str] = field(default_factory=list)
    failure: str = ""
    """Why an upload failed, in the store's own words. They are not redacted yet."""
    refused: float | None = None
    """When a write last found no room, by the monotonic clock."""
    served: bool = True


@dataclass(frozen=True)
class About:
    request: VolumeRequest
    needs_pod: bool
    """Only a pod's publish brings its keys, its token or its certificates."""


def folder_name(volume_key: str, owner: str) -> str:
    """It stays the same when keys, tokens or the agent's release change."""
    return hashlib.sha256(f"{volume_key}:{owner}".encode()).hexdigest()[:32]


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
        volume = stored.StagedVolume(request, about.needs_pod)
        stored.write(self.path / "about.json", volume, durable=True)

    def about(self) -> About | None:
        """None if it cannot be read, which `unreadable` then explains."""
        try:
            volume = stored.read(self.path / "about.json", stored.StagedVolume)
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
        for file in (about, *self._pod_files()):
            try:
                stored.read(file, stored.StagedVolume) if file == about else stored.read_pod(file)
            except stored.Unreadable as error:
                yield file, str(error)
            except FileNotFoundError:
                if file == about and not self.is_empty():
                    yield file, "it is missing"

    def add_target(self, path: str, pod: PodRef | None) -> None:
        stored.write(self._file_of(path), pod, durable=True)

    def has_target(self, path: str) -> bool:
        return self._file_of(path).exists()

    def remove_target(self, path: str) -> None:
        self._file_of(path).unlink(missing_ok=True)

    def pods(self) -> list[PodRef | None]:
        """One for each target. None stands for a pod whose name is not known."""
        pods: list[PodRef | None] = []
        for file in self._pod_files():
            try:
                pods.append(stored.read_pod(file))
            except stored.Unreadable:
                pods.append(None)
            except FileNotFoundError:  # It has just been let go.
                continue
        return pods

    def _pod_files(self) -> list[Path]:
        folder = self.path / "pods"  # It can go at any moment, which `glob` does not allow for.
        return [folder / name for name in names_in(folder) if not name.startswith(".")]

    def _file_of(self, path: str) -> Path:
        return self.path / "pods" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]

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
        files = self.files()
        oldest = min((about.st_ctime for about in files.values()), default=time.time())
        return Pending(
            files=len(files),
            bytes=sum(about.st_size for name, about in files.items() if not name.endswith("/")),
            holding_up=len(files),
            seconds=max(0, time.time() - oldest),
            names=sorted(files)[:_NAMES_SHOWN],
            served=False,
        )

    def files(self) -> dict[str, os.stat_result]:
        """What is on the disk, by path. An empty folder's ends in a slash."""
        top, found = self.work / UPLOADS, {}
        with suppress(FileNotFoundError):
            for path, folders, files, fd in os.fwalk(top):
                below = path.removeprefix(str(top))[1:]
                if below and not folders and not files:
                    found[f"{below}/"] = os.fstat(fd)
                for name in files:
                    with suppress(FileNotFoundError):
                        about = os.stat(name, dir_fd=fd, follow_symlinks=False)
                        found[os.path.join(below, name)] = about
        return found

    def ask_to_stop(self) -> None:
        """Have the daemon exit, unless a file is open for writing."""
        with suppress(NoAnswer):
            self._ask("stop")

    def discard(self) -> dict[str, int]:
        """Delete what is pending, and return those files' sizes. Raises NoAnswer."""
        with suppress(BlockingIOError), self._locked():
            lost = {name: about.st_size for name, about in self.files().items() if name[-1] != "/"}
            remove_tree(self.work / UPLOADS)
            return lost
        return dict(self._ask("discard", patience=60))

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
        self, command: str, before: float = 0, patience: float = _ANSWER_SECONDS, **more: str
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

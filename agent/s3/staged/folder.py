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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agent.base.sockets import short_address
from agent.helpers.stagedfs import CONTROL, UPLOADS
from agent.linux.files import names_in, remove_tree, write_atomic
from agent.linux.mounts import closing
from agent.report.events import PodRef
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
        request = replace(about.request, context=context, secrets={})
        document = {"request": vars(request), "needsPod": about.needs_pod}
        write_atomic(self.path / "about.json", json.dumps(document).encode(), durable=True)

    def about(self) -> About | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            document = json.loads((self.path / "about.json").read_bytes())
            stored = VolumeRequest(**document["request"])
            flags, mode = tuple(stored.mount_flags), AccessMode(stored.access_mode)
            return About(replace(stored, mount_flags=flags, access_mode=mode), document["needsPod"])
        return None

    def add_target(self, path: str, pod: PodRef | None) -> None:
        write_atomic(self._file_of(path), json.dumps(pod and vars(pod)).encode(), durable=True)

    def has_target(self, path: str) -> bool:
        return self._file_of(path).exists()

    def remove_target(self, path: str) -> None:
        self._file_of(path).unlink(missing_ok=True)

    def pods(self) -> list[PodRef | None]:
        """One for each target. None stands for a pod that kubelet did not name."""
        pods: list[PodRef | None] = []
        folder = self.path / "pods"  # It can go at any moment, which `glob` does not allow for.
        for file in (folder / name for name in names_in(folder) if not name.startswith(".")):
            with suppress(OSError, ValueError, TypeError):
                pods.append((pod := json.loads(file.read_bytes())) and PodRef(**pod))
        return pods

    def _file_of(self, path: str) -> Path:
        return self.path / "pods" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]

    def is_empty(self) -> bool:
        with suppress(FileNotFoundError), os.scandir(self.work / UPLOADS) as found:
            return next(found, None) is None
        return True

    def pending(self, before: float = 0) -> Pending:
        """What waits, by the daemon's word. With no answer, all that is on the disk does."""
        with suppress(NoAnswer, TypeError):
            return Pending(**self._ask("describe", before))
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

    def _ask(self, command: str, before: float = 0, patience: float = _ANSWER_SECONDS) -> Any:
        try:
            with short_address(self.work / CONTROL) as address, socket.socket(socket.AF_UNIX) as to:
                to.settimeout(patience)
                to.connect(address)
                to.sendall(json.dumps({"command": command, "before": before}).encode())
                with to.makefile("rb") as answer:
                    return json.load(answer)
        except (OSError, ValueError) as error:
            raise NoAnswer(f"its daemon does not answer ({error})") from error

"""What every backend answers, and the parts that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from agent.base.units import MIB
from agent.s3.capacity.buffers import BudgetState
from agent.s3.model import FUSE_FD, Command, Reporting, Resources
from agent.s3.stored import Buffers
from agent.s3.volume import Volume
from agent.s3.volume.attributes import CACHE_FILL
from agent.s3.volume.types import Option

MOUNT_POINT = f"/dev/fd/{FUSE_FD}"

_LONGEST_REASON = 600
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Backend(ABC):
    program: str
    source_name: str
    """What the mount table shows as the source of its mounts."""
    help_arguments: tuple[str, ...] = ()
    """How to get the `help_text` that `command` wants. Empty if it wants none."""

    def version(self, version_output: str) -> str:
        match = re.search(r"\d+\.\d+[\w.+-]*", version_output)
        return match[0] if match else "unknown"

    @abstractmethod
    def command(
        self,
        volume: Volume,
        *,
        identity_environment: Mapping[str, str],
        memory_limit: int,
        help_text: str,
    ) -> Command:
        """The command that serves the volume.

        Raises VolumeError if this backend cannot do what the volume asks.
        """

    def buffers(
        self, asked: Volume, given: Resources, budget_state: BudgetState, help_text: str
    ) -> Buffers | None:
        """The sizes for a new daemon, or None if this backend's buffers are small and fixed."""
        return None

    def sized(self, command: Command, buffers: Buffers) -> Command:
        """The command with these sizes in place of any that it had."""
        return command

    def reporting(self, command: Command, version: str, to: Reporting) -> Command:
        """The command with its metrics sent to the agent, if that version can send them."""
        return command

    def failure_reason(self, output: str) -> str:
        """The daemon's own reason on one line. Redact the output first: this may cut a word."""
        lines = [line.strip() for line in _COLOUR.sub("", output).splitlines() if line.strip()]
        reason = " ".join(self._reason(lines).split()) if lines else ""
        if len(reason) > _LONGEST_REASON:  # The root cause comes last.
            return f"{reason[: _LONGEST_REASON // 3]} ... {reason[-_LONGEST_REASON // 2 :]}"
        return reason

    @abstractmethod
    def _reason(self, lines: list[str]) -> str: ...


def as_flags(options: Iterable[Option]) -> list[str]:
    """Options as `--name=value`. In one argument, a value can never be read as a flag."""
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options]


def cache_mib(volume: Volume) -> int:
    """How much the daemon may cache."""
    most = int((volume.resources.cache_bytes or 0) * CACHE_FILL) // MIB
    return min(most, int(volume.value("max-cache-size") or most))


def modes_of(volume: Volume) -> tuple[int, int]:
    """The mode of folders, and that of files.

    mount-s3 itself turns other users away without allow-other. Here the modes have to.
    """
    mask = 0o777 if volume.has("allow-other") else 0o700
    folders, files = volume.value("dir-mode") or "755", volume.value("file-mode") or "644"
    return int(folders, 8) & mask, int(files, 8) & mask

"""The programs that can serve a mount. Each is only a way from a volume to a command."""

from collections.abc import Mapping

from agent.s3.backends.base import Backend
from agent.s3.backends.mountpoint import Mountpoint
from agent.s3.backends.rclone import Rclone
from agent.s3.backends.staged import Staged

STAGED = "staged"
"""The backend of every staged volume, whichever the agent has for the others."""

BACKENDS: Mapping[str, Backend] = {"mountpoint": Mountpoint(), "rclone": Rclone(), STAGED: Staged()}

__all__ = ["BACKENDS", "STAGED", "Backend"]

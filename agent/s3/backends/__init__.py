"""The programs that can serve a mount. Each is only a way from a volume to a command."""

from collections.abc import Mapping

from agent.s3.backends.base import Backend
from agent.s3.backends.mountpoint import Mountpoint
from agent.s3.backends.rclone import Rclone

BACKENDS: Mapping[str, Backend] = {"mountpoint": Mountpoint(), "rclone": Rclone()}

__all__ = ["BACKENDS", "Backend"]

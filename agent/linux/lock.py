"""One agent acts on a node at a time."""

import fcntl
import os
from pathlib import Path


class NodeLock:
    """A lock on the kubelet folder itself: it leaves no file, and a crash frees it."""

    def __init__(self, kubelet_dir: Path) -> None:
        self._fd = os.open(kubelet_dir, os.O_RDONLY | os.O_DIRECTORY)

    def acquire(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)

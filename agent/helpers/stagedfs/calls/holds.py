"""Whether a writer's pod is held, so that its `close` may return before its upload has ended.

The agent keeps a file in `HOLDS` for each pod that may write. The holder has a lock on that file
for as long as the pod cannot end without the agent's word, so the lock goes if the holder dies.
"""

import fcntl
import os
from contextlib import suppress

from agent.helpers.stagedfs import HOLDS
from agent.helpers.stagedfs.waiting import now
from agent.linux.mounts import closing
from agent.linux.proc import pods_of

_HELD_SECONDS = 0.02


class HeldPods:
    def __init__(self) -> None:
        self._node = pods_of("1")
        self._held: tuple[str | None, float] = None, 0
        """The pod that was last found to be held, and until when that is taken for granted."""

    def pod_of(self, thread: int) -> str:
        """The UID of a caller's pod, or empty text if it is in none.

        Ask at `open`. A process that closes its files by exiting no longer shows its cgroup.
        """
        try:
            uids = pods_of(str(thread)) - self._node
        except OSError:
            return ""
        return max(uids, key=lambda uid: os.path.exists(f"{HOLDS}/{uid}"), default="")

    def is_held(self, pod: str) -> bool:
        """A caller in no pod may act for any of them, so it counts as held only if all are."""
        if self._held[0] == pod and now() < self._held[1]:
            return True
        try:
            is_held = all(map(self._is_locked, [pod] if pod else os.listdir(HOLDS)))
        except FileNotFoundError:
            is_held = False
        self._held = pod if is_held else None, now() + _HELD_SECONDS
        return is_held

    def _is_locked(self, pod: str) -> bool:
        with (
            closing(os.open(f"{HOLDS}/{pod}", os.O_RDONLY)) as fd,
            suppress(BlockingIOError),
        ):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        return True

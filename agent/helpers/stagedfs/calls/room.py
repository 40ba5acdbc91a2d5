"""Whether a writer may go on now: the disk must have room, and the store must keep up."""

import errno

from agent.helpers.stagedfs.local.changes import ChangeQueue
from agent.helpers.stagedfs.local.disk import Disk
from agent.helpers.stagedfs.upload.pace import Pace
from agent.helpers.stagedfs.upload.uploads import Uploads
from agent.helpers.stagedfs.waiting import Wait, failure, now

MOST_CHANGES = 200_000

_LOOK_AGAIN = 0.2


class Room:
    def __init__(self, disk: Disk, queue: ChangeQueue, uploads: Uploads, pace: Pace) -> None:
        self._disk, self._queue, self._uploads, self._pace = disk, queue, uploads, pace
        self.refused: float | None = None
        """When a write last found none."""

    def require(self, size: int, unsent: int = 0) -> None:
        """Raises Wait while uploads are making room for `size` bytes, and ENOSPC if none can.

        In an outage nothing is gained by slowing writers, so they go on while there is room.
        """
        queue = self._queue
        has_room = len(queue) < MOST_CHANGES and self._disk.make_room(size)
        if has_room and not self._pace.is_behind(unsent):
            return
        queue.hurry()
        queue.news.fire()  # The journal's next sync frees the obsolete files.
        will_get_better = queue.active or self._disk.obsolete or (has_room and unsent)
        if will_get_better and not self._uploads.trouble():
            raise Wait(queue.progress.next(), _LOOK_AGAIN)
        if not has_room:
            raise self.refusal()

    def refusal(self) -> OSError:
        self.refused = now()
        return failure(errno.ENOSPC)

"""Carries out the queue: starts what `schedule.py` allows, and takes in how each change ended.

Nothing is sent before the journal durably says so, and says that all earlier work has ended. So
after any crash the next daemon repeats only requests that were really under way.
"""

import asyncio
import os
from typing import NoReturn

from agent.helpers.stagedfs.local.changes import DOUBT_SECONDS, Change, ChangeQueue, Stage
from agent.helpers.stagedfs.local.content import Content, Standing
from agent.helpers.stagedfs.notices import Notices
from agent.helpers.stagedfs.store.bucket import SILENT_AFTER, Stored, StoreError, Trouble
from agent.helpers.stagedfs.upload.conflicts import Conflicts
from agent.helpers.stagedfs.upload.parts import Line
from agent.helpers.stagedfs.upload.schedule import next_turn
from agent.helpers.stagedfs.upload.transfer import Conflict, Transfer, Vanished
from agent.helpers.stagedfs.view.listings import Listings, split_key
from agent.helpers.stagedfs.view.tree import Tree
from agent.helpers.stagedfs.waiting import now, start

_TICK = 0.25
_BETWEEN_TURNS = 0.015
"""So that a busy queue shares each sync of the journal among many changes."""
_LONGEST_PAUSE = 10.0
_REFUSALS_EVERY, _REFUSALS_IF_AWAITED = 5.0, 1.0
_REFUSALS_A_SECOND = 50
_STILL_MEANT = 10.0
"""A delete that has waited longer first looks whether another writer has replaced the object."""
_LOOKS_AT_ONCE, _WORTH_A_LISTING = 64, 20


class Uploads:
    def __init__(
        self,
        line: Line,
        queue: ChangeQueue,
        tree: Tree,
        listings: Listings,
        conflicts: Conflicts,
        notices: Notices,
    ) -> None:
        self._line, self._queue, self._tree, self._listings = line, queue, tree, listings
        self._conflicts, self._notices = conflicts, notices
        self._refusals_tried_at = 0.0
        self._disk_failure = ""

    def trouble(self) -> str:
        """Why the queue does not move, or empty text if it does. Refusals do not count."""
        first = next(iter(self._queue.active.values()), None)
        if self._line.bucket.quiet_seconds() > SILENT_AFTER:
            return "the store does not answer"
        return self._disk_failure or (first.failure if first and first.tries else "")

    async def run(self) -> NoReturn:
        queue = self._queue
        for upload in self._line.journal.unfinished_uploads():
            start(self._line.abort(upload))
        while True:
            news, began = queue.news.next(), now()
            try:
                await self._take_turn()
                self._disk_failure = ""
            except OSError as error:
                self._disk_failure = error.strerror or str(error)
            is_idle = not (queue or queue.doubts or self._disk_failure)
            await asyncio.wait([news], timeout=None if is_idle else _TICK)
            if (rest := began + _BETWEEN_TURNS - now()) > 0:
                await asyncio.sleep(rest)

    async def _take_turn(self) -> None:
        queue, journal = self._queue, self._line.journal
        queue.doubts = {key: doubt for key, doubt in queue.doubts.items() if doubt[1] > now()}
        pause = _REFUSALS_IF_AWAITED if queue.active else _REFUSALS_EVERY
        if (
            queue.aside
            and now() > self._refusals_tried_at + pause + len(queue) / _REFUSALS_A_SECOND
        ):
            self._refusals_tried_at = now()
            queue.bring_back()
        turn = next_turn(queue, now(), self._refusals_tried_at)
        for change in turn.held_back:
            queue.set_aside(change)
        repeats = {change for change in (*turn.uploads, *turn.deletes) if change.was_sent}
        for change in (*turn.uploads, *turn.deletes):
            change.stage, change.was_sent = Stage.SENDING, True
            queue.unrecorded[change.number] = change
        try:
            await journal.reach(journal.write())
        except OSError:
            for change in (*turn.uploads, *turn.deletes):
                if change.stage is Stage.SENDING:
                    change.stage, change.was_sent = Stage.WAITING, change in repeats
            raise
        work = [self._upload(change, change in repeats) for change in turn.uploads]
        for each in work + ([self._delete(turn.deletes, repeats)] if turn.deletes else []):
            start(each).add_done_callback(lambda _: queue.news.fire())

    async def _upload(self, change: Change, is_repeat: bool) -> None:
        if change.stage is Stage.GONE:
            return
        assert change.content
        key, transfer = change.key, Transfer(self._line, self._queue, self._tree, change, is_repeat)
        try:
            with self._line.pace.uploading():
                version = await transfer.run()
        except Conflict as conflict:
            if self._wait_again(change, was_sent=False):
                self._conflicts.resolve(conflict.key, change)
        except Vanished:
            self._give_up(change, change.content)
        except OSError as error:
            self._fail(change, error, is_repeat, in_doubt=transfer.is_in_doubt)
        else:
            if change.key == key:
                self._finish_upload(change, change.content, version)
            else:  # A conflict has given it another key meanwhile.
                self._wait_again(change, was_sent=False)

    def _finish_upload(self, change: Change, content: Content, version: Stored) -> None:
        queue = self._queue
        self._listings.note(change.key, version)
        if node := self._tree.at(change.key):
            node.is_stored = True
        if change.stage is Stage.GONE:
            return
        for later in queue.of(change.key)[1:]:
            later.etag = version.etag
            queue.unrecorded[later.number] = later
        self._line.pace.note_taken(0, 1)
        self._line.disk.note_stored(content, change.number, version)
        queue.remove(change)

    def _give_up(self, change: Change, content: Content) -> None:
        if change.stage is Stage.GONE:
            return
        self._queue.remove(change)
        self._listings.expire(split_key(change.key)[0])
        if (node := self._tree.showing(content)) and not content.is_pending and not node.is_folder:
            self._tree.overtake(node)
        text = "was deleted by another writer before this node had moved or changed it"
        self._notices.add("WriteConflict", change.key, text, change.pods)

    async def _delete(self, changes: list[Change], repeats: set[Change]) -> None:
        failed: dict[str, StoreError] = {}
        was_asked = False
        try:
            unsure = await self._not_listed_as_meant(list(filter(_may_be_outdated, changes)))
            for first in range(0, len(unsure), _LOOKS_AT_ONCE):
                await asyncio.gather(*map(self._spare_if_replaced, unsure[first:][:_LOOKS_AT_ONCE]))
            changes = [change for change in changes if change.stage is Stage.SENDING]
            was_asked = True
            failed |= await self._line.bucket.delete([change.key for change in changes])
        except StoreError as error:
            failed = dict.fromkeys((change.key for change in changes), error)
        for change in changes:
            if failure := failed.get(change.key):
                in_doubt = was_asked and failure.trouble is Trouble.UNKNOWN
                self._fail(change, failure, change in repeats, in_doubt=in_doubt)
                continue
            self._listings.note(change.key, None)
            if node := self._tree.at(change.key):
                node.is_stored = False
            if change.stage is not Stage.GONE:
                self._queue.remove(change)

    async def _not_listed_as_meant(self, deletes: list[Change]) -> list[Change]:
        """For many keys in one folder, a listing is cheaper than a look at each."""
        if len(deletes) < _WORTH_A_LISTING:
            return deletes
        folder = os.path.commonpath([delete.key for delete in deletes])
        page = await self._line.bucket.list(folder and f"{folder}/", recursive=True)
        etags = {version.key: version.etag for version in page.objects}
        return [delete for delete in deletes if etags.get(delete.key) != delete.etag]

    async def _spare_if_replaced(self, delete: Change) -> None:
        try:
            found = await self._line.bucket.head(delete.key)
        except StoreError as error:
            if error.trouble is not Trouble.REFUSED:
                raise
            return
        if found and found.etag != delete.etag and delete.stage is Stage.SENDING:
            self._listings.note(delete.key, found)
            self._queue.remove(delete)
            text = "was written by another writer after this node had removed it, so it stays"
            self._notices.add("WriteConflict", delete.key, text, delete.pods)

    def _wait_again(self, change: Change, *, was_sent: bool) -> bool:
        """False if the change has been discarded meanwhile."""
        if change.stage is not Stage.SENDING:
            return False
        change.stage, change.was_sent = Stage.WAITING, was_sent
        self._queue.unrecorded[change.number] = change
        return True

    def _fail(self, change: Change, error: OSError, is_repeat: bool, *, in_doubt: bool) -> None:
        queue = self._queue
        if in_doubt:
            queue.doubts[change.key] = change.token, now() + DOUBT_SECONDS
        if not self._wait_again(change, was_sent=is_repeat or in_doubt):
            return
        change.failure = error.strerror or str(error)
        is_lasting = (Trouble.REFUSED, Trouble.UNSUPPORTED)
        if self._is_needless_marker(change):
            queue.remove(change)
        elif isinstance(error, StoreError) and error.trouble in is_lasting:
            if not queue.aside and not change.is_refused:
                self._refusals_tried_at = now()
            queue.set_aside(change)
        else:
            change.tries += 1
            change.retry_at = now() + min(0.1 * 2 ** min(change.tries, 10), _LONGEST_PAUSE)
            queue.progress.fire()

    def _is_needless_marker(self, change: Change) -> bool:
        """MinIO takes a long name for a folder of files, but not for that folder's marker."""
        if "InvalidObjectName" not in change.failure or not change.key.endswith("/"):
            return False
        folder = self._tree.at(change.key)
        return not folder or bool(folder.children)

    def discard(self, changes: list[Change], contents: set[Content]) -> None:
        """Give changes up. Their files are again what the bucket has, and calls on them fail."""
        self._queue.discards += 1
        for change in changes:
            self._queue.remove(change)
        for content in contents:
            node = self._tree.showing(content)
            if not node or not node.is_folder:
                content.standing = Standing.DISCARDED
                self._line.disk.discard(content)
                if node:
                    self._tree.detach(node)
        self._listings.expire()


def _may_be_outdated(delete: Change) -> bool:
    """Whether it could take another writer's file, which the program never saw."""
    is_late = delete.follows or now() > delete.since + _STILL_MEANT
    return bool(is_late and delete.etag) and not delete.key.endswith("/")

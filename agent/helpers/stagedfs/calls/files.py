"""Open files: reading, writing, and when what was written becomes a version.

A version is complete when the program syncs the file or closes it. The kernel also tells of the
`close` of a mere copy of the descriptor, as in a shell's `>` or in a child process. That completes
nothing, or the bucket would get half a file.
"""

import asyncio
import errno
import itertools
import os
import time
from dataclasses import dataclass

from agent.helpers.fuse.access import was_killed
from agent.helpers.stagedfs.calls.callers import Caller
from agent.helpers.stagedfs.calls.handles import Handle, Writers
from agent.helpers.stagedfs.calls.recorder import Recorder, database_of
from agent.helpers.stagedfs.calls.room import Room
from agent.helpers.stagedfs.local.changes import Change
from agent.helpers.stagedfs.local.content import DRAFT, Content, Edit, Layer, Standing
from agent.helpers.stagedfs.local.disk import BLOCK, Disk, cost_of
from agent.helpers.stagedfs.local.journal import unsynced_files
from agent.helpers.stagedfs.store.metadata import headers_for
from agent.helpers.stagedfs.upload.parts import PART, Line, PartedUpload, part_size_for
from agent.helpers.stagedfs.view.downloads import Downloads
from agent.helpers.stagedfs.view.tree import Node, Tree
from agent.helpers.stagedfs.waiting import Wait, call_began, failure, in_a_thread, now, stale
from agent.helpers.writer_notes import CARRIED

_LOG_SECONDS = 30.0
"""What has only been appended is a version after this long, even if it is never synced."""


@dataclass(slots=True)
class Unsaved:
    """What is known of a draft, besides its bytes."""

    since: float
    pod: str
    early: PartedUpload | None = None
    early_change: Change | None = None
    """The change that `early` has the headers of."""


class Files:
    def __init__(
        self,
        tree: Tree,
        disk: Disk,
        downloads: Downloads,
        room: Room,
        recorder: Recorder,
        writers: Writers,
        line: Line,
    ) -> None:
        self._tree, self._disk, self._downloads = tree, disk, downloads
        self._room, self._recorder, self._line = room, recorder, line
        self._writers, self._writable = writers, writers.handles
        self.handle_numbers = itertools.count(1)
        self.unsaved: dict[Content, Unsaved] = {}

    def has_writers(self) -> bool:
        return bool(self._writable)

    def open(self, node: Node, flags: int, caller: Caller, *, is_new: bool = False) -> Handle:
        """A new file's room has been checked, so opening it cannot fail."""
        content = node.content
        if content.standing is not Standing.LIVE or content.node != node.number:
            raise stale()
        handle = Handle(content, node.number, next(self.handle_numbers), flags)
        handle.writes = is_new or bool(flags & (os.O_ACCMODE | os.O_TRUNC))
        if handle.writes:
            handle.appends = bool(flags & os.O_APPEND) and not database_of(node)
            handle.pod, handle.opener = caller.pod, caller.process
            handle.is_relays = caller.is_relay
            is_carried = bool(flags & CARRIED) and caller.is_relay and not caller.pod
            handle.may_write = is_new or is_carried or caller.terms.allow_overwrite
        if is_new:
            is_exclusive = flags & os.O_EXCL or not caller.terms.allow_overwrite
            usual = Edit.REPLACE if flags & os.O_TRUNC else Edit.APPEND
            self._disk.truncate(content, Edit.PATCH if is_exclusive else usual, 0)
            handle.has_emptied = True
            self._note_change(handle)
        elif flags & os.O_TRUNC:
            self.truncate(handle, 0)
        content.handles += 1
        content.appenders += handle.appends
        if handle.writes:
            self._writers.add(handle)
        return handle

    def read(self, handle: Handle, offset: int, size: int) -> bytes | bytearray:
        content = handle.content
        if content.node != handle.node or content.standing not in (
            Standing.LIVE,
            Standing.OVERTAKEN,
        ):
            raise stale()
        return self._downloads.read(content, handle.streams, offset, size)

    def write(
        self, handle: Handle, offset: int, data: bytes | memoryview, thread: int, *, paged: bool
    ) -> None:
        """The kernel sends a mapping's pages, which are `paged`, through any writable handle."""
        content, appends = handle.content, handle.appends and not paged
        self._require_changeable(handle, appends=appends)
        offset = content.size if appends else offset
        draft, unsaved = content.draft, self.unsaved.get(content)
        more = draft.ranges.lacking(offset, offset + len(data)) if draft else len(data) + BLOCK
        early = unsaved and unsaved.early
        if more:
            self._room.require(cost_of(more), early.unsent if early else 0)
        if not appends:
            self._require_base(content, content.size)
        if early:
            early.note_overwritten(offset, offset + len(data))
        try:
            self._disk.write(content, Edit.APPEND if appends else Edit.PATCH, offset, data)
        finally:
            self._note_change(handle)
        for each in self._writable[content] if paged else (handle,):
            each.writers.add(thread)
        if offset + len(data) >= 2 * PART:
            self._send_early(handle)

    def truncate(self, handle: Handle, size: int) -> None:
        content = handle.content
        if size == content.size and size:
            return
        self._require_changeable(handle, appends=not size and handle.appends)
        if size > self._disk.limit and size > content.size:
            raise self._room.refusal()
        if not content.draft:
            self._room.require(BLOCK)
        if size:
            self._require_base(content, min(size, content.size))
        has_version = content.base or content.changes
        self._give_up_early(content)
        self._disk.truncate(
            content,
            Edit.REPLACE if has_version and not size else Edit.PATCH if size else Edit.APPEND,
            size,
        )
        if size:
            handle.writers.add(0)
        else:
            for each in self._writable.get(content, ()):
                each.writers.clear()
            handle.has_emptied = True
        self._note_change(handle)

    def _require_changeable(self, handle: Handle, *, appends: bool) -> None:
        content = handle.content
        if content.standing is not Standing.LIVE or (content.node != handle.node and not appends):
            raise stale()
        if not handle.may_write:
            raise failure(errno.EPERM)

    def _require_base(self, content: Content, end: int) -> None:
        """Before the first patch, bring what it leaves of the object to the disk. Raises Wait."""
        if not content.base or content.edit_at(DRAFT) is not Edit.APPEND:
            return
        lacking = self._downloads.lacking(content, end)
        if lacking or self._downloads.is_fetching(content):
            if not content.filling:
                self._room.require(cost_of(lacking) + content.charged[1])
            raise Wait(self._downloads.fill(content, end))

    def _note_change(self, handle: Handle) -> None:
        content, handle.has_changed = handle.content, True
        if content not in self.unsaved:
            self._writers.note_version(content)
        content.metadata = content.metadata._replace(mtime_ns=time.time_ns())
        self._writers.note_change(content, of_bytes=True)
        if content not in self.unsaved:
            unsaved = self.unsaved[content] = Unsaved(now(), handle.pod)
            if handle.appends:
                asyncio.get_running_loop().call_later(
                    _LOG_SECONDS, self._save_log, content, unsaved
                )

    def _save_log(self, content: Content, unsaved: Unsaved) -> None:
        draft = content.draft
        if self.unsaved.get(content) is unsaved and draft and draft.edit is Edit.APPEND:
            self._complete(content, unsaved.pod, stays_open=True)
            self._recorder.end_call()

    def _send_early(self, handle: Handle) -> None:
        """Upload a large new file's parts while it is written."""
        content = handle.content
        draft, unsaved = content.draft, self.unsaved[content]
        if not draft or draft.cut or (first := next(iter(draft.ranges)))[0]:
            return
        if not unsaved.early and first[1] >= 2 * PART:
            node = self._tree.showing(content)
            if not node or not node.is_named or database_of(node) or handle.appends:
                return
            change = unsaved.early_change = self._recorder.storing(node, handle.pod)
            unsaved.early = self._begin_early(change, content, draft)
        if unsaved.early:
            unsaved.early.send_early(first[1], draft.file)

    def _begin_early(self, change: Change, content: Content, draft: Layer) -> PartedUpload:
        key, size = change.key, part_size_for(self._disk.limit)
        headers = headers_for(
            key, change.metadata, change.token, content.base, edited=True, anew=True
        )
        return PartedUpload(self._line, content, lambda: draft.rank, key, headers, size, None)

    def _give_up_early(self, content: Content) -> None:
        if (unsaved := self.unsaved.get(content)) and unsaved.early:
            unsaved.early.abandon()
            unsaved.early = None

    def sync(self, handle: Handle) -> None:
        self._require_not_lost(handle)
        if handle.content.draft:
            self._sync_bytes(handle)
            self._complete(handle.content, handle.pod, stays_open=True)
        self._recorder.make_durable()

    def flush(self, handle: Handle, caller: Caller) -> None:
        """One `close`, of the descriptor or of a copy."""
        content = handle.content
        self._require_not_lost(handle)
        if not handle.has_changed and not handle.writers:
            return
        is_opener = caller.process == handle.opener
        if is_opener and handle.is_relays and was_killed(caller.thread):
            self.give_up(handle)
            return
        if content.draft and (is_opener or caller.thread in handle.writers):
            self._sync_bytes(handle)
            if handle.writers:
                completes = is_opener or not self._recorder.is_held(handle.pod)
            else:  # An empty file waits for its release, unless nothing would then wait for it.
                is_new = not (content.base or content.changes)
                completes = is_new and not self._recorder.is_held(handle.pod)
            if completes and not self._is_rewritten_by_another(handle):
                self._complete(content, handle.pod)
        if is_opener or not content.draft:
            self._recorder.note_closed(content, handle.pod)
            self._recorder.make_durable()

    def release(self, handle: Handle) -> None:
        content = handle.content
        if handle.writes:
            others = self._writable[content]
            is_dirty = handle.writers or handle.has_emptied
            if len(others) == 1 or (is_dirty and not self._is_rewritten_by_another(handle)):
                self._complete(content, handle.pod)
            self._writers.remove(handle)
            if not others:
                self._give_up_early(content)
                self.unsaved.pop(content, None)
        content.handles -= 1
        content.appenders -= handle.appends
        node = self._tree.showing(content)
        if not (content.handles or content.changes or (node and node.is_named)):
            self._disk.discard(content)

    def give_up(self, handle: Handle) -> None:
        """Drop what a relay has written since the last version, as its program cannot finish it."""
        content, draft = handle.content, handle.content.draft
        if not draft or not all(each.is_relays for each in self._writable[content]):
            return
        self.forget_drafts({content})
        self._disk.drop_draft(content)
        if content.base or content.changes:
            content.metadata = self._recorder.metadata_of_last_version(content)
            self._tree.renew(content)
        elif node := self._tree.showing(content):
            content.standing = Standing.DISCARDED
            self._tree.detach(node)

    def _require_not_lost(self, handle: Handle) -> None:
        """Raise ESTALE if something that was written through the handle is not under its name."""
        content = handle.content
        was_stored = content.standing is Standing.OVERTAKEN and not content.draft
        if handle.has_changed and content.standing is not Standing.LIVE and not was_stored:
            raise stale()

    def _is_rewritten_by_another(self, handle: Handle) -> bool:
        others = self._writable.get(handle.content, ())
        return any(
            other.has_emptied and not other.appends for other in others if other is not handle
        ) and bool(handle.content.base or handle.content.changes)

    def _sync_bytes(self, handle: Handle) -> None:
        """Sync large layers in a thread, once for each call, so that other calls go on."""
        if handle.synced_at < call_began.get() and (files := unsynced_files(handle.content, DRAFT)):
            handle.synced_at = now()
            raise Wait(in_a_thread(self._disk.files.make_durable, files))

    def _complete(self, content: Content, pod: str, *, stays_open: bool = False) -> None:
        """Make the draft a version, if there is one and the file still has a name."""
        node = self._tree.showing(content)
        if not (content.draft and node and node.is_named and content.standing is Standing.LIVE):
            return
        unsaved = self.unsaved.pop(content)
        self._writers.before_commit(content)
        self._disk.commit(content)
        for handle in self._writable.get(content, ()):
            handle.writers.clear()
            handle.has_emptied = False
        pod = pod or unsaved.pod
        if unsaved.early and (change := unsaved.early_change) and change.key == node.key:
            # Its headers have the time of its beginning. The next change corrects them.
            change.early, change.since, change.replaces = unsaved.early, now(), node.replaces
            self._recorder.add(change, stored=node.is_stored)
        elif unsaved.early:
            unsaved.early.abandon()
        self._recorder.store(node, pod, stays_open=stays_open)

    def forget_drafts(self, contents: set[Content]) -> None:
        for content in contents:
            self._give_up_early(content)
            self.unsaved.pop(content, None)
            self._writers.note_change(content)

"""Stores one version of a file, without undoing another writer's work.

Each write names the object that it expects under its key. If another writer has got there first:
- a whole new file still replaces that object;
- appended bytes go on its end;
- anything else is a conflict, which `conflicts.py` stores beside it.
"""

import errno
from collections.abc import Awaitable
from contextlib import suppress

from agent.helpers.stagedfs.local.changes import DOUBT_SECONDS, Change, ChangeQueue, Stage
from agent.helpers.stagedfs.local.content import Content, Edit
from agent.helpers.stagedfs.store.bucket import ABSENT, Condition, Stored, StoreError, Trouble
from agent.helpers.stagedfs.store.metadata import (
    TAG_COUNT,
    TAGS,
    changes_in,
    has_tags,
    headers_for,
)
from agent.helpers.stagedfs.upload.parts import PART, Line, PartedUpload, part_size_for
from agent.helpers.stagedfs.view.tree import Tree
from agent.helpers.stagedfs.waiting import now

_MOST_RACES = 10
_LARGEST_COPY = 128 << 20
"""Parts are copied side by side, which is quicker for a larger object."""
_LARGEST_COPY_IN_PLACE = 5 << 30
_OUTDATED = "outdated"
"""An ETag that no object has."""


class Conflict(Exception):
    def __init__(self, key: str) -> None:
        self.key = key


class Vanished(Exception):
    """Another writer has deleted or replaced the object that the change only moved or marked."""


class Transfer:
    def __init__(
        self, line: Line, queue: ChangeQueue, tree: Tree, change: Change, is_repeat: bool
    ) -> None:
        """`is_repeat` says that an earlier request for the change may have been carried out."""
        assert change.content
        self._line, self._queue, self._tree = line, queue, tree
        self._change, self._is_repeat = change, is_repeat
        self._content: Content = change.content
        self._may_read = True
        self._turned_down: list[str] = []
        self.is_in_doubt = False
        """The request that stores it has got no answer."""

    async def run(self) -> Stored:
        """Returns the object that has the version now. Raises OSError, Conflict or Vanished."""
        for race in range(_MOST_RACES):
            try:
                return await self._attempt(has_collided=race > 0)
            except StoreError as error:
                if error.trouble is not Trouble.CHANGED:
                    raise
        raise StoreError(Trouble.PASSING, "other writers keep changing the object")

    async def _look(self, key: str, assumed: Stored | None) -> Stored | None:
        """The object that has the key. An identity that may only write goes by what it assumed."""
        try:
            return await self._line.bucket.head(key)
        except StoreError as error:
            if error.trouble is not Trouble.REFUSED:
                raise
        self._may_read = False
        return assumed

    async def _attempt(self, *, has_collided: bool) -> Stored:
        change, content, self._may_read = self._change, self._content, True
        await self._check_database()
        base = content.base
        source = await self._look(base.key, base) if base else None
        is_home = bool(base and base.key == change.key)
        has_looked = is_home or has_collided or self._is_repeat or change.occupied
        target = source if is_home else await self._look(change.key, None) if has_looked else None
        if target and change.token in (tokens := changes_in(target)):
            size = content.size_at(change.number)
            return (
                target if tokens[0] == change.token else Stored(change.key, size, _OUTDATED, 0, {})
            )

        edit = content.edit_at(change.number)
        if change.key.endswith("/"):  # A folder's marker has only headers.
            edit, source = Edit.REPLACE, source or target
        is_new_here = target and not is_home and not change.replaces
        if is_new_here and (base or edit is not Edit.REPLACE):
            if base or edit is Edit.PATCH:
                raise Conflict(change.key)
            source = target
        if edit is not Edit.REPLACE and _etag(source) != _etag(base):
            source = self._follow(source, edit, at_home=is_home or not base)

        may_replace = change.replaces or edit is Edit.REPLACE
        if not self._may_read and has_collided and not (may_replace or self._is_repeat):
            raise Conflict(change.key)
        # Some stores turn down even a true condition. The look just now must then be enough.
        is_useless = self._turned_down.count(_etag(target)) > 1
        is_useless |= not self._may_read and (may_replace or has_collided)
        self._turned_down.append(_etag(target))
        condition = Condition(_etag(target), vital=not has_looked and not may_replace)
        try:
            return await self._write(source, None if is_useless else condition)
        except StoreError as error:
            if is_useless or self._may_read or error.trouble is not Trouble.REFUSED:
                raise
        return await self._write(source, None)  # A condition can need the right to read.

    def _follow(self, source: Stored | None, edit: Edit, *, at_home: bool) -> Stored | None:
        """Deal with a base that another writer has replaced by `source`, or has deleted.

        Returns the object that the new version derives from.
        """
        change, content = self._change, self._content
        has_bytes = any(layer.ranges for layer in content.unstored(change.number))
        is_whole = not content.pieces(0, content.size_at(change.number), change.number)[1]
        if edit is Edit.PATCH or content.needs_cache():
            if source and at_home and not change.replaces:
                raise Conflict(change.key)
            return None
        if not source and not has_bytes:
            if not (is_whole and not at_home):
                raise Vanished
            return None
        if not at_home and content.base:  # The rename takes the newer object away.
            for delete in self._queue.of(content.base.key):
                if delete.follows is content and source:
                    delete.etag = source.etag
                    self._queue.unrecorded[delete.number] = delete
        if change.early:
            change.early.abandon()
            change.early = None
        self._line.disk.rebase(content, source)
        self._tree.renew(content)
        return source

    async def _check_database(self) -> None:
        """A companion must not come to lie beside another writer's version of its database."""
        node = self._tree.at(key := self._change.database) if self._change.database else None
        if not node or not (base := node.content.base) or base.key != key:
            return
        if (found := await self._look(key, base)) and found.etag != base.etag:
            raise Conflict(key)

    async def _write(self, source: Stored | None, condition: Condition | None) -> Stored:
        """Choose the cheapest way: a copy, one request, or parts."""
        change, content, line = self._change, self._content, self._line
        key, rank, size = change.key, change.number, content.size_at(change.number)
        base = source if _etag(source) == _etag(content.base) else None
        is_same = bool(base and base.size == size and content.is_untouched(0, size, rank))
        anew = content.edit_at(rank) is Edit.REPLACE
        headers = headers_for(
            key, change.metadata, change.token, source, edited=not is_same, anew=anew
        )
        largest_copy = _LARGEST_COPY_IN_PLACE if base and base.key == key else _LARGEST_COPY
        if base and is_same and 0 < size <= largest_copy:
            with suppress(_NoSuchRequest):
                await self._before_commit()
                etag = await self._commit(line.bucket.copy(base, key, headers, condition))
                return self._stored(etag, headers, source)
        if source and has_tags(source.headers):
            headers[TAGS] = await line.bucket.tags(source.key)
        if size > PART:
            return self._stored(*await self._write_parts(base, headers, condition), source)
        async with line.memory.take(size):
            data = await line.read(content, rank, 0, size)
            await self._before_commit()
            etag = await self._commit(line.bucket.put(key, data, headers, condition))
        line.pace.note_taken(change.weight, 0)
        return self._stored(etag, headers, source)

    async def _write_parts(
        self, base: Stored | None, headers: dict[str, str], condition: Condition | None
    ) -> tuple[str, dict[str, str]]:
        """Go on with an upload that began early, unless that lacks a header of the old object."""
        change, content = self._change, self._content
        upload, change.early, size = change.early, None, content.size_at(change.number)
        if not (isinstance(upload, PartedUpload) and upload.can_store(change.key, headers)):
            if upload:
                upload.abandon()
            part_size, key = part_size_for(size), change.key
            upload = PartedUpload(
                self._line, content, lambda: change.number, key, headers, part_size, base
            )
        try:
            parts = await upload.send_rest(size)
            await self._before_commit()
            return await self._commit(upload.complete(parts, condition)), dict(upload.headers)
        finally:
            upload.abandon()

    def _stored(self, etag: str, headers: dict[str, str], source: Stored | None) -> Stored:
        if source and has_tags(source.headers):
            headers[TAG_COUNT] = "1"
        return Stored(
            self._change.key, self._content.size_at(self._change.number), etag, 0, headers
        )

    async def _commit(self, request: Awaitable[str]) -> str:
        try:
            return await request
        except StoreError as error:
            self.is_in_doubt |= error.trouble is Trouble.UNKNOWN
            if error.trouble is Trouble.UNSUPPORTED:
                raise _NoSuchRequest(Trouble.REFUSED, error.reason) from error
            raise

    async def _before_commit(self) -> None:
        """Delete the stored companions that do not fit the database's new version.

        A database alone is a whole, earlier state. Beside the wrong log it would be corrupt.
        """
        change, queue = self._change, self._queue
        if change.stage is Stage.GONE:
            raise OSError(errno.ECANCELED, "it has been discarded")
        companions = queue.companions_of(change.key)
        needed = {each.key for each in companions if _is_yet_to_be_copied(each)}
        for companion in companions:
            if not companion.occupied or companion.key in needed:
                continue
            base = companion.content and companion.content.base
            ours = base.etag if base and base.key == companion.key else companion.etag
            found = await self._look(companion.key, None)
            if found and ours and found.etag != ours:
                raise Conflict(change.key)
            try:
                if found and (failed := await self._line.bucket.delete([companion.key])):
                    raise failed[companion.key]
            except StoreError as error:
                if error.trouble is Trouble.UNKNOWN:
                    queue.doubts[companion.key] = change.token, now() + DOUBT_SECONDS
                raise


def _is_yet_to_be_copied(companion: Change) -> bool:
    """Whether only its stored object has bytes that a change needs, as after `chown` or `mv`."""
    content = companion.content or companion.follows
    if not (content and content.changes and content.base and content.base.key == companion.key):
        return False
    return content.edit_at(content.changes[0]) is Edit.APPEND


class _NoSuchRequest(StoreError):
    pass


def _etag(version: Stored | None) -> str:
    return version.etag if version else ABSENT

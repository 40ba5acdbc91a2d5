"""Making, removing and renaming. Each is done at once in the tree, and is one step in the journal.

A rename stores each file under its new key, and only then deletes the old keys.
"""

import errno
import stat
import time

from agent.helpers.stagedfs import BARRIER, LINK_SUFFIX
from agent.helpers.stagedfs.calls.callers import Caller
from agent.helpers.stagedfs.calls.recorder import Recorder
from agent.helpers.stagedfs.calls.room import MOST_CHANGES, Room
from agent.helpers.stagedfs.local.changes import ChangeQueue
from agent.helpers.stagedfs.local.content import Edit
from agent.helpers.stagedfs.local.disk import BLOCK, Disk
from agent.helpers.stagedfs.store.bucket import Stored, StoreError, Trouble
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.view.listings import Listing, Listings, shown_name, split_key
from agent.helpers.stagedfs.view.tree import ENDINGS, LONGEST_NAME, Node, Tree, can_show, kind_of
from agent.helpers.stagedfs.waiting import Wait, failure

_MOST_MOVED = MOST_CHANGES // 4


class Names:
    def __init__(
        self,
        tree: Tree,
        listings: Listings,
        queue: ChangeQueue,
        disk: Disk,
        room: Room,
        recorder: Recorder,
        longest_key: int,
    ) -> None:
        self._tree, self._listings, self._queue, self._disk = tree, listings, queue, disk
        self._room, self._recorder, self._longest_key = room, recorder, longest_key

    def make(self, folder: Node, name: str, mode: int, caller: Caller) -> Node:
        """A new node. The caller gives a file its first bytes."""
        kind, terms = stat.S_IFMT(mode), caller.terms
        self._check_name(folder, name, kind)
        if self._tree.find(folder, name):
            raise failure(errno.EEXIST)
        self._room.require(3 * BLOCK)
        self._tree.clear(folder, name)
        node = self._tree.add(folder, name, kind)
        if kind == stat.S_IFREG:
            mode |= terms.file_mode & 0o111
        # A folder is each caller's own until a chown, or git would distrust the next pod's.
        has_creator = kind != stat.S_IFDIR and terms.uid is None and not caller.is_relay
        node.content.metadata = Metadata(
            mode, caller.uid if has_creator else None, None, _touch(folder)
        )
        if node.is_folder:
            self._listings.note_new_folder(node.key)
            self._recorder.store(node, caller.pod)
        return node

    def make_whole(self, folder: Node, name: str, mode: int, data: bytes, caller: Caller) -> Node:
        """A symlink, or an empty file that is not opened."""
        node = self.make(folder, name, mode, caller)
        try:
            self._disk.write(node.content, Edit.PATCH, 0, data)
        except OSError:
            self._tree.detach(node)
            raise
        self._disk.commit(node.content)
        self._recorder.store(node, caller.pod)
        return node

    def remove(self, folder: Node, name: str, caller: Caller, *, is_folder: bool) -> None:
        node = self._existing(folder, name)
        if node.is_folder != is_folder:
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR)
        if not caller.terms.allow_delete:
            raise failure(errno.EPERM)
        self._require_empty(node)
        self._require_short_queue()
        self._recorder.add(self._recorder.deleting(node, caller.pod), stored=node.is_stored)
        self._tree.detach(node)
        self._note_left(folder, caller.pod)

    def rename(
        self,
        folder: Node,
        name: str,
        new_folder: Node,
        new_name: str,
        caller: Caller,
        *,
        replaces: bool,
    ) -> None:
        node, pod = self._existing(folder, name), caller.pod
        self._check_name(new_folder, new_name, node.kind)
        if target := self._tree.find(new_folder, new_name):
            if not replaces:
                raise failure(errno.EEXIST)
            if target.is_folder != node.is_folder:
                raise failure(errno.EISDIR if target.is_folder else errno.ENOTDIR)
            self._require_empty(target)
        if not caller.terms.allow_delete or (target and not caller.terms.allow_overwrite):
            raise failure(errno.EPERM)
        self._require_short_queue()
        moved = self._all_in(node) if node.is_folder else [node]
        growth = len((new_folder.key + new_name).encode()) - len((folder.key + name).encode())
        if growth + max(len(each.key.encode()) for each in moved) > self._longest_key:
            raise failure(errno.ENAMETOOLONG)

        if not target:
            self._tree.clear(new_folder, new_name)
        other_kind = (
            target
            and target.kind != node.kind
            and (self._recorder.deleting(target, pod), target.is_stored)
        )
        takes_place = bool(target and target.kind == node.kind and target.is_stored)
        self._move(
            node,
            moved,
            new_folder,
            new_name,
            pod,
            replaces and caller.terms.allow_overwrite,
            takes_place,
        )
        if other_kind:
            self._recorder.add(other_kind[0], stored=other_kind[1])
        _touch(new_folder)
        self._note_left(folder, pod)

    def _move(
        self,
        top: Node,
        moved: list[Node],
        folder: Node,
        name: str,
        pod: str,
        replaces: bool,
        takes_place: bool,
    ) -> None:
        recorder, queue = self._recorder, self._queue
        moved = sorted(moved, key=_order_of_storing)
        deletes = {node: recorder.deleting(node, pod) for node in moved}
        stores = {node: recorder.storing(node, pod) for node in moved if _needs_object(node)}
        was_stored = {node: node.is_stored for node in moved}
        for node, change in reversed(stores.items()):
            was_stored[node] = queue.withdraw(
                change.key, node.content, change, stored=node.is_stored
            )
        self._tree.attach(top, folder, name)
        for node in moved:
            node.is_stored = takes_place and node is top
            node.replaces = replaces or node is not top
            if node.is_folder:
                self._listings.note_new_folder(node.key)
            if earlier := stores.get(node):
                change = recorder.storing(node, pod)
                change.pods, change.since, change.due = earlier.pods, earlier.since, earlier.due
                recorder.add(change, stored=node.is_stored)
                node.replaces, deletes[node].follows = False, node.content
        # Markers leave first, and a folder leaves after all that is in it.
        files = [node for node in reversed(moved) if not node.is_folder]
        folders = sorted(
            (node for node in moved if node.is_folder), key=lambda node: -len(node.key)
        )
        for node in files + folders:
            recorder.add(deletes[node], stored=was_stored[node])

    def _all_in(self, folder: Node) -> list[Node]:
        """A folder's node and one for each object below it. It must be the call's last wait."""
        prefix, tree = folder.key, self._tree
        if (objects := self._listings.all_below(prefix, _MOST_MOVED)) is None:
            raise failure(errno.EXDEV)  # `mv` then copies and deletes file by file.
        objects = [each for each in objects if not self._queue.deletes(each.key)]
        self._require_plain_keys(prefix, objects)
        found = {folder}
        for version in objects:
            above, rest = split_key(version.key)
            node = tree.folder_at(version.key if rest.endswith("/") else above)
            if not rest.endswith("/"):
                file = tree.loaded(node, shown_name(rest))
                is_ours = file and file.has_pending_work()
                node = (
                    file
                    if file and is_ours
                    else tree.take_in(node, shown_name(rest), kind_of(rest), version)
                )
            elif not node.content.is_pending:
                tree.set_base(node, version)
            while node not in found and node.parent:
                found.add(node)
                node = node.parent
        for node in folder.descendants():
            if node not in found and node.parent and not node.has_pending_work():
                tree.overtake(node)
        return folder.descendants()

    def _require_plain_keys(self, prefix: str, objects: list[Stored]) -> None:
        """Refuse to move a folder that has objects which no program can see."""
        kinds: dict[str, int] = {}
        for version in objects:
            rest, path = version.key.removeprefix(prefix), ""
            while rest:
                name, slash, rest = rest.partition("/")
                path += "/" + shown_name(name + slash)
                kind = kind_of(name + slash)
                if not can_show(shown_name(name + slash)) or kinds.setdefault(path, kind) != kind:
                    reason = f"it holds the object {version.key!a}, which cannot be shown as a file"
                    raise StoreError(Trouble.REFUSED, reason)

    def _require_empty(self, node: Node) -> None:
        if not node.is_folder:
            return
        listing = self._listings.whole(node.key)
        if not self._looks_empty(node, listing):
            raise failure(errno.ENOTEMPTY)
        if listing.rest:  # All its first names are being deleted. The next listing tells the rest.
            if not self._queue.active:
                raise failure(errno.ENOTEMPTY)
            self._listings.expire(node.key)
            raise Wait(self._queue.progress.next(), 1)

    def _looks_empty(self, folder: Node, listing: Listing | None) -> bool:
        prefix, entries = folder.key, listing.entries if listing else {}
        if any(rest and not self._queue.deletes(prefix + rest) for rest in reversed(entries)):
            return False
        return not any(child.has_pending_work() for child in folder.children.values())

    def _require_short_queue(self) -> None:
        if len(self._queue) >= MOST_CHANGES:
            self._room.require(0)

    def _note_left(self, folder: Node, pod: str) -> None:
        """A name has left a folder. If that is now empty, only a marker keeps it in the bucket."""
        _touch(folder)
        if not folder.parent or folder.content.changes or folder.content.base:
            return
        listing = self._listings.known(folder.key)
        if not (listing and "" in listing.entries) and self._looks_empty(folder, listing):
            self._recorder.add(self._recorder.storing(folder, pod), stored=True)

    def _existing(self, folder: Node, name: str) -> Node:
        if node := self._tree.find(folder, name):
            return node
        raise failure(errno.EPERM if name == BARRIER else errno.ENOENT)

    def _check_name(self, folder: Node, name: str, kind: int) -> None:
        """Refuse a name that could never be stored, or would come back as something else."""
        if name == BARRIER or (kind != stat.S_IFDIR and name.endswith(LINK_SUFFIX)):
            raise failure(errno.EINVAL)
        try:
            rest = (name + ENDINGS[kind]).encode()
        except UnicodeEncodeError:
            raise failure(errno.EILSEQ) from None
        is_too_long = len(rest.rstrip(b"/")) > LONGEST_NAME
        if is_too_long or len(folder.key.encode()) + len(rest) > self._longest_key:
            raise failure(errno.ENAMETOOLONG)


def _touch(folder: Node) -> int:
    folder.content.metadata = folder.content.metadata._replace(mtime_ns=(at := time.time_ns()))
    return at


def _needs_object(node: Node) -> bool:
    """False for a file with no complete version yet, and for a folder that its files keep."""
    return bool(node.content.base or node.content.changes or (node.is_folder and not node.children))


def _order_of_storing(node: Node) -> tuple[int, int, int]:
    """As they were written, as far as that is known. A stored empty file may be a marker."""
    content = node.content
    if content.changes:
        return 1, content.changes[-1], 0
    if not content.base or node.is_folder:
        return 0, 0, 0
    return 0 if content.size else 2, content.base.modified_ns or time.time_ns(), content.base_rank

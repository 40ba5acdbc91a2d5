"""The files and folders that programs see: those of the bucket, with the pending changes on top.

Invariants:
- A node stands for one file. If another writer replaces the object, the name gets a new node, so
  the kernel may keep a node's pages for as long as it likes.
- If the last change of a key stores a file, that file's node is in the tree under that key.
- The bucket is never asked about a node that has pending work.
- A file that is open for appending follows another writer's object. If that writer deletes it, the
  node stays but is not shown, and the next append makes the file again.
"""

import itertools
import stat
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from agent.helpers.stagedfs import BARRIER, LINK_SUFFIX
from agent.helpers.stagedfs.local.changes import ChangeQueue
from agent.helpers.stagedfs.local.content import Content, Standing
from agent.helpers.stagedfs.local.disk import Disk
from agent.helpers.stagedfs.store.bucket import Stored
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.view.listings import Listing, Listings, shown_name, split_key
from agent.helpers.stagedfs.view.shelf import Shelf, Shelved
from agent.helpers.stagedfs.waiting import stale

ROOT, BARRIER_NODE = 1, 2
ENDINGS = {stat.S_IFDIR: "/", stat.S_IFREG: "", stat.S_IFLNK: LINK_SUFFIX}
"""What follows a name in its key. If the bucket has several kinds, the first hides the others."""
LONGEST_NAME = 255

_MOST_NODES = 40_000
_TRIMMED = 4_000


@dataclass(eq=False, slots=True)
class Node:
    number: int
    kind: int
    content: Content
    """A folder's is its marker."""
    parent: "Node | None" = None
    """None for the root, and for a node that has lost its name."""
    name: str = ""
    children: "dict[str, Node]" = field(default_factory=dict)
    """Those that are in memory."""
    lookups: int = 0
    """How many times the kernel has been given it, and has not forgotten that."""
    is_stored: bool = False
    """Whether the bucket has an object under its key, be it another file's."""
    replaces: bool = False
    """It was renamed over another file before its first version was complete."""
    is_dated: bool = False
    """A folder's time has been worked out."""
    was_guessed: bool = False
    """The kernel was last given its attributes before its object's headers were known."""
    fetched_ahead: int = 0
    """A bit for each kind of `Walk` that has fetched for it, until a program uses that."""

    @property
    def is_folder(self) -> bool:
        return self.kind == stat.S_IFDIR

    @property
    def is_named(self) -> bool:
        node = self
        while node.parent:
            node = node.parent
        return node.number == ROOT

    @property
    def key(self) -> str:
        """Raises ESTALE if it has lost its name."""
        if self.number == ROOT:
            return ""
        if not self.parent:
            raise stale()
        return self.parent.key + self.name + ENDINGS[self.kind]

    def descendants(self) -> "list[Node]":
        """Itself and all that is in memory below it, each folder before its children."""
        found = [self]
        for node in found:
            found += node.children.values()
        return found

    def has_pending_work(self) -> bool:
        """It uses no recursion, since a key can have 500 folders."""
        levels: list[Iterator[Node]] = [iter((self,))]
        while levels:
            if not (node := next(levels[-1], None)):
                levels.pop()
            elif node.content.is_pending:
                return True
            elif node.children:
                levels.append(reversed(node.children.values()))
        return False


def kind_of(rest: str) -> int:
    """The kind of file that an entry of a listing is."""
    if rest.endswith("/"):
        return stat.S_IFDIR
    return stat.S_IFREG if shown_name(rest) == rest else stat.S_IFLNK


def can_show(name: str) -> bool:
    """Whether a part of a key can be a file's name."""
    if name in ("", ".", "..", BARRIER) or "\0" in name:
        return False
    try:
        return len(name.encode()) <= LONGEST_NAME
    except UnicodeEncodeError:
        return False


class Tree:
    def __init__(
        self,
        listings: Listings,
        queue: ChangeQueue,
        disk: Disk,
        shelf: Shelf,
        numbers: Iterator[int],
    ) -> None:
        self._listings, self._queue, self._disk, self._shelf = listings, queue, disk, shelf
        self._content_numbers = numbers
        self._numbers = itertools.count(BARRIER_NODE + 1)
        self._nodes: OrderedDict[int, Node] = OrderedDict()
        """The least recently used first."""
        self._trim_at = _MOST_NODES
        self.root = Node(ROOT, stat.S_IFDIR, Content(0, metadata=Metadata(mtime_ns=time.time_ns())))

    def recover(self) -> None:
        """Show what the journal has."""
        for change in self._queue:
            if change.content and self._queue.of(change.key)[-1] is change:
                folder, rest = split_key(change.key)
                parent = self.folder_at(folder)
                node = parent.children.get(shown_name(rest))
                if node and node.is_folder and rest.endswith("/"):
                    node.content, change.content.node = change.content, node.number
                else:
                    self.add(parent, shown_name(rest), kind_of(rest), change.content)

    def folder_at(self, prefix: str) -> Node:
        """The node of a folder that is known to exist."""
        folder = self.root
        for name in prefix.split("/")[:-1]:
            child = self.loaded(folder, name)
            folder = child if child and child.is_folder else self.add(folder, name, stat.S_IFDIR)
        return folder

    def at(self, key: str) -> Node | None:
        """The node that is in memory for a key."""
        prefix, rest = split_key(key)
        node: Node | None = self.root
        for name in (*prefix.split("/")[:-1], shown_name(rest)):
            node = node and node.children.get(name)
        return node if node and node.kind == kind_of(rest) else None

    def get(self, number: int) -> Node:
        if node := self._nodes.get(number):
            self._nodes.move_to_end(number)
            return node
        if number == ROOT:
            return self.root
        if shelved := self._shelf.take(number):
            return self._unshelve(self.get(shelved.parent), shelved)
        raise stale()

    def showing(self, content: Content) -> Node | None:
        return self._nodes.get(content.node)

    def loaded(self, folder: Node, name: str) -> Node | None:
        """The node that has the name now, with no question to the bucket."""
        if node := folder.children.get(name):
            return node
        shelved = self._shelf.take_named(folder.number, name)
        return shelved and self._unshelve(folder, shelved)

    def find(self, folder: Node, name: str) -> Node | None:
        """Raises Wait."""
        if not can_show(name):
            return None
        node = self.loaded(folder, name)
        if node and node.has_pending_work():
            return node
        return self.settle(folder, name, self._listings.with_name(folder.key, name))

    def settle(self, folder: Node, name: str, listing: Listing) -> Node | None:
        """The node for a name, by what a listing says of it."""
        node = self.loaded(folder, name)
        if node and node.has_pending_work():
            return node
        for kind, ending in ENDINGS.items():
            rest = name + ending
            is_listed = rest in listing.entries and kind == kind_of(rest)
            if is_listed and not self._queue.deletes(listing.prefix + rest):
                return self.take_in(folder, name, kind, listing.entries[rest])
        if node and not any(each.content.appenders for each in node.descendants()):
            self.overtake(node)
        return None

    def clear(self, folder: Node, name: str) -> None:
        """Before a name that `find` has not found is given to a file."""
        if hidden := self.loaded(folder, name):
            self.overtake(hidden)

    def take_in(self, folder: Node, name: str, kind: int, version: Stored | None) -> Node:
        """The node for a folder or an object that the bucket has, and that has no pending work."""
        node = self.loaded(folder, name)
        if node and node.kind == kind:
            base = node.content.base
            if not version:
                return node
            if base and base.etag == version.etag and node.content.standing is Standing.LIVE:
                self.set_base(node, version)
                return node
            if node.content.appenders and node.content.standing is Standing.LIVE:
                self._disk.rebase(node.content, version)
                node.content.metadata = Metadata()
                self.renew(node.content)
                return folder.children[name]
        if node:
            self.overtake(node)
        node = self.add(folder, name, kind)
        node.content.base, node.is_stored = version, bool(version)
        return node

    def set_base(self, node: Node, version: Stored) -> None:
        """Take in a listing's word on the object that a node has the bytes of."""
        content = node.content
        if not content.base or not content.base.is_same(version):
            content.base = version  # Another writer has changed its mode or its time.
            content.metadata = Metadata(
                mtime_ns=content.metadata.mtime_ns if node.is_folder else None
            )
        elif not content.base.modified_ns:
            content.base = content.base._replace(modified_ns=version.modified_ns)
        node.is_stored = True

    def add(self, folder: Node, name: str, kind: int, content: Content | None = None) -> Node:
        content = content or Content(next(self._content_numbers))
        node = Node(next(self._numbers), kind, content)
        self._nodes[node.number], content.node = node, node.number
        self.attach(node, folder, name)
        return node

    def attach(self, node: Node, folder: Node, name: str) -> None:
        if node.parent:
            del node.parent.children[node.name]
        if occupant := folder.children.get(name):
            self.detach(occupant)
        node.parent, node.name, folder.children[name] = folder, name, node

    def detach(self, node: Node) -> None:
        """Take a node's name away. Those who have it open keep it."""
        for each in reversed(node.descendants()):
            if each.parent:
                del each.parent.children[each.name]
            each.parent = None
            self.forget(each, 0)

    def overtake(self, node: Node) -> None:
        """Another writer has replaced or deleted a node's object."""
        for each in node.descendants():
            if each.content.standing is Standing.LIVE:
                each.content.standing = Standing.OVERTAKEN
        self.detach(node)

    def renew(self, content: Content) -> None:
        """Give a content a new node, since its bytes have moved under the kernel's pages."""
        if (old := self.showing(content)) and (folder := old.parent):
            content.handles += 1  # So that it outlasts the old node.
            self.add(folder, old.name, old.kind, content).is_stored = old.is_stored
            content.handles -= 1

    def forget(self, node: Node, lookups: int) -> None:
        node.lookups -= lookups
        if node.lookups <= 0 and not node.parent and node is not self.root:
            self._unload(node)

    def _unload(self, node: Node) -> None:
        self._nodes.pop(node.number, None)
        if node.parent:
            del node.parent.children[node.name]
            node.parent = None
        if node.content.node == node.number:
            node.content.node = 0
            self._disk.update(node.content)

    def trim(self) -> None:
        """Take the least recently used nodes out of memory. Call it between calls."""
        if len(self._nodes) <= self._trim_at:
            return
        idle, shelved = [], []
        for node in list(itertools.islice(self._nodes.values(), _TRIMMED)):
            content = node.content
            if not node.parent or node.children or content.is_pending or content.handles:
                self._nodes.move_to_end(node.number)
            elif node.lookups <= 0:
                self._unload(node)
            else:
                about = (content.base or Stored("", 0, ""))[1:4]
                place = node.number, node.parent.number, node.name
                shelved.append(Shelved(*place, node.kind, node.lookups, *about))
                idle.append(node)
        for node in idle if self._shelf.put(shelved) else ():
            self._unload(node)
        self._trim_at = max(_MOST_NODES, len(self._nodes) + _TRIMMED // 4)

    def _unshelve(self, folder: Node, shelved: Shelved) -> Node:
        content = Content(next(self._content_numbers), node=shelved.number)
        node = Node(shelved.number, shelved.kind, content, lookups=shelved.lookups)
        self._nodes[node.number] = node
        if folder.is_named and shelved.name not in folder.children:
            self.attach(node, folder, shelved.name)
            if shelved.etag:
                content.base = Stored(node.key, shelved.size, shelved.etag, shelved.modified_ns)
                node.is_stored = True
        else:
            content.standing = Standing.DISCARDED
        return node

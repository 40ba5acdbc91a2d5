"""Open folders. A large one is read from the store page by page, so it needs no memory."""

import asyncio
import stat
from collections.abc import Iterable, Iterator

from agent.helpers.stagedfs.local.changes import ChangeQueue
from agent.helpers.stagedfs.view.listings import NEVER, Listings, shown_name
from agent.helpers.stagedfs.view.tree import Node, Tree, can_show, kind_of
from agent.helpers.stagedfs.waiting import Wait, start


class FolderCursor:
    """A name's offset is its place in the listing. What is added meanwhile may not show."""

    def __init__(self, node: Node, tree: Tree, listings: Listings, queue: ChangeQueue) -> None:
        self.node = node
        self._tree, self._listings, self._queue = tree, listings, queue
        self._names: list[tuple[str, int]] | None = None
        """The page that is being read: each name and its kind."""
        self._first = 0
        """The offset of its first name."""
        self._given: set[str] = set()
        """The first page's names. It has the pending ones, and any learnt ahead of their page."""
        self._is_large = False
        self._rest = ""
        self._next: asyncio.Task[tuple[list[str], str]] | None = None

    def read(self, offset: int) -> Iterator[tuple[int, str, int, Node | None]]:
        """From `offset` on: the offset after each name, the name, its kind and perhaps its node.

        Raises Wait. It may end before the folder does, but is empty only at the folder's end.
        """
        if not self.node.is_named:
            return iter(())
        if self._names is None or offset < self._first or not (offset or self._first):
            self._begin()
        assert self._names is not None
        while offset >= self._first + len(self._names) and self._rest:
            self._turn_page()
        return self._entries(self._names, offset)

    def _begin(self) -> None:
        listing, children = self._listings.whole(self.node.key), self.node.children
        pending = {name: node.kind for name, node in children.items() if node.has_pending_work()}
        self._given = set()
        names = sorted((self._shown(listing.entries) | pending).items())
        self._names = [(".", stat.S_IFDIR), ("..", stat.S_IFDIR), *names]
        self._first, self._rest, self._next = 0, listing.rest, None
        self._given = {name for name, _ in names} if listing.rest else set()
        self._is_large = bool(listing.rest)

    def _turn_page(self) -> None:
        assert self._names is not None
        self._next = self._next or start(self._listings.more(self.node.key, self._rest))
        if not self._next.done():
            raise Wait(self._next)
        page, self._next = self._next, None
        entries, self._rest = page.result()
        earlier = {name for name, _ in self._names[-100:]}  # A file and a folder of one name.
        self._first += len(self._names)
        self._names = [pair for pair in self._shown(entries).items() if pair[0] not in earlier]
        if self._rest:
            self._next = start(self._listings.more(self.node.key, self._rest))

    def _shown(self, entries: Iterable[str]) -> dict[str, int]:
        prefix, names = self.node.key, dict[str, int]()
        for rest in entries:
            name, kind = shown_name(rest), kind_of(rest)
            if (
                can_show(name)
                and name not in self._given
                and not self._queue.deletes(prefix + rest)
            ):
                names[name] = kind if kind == stat.S_IFDIR else names.get(name, kind)
        return names

    def _entries(
        self, names: list[tuple[str, int]], offset: int
    ) -> Iterator[tuple[int, str, int, Node | None]]:
        folder = self.node
        listing = None if self._is_large else self._listings.known(folder.key)
        for place in range(offset, self._first + len(names)):
            name, kind = names[place - self._first]
            if place < 2 or not listing or listing.until(name) == NEVER:
                yield place + 1, name, kind, None
            elif node := self._tree.settle(folder, name, listing):
                yield place + 1, name, node.kind, node

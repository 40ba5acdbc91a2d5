"""Fetches ahead for a program that goes through folders' files, in any order.

A walk must earn that. Each file that a program uses earns two more, but only if the walk has used
another in the same folder, or if it had itself been fetched ahead. So a program that takes one file
of each folder pays for no other, and none pays for more than three times what it uses.
"""

import stat
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import islice

from agent.helpers.stagedfs.view.listings import Listings, shown_name
from agent.helpers.stagedfs.view.tree import Node, Tree, can_show
from agent.helpers.stagedfs.waiting import now

_MOST_AHEAD = 64
_EARNED = 2
_PAUSE = 2.0
"""A walk that has made no step for this many seconds is over."""
_MOST_SKIPPED = 256
_MOST_FOLDERS = 10_000


class Walk:
    """One kind of use, such as reading. `fetch` starts that for a node, and is false if no need.

    It fetches for nodes of one `kind`. `mark` is its bit in `Node.fetched_ahead`.
    """

    def __init__(
        self, tree: Tree, listings: Listings, kind: int, mark: int, fetch: Callable[[Node], object]
    ) -> None:
        self._tree, self._listings = tree, listings
        self._kind, self._mark, self._fetch = kind, mark, fetch
        self._folders: set[int] = set()
        """The numbers of those in which it has used a node."""
        self._last: Node | None = None
        self._stepped = 0.0
        self._credit = self._ahead = 0
        self._coming: Iterator[Node | None] | None = None

    def awaits(self, node: Node) -> bool:
        """Whether it has fetched for the node, and has not seen a program use that."""
        return bool(node.fetched_ahead & self._mark)

    def step(self, node: Node, *, had_to_fetch: bool) -> None:
        """A program uses this node."""
        was_ahead = self.awaits(node)
        if not (had_to_fetch or was_ahead) or node is self._last or not node.parent:
            return
        if now() - self._stepped > _PAUSE or len(self._folders) > _MOST_FOLDERS:
            self._credit, self._folders, self._last = 0, set(), None
        node.fetched_ahead &= ~self._mark
        if was_ahead or node.parent.number in self._folders:
            self._credit = min(self._credit + _EARNED, _MOST_AHEAD)
        if was_ahead:
            self._ahead = max(0, self._ahead - 1)
        elif not self._last or node.parent is not self._last.parent:
            self._coming, self._ahead = None, 0
        self._folders.add(node.parent.number)
        self._last, self._stepped = node, now()
        if self._credit:
            self._coming = self._coming or self._after(node)
            self._spend(self._coming)

    def _spend(self, coming: Iterator[Node | None]) -> None:
        for _ in range(_MOST_SKIPPED):
            if not self._credit or self._ahead >= _MOST_AHEAD or not (node := next(coming, None)):
                return
            if not self.awaits(node) and self._fetch(node):
                node.fetched_ahead |= self._mark
                self._credit, self._ahead = self._credit - 1, self._ahead + 1

    def _after(self, node: Node) -> Iterator[Node | None]:
        """The nodes that follow, first in its folder, then in the next ones. None means not yet."""
        while folder := node.parent:
            yield from self._within(folder, after=node.name + "/" * node.is_folder)
            node = folder

    def _within(self, folder: Node, after: str = "") -> Iterator[Node | None]:
        listing = self._listings.known(folder.key) if folder.is_named else None
        entries = sorted(listing.entries) if listing else []
        for rest in islice(entries, bisect_right(entries, after), None):
            name = shown_name(rest)
            if not listing or not folder.is_named or not can_show(name):
                continue
            if listing is not self._listings.known(folder.key) or rest not in listing.entries:
                continue
            if not (node := self._tree.settle(folder, name, listing)):
                continue
            if node.kind == self._kind:
                yield node
            elif node.is_folder and self._kind != stat.S_IFDIR:
                if self._listings.survey_ahead(node.key):
                    self._credit = max(0, self._credit - 1)
                    yield None
                yield from self._within(node)

"""Keeps both versions when two writers have changed one file, and tells this node's pods."""

import time

from agent.helpers.stagedfs import LINK_SUFFIX
from agent.helpers.stagedfs.local.changes import COMPANION_SUFFIXES, Change, ChangeQueue, Stage
from agent.helpers.stagedfs.local.content import Standing
from agent.helpers.stagedfs.notices import Notices
from agent.helpers.stagedfs.view.listings import Listings, shown_name, split_key
from agent.helpers.stagedfs.view.tree import LONGEST_NAME, Tree


class Conflicts:
    def __init__(
        self, queue: ChangeQueue, tree: Tree, listings: Listings, notices: Notices, node_name: str
    ) -> None:
        self._queue, self._tree, self._listings = queue, tree, listings
        self._notices, self._node_name = notices, node_name[:63]

    def resolve(self, key: str, cause: Change) -> None:
        """Send our version of a file beside the other writer's. A database takes its companions."""
        key = cause.database or key
        ours = self._key_beside(key, cause.token)
        if cause.database and not self._queue.of(key):
            self._copy_database(key, ours, cause.pods)
        companions = self._queue.companions_of(key)
        self._send_elsewhere(key, ours)
        for ending in COMPANION_SUFFIXES:
            node = self._tree.at(key + ending)
            if any(each.key == key + ending for each in companions) or (
                node and node.content.draft
            ):
                self._send_elsewhere(key + ending, ours + ending, database=ours)
        self._listings.expire(split_key(key)[0])
        text = f"was changed by another writer too. This node's version is stored as {ours!a}"
        self._notices.add("WriteConflict", key, text, cause.pods)

    def _copy_database(self, key: str, ours: str, pods: set[str]) -> None:
        """Only its companion has changed here, and that is of no use without it."""
        if (node := self._tree.at(key)) and node.content.base:
            self._queue.add(Change(key, node.content, set(pods)), 0, stored=True)

    def _send_elsewhere(self, key: str, ours: str, database: str = "") -> None:
        node = self._tree.at(key)
        for change in list(self._queue.of(key)):
            if change.content:
                self._queue.redirect(change, ours)
                change.database = change.database and database
            elif change.stage is not Stage.SENDING:  # It would delete the other writer's object.
                self._queue.remove(change)
        if node:
            node.content.standing = Standing.CONFLICTED
            self._tree.overtake(node)

    def _key_beside(self, key: str, token: str) -> str:
        folder, rest = split_key(key)
        when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        ending = f".conflict-{self._node_name}-{when}-{token[:4]}"
        room = LONGEST_NAME - len(ending) - len(LINK_SUFFIX)
        name = shown_name(rest).encode()[:room].decode(errors="ignore")
        return folder + name + ending + rest.removeprefix(shown_name(rest))

"""Modes, owners and times: what is shown, who may do what, and how they are changed.

Who may use a volume is set by its options and the pod's fsGroup, and not file by file. So the
kernel cannot check it. A file's own mode counts for running it, and for users outside the volume's
owner and group.
"""

import errno
import os
import stat
import time
from contextlib import suppress

from agent.helpers.fuse import wire
from agent.helpers.stagedfs.calls.callers import Caller
from agent.helpers.stagedfs.calls.recorder import Recorder
from agent.helpers.stagedfs.local.content import Standing
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.view.downloads import Downloads
from agent.helpers.stagedfs.view.listings import Listings
from agent.helpers.stagedfs.view.tree import Node, Tree
from agent.helpers.stagedfs.waiting import Wait, failure, stale

_RECENT_NS = 60 * 10**9


class FileAttributes:
    def __init__(
        self, tree: Tree, listings: Listings, downloads: Downloads, recorder: Recorder
    ) -> None:
        self._tree, self._listings = tree, listings
        self._downloads, self._recorder = downloads, recorder

    def are_known(self, node: Node) -> bool:
        base = node.content.base
        return not node.is_folder and (not base or base.headers is not None)

    def learn(self, node: Node) -> None:
        """Raises Wait until they are known. What programs work on now does not wait for long."""
        if node.is_folder:
            self._learn_of_folder(node)
        elif fetching := self._downloads.fetch_headers(node.content):
            if not node.content.is_pending:
                raise Wait(fetching)
            self._listings.wait_briefly(fetching)

    def _learn_of_folder(self, node: Node) -> None:
        """A folder is as new as the newest object below it. If that is not known, it is new."""
        content, newest = node.content, time.time_ns()
        is_recent = newest - (content.metadata.mtime_ns or 0) < _RECENT_NS
        if node.is_dated and content.handles:  # tar takes a change of time for a change of files.
            return
        if node.parent and node.is_named and not (is_recent and content.is_pending):
            try:
                listing = self._listings.surveyed(node.key)
                if (marker := listing.entries.get("")) and not content.is_pending:
                    self._tree.set_base(node, marker)
                    if fetching := self._downloads.fetch_headers(content):
                        raise Wait(fetching)
                newest = newest if listing.is_vast else listing.newest_ns
            except Wait as wait:
                self._listings.wait_briefly(wait.event)
        own = content.shown_metadata().mtime_ns or 0
        if newest > own and not is_recent:
            content.metadata = content.metadata._replace(mtime_ns=newest)
        node.is_dated = True

    def shown(self, node: Node, caller: Caller) -> tuple[wire.Attributes, bool]:
        """What a caller sees, and whether any other would see the same."""
        mode, uid, gid, mtime_ns = node.content.shown_metadata()
        terms = caller.terms
        if mode is None or node.kind == stat.S_IFLNK:
            mode = terms.owner.mode_of(node.kind)
        uid = terms.uid if uid is None else uid
        attributes = wire.Attributes(
            node.number,
            0 if node.is_folder else node.content.size,
            time.time_ns() if mtime_ns is None else mtime_ns,
            node.kind | stat.S_IMODE(mode),
            caller.uid if uid is None else uid,
            terms.gid if gid is None else gid,
        )
        return attributes, uid is not None

    def require(self, node: Node, caller: Caller, wanted: int) -> None:
        """Raise EACCES unless the caller has these rights, as for `os.access`. Raises Wait."""
        owner = caller.terms.owner
        if wanted & os.W_OK and caller.terms.read_only:
            raise failure(errno.EROFS)
        if wanted & os.X_OK and not node.is_folder:
            self.learn(node)
            if not self.shown(node, caller)[0].mode & 0o111:
                raise failure(errno.EACCES)
            wanted = wanted & ~os.X_OK | os.R_OK
        if owner.gives_member(caller.uid, caller.groups, node.kind, wanted):
            return
        if not owner.gives_anyone(stat.S_IFDIR, os.X_OK):
            raise failure(errno.EACCES)
        self.learn(node)
        mode, uid, _, _ = node.content.shown_metadata()
        is_private = mode is not None and uid is not None and not mode & stat.S_IROTH
        if uid != caller.uid and (is_private or not owner.gives_anyone(node.kind, wanted)):
            raise failure(errno.EACCES)

    def change(self, node: Node, wanted: Metadata, caller: Caller) -> None:
        content = node.content
        if content.standing is not Standing.LIVE:
            raise stale()
        before = content.shown_metadata()
        content.metadata = wanted.over(content.metadata)
        after = content.shown_metadata()
        if node.is_folder and (node.children or not self._is_known_empty(node)):
            before = before._replace(mtime_ns=after.mtime_ns)  # What is in it gives it its time.
        if after != before and node.parent and node.is_named and not content.draft:
            is_stored = node.is_stored or (node.is_folder and not content.changes)
            self._recorder.add(self._recorder.storing(node, caller.pod), stored=is_stored)

    def _is_known_empty(self, folder: Node) -> bool:
        with suppress(OSError):
            listing = self._listings.known(folder.key)
            return not listing or not any(listing.entries)
        return False

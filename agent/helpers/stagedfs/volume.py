"""Makes the parts of one staged volume, and joins them. Tests give it a fake bucket."""

from collections.abc import Callable
from typing import NamedTuple

from agent.helpers.stagedfs.calls.attributes import FileAttributes
from agent.helpers.stagedfs.calls.callers import Callers
from agent.helpers.stagedfs.calls.files import Files
from agent.helpers.stagedfs.calls.handles import Writers
from agent.helpers.stagedfs.calls.names import Names
from agent.helpers.stagedfs.calls.recorder import Recorder
from agent.helpers.stagedfs.calls.room import Room
from agent.helpers.stagedfs.local.changes import ChangeQueue
from agent.helpers.stagedfs.local.disk import Disk
from agent.helpers.stagedfs.local.journal import Journal, numbers_after, open_journal
from agent.helpers.stagedfs.local.migration import take_over_plain_files
from agent.helpers.stagedfs.notices import Notices
from agent.helpers.stagedfs.store.bucket import Bucket
from agent.helpers.stagedfs.terms import Terms
from agent.helpers.stagedfs.upload.conflicts import Conflicts
from agent.helpers.stagedfs.upload.pace import Pace
from agent.helpers.stagedfs.upload.parts import Line
from agent.helpers.stagedfs.upload.uploads import Uploads
from agent.helpers.stagedfs.view.downloads import Downloads
from agent.helpers.stagedfs.view.listings import Listings
from agent.helpers.stagedfs.view.shelf import Shelf
from agent.helpers.stagedfs.view.tree import Tree
from agent.helpers.stagedfs.waiting import Allowance

_MOST_BUFFERED = 128 << 20
_COPIES = 8
"""Bytes on their way are in memory about three times in each direction. The rest is for names."""


class Place(NamedTuple):
    """Where a daemon runs."""

    folder: str
    node_name: str
    keep_free: int
    """How much of the node's disk it must leave."""
    memory: int
    longest_key: int
    pod_of: Callable[[int], str]
    is_held: Callable[[str], bool]


class StagedVolume:
    def __init__(self, bucket: Bucket, place: Place, all_terms: list[Terms]) -> None:
        self.bucket, self.folder = bucket, (folder := place.folder)
        db = open_journal(folder)
        numbers = numbers_after(db)
        buffered = min(_MOST_BUFFERED, place.memory // _COPIES)

        self.disk = disk = Disk(folder, numbers, 0, place.keep_free)
        self.queue = queue = ChangeQueue(disk, numbers)
        self.journal = journal = Journal(folder, db, disk, queue)

        self.listings = listings = Listings(bucket, 0)
        self.tree = tree = Tree(listings, queue, disk, Shelf(folder), numbers)
        self.downloads = downloads = Downloads(bucket, disk, listings, buffered)

        self.notices = notices = Notices()
        line = Line(bucket, disk, journal, Pace(queue), Allowance(buffered))
        conflicts = Conflicts(queue, tree, listings, notices, place.node_name)
        self.uploads = uploads = Uploads(line, queue, tree, listings, conflicts, notices)

        self.callers = Callers(place.pod_of)
        self.writers = writers = Writers(folder, tree, disk.files, place.is_held)
        disk.on_rebase = writers.note_rebased
        self.recorder = recorder = Recorder(queue, journal, writers, place.is_held)
        self.room = room = Room(disk, queue, uploads, line.pace)
        self.files = Files(tree, disk, downloads, room, recorder, writers, line)
        self.names = Names(tree, listings, queue, disk, room, recorder, place.longest_key)
        self.attributes = FileAttributes(tree, listings, downloads, recorder)
        self._numbers = numbers
        self._pods: set[str] = set()
        self.set_terms(all_terms)

    async def recover(self) -> None:
        """Take up what the last daemon left. Then `uploads.run` and calls may begin."""
        self.journal.recover()
        await take_over_plain_files(self.folder, self.disk, self.queue, self.journal, self._numbers)
        self.tree.recover()

    def close(self) -> None:
        """For tests. A daemon just exits."""
        self.disk.files.close()
        self.writers.close()
        self.journal.close()

    def set_terms(self, all_terms: list[Terms]) -> None:
        """Those of the pods that have the volume now. There is at least one."""
        self.callers.set_terms(all_terms)
        self.disk.limit = max(terms.size for terms in all_terms)
        ttl = min(terms.ttl for terms in all_terms)
        pods = {terms.pod for terms in all_terms}
        # A new pod may be the next step after one on another node, and must see its files.
        if ttl < self.listings.ttl or pods - self._pods:
            self.listings.expire()
        self.listings.ttl, self._pods = ttl, pods

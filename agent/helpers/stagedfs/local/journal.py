"""The queue and its layers in SQLite, so that the next daemon goes on from there. A stored format.

`write` makes all that has happened so far one transaction, which outlasts the daemon. `require`
and `reach` wait until a transaction outlasts a power cut too, with one sync for all who wait.

Invariants:
- A layer's bytes are durable before its row is. A small layer's are in the row itself.
- A file is removed only once no durable row names it.
- `PENDING_MARK` exists whenever the journal has a change.
"""

import errno
import itertools
import json
import os
import sqlite3
import time
from contextlib import suppress

from agent.helpers.stagedfs import DATA, JOURNAL, PENDING_MARK, UPLOADS
from agent.helpers.stagedfs.local.changes import (
    COMPANION_SUFFIXES,
    DOUBT_SECONDS,
    Change,
    ChangeQueue,
    Stage,
)
from agent.helpers.stagedfs.local.content import DRAFT, Content, Edit, Layer
from agent.helpers.stagedfs.local.disk import Disk
from agent.helpers.stagedfs.local.layer_files import IN_THE_ROW, sync_path
from agent.helpers.stagedfs.local.ranges import Ranges
from agent.helpers.stagedfs.store.bucket import Stored, Upload
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.waiting import SharedTasks, Wait, in_a_thread, now

FORMAT = 1

_PAGE = 4096
_QUICK_SYNC = 0.005
_LARGEST_LOG = 16 << 20
_SCHEMA = f"""
BEGIN;
CREATE TABLE changes (
    number INTEGER PRIMARY KEY, key TEXT, content INTEGER, size INTEGER, since REAL, details TEXT
);
CREATE TABLE contents (number INTEGER PRIMARY KEY, base_rank INTEGER, base TEXT);
CREATE TABLE layers (
    file INTEGER PRIMARY KEY, content INTEGER, rank INTEGER, size INTEGER, cut INTEGER,
    edit INTEGER, ranges BLOB, data BLOB
);
CREATE TABLE doubts (key TEXT PRIMARY KEY, token TEXT, until REAL);
CREATE TABLE uploads (id TEXT PRIMARY KEY, key TEXT);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def open_journal(folder: str) -> sqlite3.Connection:
    """Open or create it. The log gets its room at once, so that a full disk stops no upload."""
    for name in (DATA, UPLOADS):
        os.makedirs(f"{folder}/{name}", exist_ok=True)
    disk = os.statvfs(folder)
    room = min(_LARGEST_LOG, disk.f_blocks * disk.f_frsize // 32)
    db = sqlite3.connect(f"{folder}/{JOURNAL}", isolation_level=None)
    for setting in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL"):
        db.execute(f"PRAGMA {setting}")
    db.execute(f"PRAGMA wal_autocheckpoint = {room // 2 // _PAGE}")
    (found,) = db.execute("PRAGMA user_version").fetchone()
    if not found:
        db.executescript(_SCHEMA)
    elif found != FORMAT:
        raise sqlite3.DatabaseError(f"it has format {found}, and this release reads {FORMAT}")
    with suppress(OSError), open(f"{folder}/{JOURNAL}-wal", "r+b") as log:
        os.posix_fallocate(log.fileno(), 0, room)
    sync_path(folder)
    return db


def numbers_after(db: sqlite3.Connection) -> "itertools.count[int]":
    """The one count that changes, contents, layers and ranks all draw from."""
    (highest,) = db.execute(
        "SELECT max(n) FROM (SELECT max(number) n FROM changes UNION SELECT max(file) FROM layers "
        "UNION SELECT max(number) FROM contents)"
    ).fetchone()
    return itertools.count((highest or 0) + 1)


class Journal:
    def __init__(self, folder: str, db: sqlite3.Connection, disk: Disk, queue: ChangeQueue) -> None:
        self._folder, self._db, self._disk, self._queue = folder, db, disk, queue
        self._log = os.open(f"{folder}/{JOURNAL}-wal", os.O_RDONLY)
        self._written = self._synced = 0
        """The numbers of the last transaction, and of the last durable one."""
        self._syncing = SharedTasks()
        self._is_quick = True
        """Whether the last sync took less time than handing it to a thread would."""
        self._doubts: dict[str, tuple[str, float]] = {}
        self._statements: list[tuple[str, tuple[str, ...]]] = []
        self._deep: dict[Content, int] = {}
        """The contents that were written since the last sync, each with its highest rank."""
        self._is_marked = os.path.lexists(f"{folder}/{PENDING_MARK}")

    def close(self) -> None:
        os.close(self._log)
        self._db.close()

    def begin_upload(self, upload: Upload) -> None:
        self._statements.append(("REPLACE INTO uploads VALUES (?, ?)", (upload.id, upload.key)))

    def end_upload(self, upload: Upload) -> None:
        self._statements.append(("DELETE FROM uploads WHERE id = ?", (upload.id,)))

    def unfinished_uploads(self) -> list[Upload]:
        return [Upload(*row) for row in self._db.execute("SELECT key, id FROM uploads")]

    def write(self) -> int:
        """Returns the transaction's number. After an OSError, the next call makes up for it."""
        queue, disk = self._queue, self._disk
        doubts = dict(queue.doubts)
        if not (queue.unrecorded or disk.unrecorded or self._statements or doubts != self._doubts):
            return self._written
        if queue and not self._is_marked:
            with suppress(FileExistsError):
                os.symlink("the-journal-has-the-pending-files", f"{self._folder}/{PENDING_MARK}")
            sync_path(f"{self._folder}/{UPLOADS}")
            self._is_marked = True
        try:
            with self._db:
                self._db.execute("BEGIN")
                recorded = {content: self._write_content(content) for content in disk.unrecorded}
                for change in queue.unrecorded.values():
                    self._write_change(change)
                for statement in self._statements:
                    self._db.execute(*statement)
                if doubts != self._doubts:
                    self._db.execute("DELETE FROM doubts")
                    ahead = time.time() - now()
                    rows = ((key, token, until + ahead) for key, (token, until) in doubts.items())
                    self._db.executemany("INSERT INTO doubts VALUES (?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
            raise OSError(code, f"the journal on the node's disk: {error}") from error
        for content, layers in recorded.items():
            content.recorded = layers
            if layers and len(layers) > 1:
                self._deep[content] = max(rank for rank, _ in layers.values())
        queue.unrecorded, disk.unrecorded, self._statements, self._doubts = {}, {}, [], doubts
        self._written += 1
        return self._written

    def _write_change(self, change: Change) -> None:
        if change.stage is Stage.GONE:
            self._db.execute("DELETE FROM changes WHERE number = ?", (change.number,))
            return
        content, metadata = change.content, change.metadata
        details = {
            "pods": sorted(change.pods),
            "metadata": [metadata.mode, metadata.uid, metadata.gid, metadata.mtime_ns],
            "replaces": change.replaces,
            "occupied": change.occupied,
            "etag": change.etag,
            "follows": change.follows and change.follows.number,
            "database": change.database,
            "empty": change.is_empty,
            "token": change.token,
            "sent": change.was_sent,
            "queued": round(change.queued - change.since, 3),
        }
        size = content.size_at(change.number) if content else 0
        since = time.time() - (now() - change.since)
        row = change.number, change.key, content and content.number, size, since
        self._db.execute("REPLACE INTO changes VALUES (?,?,?,?,?,?)", (*row, json.dumps(details)))

    def _write_content(self, content: Content) -> dict[int, tuple[int, int]] | None:
        """Bring a content's rows up to date. Returns what `Content.recorded` then is."""
        before, execute = content.recorded or {}, self._db.execute
        layers = {layer.file: layer for layer in _to_record(content)}
        for file in before.keys() - layers.keys():
            execute("DELETE FROM layers WHERE file = ?", (file,))
        if not content.changes:
            execute("DELETE FROM contents WHERE number = ?", (content.number,))
            return None
        if large := unsynced_files(content):
            self._disk.files.make_durable(large)
        for file, layer in layers.items():
            if before.get(file) != (layer.rank, layer.ranges.total):
                data = None
                if layer.ranges.total <= IN_THE_ROW:
                    data = b"".join(self._disk.files.read(file, *s) for s in layer.ranges)
                row = file, content.number, layer.rank, layer.size, layer.cut, int(layer.edit)
                row_and_bytes = *row, layer.ranges.pack(), data
                execute("REPLACE INTO layers VALUES (?,?,?,?,?,?,?,?)", row_and_bytes)
        base = content.base and [*content.base[:4], content.base.headers]
        about = content.number, content.base_rank, json.dumps(base)
        execute("REPLACE INTO contents VALUES (?,?,?)", about)
        return {file: (layer.rank, layer.ranges.total) for file, layer in layers.items()}

    def require(self, transaction: int) -> None:
        """Raises Wait until that transaction is durable."""
        if self._synced < transaction:
            raise Wait(self._syncing.join(None, self._sync))

    async def reach(self, transaction: int) -> None:
        while self._synced < transaction:
            await self._syncing.join(None, self._sync)

    async def _sync(self) -> None:
        transaction, was_empty = self.write(), not self._queue
        obsolete, deep = len(self._disk.obsolete), self._deep
        self._deep = {}
        try:
            began = now()
            if self._is_quick:
                os.fdatasync(self._log)
            else:
                await in_a_thread(os.fdatasync, self._log)
            self._is_quick = now() - began < _QUICK_SYNC
        except OSError as error:  # The kernel reports this only once, so a second try would lie.
            raise RuntimeError(f"the journal cannot be synced: {error}") from error
        self._synced = transaction
        for file in self._disk.obsolete[:obsolete]:
            self._disk.files.remove(file)
        del self._disk.obsolete[:obsolete]
        for content, rank in deep.items():
            self._disk.merge_if_deep(content, rank)
        if was_empty and transaction == self._written and not self._queue and self._is_marked:
            os.unlink(f"{self._folder}/{PENDING_MARK}")
            self._is_marked = False
        self._queue.progress.fire()

    def recover(self) -> None:
        """Fill the queue from the journal, and remove the files that it does not name."""
        db, disk, queue = self._db, self._disk, self._queue
        os.fdatasync(self._log)
        contents = {}
        for number, base_rank, text in db.execute("SELECT * FROM contents"):
            base = (fields := json.loads(text)) and Stored(*fields)
            contents[number] = Content(number, base, base_rank, recorded={})
        named, inline = set(), []
        for file, of, rank, size, cut, edit, packed, data in db.execute("SELECT * FROM layers"):
            layer = Layer(file, rank, size, cut, Edit(edit), Ranges.unpack(packed))
            if data is None:
                disk.files.adopt(file)
                named.add(str(file))
            else:
                inline.append((layer, data))
            contents[of].layers.append(layer)
            contents[of].recorded[file] = rank, layer.ranges.total  # type: ignore[index]
        for name in set(os.listdir(f"{self._folder}/{DATA}")) - named:
            os.unlink(f"{self._folder}/{DATA}/{name}")
        for layer, data in inline:
            self._put_back(layer, data)
        for content in contents.values():
            content.layers.sort(key=lambda layer: layer.rank)
        for key, token, until in db.execute("SELECT * FROM doubts"):
            self._doubts[key] = token, now() + min(until - time.time(), DOUBT_SECONDS)
        queue.doubts = dict(self._doubts)
        for row in db.execute("SELECT * FROM changes ORDER BY number"):
            queue.restore(change := _change_of(row, contents))
            if change.was_sent:
                endings = COMPANION_SUFFIXES if change.content else ()
                keys = (change.key + ending for ending in ("", *endings))
                queue.doubts |= dict.fromkeys(keys, (change.token, now() + DOUBT_SECONDS))
        queue.hurry()
        for content in contents.values():
            disk.charge(content)
        self._written += 1  # So that the first sync also clears a mark that is left over.

    def _put_back(self, layer: Layer, data: bytes) -> None:
        """Make a small layer's file again, from its row."""
        position = 0
        for start, end in layer.ranges:
            self._disk.files.write(layer.file, start, data[position : position + end - start])
            position += end - start


def _change_of(
    row: tuple[int, str, int | None, int, float, str], contents: dict[int, Content]
) -> Change:
    number, key, content, _, since, text = row
    details = json.loads(text)
    change = Change(
        key,
        None if content is None else contents[content],
        set(details["pods"]),
        Metadata(*details["metadata"]),
        replaces=details["replaces"],
        occupied=details["occupied"],
        etag=details["etag"],
        follows=details["follows"] and contents.get(details["follows"], Content(0)),
        database=details["database"],
        is_empty=details["empty"],
        token=details["token"],
        was_sent=details["sent"],
        since=now() - max(0, time.time() - since),
        number=number,
    )
    change.queued = change.since + details["queued"]
    if change.content:
        change.content.metadata = change.metadata
    return change


def _to_record(content: Content, rank: int = DRAFT - 1) -> list[Layer]:
    if not content.changes and rank < DRAFT:
        return []
    if content.needs_cache(rank):
        return [layer for layer in content.layers if layer.rank <= rank]
    return content.unstored(rank)


def unsynced_files(content: Content, rank: int = DRAFT - 1) -> list[int]:
    """The files that must be synced before the content can be recorded up to that rank."""
    recorded = content.recorded or {}
    return [
        layer.file
        for layer in _to_record(content, rank)
        if layer.ranges.total > IN_THE_ROW
        and recorded.get(layer.file) != (layer.rank, layer.ranges.total)
    ]

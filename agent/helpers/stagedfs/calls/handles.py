"""The files that are open, and the notes by which their writers go on if this daemon dies.

A note is up to date before a call that changes its file returns. A file that a note cannot describe
has none, so that its calls fail after a crash. That includes every file that a program has opened
to update it in place: a database's locks and shared memory do not reach from one mount to the next.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from agent.helpers import writer_notes
from agent.helpers.stagedfs.local.content import DRAFT, Content, Edit, Standing
from agent.helpers.stagedfs.local.layer_files import LayerFiles, write_exactly
from agent.helpers.stagedfs.view.downloads import Stream
from agent.helpers.stagedfs.view.tree import Node, Tree
from agent.helpers.writer_notes import CARRIED, ROOM_FOR_NOTE, SLOT, UNKNOWN, WriterNote

_FROM_SCRATCH = os.O_TRUNC | os.O_EXCL | os.O_APPEND


@dataclass(eq=False, slots=True)
class Handle:
    """One `open`."""

    content: Content
    node: int
    number: int
    flags: int
    writes: bool = False
    appends: bool = False
    pod: str = ""
    opener: int = 0
    open_request: int = 0
    is_relays: bool = False
    may_write: bool = True
    """False for a file that exists, on a volume without allow-overwrite."""
    writers: set[int] = field(default_factory=set)
    """The threads that have written through it since the last version."""
    last_write: tuple[int, int] = (0, 0)
    """Its thread and its request."""
    has_emptied: bool = False
    """It has made or emptied the file since then."""
    has_changed: bool = False
    """It has ever changed the file."""
    synced_at: float = -1
    streams: list[Stream] = field(default_factory=list)


@dataclass(slots=True)
class _Slot:
    offset: int
    note: WriterNote | None = None
    version_ns: int = UNKNOWN
    """The file's time when it last had no draft."""
    has_bytes: bool = False


class Writers:
    def __init__(
        self, folder: str, tree: Tree, layers: LayerFiles, is_held: Callable[[str], bool]
    ) -> None:
        self.handles: dict[Content, list[Handle]] = {}
        """Those that are open for writing."""
        self._tree, self._layers, self._is_held = tree, layers, is_held
        self._path, self._pid = f"{folder}/{writer_notes.FILE}", os.getpid()
        self._slots: dict[Content, _Slot] = {}
        self._free = [SLOT * index for index in reversed(range(writer_notes.MOST_NOTES))]
        self._changed: set[Content] = set()
        self._fd: int | None = None
        self._start_anew()

    def _start_anew(self) -> None:
        """Leave no note. It needs no room on the disk."""
        self.close()
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        for slot in self._slots.values():
            slot.note, slot.has_bytes = None, False

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def add(self, handle: Handle) -> None:
        self.handles.setdefault(handle.content, []).append(handle)
        self.note_change(handle.content)

    def remove(self, handle: Handle) -> None:
        self.handles[handle.content].remove(handle)
        if not self.handles[handle.content]:
            del self.handles[handle.content]
        self.note_change(handle.content)

    def note_change(self, content: Content, *, of_bytes: bool = False) -> None:
        self._changed.add(content)
        if of_bytes and (slot := self._slots.get(content)):
            slot.has_bytes = False

    def note_version(self, content: Content) -> None:
        """A draft begins. At the `open`, its object's own time may not have been known."""
        if slot := self._slots.get(content):
            slot.version_ns = content.shown_metadata().mtime_ns or UNKNOWN

    def note_any_moved(self) -> None:
        """Files may have got other names, or lost theirs."""
        for content, slot in self._slots.items():
            node = self._node_of(content)
            if (node and node.key) != (slot.note and slot.note.key):
                self._changed.add(content)

    def note_rebased(self, content: Content) -> None:
        """Its unsaved bytes have moved to another layer, and no call may follow for long."""
        if (slot := self._slots.get(content)) and slot.note:
            self._save(content, slot)

    def before_commit(self, content: Content) -> None:
        """Appended bytes must never be in both a note and the journal, or they would come twice."""
        self.note_change(content, of_bytes=True)
        if content.appenders and (slot := self._slots.get(content)):
            self._write(slot, None)

    def save(self, *, is_journal_current: bool) -> None:
        """Bring the notes up to date. They take for granted all that the journal should have."""
        if not is_journal_current:
            self._start_anew()
            return
        while self._changed:
            content = self._changed.pop()
            if content in self.handles and content not in self._slots and self._free:
                self._slots[content] = _Slot(self._free.pop())
            if slot := self._slots.get(content):
                self._save(content, slot)
                if content not in self.handles:
                    self._free.append(self._slots.pop(content).offset)

    def _save(self, content: Content, slot: _Slot) -> None:
        if not content.draft:
            slot.version_ns = content.shown_metadata().mtime_ns or UNKNOWN
        note, unsaved = self._describe(content, slot.version_ns), b""
        if note and content.draft and note.start < note.end and not (note.layer or slot.has_bytes):
            unsaved = self._layers.read(content.draft.file, note.start, note.end)
        self._write(slot, note, unsaved)

    def _write(self, slot: _Slot, note: WriterNote | None, unsaved: bytes = b"") -> None:
        if note == slot.note and not unsaved:
            return
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            if unsaved:
                write_exactly(self._fd, slot.offset + ROOM_FOR_NOTE, unsaved)
                slot.has_bytes = True
            write_exactly(self._fd, slot.offset, note.pack() if note else writer_notes.EMPTY)
            slot.note = note
        except OSError:
            self._start_anew()

    def _node_of(self, content: Content) -> Node | None:
        node = self._tree.showing(content)
        return node if node and node.is_named and content.standing is Standing.LIVE else None

    def _describe(self, content: Content, version_ns: int) -> WriterNote | None:
        handles, draft = self.handles.get(content), content.draft
        if not handles or not (node := self._node_of(content)) or not _can_go_on(handles):
            return None
        first, end = handles[0], content.size
        start = draft.cut if draft else end
        if draft and (draft.ranges.total != end - start or draft.ranges.lacking(start, end)):
            return None
        flags = os.O_RDWR | CARRIED | (os.O_APPEND if first.appends else 0)
        version = UNKNOWN, UNKNOWN
        if draft and (draft.edit is Edit.REPLACE or node.replaces) and not start:
            flags |= os.O_CREAT | os.O_TRUNC
        elif not (content.base or content.changes):
            only_appends = first.appends and content.edit_at(DRAFT) is Edit.APPEND
            flags |= os.O_CREAT | (0 if only_appends else os.O_EXCL)
        elif not first.appends or (draft and draft.edit is not Edit.APPEND):
            version = content.size_at(DRAFT - 1), version_ns
            if version_ns == UNKNOWN:
                return None
        mode, uid, gid, mtime_ns = (UNKNOWN if it is None else it for it in content.metadata)
        writer, request = max((each.last_write for each in handles), key=lambda last: last[1])
        return WriterNote(
            self._pid,
            first.node,
            flags,
            first.opener,
            first.is_relays,
            writer,
            request or first.open_request,
            all(self._is_held(each.pod) for each in handles),
            *version,
            start,
            end,
            draft.file if draft and not self._layers.is_in_memory(draft.file) else 0,
            bool(draft),
            mode,
            uid,
            gid,
            mtime_ns,
            tuple(each.number for each in handles),
            node.key,
        )


def _can_go_on(handles: list[Handle]) -> bool:
    """One writer may, or several that only append, unless a file was opened to be updated."""
    first = handles[0]
    for each in handles:
        harmless = _FROM_SCRATCH | (CARRIED if each.is_relays else 0)
        is_update = each.flags & os.O_ACCMODE != os.O_WRONLY and not each.flags & harmless
        is_shared = len(handles) > 1 and not (each.appends and each.node == first.node)
        if is_update or is_shared or not each.may_write:
            return False
    return len(handles) <= writer_notes.MOST_HANDLES

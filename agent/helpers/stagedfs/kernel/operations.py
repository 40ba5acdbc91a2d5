"""What a staged volume answers to each FUSE request."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from agent.helpers.fuse import requests, wire
from agent.helpers.fuse.access import GIVE_UP, RELAY_IS_READY, rights_needed
from agent.helpers.fuse.requests import Request
from agent.helpers.stagedfs import BARRIER, CONDITIONS, READ_AHEAD
from agent.helpers.stagedfs.calls.callers import Caller
from agent.helpers.stagedfs.calls.folders import FolderCursor
from agent.helpers.stagedfs.calls.handles import Handle
from agent.helpers.stagedfs.calls.recorder import Condition
from agent.helpers.stagedfs.local.content import Content, Standing
from agent.helpers.stagedfs.local.disk import BLOCK
from agent.helpers.stagedfs.store.bucket import StoreError, Trouble
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.view.tree import BARRIER_NODE, LONGEST_NAME, Node
from agent.helpers.stagedfs.view.walks import Walk
from agent.helpers.stagedfs.volume import StagedVolume
from agent.helpers.stagedfs.waiting import Signal, Wait, call_began, failure, now, stale

LARGEST_WRITE = 1 << 20

Body = bytes | bytearray | None

_NO_REPLACE = 1
_TO_RUN = 0x20  # Among the flags of an `open` that `execve` makes.
_UNKNOWN_INODE = 0xFFFFFFFF
_LONGEST_NAME_SECONDS = 60
_WAIT_FOR_RELAY = 10.0
_WANTED = (
    wire.CAN_TRUNCATE_IN_OPEN
    | wire.CAN_WRITE_BIG
    | wire.CAN_READ_ASYNC
    | wire.CAN_READDIRPLUS
    | wire.CAN_CHOOSE_READDIRPLUS
    | wire.CAN_LOOK_UP_IN_PARALLEL
    | wire.CAN_SET_MAX_PAGES
)
"""Locks are not among them, so the kernel keeps those."""


class Operations:
    def __init__(self, volume: StagedVolume, *, awaits_relay: bool) -> None:
        self._volume = volume
        self._tree, self._files, self._names = volume.tree, volume.files, volume.names
        self._attributes, self._downloads = volume.attributes, volume.downloads
        tree, listings = volume.tree, volume.listings
        self._reading = Walk(tree, listings, stat.S_IFREG, 1, self._read_ahead)
        self._asking = Walk(tree, listings, stat.S_IFREG, 2, self._ask_ahead)
        self._listing = Walk(tree, listings, stat.S_IFDIR, 4, self._list_ahead)
        self._dating = Walk(tree, listings, stat.S_IFDIR, 8, self._list_ahead)
        self._barrier = Node(BARRIER_NODE, stat.S_IFREG, Content(0))
        self._handles: dict[int, Handle] = {}
        self._folders: dict[int, FolderCursor] = {}
        self._condition: Condition | None = None
        self._relay_is_ready = Signal()
        self._awaits_relay_until = now() + _WAIT_FOR_RELAY if awaits_relay else 0
        self._repeating: dict[int, float] = {}
        """By thread: when it got ESTALE, on which the kernel repeats a call, but only once."""
        self._answers: dict[type[Request], Callable[[Any, Node, Caller], Body]] = {
            requests.Lookup: self._look_up,
            requests.GetAttributes: self._get_attributes,
            requests.SetAttributes: self._set_attributes,
            requests.Access: self._access,
            requests.ReadLink: self._read_link,
            requests.Open: self._open,
            requests.Create: self._create,
            requests.OpenFolder: self._open_folder,
            requests.MakeNode: self._make,
            requests.MakeFolder: self._make,
            requests.Symlink: self._make,
            requests.HardLink: self._make,
            requests.Remove: self._remove,
            requests.Rename: self._rename,
        }
        self._answers_with_no_node: dict[type[Request], Callable[[Any], Body]] = {
            requests.Init: lambda it: wire.init_out(
                READ_AHEAD, it.offered & _WANTED, LARGEST_WRITE
            ),
            requests.Forget: self._forget,
            requests.StatFilesystem: self._statfs,
            requests.Read: self._read,
            requests.Write: self._write,
            requests.Flush: self._flush,
            requests.Sync: self._sync,
            requests.SyncFolder: self._sync,
            requests.ReadFolder: self._read_folder,
            requests.Release: self._release,
        }

    def answer(self, request: Request) -> tuple[Body, Condition | None]:
        """The reply, and what it must wait for. Raises OSError, or Wait."""
        self._condition = None
        if answer := self._answers_with_no_node.get(type(request)):
            body = answer(request)
        elif answer_on_node := self._answers.get(type(request)):
            self._tree.trim()
            node, caller = self._node(request.node), self._caller(request)
            if wanted := rights_needed(request):
                self._attributes.require(node, caller, wanted)
            body = answer_on_node(request, node, caller)
        else:
            raise failure(errno.ENOSYS)
        return body, self._volume.recorder.end_call() or self._condition

    def note_failure(self, request: Request, error: OSError) -> None:
        """An error number cannot give the store's reason, so the pod is told that."""
        if error.errno == errno.ESTALE:
            self._repeating = dict(list(self._repeating.items())[-100:])
            self._repeating[request.pid] = call_began.get()
        if isinstance(error, StoreError) and error.trouble is not Trouble.CHANGED:
            with suppress(OSError):
                key = self._node(request.node).key + getattr(request, "name", "")
                pods = [self._caller(request).pod]
                self._volume.notices.add("CallFailed", key, f"cannot be used: {error.reason}", pods)

    def _node(self, number: int) -> Node:
        return self._barrier if number == BARRIER_NODE else self._tree.get(number)

    def _caller(self, request: Request) -> Caller:
        return self._volume.callers.get(request.pid, request.uid)

    def _shown(self, node: Node, caller: Caller) -> tuple[wire.Attributes, int]:
        """The attributes, and for how long the kernel may keep them."""
        attributes, is_fixed = self._attributes.shown(node, caller)
        are_known = self._attributes.are_known(node)
        node.was_guessed = not are_known
        callers = self._volume.callers
        # A walk goes on only if it hears that what it has fetched is used.
        may_keep = are_known and callers.have_one_owner and not self._asking.awaits(node)
        may_keep = may_keep and (is_fixed or callers.is_only_viewer(caller.uid))
        return attributes, int(may_keep and not node.content.appenders)

    def _entry(self, node: Node, caller: Caller) -> bytes:
        attributes, seconds = self._shown(node, caller)
        name_seconds = 1
        if node.was_guessed and not node.is_folder:
            name_seconds = 0
        elif node.parent and (listing := self._volume.listings.known(node.parent.key)):
            left = min(listing.until(node.name) - call_began.get(), self._volume.listings.ttl)
            name_seconds = int(max(1, min(left, _LONGEST_NAME_SECONDS)))
        return wire.entry_out(
            node.number, 0, attributes, name_seconds=name_seconds, attribute_seconds=seconds
        )

    def _enter(self, node: Node, caller: Caller) -> bytes:
        node.lookups += 1
        return self._entry(node, caller)

    def _look_up(self, request: requests.Lookup, folder: Node, caller: Caller) -> bytes:
        """It does not wait for a file's headers, since `rm` and `mv` have no use for them."""
        if request.name == RELAY_IS_READY and caller.is_relay:
            self._awaits_relay_until = 0
            self._relay_is_ready.fire()
            raise failure(errno.ENOENT)
        if request.name == CONDITIONS and self._volume.bucket.obeys_conditions is False:
            raise failure(errno.ENOTSUP)
        node = self._barrier if request.name == BARRIER else self._tree.find(folder, request.name)
        if not node:
            raise failure(errno.ENOENT)
        if not node.is_folder and self._repeating.get(request.pid, -1) + 1 > call_began.get():
            self._attributes.learn(node)
        return self._enter(node, caller)

    def _forget(self, request: requests.Forget) -> None:
        for number, lookups in request.lookups:
            with suppress(OSError):
                if number != BARRIER_NODE:
                    self._tree.forget(self._tree.get(number), lookups)
        self._tree.trim()

    def _get_attributes(self, request: Request, node: Node, caller: Caller) -> bytes:
        if node.content.standing is not Standing.LIVE and not node.content.handles:
            raise stale()
        self._stepping(
            self._dating if node.is_folder else self._asking, node, self._attributes.learn
        )
        return wire.attr_out(*self._shown(node, caller))

    def _stepping(self, walk: Walk, node: Node, use: Callable[[Node], object]) -> None:
        """Do what may have to wait for the store, and let a walk learn from that."""
        try:
            use(node)
        except Wait:
            walk.step(node, had_to_fetch=True)
            raise
        walk.step(node, had_to_fetch=False)

    def _read_ahead(self, node: Node) -> object:
        return not node.content.is_pending and self._downloads.fetch_small(node.content)

    def _ask_ahead(self, node: Node) -> object:
        return self._downloads.fetch_headers(node.content)

    def _list_ahead(self, node: Node) -> object:
        return self._volume.listings.survey_ahead(node.key)

    def _set_attributes(self, request: requests.SetAttributes, node: Node, caller: Caller) -> bytes:
        if node is self._barrier:
            raise failure(errno.EPERM)
        if request.size == GIVE_UP and request.handle is not None and caller.is_relay:
            self._files.give_up(self._handles[request.handle])
            self._volume.recorder.end_call()
            raise failure(errno.ECANCELED)
        if request.size is not None and request.handle is not None:
            self._files.truncate(self._handles[request.handle], request.size)
        elif request.size is not None:
            handle = self._files.open(node, os.O_WRONLY, caller)
            try:
                self._files.truncate(handle, request.size)
            finally:
                self._files.release(handle)
        mode = None if request.mode is None else node.kind | stat.S_IMODE(request.mode)
        mtime_ns = time.time_ns() if request.mtime_is_now else request.mtime_ns
        if request.size is not None and request.mtime_is_now:
            mtime_ns = None  # A truncation has set it.
        wanted = Metadata(mode, request.new_uid, request.new_gid, mtime_ns)
        if wanted != Metadata():
            self._attributes.change(node, wanted, caller)
            self._volume.writers.note_change(node.content)
        return wire.attr_out(*self._shown(node, caller))

    def _access(self, request: requests.Access, node: Node, caller: Caller) -> bytes:
        if wanted := request.wanted & 0o7:
            self._attributes.require(node, caller, wanted)
        return b""

    def _statfs(self, _: Request) -> bytes:
        blocks, free = self._volume.disk.limit // BLOCK, self._volume.disk.room() // BLOCK
        sizes = (BLOCK, BLOCK, blocks, free, free, blocks, free, free, 0, LONGEST_NAME)
        return wire.statfs_out(os.statvfs_result(sizes))

    def _read_link(self, request: Request, node: Node, caller: Caller) -> Body:
        if node.content.standing is not Standing.LIVE:
            raise stale()
        return self._downloads.read(node.content, [], 0, BLOCK - 1)

    def _open(self, request: requests.Open, node: Node, caller: Caller) -> bytes:
        self._wait_for_relay(caller)
        if node is self._barrier:
            if request.writes:
                raise failure(errno.EPERM)
            self._condition = self._volume.recorder.once_all_stored(caller.pod)
            return wire.open_out(0)
        if request.flags & _TO_RUN:
            self._attributes.require(node, caller, os.X_OK)
        if (
            not request.flags & (os.O_WRONLY | os.O_TRUNC)
            and node.content.standing is Standing.LIVE
        ):
            self._stepping(self._reading, node, self._require_first_bytes)
            if node.was_guessed and self._attributes.are_known(node):
                # A relay knows an open file again by the attributes that the kernel has.
                node.was_guessed = False
                if self._repeating.get(request.pid, -1) + 1 < call_began.get():
                    raise stale()
        opened = self._keep(request, self._files.open(node, request.flags, caller))
        self._repeating.pop(request.pid, None)
        return opened

    def _wait_for_relay(self, caller: Caller) -> None:
        """Keep programs from getting ahead of the last mount's locks and writers.

        Only `open` can wait for that. Other calls have their folder locked, which the relay needs.
        """
        if (left := self._awaits_relay_until - now()) > 0 and not caller.is_relay:
            raise Wait(self._relay_is_ready.next(), left)

    def _require_first_bytes(self, node: Node) -> None:
        if not node.content.is_pending and (fetching := self._downloads.fetch_small(node.content)):
            raise Wait(fetching)

    def _create(self, request: requests.Create, folder: Node, caller: Caller) -> bytes:
        try:
            node = self._names.make(
                folder, request.name, stat.S_IFREG | stat.S_IMODE(request.mode), caller
            )
        except FileExistsError:  # It has come since the lookup, which is now repeated.
            raise stale() from None
        opened = self._keep(request, self._files.open(node, request.flags, caller, is_new=True))
        return self._enter(node, caller) + opened

    def _keep(self, request: Request, handle: Handle) -> bytes:
        self._handles[handle.number], handle.open_request = handle, request.unique
        return wire.open_out(handle.number, keep_pages=True, no_flush=not handle.writes)

    def _read(self, request: requests.Read) -> Body:
        handle = self._handles.get(request.handle)
        return self._files.read(handle, request.offset, request.size) if handle else b""

    def _write(self, request: requests.Write) -> bytes:
        handle, paged = self._handles[request.handle], request.from_page_cache
        self._files.write(handle, request.offset, request.data, request.pid, paged=paged)
        handle.last_write = request.pid, request.unique
        return wire.write_out(len(request.data))

    def _flush(self, request: requests.Flush) -> bytes:
        if (handle := self._handles.get(request.handle)) and handle.writes:
            self._files.flush(handle, self._caller(request))
        return b""

    def _sync(self, request: requests.HandleRequest) -> bytes:
        if handle := self._handles.get(request.handle):
            self._files.sync(handle)
        self._volume.recorder.make_durable()
        return b""

    def _release(self, request: requests.Release) -> bytes:
        if handle := self._handles.pop(request.handle, None):
            self._files.release(handle)
        elif folder := self._folders.pop(request.handle, None):
            folder.node.content.handles -= 1
        return b""

    def _open_folder(self, request: Request, node: Node, caller: Caller) -> bytes:
        if node.content.standing is not Standing.LIVE:
            raise stale()
        volume, number = self._volume, next(self._files.handle_numbers)
        self._folders[number] = FolderCursor(node, self._tree, volume.listings, volume.queue)
        node.content.handles += 1
        return wire.open_out(number)

    def _read_folder(self, request: requests.ReadFolder) -> bytes:
        self._tree.trim()
        folder, caller = self._folders[request.handle], self._caller(request)
        if not request.offset and folder.node.is_named:
            self._stepping(
                self._listing, folder.node, lambda it: self._volume.listings.whole(it.key)
            )
        found, given = folder.read(request.offset), list[Node | None]()

        def entries() -> Iterator[wire.Entry]:
            for offset, name, kind, node in found:
                inode = (
                    node.number if node else folder.node.number if name == "." else _UNKNOWN_INODE
                )
                entry = wire.Entry(inode, offset, kind >> 12, name.encode())
                given.append(node if request.plus else None)
                yield (
                    entry._replace(lookup=self._entry(node, caller))
                    if node and request.plus
                    else entry
                )

        body, count = wire.entries_out(entries(), request.size, plus=request.plus)
        for node in filter(None, given[:count]):
            node.lookups += 1
        return body

    def _make(self, request: requests.FolderChange, folder: Node, caller: Caller) -> bytes:
        names, name = self._names, request.name
        if isinstance(request, requests.MakeFolder):
            node = names.make(folder, name, stat.S_IFDIR | stat.S_IMODE(request.mode), caller)
        elif isinstance(request, requests.Symlink):
            target = os.fsencode(request.target)
            node = names.make_whole(folder, name, stat.S_IFLNK | 0o777, target, caller)
        elif isinstance(request, requests.MakeNode) and stat.S_ISREG(request.mode):
            node = names.make_whole(folder, name, request.mode, b"", caller)
        else:
            raise failure(errno.EPERM)  # A bucket has no hard links, pipes or sockets.
        return self._enter(node, caller)

    def _remove(self, request: requests.Remove, folder: Node, caller: Caller) -> bytes:
        self._names.remove(folder, request.name, caller, is_folder=request.is_folder)
        self._volume.writers.note_any_moved()
        return b""

    def _rename(self, request: requests.Rename, folder: Node, caller: Caller) -> bytes:
        if request.flags & ~_NO_REPLACE:
            raise failure(errno.EINVAL)
        new_folder, replaces = self._node(request.new_folder), not request.flags
        self._attributes.require(new_folder, caller, os.W_OK | os.X_OK)
        self._names.rename(
            folder, request.name, new_folder, request.new_name, caller, replaces=replaces
        )
        self._volume.writers.note_any_moved()
        return b""

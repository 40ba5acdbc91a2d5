"""A relay's nodes and open files. Each stands for the same path on the upstream mount."""

import errno
import itertools
import os
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from agent.helpers.fuse import wire
from agent.helpers.fuse.access import process_of
from agent.helpers.relay.samples import Sample
from agent.helpers.relay.upstream import Descriptor, Upstream
from agent.linux import syscalls as linux
from agent.linux.mountinfo import is_within

FIRST_OWN = 1 << 48
"""Node IDs and handles from here on are the relay's. The dead daemon's count up from 1."""
_MOST_SAMPLES = 3


def stale() -> OSError:
    """The error ESTALE.

    For a call by an absolute path, the kernel then walks the path again and finds the new mount.
    """
    return OSError(errno.ESTALE, os.strerror(errno.ESTALE))


class RelayedNode:
    def __init__(self, number: int, generation: int, path: str, attributes: wire.Attributes):
        self.number = number
        self.generation = generation
        self.path = path
        """From the volume's root, with a leading slash."""
        self.attributes = attributes
        self.lookups = 0
        self.writers = 0
        self.readers = int(number < FIRST_OWN)
        """Nobody knows how many the dead daemon's node has, so it never comes to have none."""
        self.unlinked = False
        self.overwritten = False
        """Through this relay. Size and time alone may not show it."""
        self.samples: list[Sample] = []
        """Of the bytes that its readers have had: the first few reads, and the latest."""

    @property
    def relative(self) -> str:
        return f".{self.path}"


class RelayedNodes:
    """The nodes that the kernel knows, by number and by path.

    `covered` paths had another mount on top. A write meant for that must not reach the store.
    """

    def __init__(self, known: Collection[RelayedNode], covered: Collection[str]) -> None:
        self._covered = covered
        self._lock = threading.Lock()
        self._by_number = {node.number: node for node in known}
        self._by_path = {node.path: node for node in known}
        self._retired: set[RelayedNode] = set()
        """Those whose path has, or will get, another node."""
        self._numbers = itertools.count(FIRST_OWN)

    def __contains__(self, number: object) -> bool:
        return number in self._by_number

    def get(self, number: int) -> RelayedNode:
        if node := self._by_number.get(number):
            return node
        raise stale()

    def uncovered(self, number: int) -> RelayedNode:
        """The node with this number. Raises ESTALE if an inner mount covers its path."""
        node = self.get(number)
        if self._is_covered(node.path):
            raise stale()
        return node

    def mount_point(self, parent: int, name: str) -> RelayedNode | None:
        """The dead daemon's node, if an inner mount is on it. Another answer would drop that."""
        path = os.path.join(self.get(parent).path, name)
        return self._by_path.get(path) if path in self._covered else None

    def _is_covered(self, path: str) -> bool:
        return any(is_within(path, covered) for covered in self._covered)

    def child(self, parent: int, name: str) -> str:
        path = os.path.join(self.get(parent).path, name)
        if "/" in name or name in (".", "..") or self._is_covered(path):
            raise stale()
        return path

    def enter(self, path: str, found: os.stat_result) -> RelayedNode:
        """The node for a lookup's answer. A changed object gets a new one, with no cached pages."""
        with self._lock:
            node = self._by_path.get(path)
            if not node or not (node.writers or node.attributes.describe_the_same(found)):
                if node:
                    self._retired.add(node)
                number = next(self._numbers)
                node = RelayedNode(number, 0, path, wire.Attributes.of(found, number))
                self._by_number[number] = self._by_path[path] = node
            node.lookups += 1
            return node

    def retire(self, node: RelayedNode) -> OSError:
        """Have the next lookup of its path give a new node. Returns the error that causes one."""
        with self._lock:
            if self._by_path.get(node.path) is node:
                self._retired.add(self._by_path.pop(node.path))
        return stale()

    def written(self, node: RelayedNode) -> None:
        """Note that the object changes through `node`, so that its earlier nodes end."""
        with self._lock:
            for other in self._retired:
                other.overwritten |= other.path == node.path and other is not node

    def forget(self, number: int, lookups: int) -> None:
        """Count off a node's lookups, and drop it when none is left.

        The dead daemon's nodes stay: their counts died with it, and they are few.
        """
        with self._lock:
            if number >= FIRST_OWN and (node := self._by_number.get(number)):
                node.lookups -= lookups
                if node.lookups <= 0:
                    self._retired.discard(self._by_number.pop(number))
                    if self._by_path.get(node.path) is node:
                        del self._by_path[node.path]

    def removed(self, path: str) -> None:
        with self._lock:
            for node in (self._by_path.pop(path, None), *self._retired):
                if node and node.path == path:
                    node.unlinked = True
                    self._retired.discard(node)

    def renamed(self, old: str, new: str) -> None:
        self.removed(new)
        with self._lock:
            for node in self._retired:
                if is_within(node.path, old):
                    node.path = new + node.path.removeprefix(old)
            for path in [path for path in self._by_path if is_within(path, old)]:
                node = self._by_path.pop(path)
                node.path = new + path.removeprefix(old)
                self._by_path[node.path] = node


class OpenReader:
    """A file that is open for reading. It is opened again on each new upstream mount."""

    _FLAGS = os.O_RDONLY | os.O_NOFOLLOW

    def __init__(self, upstream: Upstream, node: RelayedNode) -> None:
        self._upstream = upstream
        self._node = node
        self._wanted = node.attributes
        self._lock = threading.Lock()
        self._open: tuple[Descriptor, Descriptor] | None = None

    def open(self) -> None:
        self._upstream.call(self._file)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:  # One at a time, which keeps them in order for the daemon's read-ahead.
            return self._upstream.call(lambda root: self._read(root, offset, size))

    def flush(self) -> None:
        """Pass a `close` on: mount-s3 lets a writer in from then on, before the release comes."""
        if opened := self._open:
            with suppress(OSError):
                os.close(os.dup(opened[1].fd))

    def let_go(self) -> None:
        self._open = None

    def _file(self, root: Descriptor) -> Descriptor:
        opened = self._open
        if opened and opened[0] is root:
            return opened[1]
        if self._node.unlinked:
            raise stale()
        try:
            file = Descriptor(os.open(self._node.relative, self._FLAGS, dir_fd=root.fd))
        except (FileNotFoundError, NotADirectoryError):
            raise stale() from None
        if not self._wanted.describe_the_same(os.fstat(file.fd)):
            raise stale()
        for sample in self._node.samples:
            if Sample.of(sample.offset, read_all(file, sample.offset, sample.length)) != sample:
                raise stale()
        self._open = root, file
        return file

    def _read(self, root: Descriptor, offset: int, size: int) -> bytes:
        node = self._node
        data = read_all(self._file(root), offset, max(0, min(size, self._wanted.size - offset)))
        if node.overwritten:
            raise stale()
        if data and not node.writers:
            node.samples = [*node.samples[: _MOST_SAMPLES - 1], Sample.of(offset, data)]
        return data


def read_all(file: Descriptor, offset: int, size: int) -> bytes:
    """The kernel would take a short read for the file's end, and pad a mapping with zeros."""
    data = os.pread(file.fd, size, offset)
    while len(data) < size:
        if not (more := os.pread(file.fd, size - len(data), offset + len(data))):
            raise stale()
        data += more
    return data


class OpenListing(OpenReader):
    """A folder that is open.

    An offset only counts entries, so it leads elsewhere on a new mount if the folder has changed.
    A listing goes on there only after the very name that it had reached, and is otherwise stale.
    The names that a dead daemon gave out are unknown, so its listings can only come to their end.
    """

    _FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

    def __init__(self, upstream: Upstream, node: RelayedNode) -> None:
        super().__init__(upstream, node)
        self._folder: Descriptor | None = None
        self._offset = 0
        self._ahead: deque[wire.Entry] = deque()
        self._names_given: dict[int, bytes] = {}
        """By offset, the names that the caller may go on from."""

    def entries(self, offset: int, size: int, *, plus: bool) -> bytes:
        with self._lock:
            return self._upstream.call(lambda root: self._list(root, offset, size, plus))

    def let_go(self) -> None:
        self._open = self._folder = None

    def _list(self, root: Descriptor, offset: int, size: int, plus: bool) -> bytes:
        """The entries from `offset` on.

        What it returns stays in `_ahead`: the caller may take only part, and ask again.
        """
        is_ahead = offset == self._offset or any(e.offset == offset for e in self._ahead)
        if self._folder and (not offset or not is_ahead):
            self.let_go()
        try:
            folder = self._file(root)
        except OSError as error:
            # An empty folder is only in the memory of the daemon that made it.
            if isinstance(error.__context__, FileNotFoundError) and not offset:
                return b""
            raise
        if folder is not self._folder:
            self._folder, self._offset, self._ahead = folder, 0, deque()
        if self._offset != offset:
            name = self._skip_to(folder, offset)
            known = self._names_given.get(offset)
            if name is None or (name != known if known else self._fill(folder)):
                self.let_go()
                raise stale()
        self._fill(folder)
        answer, count = wire.entries_out(self._ahead, size, plus=plus)
        given = {entry.offset: entry.name for entry in itertools.islice(self._ahead, count)}
        self._names_given = given | {offset: self._names_given.get(offset, b"")}
        return answer

    def _skip_to(self, folder: Descriptor, offset: int) -> bytes | None:
        """Pass the entries up to `offset`. Returns the last one's name, or None if it has gone."""
        while self._fill(folder):
            entry = self._ahead.popleft()
            self._offset = entry.offset
            if entry.offset == offset:
                return entry.name
        return None

    def _fill(self, folder: Descriptor) -> bool:
        if not self._ahead:
            self._ahead += wire.parse_entries(linux.read_folder(folder.fd))
        return bool(self._ahead)


class OpenWriter:
    """A file that was opened for writing through the relay. It lives and dies with its mount."""

    def __init__(self, file: Descriptor, node: RelayedNode, pid: int) -> None:
        self.file = file
        self._node = node
        self.opener = process_of(pid)
        node.writers += 1

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.file.fd, size, offset)

    def write(self, offset: int, data: bytes | memoryview) -> int:
        written, node = os.pwrite(self.file.fd, data, offset), self._node
        node.attributes = node.attributes._replace(size=max(node.attributes.size, offset + written))
        return written

    def flush(self, pid: int) -> None:
        """Pass a `close` on, from the process that opened the file only if `pid` is that one.

        mount-s3 does not end an upload when a child closes its inherited copy.
        """
        is_opener = self.opener and process_of(pid) == self.opener
        (os.close if is_opener else linux.close_in_child)(os.dup(self.file.fd))

    def release(self) -> None:
        self._node.writers -= 1
        fd, self.file.fd = self.file.fd, -1
        linux.close_in_child(fd)

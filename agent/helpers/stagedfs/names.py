"""Making, removing and renaming entries.

A rename copies in the bucket before it deletes there, and changes the disk in one step. So a crash
or a failure of the store can leave files under both names, but one of the two is always whole.
"""

import errno
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from agent.helpers.stagedfs import BARRIER
from agent.helpers.stagedfs.content import INCOMING
from agent.helpers.stagedfs.disk import Disk, place_of
from agent.helpers.stagedfs.tree import LINK_SUFFIX, NAME_SECONDS, Entry, Tree, failure

_LONGEST_NAME = 255


class Names:
    def __init__(self, tree: Tree, disk: Disk, longest_key: int) -> None:
        self._tree = tree
        self._disk = disk
        self._longest_key = longest_key

    def make(self, folder: Entry, name: str, kind: int, content: bytes = b"") -> Entry:
        if self._tree.find(folder, name):
            raise failure(errno.EEXIST)
        entry = Entry(folder, name, kind, len(content))
        self._check(entry)
        while not self._disk.has_room(entry, entry.size):
            pass
        self._disk.make_folders(folder)
        if entry.is_folder:
            os.makedirs(place_of(entry), exist_ok=True)
            self._tree.set_fresh(entry)
        elif content:
            with open(f"{INCOMING}/{entry.number}", "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.rename(file.name, place_of(entry))
        else:
            os.mknod(place_of(entry))
        entry.attach(folder, name)
        entry.local, folder.mtime_ns = True, entry.mtime_ns
        self._disk.mark_changed(entry)
        return entry

    def remove(self, folder: Entry, name: str) -> None:
        entry = self._existing(folder, name)
        if entry.is_folder:
            self._tree.refresh(entry)
        with self._tree.change(entry):
            if entry.children:
                raise failure(errno.ENOTEMPTY)
            self._remove_stored(entry)
            self._disk.drop(entry)
            entry.detach()
            self._left(folder)

    def rename(self, folder: Entry, name: str, new_folder: Entry, new_name: str) -> None:
        entry, target = self._existing(folder, name), self._tree.find(new_folder, new_name)
        if target and target.is_folder:
            self._tree.refresh(target)
        place = Entry(new_folder, new_name, entry.kind)
        remains = Entry(folder, name, entry.kind, stored=True)
        with self._tree.change(entry, place, target or place, remains):
            if target and target.children:
                raise failure(errno.ENOTEMPTY)
            old = len(entry.key.encode())
            below = max(len(each.key.encode()) for each in entry.descendants()) - old
            self._check(place, below)
            held = [each for each in entry.descendants() if each.handles and not each.local]
            current = [each for each in held if each.served == self._tree.version(each)]
            try:
                remove_originals = self._move_stored(entry, place, target)
            except OSError:
                for each in (folder, new_folder, *entry.descendants()):
                    each.expire()
                raise
            self._move_local(entry, place, target)
            if remove_originals:
                remains.attach(folder, name)
            for each in current:
                each.served = None
                with suppress(OSError):  # Its next download tells.
                    each.served = self._tree.version(each)
                self._tree.pass_on_time(each)
            try:
                if remove_originals:
                    self._remove_remains(remains, entry, remove_originals)
            finally:
                self._left(folder)

    def _remove_remains(self, remains: Entry, moved: Entry, remove: Callable[[], None]) -> None:
        """Delete a renamed folder's old objects. What the store keeps shows under the old name."""
        try:
            if moved.local:
                self._disk.sync(os.open(place_of(moved), os.O_RDONLY))
            with self._tree.unlocked():
                remove()
        except OSError:
            # After an error the kernel's old name leads to the moved folder until it expires, and
            # a program that tidies up would delete the only whole copy.
            with self._tree.unlocked():
                time.sleep(NAME_SECONDS + 0.1)
            raise
        remains.detach()

    def _move_stored(
        self, entry: Entry, place: Entry, target: Entry | None
    ) -> Callable[[], None] | None:
        """A folder is only copied. Returns what deletes it, once its pending files have left."""
        store, old, new = self._tree.store, entry.key, place.key
        if entry.is_folder:
            if entry.stored:
                place.mark_stored()
                with self._tree.unlocked():
                    return store.copy_folder(old, new)
        elif not entry.local:
            place.mark_stored()
            with self._tree.unlocked():
                store.copy(old, new)
        if target and target.kind != entry.kind:  # A symlink's key is not a file's.
            self._remove_stored(target)
        if target and target.local and not entry.local:  # Or it would be uploaded over the copy.
            self._disk.drop(target)
            self._disk.sync(os.open(place_of(place.parent or place), os.O_RDONLY))
        if not entry.is_folder:
            self._remove_stored(entry)
        return None

    def _move_local(self, entry: Entry, place: Entry, target: Entry | None) -> None:
        folder = place.parent
        assert folder
        if target and target.kind != entry.kind:
            self._disk.drop(target)
        if entry.local:
            self._disk.make_folders(folder)
            os.rename(place_of(entry), place_of(place))
        if target:
            self._disk.drop(target, is_replaced=entry.local)
        entry.attach(folder, place.name)
        entry.stored = place.stored or bool(target and target.stored)
        for each in entry.descendants():
            each.listed = None
            each.served = each.served if each.handles else None
        folder.mtime_ns = time.time_ns()
        self._disk.prune(folder)

    def _remove_stored(self, entry: Entry) -> None:
        store, key = self._tree.store, entry.key
        if entry.stored:
            with self._tree.unlocked():
                (store.remove_folder if entry.is_folder else store.remove)(key)

    def _left(self, folder: Entry) -> None:
        """An entry has left the folder. If that is now empty, it needs an object of its own."""
        folder.mtime_ns = time.time_ns()
        if folder.parent and not folder.children:
            self._disk.make_folders(folder)
            self._disk.mark_changed(folder)
        self._disk.prune(folder)

    def _existing(self, folder: Entry, name: str) -> Entry:
        if entry := self._tree.find(folder, name):
            return entry
        raise failure(errno.EPERM if name == BARRIER else errno.ENOENT)

    def _check(self, entry: Entry, below: int = 0) -> None:
        """Refuse a name that could never be uploaded, or would come back as something else."""
        if entry.name == BARRIER or (
            entry.kind != stat.S_IFDIR and entry.name.endswith(LINK_SUFFIX)
        ):
            raise failure(errno.EINVAL)
        try:
            key = entry.key.encode()
        except UnicodeEncodeError:
            raise failure(errno.EILSEQ) from None
        if len(os.path.basename(key)) > _LONGEST_NAME or len(key) + below >= self._longest_key:
            raise failure(errno.ENAMETOOLONG)

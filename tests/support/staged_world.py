"""Staged daemons with no mount, on a fake store and a clock that only the test turns.

A seed fixes all that happens. A daemon can crash, or lose what it had not synced, at any step.
"""

import asyncio
import errno
import itertools
import os
import random
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from agent.helpers.stagedfs import DATA, JOURNAL
from agent.helpers.stagedfs.calls.folders import FolderCursor
from agent.helpers.stagedfs.local import journal, layer_files
from agent.helpers.stagedfs.terms import Terms
from agent.helpers.stagedfs.volume import Place, StagedVolume
from agent.helpers.stagedfs.waiting import Wait, call_began, call_was_let_down, failure, now
from tests.support.fake_bucket import FakeBucket, FakeStore

TERMS = Terms("", None, 1000, 0o700, 0o600, False, True, True, size=1 << 30, ttl=1)
PODS = ("", "pod-a", "pod-b")
"""A caller's thread is its place here."""


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def time(self):
        return self._world.now

    def run_in_executor(self, _, work, *arguments):
        async def later():
            await asyncio.sleep(self._world.chance.choice((0, 0.001, 0.01)))
            return work(*arguments)

        return self.create_task(later())

    def turn(self):
        """Run all that is ready. Returns when its next timer is due."""
        while True:
            self.call_soon(self.stop)
            self.run_forever()
            if not self._ready:
                return min((each.when() for each in self._scheduled[:1]), default=float("inf"))


class World:
    def __init__(self, folder, seed, monkeypatch):
        self.folder, self.chance, self.now = Path(folder), random.Random(seed), 1000.0
        self.store = FakeStore(self.chance, lambda: self.now)
        self.daemons, self.faults, self._folders = [], [], itertools.count()
        self.synced = {}
        """By path: what a power cut would leave of a file."""
        monkeypatch.setattr(layer_files, "sync_path", self._sync)
        monkeypatch.setattr(os, "fdatasync", self._sync_journal)
        monkeypatch.setattr(os, "urandom", self.chance.randbytes)
        monkeypatch.setattr(journal, "_LARGEST_LOG", 128 << 10)
        monkeypatch.setattr(journal, "time", SimpleNamespace(time=lambda: 1e9 + self.now))
        monkeypatch.setattr(journal, "_QUICK_SYNC", seed % 2)

    def _sync(self, path):
        if os.path.isfile(path):
            self.synced[Path(path)] = Path(path).read_bytes()

    def _sync_journal(self, fd):
        log = os.readlink(f"/proc/self/fd/{fd}")
        for path in (log, log.removesuffix("-wal")):
            self._sync(path)

    def new_folder(self):
        return self.folder / str(next(self._folders))

    def daemon(self, terms=TERMS, folder=None):
        self.daemons.append(Daemon(self, f"node{len(self.daemons)}", terms))
        return self.daemons[-1].start(folder or self.new_folder())

    def step(self):
        due = min(daemon.loop.turn() for daemon in self.daemons)
        if self.faults:
            raise self.faults[0]
        self.now = min(max(due, self.now + 1e-6), self.now + 0.5)
        self.store.carry_out_late_requests()

    def until(self, check, seconds=600):
        deadline = self.now + seconds
        while not check():
            assert self.now < deadline, "it never happened"
            self.step()

    def pass_time(self, seconds):
        deadline = self.now + seconds
        self.until(lambda: self.now >= deadline, seconds + 1)

    def settle(self):
        self.until(lambda: not any(daemon.volume.queue for daemon in self.daemons), 3000)

    def close(self):
        for daemon in self.daemons:
            daemon.stop()


class Daemon:
    """Its coroutines are a program's calls. `run` waits for one."""

    def __init__(self, world, name, terms):
        self.world, self.name, self.terms = world, name, terms
        self.is_held, self.notices = True, []

    def start(self, folder):
        self.folder, self.loop = folder, _Loop(self.world)
        self.loop.set_exception_handler(self._note_fault)
        self.bucket = FakeBucket(self.world.store)
        folder.mkdir(exist_ok=True)
        place = Place(
            str(folder), self.name, 0, 1 << 20, 1024, PODS.__getitem__, lambda _: self.is_held
        )

        async def begin():
            self.volume = StagedVolume(self.bucket, place, [self.terms])
            await self.volume.recover()
            self.spawn(self.volume.uploads.run())

        self.run(begin())
        return self

    def _note_fault(self, _, context):
        error = context.get("exception")
        if not self.bucket.is_cut and not isinstance(error, OSError):
            self.world.faults.append(error or AssertionError(context["message"]))

    def spawn(self, work):
        def ended(task):
            if not task.cancelled() and task.exception() and not self.bucket.is_cut:
                self.world.faults.append(task.exception())

        (task := self.loop.create_task(work)).add_done_callback(ended)
        return task

    def run(self, work, seconds=600):
        task = self.loop.create_task(work)
        self.world.until(task.done, seconds)
        return task.result()

    def stop(self):
        self.bucket.cut()
        self.notices += self.volume.notices.take()
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.turn()
        self.loop.close()
        self.volume.close()
        shutil.rmtree(self.folder)

    def crash(self, *, power_cut=False):
        """Start again on what is left. A power cut leaves each file as it is, or as last synced."""
        left, chance, synced = self.world.new_folder(), self.world.chance, self.world.synced
        shutil.copytree(self.folder, left, symlinks=True)
        is_journal_old = power_cut and chance.random() < 0.7
        for path in sorted(self.folder.rglob("*")):
            copy = left / path.relative_to(self.folder)
            is_data = path.parent.name == DATA and power_cut and chance.random() < 0.7
            if is_data or (path.name.startswith(JOURNAL) and is_journal_old):
                copy.write_bytes(synced[path]) if path in synced else copy.unlink()
            if power_cut and copy.is_file():
                synced[copy] = copy.read_bytes()
            elif path in synced:
                synced[copy] = synced[path]
        self.stop()
        self.start(left)

    async def call(self, action, pod=0):
        """Do what the serving loop does with one request. `action` gets the caller."""
        call_began.set(now())
        call_was_let_down.set(False)
        result, condition, stale = None, None, 0
        while True:
            try:
                if not condition:
                    result = action(self.volume.callers.get(pod, 0))
                    condition = self.volume.recorder.end_call() or (lambda: None)
                condition()
                return result
            except Wait as wait:
                await asyncio.wait([wait.event], timeout=wait.seconds)
                error = wait.event.done() and wait.event.exception()
                if error and not wait.optional:
                    if error.errno != errno.ESTALE or (stale := stale + 1) > 1:
                        raise error from None
                    call_began.set(now())  # The kernel repeats it.
                call_was_let_down.set(bool(error and wait.optional))

    def node(self, path):
        node = self.volume.tree.root
        for name in filter(None, path.split("/")):
            if not node.is_folder:
                raise failure(errno.ENOTDIR)
            if not (node := self.volume.tree.find(node, name)):
                raise failure(errno.ENOENT)
        return node

    def place(self, path):
        above, _, name = path.rpartition("/")
        if not (folder := self.node(above)).is_folder:
            raise failure(errno.ENOTDIR)
        return folder, name

    async def open(self, path, flags, pod=0):
        def action(caller):
            volume, (folder, name) = self.volume, self.place(path)
            if flags & os.O_CREAT and (flags & os.O_EXCL or not volume.tree.find(folder, name)):
                node = volume.names.make(folder, name, stat.S_IFREG | 0o644, caller)
                handle = volume.files.open(node, flags, caller, is_new=True)
            elif (node := self.node(path)).is_folder:
                raise failure(errno.EISDIR)
            else:
                handle = volume.files.open(node, flags, caller)
            node.lookups += 1
            return OpenFile(self, node, handle, pod)

        return await self.call(action, pod)

    async def write(self, path, data, flags=os.O_TRUNC, pod=0, offset=0):
        async with await self.open(path, os.O_WRONLY | os.O_CREAT | flags, pod) as file:
            for start in range(0, len(data), step := self.world.chance.choice((40, 1 << 20))):
                await file.write(offset + start, data[start : start + step])

    async def read(self, path):
        for tries_left in (1, 0):  # The kernel repeats an `open` whose first bytes are stale.
            try:
                async with await self.open(path, os.O_RDONLY) as file:
                    return await file.read(0, 1 << 30)
            except OSError as error:
                if error.errno != errno.ESTALE or not tries_left:
                    raise
        return None

    async def mkdir(self, path, pod=0):
        mode = stat.S_IFDIR | 0o755
        await self.call(lambda who: self.volume.names.make(*self.place(path), mode, who), pod)

    async def remove(self, path, pod=0, *, is_folder=False):
        remove = self.volume.names.remove
        await self.call(lambda who: remove(*self.place(path), who, is_folder=is_folder), pod)

    async def rename(self, old, new, pod=0):
        def action(caller):
            self.volume.names.rename(*self.place(old), *self.place(new), caller, replaces=True)

        await self.call(action, pod)

    async def list(self, path):
        def action(_):
            volume = self.volume
            folder = FolderCursor(self.node(path), volume.tree, volume.listings, volume.queue)
            return {name: kind for _, name, kind, _ in folder.read(2)}

        return await self.call(action)

    async def stat(self, path):
        def action(caller):
            self.volume.attributes.learn(node := self.node(path))
            return self.volume.attributes.shown(node, caller)[0]

        return await self.call(action)

    async def set(self, path, metadata):
        await self.call(lambda who: self.volume.attributes.change(self.node(path), metadata, who))

    async def sync(self):
        await self.call(lambda _: self.volume.recorder.make_durable())


class OpenFile:
    def __init__(self, daemon, node, handle, pod):
        self._daemon, self._node, self._handle, self._pod = daemon, node, handle, pod
        self._files = daemon.volume.files

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, *_):
        if kind is not asyncio.CancelledError:
            await self.close()

    async def _call(self, action):
        return await self._daemon.call(action, self._pod)

    async def read(self, offset, size):
        return bytes(await self._call(lambda _: self._files.read(self._handle, offset, size)))

    async def write(self, offset, data):
        write = self._files.write
        await self._call(lambda _: write(self._handle, offset, data, self._pod, paged=False))

    async def truncate(self, size):
        await self._call(lambda _: self._files.truncate(self._handle, size))

    async def sync(self):
        await self._call(lambda _: self._files.sync(self._handle))

    async def close_a_copy(self):
        await self._call(lambda caller: self._files.flush(self._handle, caller))

    async def close(self):
        try:
            if self._handle.writes:
                await self.close_a_copy()
        finally:
            with suppress(OSError):
                await self._call(lambda _: self._files.release(self._handle))
            self._daemon.volume.tree.forget(self._node, 1)

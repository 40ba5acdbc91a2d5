"""The bucket is always a state that the programs could have left, and no acknowledged byte is lost.

Programs run on two daemons, among crashes, power cuts, and late, lost and refused requests. The
bucket is judged after each of its changes. STAGED_SEEDS=first:count runs more seeds.
"""

import asyncio
import errno
import itertools
import os
import re
import stat
from contextlib import suppress

import pytest

from agent.helpers.stagedfs.calls import files
from agent.helpers.stagedfs.local import disk, journal, layer_files
from agent.helpers.stagedfs.store.metadata import Metadata
from agent.helpers.stagedfs.upload import parts, schedule, transfer
from agent.helpers.stagedfs.view import downloads, tree
from tests.support.staged_world import TERMS

FIRST, COUNT = map(int, os.environ.get("STAGED_SEEDS", "0:6").split(":"))
SECONDS = 40


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """So that files of a few hundred bytes take every path that large ones do."""
    for module in (parts, transfer, files):
        monkeypatch.setattr(module, "PART", 64)
    monkeypatch.setattr(files, "part_size_for", lambda _: 64)
    monkeypatch.setattr(parts, "_READ_IN_PLACE", 32)
    monkeypatch.setattr(transfer, "_LARGEST_COPY", 200)
    monkeypatch.setattr(schedule, "_LARGE", 100)
    for module in (journal, layer_files):
        monkeypatch.setattr(module, "IN_THE_ROW", 50)
    monkeypatch.setattr(layer_files, "_MOST_IN_MEMORY", 200)
    monkeypatch.setattr(layer_files, "_WRITTEN_IN_PLACE", 100)
    monkeypatch.setattr(disk, "_MOST_LAYERS", 3)
    monkeypatch.setattr(downloads, "_LEAST", 16)
    monkeypatch.setattr(tree, "_MOST_NODES", 10)
    monkeypatch.setattr(tree, "_TRIMMED", 8)


def version(number, size):
    """Bytes that say which version they are, and whether they are whole."""
    return f"{number:06}:{size:04};".encode() * size


def number_of(data):
    number, size = int(data[:6]), int(data[7:11])
    assert data == version(number, size), "half a file, or two versions"
    return number


class Program:
    """`step` runs again and again, also after a crash. `judge` sees each state of the bucket."""

    def __init__(self, chance):
        self.chance, self.numbers = chance, itertools.count(1)
        self.acknowledged = self.seen = 0

    def bytes(self, number):
        return version(number, self.chance.choice((1, 3, 9, 30)))

    def saw(self, number):
        assert number >= self.seen, "the bucket has gone back"
        self.seen = number

    def judge_the_end(self, objects):
        assert self.seen >= self.acknowledged


class Checkpoints(Program):
    async def step(self, fs):
        name = f"ckpt{(number := next(self.numbers))}"
        is_renamed = self.chance.random() < 0.5
        await fs.write(f"tmp-{name}" if is_renamed else name, self.bytes(number))
        if is_renamed:
            await fs.rename(f"tmp-{name}", name)
            await fs.sync()
        self.acknowledged = number
        for old in await fs.list(""):
            if old != name and re.fullmatch(r"(tmp-)?ckpt\d+", old):
                await fs.remove(old)

    def judge(self, objects):
        found = [number_of(data) for key, data in objects.items() if key.startswith("ckpt")]
        self.saw(max(found, default=0))


class State(Program):
    async def step(self, fs):
        number, name = next(self.numbers), self.chance.choice(("state", "state.tmp"))
        await fs.write(name, self.bytes(number))
        if name != "state":
            await fs.rename(name, "state")
            await fs.sync()
        self.acknowledged = number

    def judge(self, objects):
        self.saw(number_of(objects["state"]) if "state" in objects else 0)


class Jobs(Program):
    async def step(self, fs):
        await fs.mkdir(name := f"job{next(self.numbers)}")
        for part in range(3):
            await fs.write(f"{name}/part{part}", self.bytes(part))
        await fs.write(f"{name}/_SUCCESS", b"")
        await asyncio.sleep(self.chance.choice((0, 1)))
        if self.chance.random() < 0.5:
            await fs.rename(name, name := f"{name}-done")
        if self.chance.random() < 0.7:
            for file in ("_SUCCESS", "part0", "part1", "part2"):
                await fs.remove(f"{name}/{file}")
            await fs.remove(name, is_folder=True)

    def judge(self, objects):
        for folder in (key[:-8] for key in objects if key.endswith("/_SUCCESS")):
            assert [number_of(objects[f"{folder}part{part}"]) for part in range(3)] == [0, 1, 2]


class Database(Program):
    """As SQLite's: a log fits only the database of its generation, or the next if it is full."""

    async def step(self, fs):
        flags = os.O_RDWR | os.O_CREAT
        async with await fs.open("db", flags) as db, await fs.open("db-wal", flags) as log:
            generation = int(await db.read(0, 6) or 0)
            for _ in range(self.chance.randrange(1, 6)):
                await db.write(0, b"%06d" % generation + bytes(100))
                await db.sync()
                await log.write(0, b"%06d part" % generation)
                await log.sync()
                await asyncio.sleep(self.chance.choice((0, 0.5, 4)))
                await log.write(7, b"full")
                await log.sync()
                generation += 1
        if self.chance.random() < 0.5:
            await fs.remove("db-wal")

    def judge(self, objects):
        if log := objects.get("db-wal"):
            ahead = int(objects["db"][:6]) - int(log[:6])
            assert ahead == 0 or (ahead == 1 and log.endswith(b"full"))


class SharedLog(Program):
    def __init__(self, chance):
        super().__init__(chance)
        self.lines, self.stored = set(), set()

    async def step(self, fs):
        line = b"%s %d\n" % (fs.name.encode(), next(self.numbers))
        with suppress_stale():
            await fs.write("log", line, os.O_APPEND)
            self.lines.add(line)

    def judge(self, objects):
        lines = objects.get("log", b"").splitlines(keepends=True)
        assert len(lines) == len(set(lines)), "a line is there twice"
        assert all(re.fullmatch(rb"node\d \d+\n", line) for line in lines)
        assert self.stored <= set(lines), "a stored line has gone"
        self.stored = set(lines)

    def judge_the_end(self, objects):
        assert self.lines <= self.stored


class SharedEdits(Program):
    def __init__(self, chance):
        super().__init__(chance)
        self.records = set()

    async def step(self, fs):
        record = b"<%06d>" % (number := next(self.numbers))
        await asyncio.sleep(self.chance.random())
        with suppress_stale():
            await fs.write("edits", record, 0, offset=8 * number)
            self.records.add(record)

    def judge(self, objects):
        assert all(key.startswith("edits.") for key in objects if ".conflict-" in key)

    def judge_the_end(self, objects):
        kept = b"".join(data for key, data in objects.items() if key.startswith("edits"))
        assert [record for record in self.records if record not in kept] == []


class suppress_stale(suppress):
    def __exit__(self, kind, error, traceback):
        return isinstance(error, OSError) and error.errno == errno.ESTALE


class AnyCalls(Program):
    """Random calls on a few names. After a crash, the last call is whole or undone."""

    def __init__(self, chance):
        super().__init__(chance)
        self.before = self.after = {"any": None}

    def path(self):
        depth = self.chance.choice((1, 1, 2, 3))
        return "/".join(["any", *self.chance.choices(("a", "a-wal", "b"), k=depth)])

    async def walk(self, fs, folder="any"):
        found = {folder: None}
        for name, kind in (await fs.list(folder)).items():
            path = f"{folder}/{name}"
            found |= (
                await self.walk(fs, path) if kind == stat.S_IFDIR else {path: await fs.read(path)}
            )
        return found

    async def step(self, fs):
        with suppress(FileExistsError):
            await fs.mkdir("any")
        if self.before is not self.after or self.chance.random() < 0.1:
            found = await self.walk(fs)
            assert found in (self.before, self.after)
            self.before = self.after = found
        path, other, now = self.path(), self.path(), self.before
        old, data = now.get(path), self.chance.randbytes(self.chance.choice((1, 20, 70, 300)))
        below = {key: value for key, value in now.items() if f"{key}/".startswith(f"{path}/")}
        rest = {key: value for key, value in now.items() if key not in below}
        if now.get(os.path.dirname(path), b"") is not None:
            return
        kind, at = (
            self.chance.choice("wwwmmaapptrrrrdoo"),
            self.chance.randrange(len(old or b"") + 40),
        )
        if kind == "w" and (path not in now or old is not None):
            self.after, call = now | {path: data}, fs.write(path, data)
        elif kind == "m" and path not in now:
            self.after, call = now | {path: None}, fs.mkdir(path)
        elif kind == "a" and old is not None:
            self.after = now | {path: old + data}
            call = fs.write(path, data, os.O_APPEND, offset=len(old))
        elif kind == "p" and old is not None:
            patched = old[:at].ljust(at, b"\0") + data + old[at + len(data) :]
            self.after, call = now | {path: patched}, fs.write(path, data, 0, offset=at)
        elif kind == "t" and old is not None:
            self.after, call = now | {path: old[:at].ljust(at, b"\0")}, self.cut(fs, path, at)
        elif kind == "r" and below and self.may_move(now, path, other):
            moved = {other + key.removeprefix(path): value for key, value in below.items()}
            self.after, call = rest | moved, fs.rename(path, other)
        elif kind == "o" and below:
            call = fs.set(path, Metadata(uid=at))
        elif kind == "d" and len(below) == 1:
            self.after, call = rest, fs.remove(path, is_folder=old is None)
        else:
            return
        await call
        await fs.sync()
        self.before = self.after

    @staticmethod
    async def cut(fs, path, size):
        async with await fs.open(path, os.O_WRONLY) as file:
            await file.truncate(size)

    @staticmethod
    def may_move(now, path, other):
        is_inside = f"{other}/".startswith(f"{path}/") or any(
            k.startswith(f"{other}/") for k in now
        )
        is_same_kind = other not in now or (now[other] is None) == (now[path] is None)
        return now.get(os.path.dirname(other), b"") is None and not is_inside and is_same_kind

    def judge(self, objects):
        pass

    def judge_the_end(self, objects):
        found = {key: data for key, data in objects.items() if key.startswith("any/")}
        folders = {key[:at]: None for key in found for at, c in enumerate(key) if c == "/"}
        files = {key: data for key, data in found.items() if not key.endswith("/")}
        assert files | folders in (self.before, self.after)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_through_crashes_power_cuts_and_a_faulty_store(world, seed):
    chance, store = world.chance, world.store
    shared = [SharedLog(chance), SharedEdits(chance)]
    kinds = chance.sample((Checkpoints, State, Jobs, Database), k=chance.choice((1, 2, 4)))
    own = [kind(chance) for kind in (*kinds, AnyCalls)]
    terms = TERMS._replace(size=chance.choice((3 << 20, 1 << 30)))
    programs = {world.daemon(terms): own + shared, world.daemon(): shared}
    store.on_change = lambda: [program.judge(store.objects) for program in own + shared]
    store.fault_rate, end = chance.choice((0, 0.02, 0.1)), world.now + SECONDS

    async def repeat(program, daemon):
        while world.now < end:
            await program.step(daemon)
            await asyncio.sleep(chance.choice((0, 0, 0.05, 0.3, 2)))

    running = {fs: [fs.spawn(repeat(each, fs)) for each in programs[fs]] for fs in programs}
    while world.now < end:
        world.pass_time(chance.random() * 3)
        daemon, luck = chance.choice(world.daemons), chance.random()
        daemon.volume.queue.check()
        if luck < 0.15:
            daemon.crash(power_cut=luck < 0.08)
            running[daemon] = [daemon.spawn(repeat(each, daemon)) for each in programs[daemon]]
        elif luck < 0.25:
            store.refuses = lambda kind, key: kind in ("PUT", "COPY", "COMPLETE")
        elif luck < 0.35:
            daemon.volume.disk.make_room(daemon.volume.disk.room())  # It drops the cache.
        elif luck < 0.5:
            daemon.volume.tree.trim()
        else:
            store.refuses = lambda kind, key: False

    store.fault_rate, store.refuses = 0, lambda kind, key: False
    world.until(lambda: all(task.done() for tasks in running.values() for task in tasks), 3000)
    world.settle()
    world.pass_time(20)
    for program in own + shared:
        program.judge_the_end(store.objects)
    told = [each for fs in world.daemons for each in fs.notices + fs.volume.notices.take()]
    assert bool(told) == any(".conflict-" in key for key in store.objects)
    assert {each["key"] for each in told} <= {"edits"}

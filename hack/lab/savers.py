"""Programs that rely on the order of their changes, as kinds for `Readers` on a staged volume.

Each works in a folder of its own. Everything that it saves has a number, and later numbers are
higher. It prints `FOLDER/NUMBER` once a step has succeeded.
"""

import errno
import os
import random
import shutil
import sqlite3
import time
from contextlib import closing, suppress

from hack.lab.writers import SAVED, Write, content

SAVERS = ("checkpointer", "job", "renamer", "overwriter", "logger", "journal_user", "wal_user")
SAVERS += ("appender", "editor")
SAVERS_ELSEWHERE = ("appender", "other_editor", "state_reader")
"""These use the same bucket through another daemon, as on a second node."""
REST = "rest"
"""With this file in the container's root they only pretend, so a kill leaves no half of a file."""
PARTS, MARKER, ROW_BYTES = 3, "_SUCCESS", 9000


def version(number):
    """A file's bytes, which begin with its number. A few are large enough to go up in parts."""
    chance = random.Random(number)
    size = int(2 ** chance.uniform(6, 20)) if chance.randrange(60) else 20 << 20
    return b"%d\n" % number + content(str(number), size)


def number_of(body):
    """The number of a whole version, or None for any other bytes."""
    first = body[:20].partition(b"\n")[0]
    return int(first) if first.isdigit() and body == version(int(first)) else None


def record(number):
    return b"%016d\n" % number


class Savers:
    def __init__(self, volume):
        self._top, self._born = volume, time.monotonic()

    def checkpointer(self):
        """Saves a new file, and then deletes the older ones."""

        def step(folder, number):
            _save(f"{folder}/{number}", number)
            for name in set(os.listdir(folder)) - {str(number)}:
                os.unlink(f"{folder}/{name}")

        yield self._paced("checkpoints", step)

    def job(self):
        """Saves parts and then their marker. Of an older job, it deletes the marker first."""

        def step(folder, number):
            os.mkdir(f"{folder}/{number}")
            for part in range(number, number + PARTS):
                _save(f"{folder}/{number}/{part}", part)
            open(f"{folder}/{number}/{MARKER}", "wb").close()
            for name in sorted(os.listdir(folder), key=int)[:-4]:
                with suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{name}/{MARKER}")
                shutil.rmtree(f"{folder}/{name}")

        yield self._paced("jobs", step)

    def renamer(self):
        def step(folder, number):
            _save(f"{folder}/{number}", number)
            time.sleep(_pause())
            os.replace(f"{folder}/{number}", f"{folder}/state")

        yield self._paced("renamed", step)

    def overwriter(self):
        yield self._paced("overwritten", lambda folder, number: _save(f"{folder}/state", number))

    def state_reader(self):
        """Reads slowly what another node replaces. It must get one whole version, or an error."""

        def call():
            folder = random.choice(("renamed", "overwritten"))
            with open(f"{self._top}/{folder}/state", "rb", buffering=0) as file:
                first = file.read(40)
                time.sleep(_pause())
                return number_of(first + file.read()) is not None

        yield call

    def logger(self):
        """Appends to a log, and now and then renames it."""

        def step(folder, number):
            _append(folder, number)
            if not random.randrange(8):
                os.rename(f"{folder}/current", f"{folder}/until-{number}")

        yield self._paced("log", step)

    def appender(self):
        yield self._paced("shared-log", _append)

    def editor(self, side=0):
        """Writes a record in place, where neither it nor the other editor has written."""

        def step(folder, number):
            time.sleep(1)
            slot = int(time.monotonic() - self._born) * 2 + side
            with open(f"{folder}/table", "r+b") as file:
                file.seek(slot * len(record(number)))
                file.write(record(number))

        yield self._paced("shared-edits", step)

    def other_editor(self):
        yield from self.editor(side=1)

    def journal_user(self):
        yield from self._database("journal", "delete")

    def wal_user(self):
        yield from self._database("wal", "wal")

    def _database(self, name, mode):
        def step(_folder, number):
            database.execute("begin immediate")
            body = content(str(number), ROW_BYTES)
            database.execute("insert into rows values (?, ?)", (number, body))
            database.execute("delete from rows where number < ?", (number - 20_000_000,))
            time.sleep(random.uniform(0, 0.1))
            database.execute("replace into newest values (1, ?)", (number,))
            database.execute("commit")

        try:
            with closing(
                sqlite3.connect(f"{self._top}/{name}/db", isolation_level=None)
            ) as database:
                # With so small a cache, pages reach the file before their transaction commits.
                database.executescript(
                    f"pragma journal_mode={mode}; pragma synchronous=full; pragma cache_size=2;"
                    "begin; create table if not exists rows(number integer primary key, body);"
                    "create table if not exists newest(one integer primary key, number); commit"
                )
                yield self._paced(name, step)
        except sqlite3.Error as error:
            raise OSError(errno.EIO, "SQLite failed", str(error)) from error

    def _paced(self, name, step):
        def call():
            if not os.path.exists(f"/{REST}"):
                step(f"{self._top}/{name}", number := time.time_ns() // 1000)
                _tell(name, number)
                time.sleep(_pause())
            return True

        return call


def _pause():
    """Mostly short, and at times long enough for a daemon to catch up."""
    return random.uniform(0, 0.3 if random.randrange(4) else 2)


def _tell(what, number):
    Write(f"{what}/{number}", 0, SAVED, [], time.time()).tell()


def _save(path, number):
    body = version(number)
    with open(path, "wb") as file:
        file.write(body[: len(body) // 2])
        file.flush()
        time.sleep(random.uniform(0, 0.2))
        file.write(body[len(body) // 2 :])
        if random.randrange(2):
            file.flush()
            os.fsync(file.fileno())
    _tell("closed", number)


def _append(folder, number):
    with open(f"{folder}/current", "ab") as file:
        file.write(record(number))

"""Keeps on the disk the nodes that only the kernel still knows, so that memory stays flat.

The kernel forgets a name only when it runs short of memory itself. The next daemon starts anew.
"""

import os
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_FILE = "shelf.db"


class Shelved(NamedTuple):
    number: int
    parent: int
    name: str
    kind: int
    lookups: int
    size: int
    etag: str
    modified_ns: int


class Shelf:
    def __init__(self, folder: str) -> None:
        self._path = f"{folder}/{_FILE}"
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        self._db: sqlite3.Connection | None = None
        self._taken: set[int] = set()
        """The rows that are out of date. They are deleted later, since that too takes room."""

    def put(self, nodes: Iterable[Shelved]) -> bool:
        """False if the disk is full."""
        try:
            if not self._db:
                db = sqlite3.connect(self._path)
                db.executescript(
                    "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = MEMORY;"
                    "PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS nodes (number INTEGER "
                    "PRIMARY KEY, parent, name, kind, lookups, size, etag, time, "
                    "UNIQUE (parent, name))"
                )
                self._db = db
            with self._db:
                self._db.executemany("DELETE FROM nodes WHERE number = ?", zip(self._taken))
                self._db.executemany("REPLACE INTO nodes VALUES (?,?,?,?,?,?,?,?)", nodes)
        except sqlite3.OperationalError:
            return False
        self._taken.clear()
        return True

    def take(self, number: int) -> Shelved | None:
        return self._take("number = ?", number)

    def take_named(self, parent: int, name: str) -> Shelved | None:
        return self._take("parent = ? AND name = ?", parent, name)

    def _take(self, where: str, *values: object) -> Shelved | None:
        row = self._db and self._db.execute(f"SELECT * FROM nodes WHERE {where}", values).fetchone()
        if not row or row[0] in self._taken:
            return None
        self._taken.add(row[0])
        return Shelved(*row)

"""Judges the bucket of the programs in `hack/lab/savers.py`, as a lost node would leave it.

Order: nothing that the bucket had is gone unless something newer took its place, and no marker
is without its parts. Whole versions: no object is half a file. No lost update: in the end, the
bucket has every step that succeeded.
"""

import re
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from hack.lab.savers import MARKER, PARTS, ROW_BYTES, number_of, version
from hack.lab.writers import content

Objects = Mapping[str, bytes]
SEEDS = {
    **dict.fromkeys(("checkpoints/1", "renamed/state", "overwritten/state"), version(1)),
    **dict.fromkeys(("log/current", "shared-log/current", "shared-edits/table"), b""),
    **dict.fromkeys(("jobs/", "journal/", "wal/"), b""),
}
"""What the bucket holds before the programs start."""
CONFLICT = ".conflict-"
_LOGS = ("log", "shared-log", "shared-edits")
_RECORD = re.compile(rb"(\d{16})\n")
_number_of = lru_cache(64)(number_of)


class Promises:
    """Give it each state of the bucket in turn, and then ask for the verdict."""

    def __init__(self) -> None:
        self._newest: dict[str, int] = defaultdict(int)
        """By folder, the highest number that the bucket has held whole."""
        self._records: dict[str, set[int]] = defaultdict(set)
        """By folder, the records of the last state."""
        self._halves: dict[int, str] = {}
        """By number, new files that were not whole. A program that failed may leave those."""
        self._broken: dict[str, list[str]] = defaultdict(list)
        """The moments at which each problem was seen."""

    def look(self, objects: Objects, moment: str) -> None:
        for problem in set(self._problems(_by_folder(objects))):
            self._broken[problem].append(moment)

    def verdict(self, objects: Objects, steps: Iterable[str], late: Collection[str]) -> list[str]:
        """`objects` is the bucket once all is uploaded, and `steps` is what the programs printed.

        A deleted key may be back if it is in `late`: no client can recall a request that makes it.
        """
        self.look(objects, "the end")
        done: dict[str, set[int]] = defaultdict(set)
        for folder, _, number in (step.partition("/") for step in steps):
            done[folder].add(int(number))
        problems = [f"{what}, at {_some(moments)}" for what, moments in self._broken.items()]
        if halves := [self._halves[number] for number in done["closed"] & self._halves.keys()]:
            problems.append(f"half of a file was stored as {_some(halves)}")
        folders = _by_folder(objects)
        for folder, number in _newest_versions(folders).items():
            if (number or 0) < max(done[folder], default=0):
                problems.append(f"{folder} ends at {number}, but {max(done[folder])} succeeded")
        for folder in _LOGS:
            if lost := done[folder] - self._records[folder]:
                problems.append(f"{folder} lost records, of {len(done[folder])}: {_some(lost)}")
        last = max(done["checkpoints"], default=0)
        older = [
            f"checkpoints/{n}" for n in folders["checkpoints"] if n.isdigit() and int(n) < last
        ]
        if back := set(older) - set(late):
            problems.append(f"deleted files are still stored: {_some(back)}")
        return problems

    def _problems(self, folders: Mapping[str, Objects]) -> Iterator[str]:
        for folder, files in folders.items():
            if folder != "shared-edits" and any(CONFLICT in name for name in files):
                yield f"{folder} has a conflict's copy, though nothing conflicted"
        for folder in ("checkpoints", "jobs", "renamed"):
            for name, body in folders[folder].items():
                if (last := name.rpartition("/")[2]).isdigit() and _number_of(body) != int(last):
                    self._halves[int(last)] = f"{folder}/{name}"
        for job, _, name in (key.partition("/") for key in folders["jobs"]):
            if name == MARKER and not _has_all_parts(folders["jobs"], int(job)):
                yield "jobs has a marker without its parts"
        for folder, number in _newest_versions(folders).items():
            if number is None:
                yield f"{folder} has no whole version"
            elif number < self._newest[folder] and folder != "jobs":
                yield f"{folder} went back to an older version"
            self._newest[folder] = max(self._newest[folder], number or 0)
        for folder in _LOGS:
            yield from self._problems_of_log(folder, folders[folder])

    def _problems_of_log(self, folder: str, files: Objects) -> Iterator[str]:
        found: set[int] = set()
        for body in files.values():
            numbers = list(map(int, _RECORD.findall(body)))
            if _RECORD.sub(b"", body).strip(b"\0" if folder == "shared-edits" else b""):
                yield f"{folder} has a torn record"
            if len(set(numbers)) < len(numbers):
                yield f"{folder} has a record twice"
            found.update(numbers)
        if self._records[folder] - found:
            yield f"{folder} lacks records that it had"
        self._records[folder] = found


def _by_folder(objects: Objects) -> Mapping[str, Objects]:
    folders: dict[str, dict[str, bytes]] = defaultdict(dict)
    for key, body in objects.items():
        if not key.endswith("/"):
            folder, _, name = key.partition("/")
            folders[folder][name] = body
    return folders


def _newest_versions(folders: Mapping[str, Objects]) -> dict[str, int | None]:
    """What a program that starts from the bucket would go on from, or None if it could not."""
    checkpoints = filter(None, map(_number_of, folders["checkpoints"].values()))
    jobs = (int(name.partition("/")[0]) for name in folders["jobs"] if name.endswith(MARKER))
    return {
        "checkpoints": max(checkpoints, default=None),
        "jobs": max(jobs, default=0),
        **{
            name: _number_of(folders[name].get("state", b"")) for name in ("renamed", "overwritten")
        },
        **{name: _last_commit(folders[name]) for name in ("journal", "wal")},
    }


def _has_all_parts(files: Objects, job: int) -> bool:
    return all(_number_of(files.get(f"{job}/{n}", b"")) == n for n in range(job, job + PARTS))


def _last_commit(files: Objects) -> int | None:
    """Opens a copy of the database beside its journal. Returns None if it is damaged."""
    with tempfile.TemporaryDirectory() as folder:
        for name, body in files.items():
            Path(folder, name).write_bytes(body)
        try:
            with closing(sqlite3.connect(f"{folder}/db")) as database:
                database.execute("pragma synchronous=off")
                if database.execute("pragma integrity_check").fetchall() != [("ok",)]:
                    return None
                if not database.execute("select * from sqlite_master").fetchall():
                    return 0
                rows = dict(database.execute("select number, body from rows"))
                [newest] = database.execute("select number from newest").fetchone() or [0]
        except sqlite3.DatabaseError:
            return None
    is_whole = all(body == content(str(number), ROW_BYTES) for number, body in rows.items())
    return newest if is_whole and newest == max(rows, default=0) else None


def _some(items: Collection) -> str:
    more = f" and {len(items) - 3} more" if len(items) > 3 else ""
    return ", ".join(map(str, sorted(items)[:3])) + more

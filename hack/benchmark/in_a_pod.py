"""The programs that `programs.py` times. Run as a module in a pod, it times one for each line."""

import json
import os
import random
import signal
import sqlite3
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from hack.lab.everyday import GIT, SIZES, USES, Size, repository, shell, write_modules


class Program(NamedTuple):
    run: Callable[[Size], None]
    make_input: Callable[[Path, Size], None] | None = None
    """Fills a local folder with what the program finds in the bucket, as if from another node."""


def _make_repository(top: Path, size: Size) -> None:
    write_modules(top, 20 + size.files)
    shell(f"cd {top}; git init --template=; git add .; {GIT} commit -m one; git repack -ad")


def _make_files(top: Path, size: Size) -> None:
    write_modules(top, 50 + 4 * size.files)


def _list(size: Size) -> None:
    shell(f'test "$(ls -lR | grep -c module_)" = {50 + 4 * size.files}')


def _read_shuffled(size: Size) -> None:
    """Reads all files twice, each time in a new order."""
    files = sorted(Path().glob("*/*.py"))
    assert len(files) == 50 + 4 * size.files
    with ProcessPoolExecutor(4) as workers:
        for epoch in range(2):
            random.Random(epoch).shuffle(files)
            bodies = workers.map(Path.read_bytes, files, chunksize=8)
            assert all(body.startswith(b"value_0") for body in bodies)


def _make_database(top: Path, size: Size) -> None:
    with closing(sqlite3.connect(top / "db")) as database, database:
        database.execute("create table t(n, body)")
        rows = [()] * (size.file_bytes // 200)
        database.executemany("insert into t values (0, randomblob(1000))", rows)


def _commit(size: Size) -> None:
    rows = random.Random(0).sample(range(1, size.file_bytes // 200), size.repeats)
    with closing(sqlite3.connect("db", isolation_level=None)) as database:
        for row in rows:
            assert database.execute("update t set n = n + 1 where rowid = ?", [row]).rowcount == 1


def _install_pip(size: Size) -> None:
    """A new environment, which for the large input gets the real pip and setuptools."""
    shell(f"{sys.executable} -m venv {'--without-pip' * (size == SIZES['small'])} env")


PROGRAMS = {
    **{label: Program(use) for label, use in USES.items()},
    "`python -m venv`, with its `pip install`": Program(_install_pip),
    "`git status` of a stored repository": Program(
        lambda _: shell('changes=$(git status --porcelain); test -z "$changes"'), _make_repository
    ),
    "`ls -lR` of stored files": Program(_list, _make_files),
    "A stored dataset, shuffled, with four workers": Program(_read_shuffled, _make_files),
    "Commits to a stored SQLite database": Program(_commit, _make_database),
}


def _time(label: str, size: str, folder: str, wait: str, patience: int) -> dict:
    """`wait` is the command that returns once the files are stored."""

    def give_up(*_: object) -> None:
        raise RuntimeError(f"over {patience} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(patience)
    started = time.monotonic()
    try:
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        PROGRAMS[label].run(SIZES[size])
        ran = time.monotonic() - started
        shell(wait)
    except Exception as error:
        return {"failure": f"{error}".strip()[:60] or repr(error)}
    finally:
        signal.alarm(0)
    return {"ran": ran, "stored": time.monotonic() - started}


if __name__ == "__main__":
    # No row pays for an import, or for making the local files that it copies.
    for library in ("duckdb", "h5py", "pyarrow.dataset", "pyarrow.parquet", "safetensors", "zarr"):
        __import__(library)
    for each in SIZES.values():
        repository(each)
    for line in sys.stdin:
        print(json.dumps(_time(**json.loads(line))), flush=True)

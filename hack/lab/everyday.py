"""Everyday uses of common programs. Each runs in an empty folder, and checks its own result.

Run as a script with a folder, it prints for each use's label nothing, or why it failed. It
imports nothing of this project, so that it runs as any user and in any container.
"""

import filecmp
import functools
import json
import mmap
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

USES = {}
GIT = "git -c user.name=a -c user.email=a@example.com -c gc.auto=0"


class Size(NamedTuple):
    """How much a use has to do."""

    file_bytes: int
    files: int
    rows: int
    repeats: int


SIZES = {"small": Size(100_000, 1, 10_000, 2), "large": Size(40_000_000, 300, 3_000_000, 200)}


@functools.cache
def data(size):
    return random.Random(0).randbytes(size.file_bytes)


def modules(count):
    """The names and texts of so many source files, seven to a folder."""
    chance = random.Random(count)
    for number in range(count):
        lines = (f"value_{n} = {chance.random()}\n" for n in range(chance.randrange(1, 400)))
        yield f"package_{number // 7}/module_{number}.py", "".join(lines)


def write_modules(top, count):
    for name, text in modules(count):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def use(label):
    return lambda function: USES.setdefault(label, function)


def shell(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@functools.cache
def tree(size):
    """A local folder with source files, a script, a symlink and an empty folder in it."""
    top = Path(tempfile.mkdtemp())
    (top / "src/empty").mkdir(parents=True)
    (top / "src/data").write_bytes(data(size))
    write_modules(top, size.files)
    (top / "run").write_text("#!/bin/sh\n")
    (top / "run").chmod(0o755)
    (top / "link").symlink_to("src/data")
    return top


@functools.cache
def repository(size):
    top = tempfile.mkdtemp()
    shell(f"cd {top}; cp -a {tree(size)}/. .; git init; git add .; {GIT} commit -m one")
    return top


def copied_by(command, size):
    top = tree(size)
    shell(f"{command}; diff -r --no-dereference {top} copy".replace("TREE", str(top)))


@use("Write a new file, read it, overwrite it and delete it")
def _(size):
    for body in (data(size), data(size)[::-1]):
        Path("file").write_bytes(body)
        assert Path("file").read_bytes() == body
    os.unlink("file")


@use("`cp`, and `mv` of a file")
def _(size):
    top = tree(size)
    shell(f"cp {top}/src/data one; mv one two; cmp {top}/src/data two; test ! -e one")


@use("Rename a temporary file over the real one")
def _(size):
    for body in (data(size), data(size)[::-1]):
        Path("tmp").write_bytes(body)
        os.replace("tmp", "real")
    assert (os.listdir(), Path("real").read_bytes()) == (["real"], data(size)[::-1])


@use("Rename a folder")
def _(size):
    os.makedirs("tmp/below")
    Path("tmp/below/file").write_bytes(data(size))
    write_modules(Path("tmp"), size.files)
    os.rename("tmp", "real")
    assert (os.listdir(), Path("real/below/file").read_bytes()) == (["real"], data(size))


@use("Append to a file, as with `>>`")
def _(size):
    shell(f"for n in $(seq {size.repeats}); do echo $n >>log; done")
    assert Path("log").read_text() == "".join(f"{n + 1}\n" for n in range(size.repeats))


@use("A log that is synced, and read while it is open")
def _(size):
    with open("log", "wb", buffering=0) as log:
        for lines in range(1, size.repeats + 1):
            log.write(b"line\n")
            os.fsync(log.fileno())
            assert Path("log").read_bytes() == b"line\n" * lines


@use("A writable mapping")
def _(size):
    with open("mapped", "w+b") as file:
        file.truncate(len(data(size)))
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[:] = data(size)
    assert Path("mapped").read_bytes() == data(size)


@use("`zipfile`")
def _(size):
    with zipfile.ZipFile("files.zip", "w") as archive:
        archive.writestr("data", data(size))
    assert zipfile.ZipFile("files.zip").read("data") == data(size)


def with_array(size, save, load):
    import numpy

    save(array := numpy.arange(size.rows))
    assert (load() == array).all()


@use("NumPy: `save`")
def _(size):
    import numpy

    with_array(size, lambda array: numpy.save("a", array), lambda: numpy.load("a.npy", "r"))


@use("NumPy: `savez`")
def _(size):
    import numpy

    with_array(size, lambda array: numpy.savez("a", a=array), lambda: numpy.load("a.npz")["a"])


@use("HDF5, with h5py")
def _(size):
    import h5py

    def save(array):
        with h5py.File("a.h5", "w") as file:
            file["a"] = array

    with_array(size, save, lambda: h5py.File("a.h5")["a"][:])


@use("zarr")
def _(size):
    import zarr

    with_array(size, lambda array: zarr.save("a.zarr", array), lambda: zarr.load("a.zarr"))


@use("safetensors")
def _(size):
    from safetensors.numpy import load_file, save_file

    with_array(size, lambda array: save_file({"a": array}, "a.st"), lambda: load_file("a.st")["a"])


@use("Parquet: one file, with pyarrow")
def _(size):
    import numpy
    from pyarrow import parquet, table

    parquet.write_table(rows := table({"n": numpy.arange(size.rows)}), "a.parquet")
    assert parquet.read_table("a.parquet") == rows


@use("Parquet: 200 partitions")
def _(size):
    import numpy
    from pyarrow import parquet, table

    rows = numpy.arange(size.rows)
    parquet.write_to_dataset(table({"day": rows * 200 // size.rows, "n": rows}), "days", ["day"])
    assert (numpy.sort(parquet.read_table("days")["n"]) == rows).all()


@use("SQLite, with a journal and with WAL")
def _(size):
    for mode in ("delete", "wal"):
        one, other = (sqlite3.connect(f"{mode}.db", isolation_level=None) for _ in "12")
        one.executescript(f"pragma journal_mode={mode}; create table t(n); insert into t values(1)")
        for _ in range(size.repeats):
            other.execute("update t set n = n + 1")
        assert one.execute("select n from t").fetchall() == [(1 + size.repeats,)]
        one.close()
        other.close()


@use("DuckDB")
def _(size):
    import duckdb

    with duckdb.connect("a.duckdb") as database:
        database.execute(f"create table t as select random() from range({size.rows})")
    assert not os.path.exists("a.duckdb.wal")  # DuckDB is silent when its last checkpoint fails.
    with duckdb.connect("a.duckdb") as database:
        assert database.execute("select count(*) from t").fetchall() == [(size.rows,)]


@use("`shutil.copytree`")
def _(size):
    top = tree(size)
    shutil.copytree(top, "copy")
    assert filecmp.cmp(top / "src/data", "copy/src/data", shallow=False)


@use("`cp -a`")
def _(size):
    copied_by("cp -a TREE copy", size)


@use("`tar x`")
def _(size):
    copied_by("mkdir copy; tar -C TREE -c . | tar -C copy -x", size)


@use("`rsync -a`")
def _(size):
    copied_by("rsync -a TREE/ copy", size)


@use("`git clone`, and a commit")
def _(size):
    top = repository(size)
    shell(f'git clone file://{top} copy; cd copy; test -z "$(git status --porcelain)"')
    shell(f"cd copy; echo >>run; {GIT} commit -am two; git fsck --strict")


@use("`pip install --target`")
def _(size):
    with zipfile.ZipFile(wheel := f"{tempfile.mkdtemp()}/tiny-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny/__init__.py", "ANSWER = 42")
        for name, text in modules(size.files):
            archive.writestr(f"tiny/{name}", text)
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1"
        )
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    shell(f"{sys.executable} -m pip --isolated install --no-index --target site {wheel}")
    shell(f"cd site; {sys.executable} -c 'import tiny; assert tiny.ANSWER == 42'")


@use("A hard link")
def _(size):
    Path("one").write_bytes(data(size))
    os.link("one", "two")


@use("Run a script after `chmod +x`")
def _(size):
    shell("echo '#!/bin/sh' >run; chmod +x run; ./run")


if __name__ == "__main__":
    failures = dict.fromkeys(USES, "")
    for number, (label, function) in enumerate(USES.items()):
        os.mkdir(folder := f"{sys.argv[1]}/{number}")
        os.chdir(folder)
        try:
            function(SIZES["small"])
        except Exception as error:
            failures[label] = repr(error)
    print(json.dumps(failures))

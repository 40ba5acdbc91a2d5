"""Everyday uses of common programs. Each runs in an empty folder, and checks its own result.

Run as a script with a folder, it prints for each use's label nothing, or why it failed.
"""

import filecmp
import json
import mmap
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

USES = {}
DATA = bytes(range(256)) * 400


def use(label):
    return lambda function: USES.setdefault(label, function)


def shell(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def tree():
    """A new local folder with a script, a symlink and an empty folder in it."""
    top = Path(tempfile.mkdtemp())
    (top / "src/empty").mkdir(parents=True)
    (top / "src/data").write_bytes(DATA)
    (top / "run").write_text("#!/bin/sh\n")
    (top / "run").chmod(0o755)
    (top / "link").symlink_to("src/data")
    return top


def copied_by(command):
    top = tree()
    shell(f"{command}; diff -r --no-dereference {top} copy".replace("TREE", str(top)))


@use("Write a new file, read it, overwrite it and delete it")
def _():
    for data in (DATA, DATA[::-1]):
        Path("file").write_bytes(data)
        assert Path("file").read_bytes() == data
    os.unlink("file")


@use("`cp`, and `mv` of a file")
def _():
    top = tree()
    shell(f"cp {top}/src/data one; mv one two; cmp {top}/src/data two; test ! -e one")


@use("Rename a temporary file over the real one")
def _():
    for data in (DATA, DATA[::-1]):
        Path("tmp").write_bytes(data)
        os.replace("tmp", "real")
    assert (os.listdir(), Path("real").read_bytes()) == (["real"], DATA[::-1])


@use("Rename a folder")
def _():
    os.makedirs("tmp/below")
    Path("tmp/below/file").write_bytes(DATA)
    os.rename("tmp", "real")
    assert (os.listdir(), Path("real/below/file").read_bytes()) == (["real"], DATA)


@use("Append to a file, as with `>>`")
def _():
    shell("echo 1 >>log; echo 2 >>log")
    assert Path("log").read_text() == "1\n2\n"


@use("A log that is synced, and read while it is open")
def _():
    with open("log", "wb", buffering=0) as log:
        for lines in (1, 2):
            log.write(b"line\n")
            os.fsync(log.fileno())
            assert Path("log").read_bytes() == b"line\n" * lines


@use("A writable mapping")
def _():
    with open("mapped", "w+b") as file:
        file.truncate(len(DATA))
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[:] = DATA
    assert Path("mapped").read_bytes() == DATA


@use("`zipfile`")
def _():
    with zipfile.ZipFile("files.zip", "w") as archive:
        archive.writestr("data", DATA)
    assert zipfile.ZipFile("files.zip").read("data") == DATA


def with_array(save, load):
    import numpy

    save(array := numpy.arange(10_000))
    assert (load() == array).all()


@use("NumPy: `save`")
def _():
    import numpy

    with_array(lambda array: numpy.save("a", array), lambda: numpy.load("a.npy", "r"))


@use("NumPy: `savez`")
def _():
    import numpy

    with_array(lambda array: numpy.savez("a", a=array), lambda: numpy.load("a.npz")["a"])


@use("HDF5, with h5py")
def _():
    import h5py

    def save(array):
        with h5py.File("a.h5", "w") as file:
            file["a"] = array

    with_array(save, lambda: h5py.File("a.h5")["a"][:])


@use("zarr")
def _():
    import zarr

    with_array(lambda array: zarr.save("a.zarr", array), lambda: zarr.load("a.zarr"))


@use("safetensors")
def _():
    from safetensors.numpy import load_file, save_file

    with_array(lambda array: save_file({"a": array}, "a.st"), lambda: load_file("a.st")["a"])


@use("Parquet: one file, with pyarrow")
def _():
    from pyarrow import parquet, table

    parquet.write_table(rows := table({"n": range(1000)}), "a.parquet")
    assert parquet.read_table("a.parquet") == rows


@use("Parquet: 200 partitions")
def _():
    from pyarrow import parquet, table

    parquet.write_to_dataset(table({"day": range(200), "n": range(200)}), "days", ["day"])
    assert sorted(parquet.read_table("days")["n"].to_pylist()) == list(range(200))


@use("SQLite, with a journal and with WAL")
def _():
    for mode in ("delete", "wal"):
        one, other = (sqlite3.connect(f"{mode}.db", isolation_level=None) for _ in "12")
        one.executescript(f"pragma journal_mode={mode}; create table t(n); insert into t values(1)")
        other.execute("update t set n = n + 1")
        assert one.execute("select n from t").fetchall() == [(2,)]
        one.close()
        other.close()


@use("DuckDB")
def _():
    import duckdb

    with duckdb.connect("a.duckdb") as database:
        database.execute("create table t as select * from range(1000)")
    with duckdb.connect("a.duckdb") as database:
        assert database.execute("select count(*) from t").fetchall() == [(1000,)]


@use("`shutil.copytree`")
def _():
    top = tree()
    shutil.copytree(top, "copy")
    assert filecmp.cmp(top / "src/data", "copy/src/data", shallow=False)


@use("`cp -a`")
def _():
    copied_by("cp -a TREE copy")


@use("`tar x`")
def _():
    copied_by("mkdir copy; tar -C TREE -c . | tar -C copy -x")


@use("`rsync -a`")
def _():
    copied_by("rsync -a TREE/ copy")


@use("`git clone`, and a commit")
def _():
    git, top = "git -c user.name=a -c user.email=a@example.com", tree()
    shell(f"cd {top}; git init; git add .; {git} commit -m one")
    shell(f'git clone file://{top} copy; cd copy; test -z "$(git status --porcelain)"')
    shell(f"cd copy; echo >>run; {git} commit -am two; git fsck --strict")


@use("`pip install --target`")
def _():
    with zipfile.ZipFile(wheel := tree() / "tiny-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny/__init__.py", "ANSWER = 42")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1"
        )
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    shell(f"{sys.executable} -m pip --isolated install --no-index --target site {wheel}")
    shell(f"cd site; {sys.executable} -c 'import tiny; assert tiny.ANSWER == 42'")


@use("A hard link")
def _():
    Path("one").write_bytes(DATA)
    os.link("one", "two")


@use("Run a script after `chmod +x`")
def _():
    shell("echo '#!/bin/sh' >run; chmod +x run; ./run")


if __name__ == "__main__":
    failures = dict.fromkeys(USES, "")
    for number, (label, function) in enumerate(USES.items()):
        os.mkdir(folder := f"{sys.argv[1]}/{number}")
        os.chdir(folder)
        try:
            function()
        except Exception as error:
            failures[label] = repr(error)
    print(json.dumps(failures))

"""The jobs on which staged volumes are compared with their peers, and what each must leave."""

import functools
import io
import os
import random
import subprocess
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hack.benchmark.rows import MIB

Files = Mapping[str, bytes]
_LARGE, _LINE = 512 * MIB, b"one more line\n"


@dataclass(frozen=True)
class Job:
    title: str
    prepare: Callable[[Path], Callable[[], object]]
    """Returns the action to time. An action that reads returns a check of what it read."""
    stored: Callable[[], Files] = dict
    """What the bucket holds at first."""
    leaves: Callable[[], Files] | None = None
    """What the bucket must hold in the end, if the job changes it."""
    after: str = ""
    """The job that runs just before it, on the same mount."""


@functools.cache
def _tree(top: str, count: int) -> Files:
    """Ten files to a folder, of 15 kB on average."""
    chance = random.Random(count)
    sizes = (chance.randrange(1, 30_000) for _ in range(count))
    return {f"{top}/{n // 10:04}/{n:05}": chance.randbytes(size) for n, size in enumerate(sizes)}


def _small() -> Files:
    return _tree("small", 300)


@functools.cache
def _large() -> Files:
    """Its pattern has an odd length, so that no two parts of an upload are alike."""
    return {"large": (random.Random(0).randbytes(MIB + 1) * (_LARGE // MIB))[:_LARGE]}


def archive(files: Files) -> bytes:
    folders = sorted({str(folder) for name in files for folder in Path(name).parents[:-1]})
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name in sorted([*folders, *files]):
            member = tarfile.TarInfo(name)
            member.mtime = 1_700_000_000
            if name in files:
                member.size = len(files[name])
            else:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(member, io.BytesIO(files.get(name, b"")))
    return data.getvalue()


def _command(*words: str, given: Callable[[], bytes] = bytes):
    def prepare(path: Path):
        return functools.partial(subprocess.run, words, cwd=path, input=given(), check=True)

    return prepare


def _read_small(path: Path):
    def read():
        walk = sorted(os.walk(path / "small"))
        files = (Path(folder, name) for folder, _, names in walk for name in sorted(names))
        found = {str(file.relative_to(path)): file.read_bytes() for file in files}
        return lambda: found == _small()

    return read


def _read_large(path: Path):
    found = bytearray(b"x") * _LARGE  # Filled, so that the job does not pay for its pages.

    def read():
        view, done = memoryview(found), 0
        with open(path / "large", "rb", buffering=0) as file:
            while size := file.readinto(view[done : done + MIB]):
                done += size
        return lambda: found == _large()["large"]

    return read


def _read_scattered(path: Path):
    places = random.Random(0).sample(range(0, _LARGE, 4096), 100)

    def read():
        with open(path / "large", "rb", buffering=0) as file:
            found = [os.pread(file.fileno(), 4096, place) for place in places]
        return lambda: found == [_large()["large"][place : place + 4096] for place in places]

    return read


def _write_large(path: Path):
    view = memoryview(_large()["large"])

    def write():
        with open(path / "large", "wb") as file:
            file.writelines(view[start : start + MIB] for start in range(0, _LARGE, MIB))

    return write


def _unpack_and_remove(count: int, suffix: str = "") -> dict[str, Job]:
    files = functools.partial(_tree, "tree", count)
    unpack = _command("tar", "-x", given=lambda: archive(files()))
    title = f"`tar x` of {count:,} files in {count // 10:,} folders"
    return {
        f"tar{suffix}": Job(title, unpack, leaves=files),
        f"rm{suffix}": Job(
            "`rm -r` of them", _command("rm", "-r", "tree"), leaves=dict, after=f"tar{suffix}"
        ),
    }


COMPARED = {
    "small": Job("Read 300 small files in 30 folders", _read_small, _small),
    "again": Job("Read them again", _read_small, after="small"),
    "large": Job("Read 512 MiB", _read_large, _large),
    "scattered": Job("100 scattered reads of 4 KiB", _read_scattered, _large),
    **_unpack_and_remove(2_000),
    "rename": Job(
        "Rename a folder of 300",
        _command("mv", "small", "moved"),
        _small,
        lambda: _tree("moved", 300),
    ),
    "write": Job("Write 512 MiB", _write_large, leaves=_large),
    "append": Job(
        "Append a line to 512 MiB",
        _command("sh", "-c", "cat >>large", given=lambda: _LINE),
        leaves=lambda: {"large": _large()["large"] + _LINE},
        after="write",
    ),
}
JOBS = COMPARED | _unpack_and_remove(20_000, "-many")

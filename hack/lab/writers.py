"""The writers that `readers.py` runs in a container. Each prints what the bucket then owes it."""

import errno
import hashlib
import json
import os
import random
import secrets
import shutil
import subprocess
import time
from contextlib import contextmanager
from typing import NamedTuple

WRITER = "writer"
WRITERS = (WRITER, "relative_writer", "shell_writer", "replacer", "mover")
"""`shell_writer` and `mover` need busybox in the container."""

FOLDER = "written/"
"""Most files go here. A shell that starts on an earlier mount looks at every file at the volume's
top to find its path, and with a long run's files that would take minutes."""

BEGUN, UNCHECKED, SAVED = "begun", "unchecked", "saved"
# The redirection is made by the process that writes, or else by its parent.
_SCRIPTS = ('exec /bin/cat >"$0"', '{ /bin/cat; status=$?; } >"$0" && exit $status')


def content(name, size):
    """An object's bytes. No two names, and no two offsets, give the same."""
    return hashlib.shake_128(name.encode()).digest(size)


class Write(NamedTuple):
    """What a writer knows about `content(name, size)`. A later line replaces an earlier one."""

    name: str
    size: int
    state: str
    """BEGUN until it has succeeded; then SAVED, or UNCHECKED if nobody saw what `close` said."""
    places: list[str]
    """The bytes belong in one of these files. There are two until a rename has succeeded."""
    began: float
    ended: float = 0
    successor: str = ""
    """The write that is being renamed over this one."""

    def tell(self, **changes):
        write = self._replace(ended=time.time(), **changes)
        os.write(1, f"{json.dumps(write)}\n".encode())
        return write


def install_busybox(root, busybox):
    """Give a bare node's container the programs that the writers run."""
    (root / "bin").mkdir()
    shutil.copy(busybox, root / "bin/busybox")
    for name in ("sh", "cat", "mv"):
        (root / "bin" / name).symlink_to("busybox")


class Writers:
    """Kinds for `Readers`. They dawdle, so that faults meet uploads that are under way.

    A working directory that is kept across a crash sends relative paths through a relay. The last
    three kinds use such paths half of the time.
    """

    def __init__(self, volume):
        self._volume = volume

    def writer(self):
        yield lambda: _save(self._volume)

    def relative_writer(self):
        with self._inside():
            yield lambda: _save(".")

    def shell_writer(self):
        def call():
            write = _begin()
            path = f"{self._either_folder()}/{write.name}"
            with _running("/bin/sh", "-c", random.choice(_SCRIPTS), path) as pipe:
                _dawdle(pipe, write)
            return write.tell(state=UNCHECKED)

        with self._inside():
            yield call

    def replacer(self):
        """Saves as a checkpoint is saved. A volume that cannot rename may refuse."""

        def call():
            folder = self._either_folder()
            old, new = _save(folder), _save(folder)
            old.tell(successor=new.name)
            new.tell(places=[new.name, old.name])
            try:
                os.replace(f"{folder}/{new.name}", f"{folder}/{old.name}")
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.ENOSYS):
                    raise
                return True
            return new.tell(places=[old.name])

        with self._inside():
            yield call

    def mover(self):
        """It moves to a new name: an `mv` that has to copy deletes an old file first."""

        def call():
            folder = self._either_folder()
            write = _save(folder)
            moved = f"{write.name}-moved"
            write.tell(places=[write.name, moved])
            with _running("/bin/mv", f"{folder}/{write.name}", f"{folder}/{moved}"):
                pass
            return write.tell(places=[moved])

        with self._inside():
            yield call

    def _either_folder(self):
        return random.choice((".", self._volume))

    @contextmanager
    def _inside(self):
        os.chdir(self._volume)
        try:
            yield
        finally:
            os.chdir("/")


def _begin():
    folder = FOLDER if random.randrange(40) else ""
    name, size = folder + secrets.token_hex(8), int(2 ** random.uniform(1, 18))
    return Write(name, size, BEGUN, [name], time.time()).tell()


def _dawdle(file, write):
    body = content(write.name, write.size)
    file.write(body[: write.size // 2])
    file.flush()
    time.sleep(random.uniform(0, 0.2))
    file.write(body[write.size // 2 :])


def _save(folder):
    write = _begin()
    with open(f"{folder}/{write.name}", "wb") as file:
        _dawdle(file, write)
    return write.tell(state=SAVED)


@contextmanager
def _running(*command):
    """Yields the command's input. Raises OSError unless it succeeds."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes) as process:
        yield process.stdin
        said = process.communicate()[0]
    if process.returncode:
        raise OSError(errno.EIO, "it failed", said.decode(errors="replace"))

"""Six kinds of reader that run in a container and check every byte, beside any `writers.py`.

    readers.seed(minio, bucket)
    with Readers(pid_in_the_container) as running:
        ...
        running.wait_for_calls()
        assert running.problems() == []

The program joins the container's cgroups and mount namespace, so the image needs no Python. Each
kind is a process of its own, which counts into memory that it shares with `Readers`.
"""

import ctypes
import errno
import fcntl
import functools
import json
import mmap
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hack.lab import linux
from hack.lab.savers import Savers
from hack.lab.waiting import SLOWDOWN, wait_until
from hack.lab.writers import FOLDER, SAVED, Write, Writers, content
from hack.lab.writers import WRITER as WRITER
from hack.paths import REPO

READERS = ("path", "stat", "listing", "open_file", "mapping", "working_directory")
STREAM = "stream"
STREAM_BYTES = 256 << 20

_FOLDER = "readers"
_SIZES = {"by-path": 20_001, "held": 262_147, "mapped": 262_149, "relative": 20_003}
_BLOCK = 1 << 20
_MADV_PAGEOUT = 21


def seed(minio, bucket, prefix=""):
    """Put the objects that the readers expect, and one that makes the writers' folder."""
    minio.put(bucket, f"{prefix}{FOLDER}first", "first")
    for name, size in _SIZES.items():
        minio.put(bucket, f"{prefix}{_FOLDER}/{name}", content(name, size))


def seed_stream(minio, bucket):
    minio.put(bucket, STREAM, content(STREAM, _BLOCK) * (STREAM_BYTES // _BLOCK))


class Tally(ctypes.Structure):
    _fields_ = (
        ("succeeded", ctypes.c_long),
        ("failed", ctypes.c_long),
        ("wrong", ctypes.c_long),
        ("longest", ctypes.c_double),
        ("latest", ctypes.c_double),
        ("started", ctypes.c_double),  # When the call under way began, or 0.
        ("last_error", ctypes.c_char * 200),
    )

    def fail(self, error):
        self.failed, self.last_error = self.failed + 1, error.encode()[:200]


def _tallies(descriptor, kinds):
    array = Tally * len(kinds)
    os.ftruncate(descriptor, ctypes.sizeof(array))
    return dict(zip(kinds, array.from_buffer(mmap.mmap(descriptor, 0)), strict=True))


class Readers:
    """Starts the program beside process `pid`, and returns once every kind has made a call.

    `hold` is the mean time in seconds for which a file, mapping or working directory is kept. By
    default it is kept until a call fails. `wrap` is a lab's `machine.wrap`, if `pid` is in one.
    """

    def __init__(self, pid, path="/data", *, kinds=READERS, pause=0.03, hold=None, wrap=list):
        counts, self._acknowledged = os.memfd_create("counts"), os.memfd_create("acknowledged")
        fcntl.fcntl(self._acknowledged, fcntl.F_SETFL, os.O_APPEND)  # Several kinds write to it.
        self.tallies = _tallies(counts, kinds)
        spec = {"pid": pid, "path": path, "kinds": kinds, "pause": pause, "hold": hold}
        self._process = subprocess.Popen(
            wrap([sys.executable, "-S", "-m", __name__, json.dumps(spec | {"counts": counts})]),
            stdin=subprocess.PIPE,
            stdout=self._acknowledged,
            pass_fds=[counts],
            cwd=REPO,
        )
        os.close(counts)
        self.writes = {}
        """Once stopped: the last word on each write, by name."""

        def started():
            assert self._process.poll() is None, "the readers ended at once"
            return all(t.succeeded + t.failed + t.wrong for t in self.tallies.values())

        wait_until(started, "the readers to start", interval=0.01)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def written(self):
        """Once stopped: the size of each file that was written and closed with no error."""
        return {name: write.size for name, write in self.writes.items() if write.state == SAVED}

    def total(self, count):
        """The sum of `succeeded`, `failed` or `wrong` over all kinds."""
        return sum(getattr(tally, count) for tally in self.tallies.values())

    def problems(self):
        """A line for each kind that had a failed call or a wrong answer."""
        return [
            f"{kind}: {tally.failed} failed, {tally.wrong} wrong; last {tally.last_error.decode()}"
            for kind, tally in self.tallies.items()
            if tally.failed or tally.wrong
        ]

    def take_longest(self):
        """The longest call since this was last asked, in seconds. One under way counts too."""
        now, longest = time.monotonic(), 0.0
        for tally in self.tallies.values():
            longest = max(longest, tally.longest, now - (tally.started or now))
            tally.longest = 0
        return longest

    def wait_for_calls(self):
        """Wait until every kind has succeeded in a call that began after now."""
        before = {kind: tally.succeeded for kind, tally in self.tallies.items()}

        def all_went_on():
            behind = [k for k, tally in self.tallies.items() if tally.succeeded < before[k] + 2]
            assert not behind, f"no call of {behind} succeeds: {self.problems()}"
            return True

        wait_until(all_went_on, "the readers", ignore=AssertionError, interval=0.01, timeout=60)

    def stop(self):
        """Kill them. Raises TimeoutError if one cannot be killed."""
        if self._process.stdin.closed:
            return
        self._process.stdin.close()
        try:
            self._process.wait(60 * SLOWDOWN)
        except subprocess.TimeoutExpired:
            stuck = [kind for kind, tally in self.tallies.items() if tally.started]
            raise TimeoutError(f"a reader outlives SIGKILL; in a call: {stuck}") from None
        finally:
            with open(self._acknowledged) as lines:
                lines.seek(0)
                self.writes = {fields[0]: Write(*fields) for fields in map(json.loads, lines)}


class Kinds(Writers, Savers):
    """Each takes what it holds, and yields a call that says whether its answer was right."""

    def __init__(self, volume):
        Writers.__init__(self, volume)
        Savers.__init__(self, volume)
        self._folder = f"{volume}/{_FOLDER}"
        self._content = {name: content(name, size) for name, size in _SIZES.items()}

    def path(self):
        yield lambda: Path(self._folder, "by-path").read_bytes() == self._content["by-path"]

    def stat(self):
        yield lambda: os.stat(f"{self._folder}/by-path").st_size == _SIZES["by-path"]

    def listing(self):
        yield lambda: sorted(os.listdir(self._folder)) == sorted(_SIZES)

    def open_file(self):
        def call():
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            start = file.seek(random.randrange(_SIZES["held"]))
            return file.read() == self._content["held"][start:]

        with open(f"{self._folder}/held", "rb", buffering=0) as file:
            yield call

    def mapping(self):
        """Its descriptor is closed, as a loader's is. Python's mmap would keep one open."""

        def call():
            right = ctypes.string_at(address, size) == self._content["mapped"]
            for advice in (_MADV_PAGEOUT, mmap.MADV_DONTNEED):  # So that the next call faults.
                libc.madvise(address, size, advice)
            return right

        libc, size = _libc(), _SIZES["mapped"]
        with open(f"{self._folder}/mapped", "rb", buffering=0) as file:
            address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == ctypes.c_void_p(-1).value:
                raise OSError(ctypes.get_errno(), "mmap")
        try:
            yield call
        finally:
            libc.munmap(address, size)

    def working_directory(self):
        def call():
            listed = sorted(os.listdir()) == sorted(_SIZES)
            return listed and Path("relative").read_bytes() == self._content["relative"]

        os.chdir(self._folder)
        try:
            yield call
        finally:
            os.chdir("/")

    def stream(self):
        """One call reads all of a large open file, for its speed."""

        def call():
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.seek(0)
            return all(file.read(_BLOCK) == block for _ in range(STREAM_BYTES // _BLOCK))

        block = content(STREAM, _BLOCK)
        with open(f"{self._volume}/{STREAM}", "rb") as file:
            yield call


@functools.cache
def _libc():
    libc, span = ctypes.CDLL(None, use_errno=True), [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes, libc.madvise.argtypes = span, [*span, ctypes.c_int]
    return libc


def _call_forever(kind, tally, pause, hold):
    def timed(action, *arguments):
        tally.started = time.monotonic()
        try:
            return action(*arguments)
        finally:
            tally.latest = time.monotonic() - tally.started
            tally.longest, tally.started = max(tally.longest, tally.latest), 0

    while True:
        let_go = time.monotonic() + (random.expovariate(1 / hold) if hold else float("inf"))
        try:
            with ExitStack() as held:
                call = timed(held.enter_context, contextmanager(kind)())
                while time.monotonic() < let_go:
                    if timed(call):
                        tally.succeeded += 1
                    else:
                        tally.wrong += 1
                    time.sleep(pause)
                timed(held.close)
        except OSError as error:
            tally.fail(f"{errno.errorcode.get(error.errno)} {error.filename or ''}".strip())
            time.sleep(pause)


def _join(pid):
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        members = Path(f"/sys/fs/cgroup/{controllers.removeprefix('name=')}{group}/cgroup.procs")
        if members.exists():  # A v1 host also lists a v2 tree that it has not mounted.
            members.write_text("0")
    with open(f"/proc/{pid}/ns/mnt") as namespace:
        linux.setns(namespace.fileno(), linux.NEWNS)


def main(spec):
    """Runs until its input closes. A kind that a signal ends has failed, and starts again."""
    tallies, kinds, children = _tallies(spec["counts"], spec["kinds"]), Kinds(spec["path"]), {}

    def start(name):
        if pid := os.fork():
            os.setpgid(pid, pid)  # So that the programs that it runs are killed with it.
            children[pid] = name
            return
        try:
            _call_forever(getattr(kinds, name), tallies[name], spec["pause"], spec["hold"])
        finally:
            os._exit(1)

    _join(spec["pid"])
    os.set_blocking(0, False)
    for name in tallies:
        start(name)
    while sys.stdin.buffer.raw.read(1) is None:
        time.sleep(0.05)
        pid, status = os.waitpid(-1, os.WNOHANG)
        if name := children.pop(pid, None):
            code = os.waitstatus_to_exitcode(status)
            tallies[name].fail(signal.Signals(-code).name if code < 0 else f"exit status {code}")
            start(name)
    for pid in children:
        os.killpg(pid, signal.SIGKILL)
    for pid in children:
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

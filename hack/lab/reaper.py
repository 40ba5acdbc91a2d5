"""The process that creates a machine and, whatever happens to its owner, removes it.

It stays outside the machine and the owner's session. It takes the machine down when its standard
input closes (the owner finished or was killed) or on SIGTERM.
"""

import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from hack.lab import cgroups, init, linux

MACHINES = Path("/var/tmp/csi-lab")
KEEP = b"k"  # Sent by an owner that wants the machine to outlive it.


def main(folder: Path) -> None:
    stop = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker)
    for number in stop:
        signal.signal(number, lambda *_: None)
    lock = os.open(folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    _sweep()
    groups = cgroups.plan(f"csi-lab-{folder.name}")
    (folder / "cgroups").write_text("\n".join(map(str, groups)))
    try:
        cgroups.create(groups)
        pid = _start_init(folder, groups)
        lists = [str(path) for path in cgroups.process_lists(groups)]
        state = {"reaper": os.getpid(), "init": pid, "cgroups": lists}
        (folder / "machine.json").write_text(json.dumps(state))
        print("up", flush=True)
        watched = [0, wakeup, os.pidfd_open(pid)]
        while select.select(watched, [], [])[0] == [0] and os.read(0, 1) == KEEP:
            watched.remove(0)
    finally:
        _remove(folder)


def is_running(folder: Path) -> bool:
    """Whether a reaper still holds the folder, so that the process IDs in it mean something."""
    if not (folder / "machine.json").exists():
        return False
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(lock)
    return False


def _start_init(folder: Path, groups: list[Path]) -> int:
    ready, report = os.pipe()
    with open("/proc/self/ns/pid") as own:
        linux.unshare(linux.NEWPID)
        pid = os.fork()
        if pid:
            linux.setns(own.fileno(), linux.NEWPID)
    if not pid:
        try:
            signal.set_wakeup_fd(-1)
            init.isolate(folder, groups)
            os.chdir("/")
            os.write(report, b"!")
            os.closerange(0, 256)
            init.reap_forever()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(report)
    if not os.read(ready, 1):
        raise SystemExit("The machine's first process failed")
    return pid


def _sweep() -> None:
    """Remove what a reaper left when it was itself killed, or the host lost power."""
    for record in MACHINES.glob("*/cgroups"):
        with suppress(OSError):
            lock = os.open(record.parent, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(record.parent)
            finally:
                os.close(lock)


def _remove(folder: Path) -> None:
    cgroups.remove([Path(line) for line in (folder / "cgroups").read_text().splitlines()])
    try:
        shutil.rmtree(folder)  # Safe: the machine's mounts never existed in our namespace.
    except PermissionError:
        subprocess.run(["chattr", "-R", "-f", "-i", folder])
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""The agent, with faults that a test can ask for. Run it in place of `csi-node-agent`.

FAULT_OLD_KERNEL=1   mount_setattr, MOVE_MOUNT_BENEATH and FUSE_NOTIFY_RESEND fail as on Linux 5.10,
                     in helpers too.
FAULT_FINISH_RAISES=1    the first heal raises just after its swap.
FAULT_PROBE=eio|dies     every probe ends in EIO, or its helper dies.
FAULT_COUNTDOWN=FILE once FILE holds a number N, the agent is killed before its Nth next change
                     to the node.
FAULT_DENY_CONTAINERS=1  helpers may not open another mount namespace, as under SELinux.
FAULT_UNPACED_EVENTS=1   Events have no rate limit, for a run with several faults a second.
"""

import ctypes
import errno
import os
import signal
import struct
import sys
from pathlib import Path

from agent.cli import main
from agent.helpers import spawn
from agent.linux import syscalls
from agent.report import events

CHANGES = {"os.mkdir", "os.rmdir", "os.remove", "os.rename", "subprocess.Popen"}


def pretend_old_kernel():
    load, equals, has_bits, answer = 0x20, 0x15, 0x45, 0x06
    fail, allow = 0x50000, 0x7FFF0000
    program = [
        (load, 0, 0, 0),  # the call's number
        (equals, 0, 1, 442),  # mount_setattr
        (answer, 0, 0, fail | errno.ENOSYS),
        (equals, 0, 3, 429),  # move_mount
        (load, 0, 0, 48),  # its flags
        (has_bits, 0, 1, 0x200),
        (answer, 0, 0, fail | errno.EINVAL),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    assert ctypes.CDLL(None).prctl(22, 2, header, 0, 0) == 0  # PR_SET_SECCOMP, as a filter


def die_on_countdown(file):
    taken = 0

    def step():
        nonlocal taken
        wanted = file.read_text() if file.exists() else ""
        taken = taken + 1 if wanted else 0
        if wanted and taken >= int(wanted):
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        # On cgroup v1 each change is made in ten hierarchies. One of them is steps enough.
        path = str(arguments[0]) if event in CHANGES else ""
        repeated = any(f"/sys/fs/cgroup/{name}" in path for name in REPEATED_HIERARCHIES)
        if event in CHANGES and not repeated:
            step()

    def counted(function):
        def call(*arguments, **options):
            step()
            return function(*arguments, **options)

        return call

    sys.addaudithook(audit)
    for name in ("mount", "umount", "move_mount"):
        setattr(syscalls, name, counted(getattr(syscalls, name)))
    spawn.send = counted(spawn.send)


def patch_helper(name, code):
    path = "import sys; sys.path += sys.argv[2:]"
    spawn._MAIN = f"{path}\nif sys.argv[1] == {name!r}: {code}\n{spawn._MAIN}"


def raise_once_in_finish():
    from agent.s3.recovery.remount import Remount

    finish = Remount.finish

    def fail(*arguments):
        Remount.finish = finish
        finish(*arguments)
        raise RuntimeError("an injected fault")

    Remount.finish = fail


DENY_CONTAINERS = """
import sys
def deny(event, arguments):
    if event == "open" and str(arguments[0]).endswith("/ns/mnt") and "self" not in arguments[0]:
        raise PermissionError(13, "Permission denied")
sys.addaudithook(deny)
"""
REPEATED_HIERARCHIES = ("cpu", "blkio", "devices", "freezer", "pids", "systemd", "unified")

if __name__ == "__main__":
    if os.environ.get("FAULT_OLD_KERNEL"):
        pretend_old_kernel()
        patch_helper("relay.main", "import agent.helpers.fuse.wire as w; w.NOTIFY_RESEND = 99")
    if fault := os.environ.get("FAULT_PROBE"):
        ping = "5" if fault == "eio" else "s.os._exit(1)"
        patch_helper("prober", f"import agent.linux.syscalls as s; s.ping = lambda _: {ping}")
    if os.environ.get("FAULT_FINISH_RAISES"):
        raise_once_in_finish()
    if os.environ.get("FAULT_COUNTDOWN"):
        die_on_countdown(Path(os.environ["FAULT_COUNTDOWN"]))
    if os.environ.get("FAULT_DENY_CONTAINERS"):
        spawn._MAIN = DENY_CONTAINERS + spawn._MAIN
    if os.environ.get("FAULT_UNPACED_EVENTS"):
        events._SECONDS_PER_EVENT /= 1000
    main()

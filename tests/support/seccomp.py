"""`python -m tests.support.seccomp CALL EPERM|KILL COMMAND...` denies COMMAND one system call."""

import ctypes
import errno
import os
import struct
import sys

NUMBERS = {
    "x86_64": {"mount": 165, "pivot_root": 155, "chroot": 161, "move_mount": 429},
    "aarch64": {"mount": 40, "pivot_root": 41, "chroot": 51, "move_mount": 429},
}
EVERYWHERE = {"pidfd_getfd": 438}
ANSWERS = {"EPERM": 0x50000 | errno.EPERM, "KILL": 0x80000000}
LOAD, JUMP_IF_EQUAL, RETURN, ALLOW = 0x20, 0x15, 0x06, 0x7FFF0000
PR_SET_SECCOMP, MODE_FILTER = 22, 2

if __name__ == "__main__":
    call, how, *command = sys.argv[1:]
    steps = [
        (LOAD, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 1, (NUMBERS[os.uname().machine] | EVERYWHERE)[call]),
        (RETURN, 0, 0, ANSWERS[how]),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, MODE_FILTER, program, 0, 0) == 0
    os.execvp(command[0], command)

"""One command on a machine of its own, with no Kubernetes."""

import subprocess
from contextlib import suppress

from hack import apt
from hack.lab import tools
from hack.lab.guard import build_guard
from hack.lab.machine import Machine
from hack.lab.process import Command
from hack.paths import REPO


def run_in_sandbox(command: Command) -> int:
    """Run a command on a new machine, and return its exit status.

    Tests that mount or kill things check for CSI_LAB_SANDBOX, and refuse to run without it.
    """
    apt.install("openssl")
    tools.require("rclone", "minio", "mc", "busybox")
    build_guard(REPO)
    with Machine.start() as machine:
        return run_attached(machine, command, CSI_LAB_SANDBOX="1")


def run_attached(machine: Machine, command: Command, **env: str) -> int:
    """Run on the caller's terminal and return the exit status, as a shell would."""
    process = subprocess.Popen(machine.wrap(command), env=machine.env | env)
    with suppress(KeyboardInterrupt):
        status = process.wait()
        return status if status >= 0 else 128 - status
    return 130

"""Many readers or writers at once, each a process with a file of its own open."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from agent.linux.cgroups import TOP
from hack.lab.bare_node import MEMORY
from hack.lab.images import real_mount_s3

needs_mount_s3 = pytest.mark.skipif(
    not real_mount_s3(), reason="NOT TESTED: this needs the real mount-s3 on PATH"
)


def _run(commands):
    """The error messages of those that failed."""
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE) for command in commands]
    outputs = [(process.communicate()[1], process.returncode) for process in processes]
    return [text.decode().strip() for text, status in outputs if status]


def read_at_once(paths):
    """Past the page cache, so that readers of one object do not share what they have read."""
    return _run(
        ["dd", f"if={path}", "of=/dev/null", "iflag=direct", "bs=1M", "status=none"]
        for path in paths
    )


def write_at_once(paths, mebibytes):
    return _run(
        ["dd", "if=/dev/zero", f"of={path}", "bs=1M", f"count={mebibytes}", "status=none"]
        for path in paths
    )


@contextmanager
def swollen(pod, mebibytes):
    """A daemon will not grow on request, so a process in its cgroup takes the memory for it."""
    joins = f"open('{MEMORY.path / TOP / pod.daemon['id']}/cgroup.procs', 'w').write('0')"
    hog = f"{joins}; held = b'x' * ({mebibytes} << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hog], **pipes) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()

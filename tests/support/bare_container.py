"""A test's handle on one container of a bare node's pod. `container.py` runs inside it."""

import json
import subprocess
import sys
from pathlib import Path

from agent.host.mountinfo import read_mountinfo
from hack.paths import REPO


class Container:
    def __init__(self, pod, specs, pause_before_pivot=False):
        root = pod.node.folder / "container-root"
        root.mkdir(exist_ok=True)
        pod.cgroup.mkdir(exist_ok=True)
        spec = {"cgroup": str(pod.cgroup), "root": str(root), "mounts": specs}
        spec["pause_before_pivot"] = pause_before_pivot
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-m", "tests.support.container", json.dumps(spec)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=REPO,
        )
        if not self.process.stdout.readline():
            self.stop()
            raise OSError("the container did not start")
        self.root = Path(f"/proc/{self.process.pid}/root")

    def resume(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        assert self.process.stdout.readline() == b"up\n"

    def mounts(self):
        return [m for m in read_mountinfo(self.process.pid) if m.path != "/"]

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()

"""A test's handle on one container of a bare node's pod. `container.py` runs inside it."""

import json
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from agent.linux.mountinfo import read_mountinfo
from hack.paths import REPO


class Container:
    """`with_spec` leaves an OCI spec where containerd would. There a mount's path is `asked`."""

    def __init__(self, pod, specs, pause_before_pivot=False, with_spec=False):
        root = pod.node.folder / "container-root"
        root.mkdir(exist_ok=True)
        pod.cgroup.mkdir(exist_ok=True)
        name = secrets.token_hex(32)
        self._cgroup = pod.cgroup / name
        self._cgroup.mkdir()
        if with_spec:
            _write_spec(name, specs)
        spec = {"cgroup": str(self._cgroup), "root": str(root), "mounts": specs}
        spec["pause_before_pivot"] = pause_before_pivot
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-m", "hack.lab.container", json.dumps(spec)],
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
        with suppress(OSError):  # Something else still runs in it.
            self._cgroup.rmdir()


class Sandbox:
    """A pod's pause container, as containerd would start it."""

    def __init__(self, pod):
        name = secrets.token_hex(32)
        (pod.cgroup / name).mkdir(parents=True)
        _write_spec(name, [], "sandbox")
        procs = pod.cgroup / name / "cgroup.procs"
        pause = ["sh", "-c", 'echo 0 >"$0" && echo && exec sleep infinity', procs]
        command = ["unshare", "--pid", "--fork", "--kill-child", *pause]
        self._shim = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        with self._shim.stdout:
            self._shim.stdout.readline()
        self._pause = psutil.Process(int(procs.read_text()))

    def stop(self):
        """Ask it to stop, as kubelet does once the pod's containers have ended."""
        with suppress(psutil.NoSuchProcess):
            self._pause.kill()

    def has_stopped(self):
        """From then on kubelet would report the pod's end."""
        return self._shim.poll() is not None


def _write_spec(name, specs, kind="container"):
    bundle = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io", name)
    bundle.mkdir(parents=True)
    mounts = [
        {
            "destination": mount.get("asked", mount["path"]),
            "source": mount["source"],
            "options": [
                "rbind",
                "r" + mount.get("propagation", "private"),
                "ro" if mount.get("read_only") else "rw",
            ],
        }
        for mount in specs
    ]
    annotations = {"io.kubernetes.cri.container-type": kind}
    (bundle / "config.json").write_text(json.dumps({"mounts": mounts, "annotations": annotations}))

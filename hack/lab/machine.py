"""A throwaway machine: own mounts, processes, cgroups and a network with no route out.

It shares the host's files, except for private /run, /var/lib and /var/log.
"""

import itertools
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from hack import apt
from hack.lab import network, reaper, tools
from hack.lab.process import Command, CommandError, Process, run
from hack.lab.waiting import SLOWDOWN
from hack.paths import REPO

_JOIN_CGROUPS = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'


class Machine:
    def __init__(self, folder: Path, owned: subprocess.Popen | None = None) -> None:
        """Attach to a running machine; `Machine.start()` makes a new one."""
        self.folder, self._reaper = folder, owned
        self._kept = False
        self._state = json.loads((folder / "machine.json").read_text())
        self.pid: int = self._state["init"]
        self.logs = folder / "log"
        self.env = clean_environment()

    @classmethod
    def start(cls) -> Self:
        if os.geteuid() != 0:
            raise SystemExit("The lab needs root, to create namespaces and mounts. Use sudo.")
        with network.host_network():
            apt.install("iproute2", "procps", "util-linux")
            reaper.MACHINES.mkdir(exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="m", dir=reaper.MACHINES))
            folder.chmod(0o755)
            with tempfile.TemporaryFile("w+") as errors:
                process = subprocess.Popen(
                    [sys.executable, "-m", reaper.__name__, folder],
                    cwd=REPO,
                    env=clean_environment(),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    start_new_session=True,
                )
                with process.stdout:
                    if not process.stdout.readline():
                        process.wait()
                        errors.seek(0)
                        raise RuntimeError(f"Cannot create the namespaces:\n{errors.read()}")
        return cls(folder, process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._kept:
            self.stop()

    def stop(self) -> None:
        """Kill everything inside, and return when its cgroups and files are gone."""
        if self._reaper:
            self._reaper.terminate()
            self._reaper.communicate()
        else:
            handle = os.pidfd_open(self._state["reaper"])
            signal.pidfd_send_signal(handle, signal.SIGTERM)
            select.select([handle], [], [])
            os.close(handle)
        if self.folder.exists():
            raise RuntimeError(f"Could not remove all of {self.folder}; the next lab tries again")

    def keep(self) -> None:
        """Let the machine outlive this process."""
        self._reaper.stdin.write(reaper.KEEP)
        self._reaper.stdin.flush()
        self._kept = True

    def network(self) -> AbstractContextManager[None]:
        return network.joined(f"/proc/{self.pid}/ns/net")

    def path(self, path: str | Path) -> Path:
        """Where the caller finds one of the machine's files. Absolute symlinks lead astray."""
        return Path(f"/proc/{self.pid}/root", str(path).lstrip("/"))

    def wrap(self, command: Command) -> list[str]:
        """The command line that runs `command` inside, in the current folder."""
        spaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]
        enter = ["nsenter", f"--target={self.pid}", *spaces, f"--wd={self.path(Path.cwd())}", "--"]
        join = ["sh", "-c", _JOIN_CGROUPS, "sh", *self._state["cgroups"], "--"]
        return [*join, *enter, *map(str, command)]

    def run(
        self,
        *command: str | Path,
        env: Mapping[str, str] | None = None,
        check: bool = True,
        timeout: float = 180,
        **options: Any,
    ) -> subprocess.CompletedProcess:
        timeout *= SLOWDOWN
        environment = self.env | dict(env or {})
        result = run(self.wrap(command), env=environment, check=False, timeout=timeout, **options)
        if check and result.returncode:
            raise CommandError(result.returncode, command, result.stdout, result.stderr)
        return result

    def spawn(
        self, *command: str | Path, name: str = "", env: Mapping[str, str] | None = None
    ) -> Process:
        """Start a background process that logs to a new file in `logs`."""
        name = name or Path(command[0]).name
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        log = next(path for name in names if not (path := self.logs / f"{name}.log").exists())
        return Process(self.wrap(command), log, self.env | dict(env or {}), wrapped=True)


def clean_environment() -> dict[str, str]:
    """The caller's environment with the lab's tools, and without its cloud accounts and proxies."""
    foreign = ("AWS_", "RCLONE_", "MINIO_", "MC_", "KUBE", "HELM_", "CONTAINERD_", "NOTIFY_SOCKET")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(foreign) and not name.lower().endswith("_proxy")
    }
    path = [tools.BIN, Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin", "/sbin"]
    return kept | {"PATH": os.pathsep.join(map(str, path)), "AWS_EC2_METADATA_DISABLED": "true"}

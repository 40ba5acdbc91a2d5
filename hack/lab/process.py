"""Running commands, with failures that show the output."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from hack.lab.waiting import SLOWDOWN, wait_until

Command = Sequence[str | Path]


class CommandError(subprocess.CalledProcessError):
    def __str__(self) -> str:
        command = " ".join(map(str, self.cmd))
        return f"`{command}` exited with {self.returncode}:\n{self.stdout}{self.stderr}"


def run(command: Command, *, check: bool = True, **options: Any) -> subprocess.CompletedProcess:
    """Like subprocess.run, capturing text."""
    if options.get("input") is None:
        options["stdin"] = subprocess.DEVNULL
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    if check and result.returncode:
        raise CommandError(result.returncode, command, result.stdout, result.stderr)
    return result


class Process:
    """A background process that logs to a file and can be started again after it stops.

    With `wrapped`, the command is nsenter, and signals go to the child that it runs.
    """

    def __init__(
        self, command: Command, log: Path, env: Mapping[str, str], *, wrapped: bool = False
    ) -> None:
        self.command, self.log, self.env, self._wrapped = command, log, env, wrapped
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._popen = subprocess.Popen(
                self.command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._popen.pid  # As the caller sees it; `node_pid` is the machine's view.
        if self._wrapped:
            wait_until(self._find_child, "the process to start", interval=0.01)

    @property
    def node_pid(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("NSpid:")[2].splitlines()[0].split()[-1])

    def poll(self) -> int | None:
        return self._popen.poll()

    def wait(self, timeout: float = 60) -> int:
        return self._popen.wait(timeout * SLOWDOWN)

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def signal(self, number: int) -> None:
        if self.poll() is not None:
            return
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)
        if self._wrapped and number != signal.SIGSTOP:
            self._popen.send_signal(signal.SIGCONT)  # nsenter stops whenever its child does.

    def stop(self, timeout: float = 30) -> int:
        self.signal(signal.SIGTERM)
        try:
            return self.wait(timeout)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        self.signal(signal.SIGKILL)
        return self.wait()

    def restart(self) -> None:
        self.kill()
        self.start()

    def _find_child(self) -> bool:
        if self.poll() is not None:
            return True
        children = psutil.Process(self._popen.pid).children()
        if children:
            self.pid = children[0].pid
        return bool(children)

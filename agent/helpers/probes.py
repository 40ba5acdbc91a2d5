"""Liveness probes of FUSE mounts, with at most one outstanding for each."""

import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from agent.helpers.jobs import ProbeJob
from agent.helpers.spawn import Helper, send, spawn


@dataclass
class Probe:
    started: float = field(default_factory=time.monotonic)
    done: threading.Event = field(default_factory=threading.Event)
    errno: int | None = None
    """0 or the mount's error. None while waiting, and if the helper died first."""


class MountProber:
    """Probes mounts from a child process. A caller that is stuck in FUSE cannot be killed."""

    def __init__(self, cgroups: Callable[[], list[str]]) -> None:
        self._cgroups = cgroups
        self._lock = threading.Lock()
        self._outstanding: dict[str, Probe] = {}

    def probe(self, paths: Iterable[str]) -> dict[str, Probe]:
        """Start a probe of each path, and return at once.

        A path that has not answered its last probe gets that one again. One that ends in `/` is
        listed, and gives ENODATA if it is empty.
        """
        with self._lock:
            probes = {path: self._outstanding.get(path) or Probe() for path in paths}
            if new := [(p, probe) for p, probe in probes.items() if p not in self._outstanding]:
                job = ProbeJob(cgroups=self._cgroups(), paths=[path for path, _ in new])
                helper = spawn("prober", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
                send(helper, job)
                self._outstanding.update(new)
                reader = threading.Thread(target=self._collect, args=(helper, new), daemon=True)
                reader.start()
        return probes

    def _collect(self, helper: Helper, probes: list[tuple[str, Probe]]) -> None:
        with helper:
            assert helper.stdout
            for line in helper.stdout:
                index, errno = map(int, line.split())
                self._finish(*probes[index], errno)
        for path, probe in probes:
            if not probe.done.is_set():
                self._finish(path, probe, None)

    def _finish(self, path: str, probe: Probe, errno: int | None) -> None:
        with self._lock:
            del self._outstanding[path]
        probe.errno = errno
        probe.done.set()

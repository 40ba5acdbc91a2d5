"""Runs the healer helper for one daemon, and lets go of dead sources that nothing shows."""

import io
import marshal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agent.host.spawn import send, spawn
from agent.s3.daemons.daemon import Daemon, Run
from agent.s3.daemons.removal import remove_source

# A container that was being created during a heal can appear after it with the dead mount.
SETTLE_SECONDS = 3.0


@dataclass(frozen=True)
class Outcome:
    replaced: int
    failures: dict[str, str]
    """By target: why one of its pod's mounts is still dead."""
    settled: bool
    """No dead source is left."""


class Remount:
    """Surveying starts at once, so that it overlaps the start of the new daemon."""

    def __init__(self, daemon: Daemon, cgroups: list[str]) -> None:
        self._daemon = daemon
        self._dead = daemon.dead_sources()
        self._surveyed = time.monotonic()
        self._helper = spawn("healer", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        targets = {path: target.pod_uid for path, target in daemon.record.targets.items()}
        job = {"cgroups": cgroups, "dead": list(self._dead.values()), "targets": targets}
        send(self._helper, job, last=False)

    def cancel(self) -> None:
        self._helper.kill()
        with suppress(subprocess.TimeoutExpired):  # Stuck in FUSE, but it will never act again.
            self._helper.communicate(timeout=1)

    def finish(self, run: Run, timeout: float) -> Outcome:
        daemon = self._daemon
        send(self._helper, {"source": run.source})
        try:
            output, errors = self._helper.communicate(timeout=timeout)
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired as expired:
            self.cancel()
            output, last_line = expired.output or b"", f"it did not finish in {timeout:g}s"
        answer = _last_report(output) or {
            "replaced": 0,
            "failures": dict.fromkeys(daemon.record.targets, last_line or "the heal was killed"),
            "still_dead": self._dead.values(),
        }

        now, kept = time.monotonic(), {}
        for generation, device in self._dead.items():
            since = daemon.dead_since.get(generation, now)
            if device in answer["still_dead"] or self._surveyed - since < SETTLE_SECONDS:
                kept[generation] = since
            else:
                remove_source(daemon.folder.source(generation))
        daemon.dead_since = kept
        return Outcome(answer["replaced"], answer["failures"], settled=not kept)


def _last_report(output: bytes) -> dict[str, Any] | None:
    stream, report = io.BytesIO(output), None
    with suppress(EOFError, ValueError):
        while True:
            report = marshal.load(stream)
    return report

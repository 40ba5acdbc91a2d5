"""Runs the healer helper for one daemon, and lets go of earlier sources that nothing shows."""

import io
import marshal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from agent.helpers.jobs import HealJob, HealReport, HealStart
from agent.helpers.spawn import send, spawn
from agent.linux.processes import Process
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.removal import remove_source
from agent.s3.daemons.run import Role, Run

# A container that was being created during a heal can appear after it with the dead mount.
SETTLE_SECONDS = 3.0

_SLICE = 0.1
_TENANTS = "a user namespace that the pod made has its own copy, which the agent must not replace"


@dataclass(frozen=True)
class RemountResult:
    replaced: int
    failures: dict[str, str]
    """By target: why one of its pod's mounts is still the earlier one."""
    settled: bool
    """No earlier source is left to look at."""


class Remount:
    """One run of the healer helper.

    Surveying starts at once, so that it overlaps the start of the new daemon.
    """

    def __init__(self, daemon: Daemon, cgroups: list[str]) -> None:
        self._daemon = daemon
        self._dead = daemon.dead_sources()
        self._surveyed = time.monotonic()
        self._helper = spawn("healer.main", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self._process = Process(self._helper.pid, self._helper)
        record = daemon.record
        job: HealJob = {
            "cgroups": cgroups,
            "dead": list(self._dead.values()),
            "targets": {path: target.pod_uid for path, target in record.targets.items()},
            "inner": record.inner,
        }
        send(self._helper, job, last=False)

    def cancel(self) -> None:
        self._helper.kill()
        # A killed healer can stay stuck in FUSE, but it will never act again.
        with suppress(subprocess.TimeoutExpired):
            self._helper.communicate(timeout=_SLICE)

    def finish(
        self,
        run: Run,
        timeout: float,
        on_swapped: Callable[[], None],
        impatient_after: float,
    ) -> RemountResult:
        """Swap the pods' mounts for `run`'s, and then call `on_swapped`.

        From `impatient_after` seconds on, that is called as soon as the plain mounts are done.
        """
        daemon, started = self._daemon, time.monotonic()
        daemon.set_healer(run, self._process)
        send(self._helper, HealStart(source=run.source))
        output, last_words, done, told = b"", "", False, False
        while not done:
            try:
                output, errors = self._helper.communicate(timeout=_SLICE)
                done, last_words = True, errors.decode(errors="replace").strip().rpartition("\n")[2]
            except subprocess.TimeoutExpired as expired:
                output, late = expired.output or b"", time.monotonic() - started > timeout
                if done := late or run.ended or daemon.state is State.STOPPING:
                    self.cancel()
                    last_words = f"it did not finish in {timeout:g}s" if late else ""
            report = _last_report(output)
            if report and not told and (done or time.monotonic() - started > impatient_after):
                daemon.saw_inner_mounts(report["inner"], report["covered"])
                on_swapped()
                told = True
        if report is None:
            failures = dict.fromkeys(daemon.record.targets, last_words or "the heal was killed")
            return RemountResult(0, failures, self._release(set(self._dead.values())))
        failures, still_shown = {}, report["still_dead"]
        for target, devices in report["left_to_tenants"].items():
            if unserved := devices - self._relayable(devices):
                failures[target] = _TENANTS
                still_shown |= unserved
        failures |= report["failures"]
        return RemountResult(report["replaced"], failures, self._release(still_shown))

    def _relayable(self, devices: set[int]) -> set[int]:
        """Those of a tenant's devices that a relay serves, or will after the drain."""
        found = set()
        for run in self._daemon.earlier:
            if run.device in devices and (run.role is Role.RELAY or run.is_held()):
                self._daemon.saw_tenant(run)
                found.add(run.device)
        return found

    def _release(self, still_shown: set[int]) -> bool:
        """Let go of the sources that have not been seen for a while. Returns whether all went."""
        daemon, now, kept = self._daemon, time.monotonic(), {}
        draining = {run.generation: run for run in daemon.earlier if run.role is Role.DRAINING}
        for generation, device in self._dead.items():
            since = daemon.dead_since.get(generation, now)
            if device in still_shown or self._surveyed - since < SETTLE_SECONDS:
                kept[generation] = since
            elif generation in draining:  # A relay may yet need its source.
                daemon.saw_swapped_out(draining[generation])
            else:
                remove_source(daemon.folder.source(generation))
        daemon.keep_sources(kept)
        return not kept


def _last_report(output: bytes) -> HealReport | None:
    stream, report = io.BytesIO(output), None
    with suppress(EOFError, ValueError):
        while True:
            report = marshal.load(stream)
    return report

"""Follows every daemon's I/O and posts what is wrong with it."""

import errno
import hashlib
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from prometheus_client.core import Metric

from agent.base.loop import Loop
from agent.helpers.probes import MountProber, Probe
from agent.linux.files import write_atomic
from agent.linux.writes import requests_under_way
from agent.report.findings import Finding, Findings
from agent.s3.capacity.slots import is_inline_record
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.pool import Pool
from agent.s3.model import Reporting
from agent.s3.observe.traffic.export import FailedPublishes, traffic_metrics
from agent.s3.observe.traffic.notices import RecentFindings, refusal_findings
from agent.s3.observe.traffic.receiver import HOST, TOKEN_HEADER, Receiver, Sink
from agent.s3.observe.traffic.refusals import failed_upload_in, refusal_in
from agent.s3.observe.traffic.report import Report
from agent.s3.observe.traffic.watch import LONGEST_INTERVAL, Watch

_SAMPLES_IN_AN_INTERVAL = 3
_PREFIX = re.compile(r"(?:--prefix=|:s3:[^/]*/)(.+)", re.DOTALL)


class TrafficMonitor:
    """Follows every daemon's I/O.

    A `port` of 0 takes no reports. The log and the kernel's counts are still followed.
    """

    def __init__(
        self,
        pool: Pool,
        findings: Findings,
        port: int,
        probe_interval: float,
        *,
        on_refused: Callable[[], None],
        on_failed_upload: Callable[[Daemon, str], None],
    ) -> None:
        """`on_refused` is called when `is_refused` becomes true, under locks, so it must only wake.

        `on_failed_upload` gets the file's name, or empty text if that is not known.
        """
        self._pool = pool
        self._findings = findings
        self._port = port
        self._interval = min(max(1, int(probe_interval / 2)), LONGEST_INTERVAL)
        self._lock = threading.Lock()
        self._watches: dict[str, Watch] = {}
        self._tokens: dict[bytes, str] = {}
        """Daemons' IDs by their tokens' digests, so that a lookup's time gives no token away."""
        self._notices = RecentFindings(findings)
        self._prober = MountProber(pool.helper_cgroups)
        self._listings: dict[str, Probe] = {}
        """By daemon, until its answer has been used."""
        self.failed_publishes = FailedPublishes()
        self._on_refused = on_refused
        self._on_failed_upload = on_failed_upload
        self._receiver = self._listen()
        self.loop = Loop("s3-traffic", self._step)

    def collect(self) -> Iterator[Metric]:
        refused = self._receiver.refused if self._receiver else 0
        yield from traffic_metrics(self._watches.copy(), refused)
        yield from self.failed_publishes.collect()

    def watch_of(self, daemon: Daemon) -> Watch | None:
        return self._watches.get(daemon.id)

    def is_refused(self, daemon: Daemon) -> bool:
        """Whether the store has lately refused the daemon's identity, or it has none."""
        watch = self.watch_of(daemon)
        return watch is not None and watch.refused

    def reporting(self, daemon: Daemon) -> Reporting | None:
        """Where a process that is about to start should post. None unless the port is ours."""
        self._follow(daemon)
        if not self._receiver:
            return None
        file = daemon.folder.metrics_token
        if not file.exists():
            write_atomic(file, secrets.token_hex(16).encode())
        token = file.read_text()
        with self._lock:
            self._tokens[_digest(token)] = daemon.id
        return Reporting(f"http://{HOST}:{self._port}", self._interval, f"{TOKEN_HEADER}={token}")

    def published(self, path: str) -> None:
        """Look once whether a read-only prefix is empty, as a mistyped one mounts all the same."""
        daemon = self._pool.owner_of(path)
        if daemon and daemon.record.recipe.read_only and _prefix(daemon) and (run := daemon.run):
            watch, root = self._follow(daemon), f"{run.source}/"
            if not watch.was_listed:
                watch.was_listed = True
                with suppress(OSError):
                    self._listings[daemon.id] = self._prober.probe([root])[root]

    def _note_empty_prefix(self, daemon: Daemon) -> None:
        listing, volume = self._listings.get(daemon.id), daemon.record.volume
        if listing and listing.errno == errno.ENODATA and self._listings.pop(daemon.id, None):
            evidence = f"Volume {volume} had no object under {_prefix(daemon)!r} when mounted."
            step = "If it should have, correct the volume's prefix or its bucket."
            for pod in daemon.pods():
                self._notices.add(
                    Finding("PrefixEmpty", volume, evidence, step, pod, warning=False)
                )

    @contextmanager
    def leaving(self, path: str) -> Iterator[None]:
        """Around an unpublish. A short Job comes and goes between two passes."""
        daemon = self._pool.owner_of(path)
        target = daemon.record.targets.get(path) if daemon else None
        if daemon and target and target.pod:
            self._follow(daemon).take_leave(target.pod)
            with suppress(OSError):  # While its calls can still be put down to it.
                daemon.output.forward()
            self._note_empty_prefix(daemon)
            self._notices.post()
        yield
        if daemon:
            with suppress(OSError):
                daemon.output.forward()
            self._post(daemon)

    def hear(self, daemon: Daemon, line: str) -> None:
        watch = self._follow(daemon)
        watch.take_line(line)
        if (name := failed_upload_in(line)) is not None:
            watch.failed_closes += 1
            self._on_failed_upload(daemon, name)
        if refusal := refusal_in(line):
            pods = daemon.pods()
            alone = len(watch.namespaces | {pod.namespace if pod else "" for pod in pods}) == 1
            for finding in refusal_findings(refusal, watch.volume, pods, one_namespace=alone):
                self._notices.add(finding)

    def _post(self, daemon: Daemon) -> None:
        with self._lock:  # Or it could post for a daemon whose findings have just been cleared.
            if watch := self._watches.get(daemon.id):
                found = [finding for pod in daemon.pods() for finding in watch.findings(pod)]
                self._findings.set(f"s3/traffic/{daemon.id}", found + watch.late_findings())

    def _listen(self) -> Receiver | None:
        receiver, problems = None, []
        try:
            if self._port:
                receiver = Receiver(self._port, self._sink_for)
        except OSError as error:
            evidence = f"The agent cannot listen on {HOST}:{self._port}: {error.strerror}."
            step = "Volumes work, but have no I/O metrics. Set --mount-metrics-port to a free port."
            problems.append(Finding("VolumeMetricsOff", "s3", evidence, step))
        self._findings.set("s3/traffic", problems)
        return receiver

    def _sink_for(self, token: str) -> Sink | None:
        if _digest(token) not in self._tokens:
            for daemon in self._pool.all():  # It may have been adopted since the last pass.
                self._follow(daemon)
        owner = self._tokens.get(_digest(token))
        found = next((daemon for daemon in self._pool.all() if daemon.id == owner), None)
        return partial(self._take_report, found) if found else None

    def _take_report(self, daemon: Daemon, report: Report) -> None:
        """Its counts also show the failed uploads that a full or silent log has not named."""
        watch = self._follow(daemon)
        watch.take_report(report)
        if failed := report.call_errors["flush"] + report.call_errors["release"]:
            daemon.output.forward()
            if failed > watch.failed_closes:
                self._on_failed_upload(daemon, "")
            watch.failed_closes = max(0, watch.failed_closes - failed)

    def _follow(self, daemon: Daemon) -> Watch:
        with self._lock:
            if daemon.id not in self._watches:
                record = daemon.record
                recipe = record.recipe
                checksums = "--upload-checksums=off" not in recipe.argv
                watch = Watch(
                    record.volume,
                    self._interval,
                    self._on_refused,
                    inline=is_inline_record(record),
                    sends_checksums=recipe.backend == "mountpoint" and checksums,
                    stages=daemon.mode.keeps_failed_uploads,
                )
                self._watches[daemon.id] = watch
                with suppress(OSError, UnicodeError):
                    self._tokens[_digest(daemon.folder.metrics_token.read_text())] = daemon.id
            return self._watches[daemon.id]

    def _follow_pool(self) -> list[tuple[Daemon, Watch]]:
        known = set(self._watches)  # First: a daemon is in the pool before it has a watch.
        followed = [(daemon, self._follow(daemon)) for daemon in self._pool.all()]
        for gone in known - {daemon.id for daemon, _ in followed}:
            with self._lock:
                self._listings.pop(gone, None)
                last = self._watches.pop(gone).late_findings()
                self._tokens = {key: owner for key, owner in self._tokens.items() if owner != gone}
            self._findings.set(f"s3/traffic/{gone}", last)  # For their Events alone.
            self._findings.set(f"s3/traffic/{gone}", ())
        return followed

    def _step(self) -> float:
        for daemon, watch in self._follow_pool():
            # In any other state, the supervisor has already said what is wrong.
            run = daemon.run if daemon.state is State.RUNNING else None
            waiting = (run and requests_under_way(run.device)) or 0
            watch.take_sample(waiting, run.process.bytes_moved() if run and waiting else 0)
            self._post(daemon)
            self._note_empty_prefix(daemon)
        self._notices.post()
        pause = self._interval / _SAMPLES_IN_AN_INTERVAL
        self._receiver = self._receiver or self._listen()
        if not self._receiver:
            return pause
        self._receiver.serve(pause)
        return 0


def _prefix(daemon: Daemon) -> str:
    return next((m[1] for m in map(_PREFIX.fullmatch, daemon.record.recipe.argv) if m), "")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()

"""One daemon: the only owner of its state, its record, its runs and their locks."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from agent.helpers.probes import Probe
from agent.linux.mounts import mounted_device
from agent.linux.processes import Process
from agent.linux.writes import requests_under_way
from agent.report.events import PodRef
from agent.s3.credentials import CredentialFolder, Credentials, Identities
from agent.s3.daemons.lifecycle import (
    SERVING,
    STEADY_AFTER,
    DaemonChange,
    State,
    Step,
    StepFacts,
    Urgency,
    advance,
    next_step,
    restart_delay,
)
from agent.s3.daemons.output import Output
from agent.s3.daemons.run import Role, Run
from agent.s3.layout import DaemonFolder
from agent.s3.model import VolumeRequest
from agent.s3.staged.mode import mode_of
from agent.s3.stored import Earlier, Recipe, Record, Target, Trust, write_record
from agent.s3.volume import Authentication

_WAIT_FOR_START = 100.0
_WAIT_FOR_HEAL = 5.0
_RECENT_DRAIN = 10.0
_Paths = dict[str, list[str]]


class NotServing(Exception):
    """The daemon cannot take a target now. Its `state` and `detail` say why."""


class Daemon:
    """One volume's daemon, through all of its processes.

    Only these methods change it or its runs. Reading needs no lock: fields are replaced, never
    edited. Slow work has the daemon's `turn`. Attaching and detaching take no turn, so
    they never wait for a store.
    """

    def __init__(self, folder: DaemonFolder, record: Record) -> None:
        self.id = folder.id
        self.folder = folder
        self.record = record
        self.mode = mode_of(record.recipe)
        self.turn = threading.Lock()
        """Held for the first start, and for each step of the `WorkQueue`."""
        self._credentials_lock = threading.Lock()
        self._guard = threading.Condition()
        """Held for each change, and never while waiting for anything."""
        self._interrupts: list[Callable[[], None]] = []
        self.state = State.STARTING
        self.detail = ""
        """Why it is not simply running."""
        self.run: Run | None = None
        self.earlier: tuple[Run, ...] = ()
        """The runs that drain, wait for a relay, or are relays."""
        self.due: float | None = None
        """When to restart it, or to look again at its earlier mounts."""
        self.quick_deaths = 0
        self._start_failed = False
        self.down_since: float | None = None
        self.idle_since = time.monotonic()
        """When its last target left, or when it began to serve."""
        self.expects_target = False
        """It was started before its first publish, which has not come yet."""
        self.dead_since: dict[int, float] = {}
        """For each earlier source, by generation, when its replacement was first in place."""
        self.unhealed: dict[str, str] = {}
        """By target: why its pod still has an earlier mount."""
        self.outdated = ""
        """Why a new daemon would differ from it."""
        self.requests: dict[str, VolumeRequest] = {}
        """By target, kubelet's latest publish, newest last. It has secrets, so it is not stored."""
        self.output = Output(folder.log, self.redact, volume=record.volume, daemon=self.id)

    # Slow work.

    @contextmanager
    def interruptible(self, give_up: Callable[[], None]) -> Iterator[None]:
        """Call `give_up` if the daemon is stopped, or its serving run dies, during the block."""
        with self._guard:
            self._interrupts.append(give_up)
            if self.state is State.STOPPING:
                give_up()
        try:
            yield
        finally:
            with self._guard:
                self._interrupts.remove(give_up)

    def next_step(self, asked: frozenset[Step] = frozenset()) -> Step:
        alive, wanted = bool(self.live_run()), self.is_wanted()
        due = self.due is not None and self.due <= time.monotonic()
        return next_step(
            StepFacts(self.state, alive, wanted, due, self._has_ended(), self._start_failed, asked)
        )

    def needs_tending(self, now: float) -> bool:
        return self._has_ended() or (self.due is not None and self.due <= now)

    def _has_ended(self) -> bool:
        return any(run.ended and run.role is not Role.WAITING for run in self.runs())

    def urgency(self) -> Urgency:
        held = [run for run in self.runs() if run.ended and run.is_held()]
        if any(requests_under_way(run.device) for run in held):
            return Urgency.CALLERS_WAIT
        is_dead = self.state is not State.STOPPING and not self.live_run()
        return Urgency.DEATH if held or is_dead else Urgency.ROUTINE

    def prolong_holds(self) -> None:
        """Keep callers waiting for a heal that waits in the queue."""
        for run in self.runs():
            if run.connection:
                run.connection.prolong()

    def began_draining(self, now: float) -> bool:
        draining = (run for run in self.earlier if run.role is Role.DRAINING)
        return any(now - run.started < _RECENT_DRAIN for run in draining)

    def look_again(self, seconds: float | None) -> None:
        self.due = None if seconds is None else time.monotonic() + seconds

    # Targets.

    @contextmanager
    def attach(self, path: str, target: Target, identity: Credentials) -> Iterator[Run]:
        """Add a target, and yield the run that serves it.

        The caller mounts the run's source inside the block. An error undoes it all. It waits for a
        first start, and briefly for a heal. Raises NotServing.

        The supervisor may wait for the block, so that must not wait for a disk or a store.
        """
        with self._guard:
            self._guard.wait_for(lambda: self.state is not State.STARTING, _WAIT_FOR_START)
        if self.state in (State.STARTING, State.STOPPING):
            raise NotServing
        with self.mode.mounting(path, target.pod), self._guard:
            if self.quick_deaths <= 1:
                self._guard.wait_for(self._is_not_healing, _WAIT_FOR_HEAL)
            run = self.live_run()
            if not run or self.state not in SERVING:
                raise NotServing
            was_member, self.expects_target = path in self.record.targets, False
            try:
                self.save(targets=self.record.targets | {path: target})
                self.offer(path, identity)
                yield run
            except BaseException:
                if not was_member:
                    self.detach(path)
                raise

    def expect_target(self) -> None:
        self.expects_target = True

    def _is_not_healing(self) -> bool:
        return self.state is State.STOPPING or self.live_run() is not None

    def detach(self, path: str) -> None:
        with self._guard:
            if self.state is State.STOPPING:
                return
            with self._credentials_lock:
                self.credentials.drop(_credentials_id(path))
            record = self.record
            self.save(
                targets={p: target for p, target in record.targets.items() if p != path},
                inner={p: paths for p, paths in record.inner.items() if p != path},
                covered={p: paths for p, paths in record.covered.items() if p != path},
            )
            self.requests = {p: request for p, request in self.requests.items() if p != path}
            self.idle_since = time.monotonic()

    # Transitions.

    def adopt(self, run: Run | None, earlier: list[Run]) -> None:
        """Take over what the last agent left. A run that has died is noted at the next step."""
        with self._guard:
            self.run, self.earlier = run, tuple(earlier)
            self._move(DaemonChange.SERVED)
            if not run or self.earlier or self.dead_sources():
                self.look_again(0)

    def began(self, run: Run, **changes: Any) -> None:
        """Make `run` the serving run. The one that served before drains, or waits for a relay."""
        with self._guard:
            before, now = self.run, time.monotonic()
            draining = [_stored(before, Role.DRAINING)] if before else []
            self.save(  # First, so that nothing has changed if it fails.
                earlier=[*_all_stored(self.earlier), *draining],
                process=run.process.id,
                generation=run.generation,
                unit=run.unit,
                **changes,
            )
            if before:
                before.role, before.started = Role.DRAINING, now
                self.earlier = (*self.earlier, before)
            self.run, self.idle_since = run, now
            self._move(DaemonChange.SERVED)

    def saw_exit(self, run: Run, hold: float) -> None:
        """Note that a run has exited. From now on its callers wait for at most `hold` seconds."""
        with self._guard:
            if run.connection:
                run.connection.close_after(hold)
            run.ended = True
            if run is self.run:
                self._interrupt()

    def died(self, detail: str, max_backoff: float) -> None:
        with self._guard:
            run, now = self.run, time.monotonic()
            if run and now - run.started > STEADY_AFTER:
                self.quick_deaths = 0
            self.run, self.down_since, self._start_failed = None, now, False
            if run:
                self.earlier = (*self.earlier, run)
                self.earlier_ended(run)
            self._back_off(DaemonChange.DIED, detail, max_backoff)

    def start_failed(self, detail: str, max_backoff: float) -> None:
        with self._guard:
            self._start_failed = True
            self._back_off(DaemonChange.START_FAILED, detail, max_backoff)

    def earlier_ended(self, run: Run) -> None:
        """Note that an earlier run has ended.

        It is kept while its callers can still be given a relay, and is otherwise forgotten.
        """
        with self._guard:
            if run.is_held() and mounted_device(run.source) == run.device:
                run.role = Role.WAITING
                self._set_runs(self.earlier)
            else:
                run.let_go()
                self._set_runs(tuple(other for other in self.earlier if other is not run))

    def relayed(self, relay: Run) -> None:
        """Put `relay` in place of the waiting run that has its generation."""
        with self._guard:
            others = (run for run in self.earlier if run.generation != relay.generation)
            self._set_runs((*others, relay))
            self.still_needs_source(relay)

    def still_needs_source(self, relay: Run) -> None:
        """Start the wait for a source's removal again. A relay reads it until it serves."""
        self.dead_since = {n: at for n, at in self.dead_since.items() if n != relay.generation}

    def saw_inner_mounts(self, inner: _Paths, covered: _Paths) -> None:
        with self._guard:
            record = self.record

            def merged(known: _Paths, seen: _Paths) -> _Paths:
                pairs = ((p, {*known.get(p, ()), *seen.get(p, ())}) for p in record.targets)
                return {target: sorted(paths) for target, paths in pairs if paths}

            inner, covered = merged(record.inner, inner), merged(record.covered, covered)
            if (inner, covered) != (record.inner, record.covered):
                self.save(inner=inner, covered=covered)

    def count_restart(self) -> None:
        self.save(restarts=self.record.restarts + 1)

    def count_replacement(self) -> None:
        self.save(replacements=self.record.replacements + 1)

    def set_recipe(self, recipe: Recipe) -> None:
        self.save(recipe=recipe)

    def set_identity(self, key: str, trust: Trust | None) -> None:
        self.save(key=key, trust=trust)

    def keep_sources(self, since: dict[int, float]) -> None:
        self.dead_since = since

    def set_outdated(self, why: str) -> None:
        self.outdated = why

    def set_unhealed(self, reasons: dict[str, str]) -> None:
        self.unhealed = reasons

    def set_responsive(self, responsive: bool) -> bool:
        """Note whether the daemon answers. Returns whether that changed its state."""
        with self._guard:
            if responsive:
                return self._move(DaemonChange.ANSWERED)
            return self._move(DaemonChange.WENT_SILENT, "the daemon runs but does not answer")

    def stop(self, failure: str = "") -> None:
        """Mark the daemon as stopping.

        No target joins from now on, and slow work that is under way gives up.
        """
        with self._guard:
            if self._move(DaemonChange.STOPPED, failure):
                self._interrupt()

    def stop_if_unused(self, is_mounted: Callable[[], bool]) -> bool:
        """Stop the daemon if it is not wanted, and has no mount.

        Returns whether this call stopped it, in which case the caller must retire it.
        """
        with self._guard:
            if self.is_wanted() or self.state in (State.STARTING, State.STOPPING):
                return False
            if is_mounted():
                return False
            self.stop()
            return True

    def forget_runs(self) -> None:
        """Drop every run, for the removal.

        That closes the pidfds now, not at the next garbage collection.
        """
        with self._guard:
            for run in self.runs():
                run.let_go()
            self.run, self.earlier = None, ()

    def save(self, **changes: Any) -> None:
        with self._guard:
            record = replace(self.record, **changes)
            write_record(self.folder.record, record)
            self.record = record

    def _move(self, change: DaemonChange, detail: str = "") -> bool:
        """The caller holds the guard."""
        if state := advance(self.state, change):
            self.state, self.detail = state, detail
            self._guard.notify_all()
        return state is not None

    def _back_off(self, change: DaemonChange, detail: str, longest: float) -> None:
        if self._move(change, detail):
            self.quick_deaths += 1
            self.look_again(restart_delay(self.quick_deaths, longest))

    def _interrupt(self) -> None:
        for give_up in self._interrupts:
            give_up()

    def _set_runs(self, earlier: tuple[Run, ...]) -> None:
        if (stored := _all_stored(earlier)) != self.record.earlier:
            self.save(earlier=stored)
        self.earlier = earlier

    # What is learnt about one run. `Run` says what each means.

    def killing(self, run: Run, why: str) -> None:
        run.killed_because = why

    def saw_refusal(self, run: Run) -> None:
        run.refused = True

    def saw_stopped(self, run: Run, now: float | None) -> None:
        run.stopped_since = now and (run.stopped_since or now)

    def set_probe(self, run: Run, probe: Probe | None) -> None:
        run.probe = probe

    def set_healer(self, run: Run, healer: Process) -> None:
        run.healer = healer

    def saw_swapped_out(self, run: Run) -> None:
        run.swapped_out = True

    def saw_tenant(self, run: Run) -> None:
        run.kept_by_tenant = True

    # Credentials. They have their own lock: a start may be waiting for a republish's token.

    @cached_property
    def credentials(self) -> CredentialFolder:
        self.folder.credentials.mkdir(mode=0o700, exist_ok=True)
        return CredentialFolder(self.folder.credentials, self.record.recipe.gid)

    @property
    def authentication(self) -> Authentication | None:
        with self._credentials_lock:
            return self.credentials.authentication

    @property
    def pod_tokens(self) -> Credentials | None:
        """None also while it starts or stops, when it may have no folder."""
        with self._credentials_lock:
            has_folder = self.state not in (State.STARTING, State.STOPPING)
            return self.credentials.pod_tokens if has_folder else None

    def offer(self, path: str, identity: Credentials) -> None:
        """Take the keys or tokens that a target's publish brought."""
        with self._credentials_lock:
            self.credentials.put(_credentials_id(path), identity)

    def remember(self, path: str, request: VolumeRequest) -> bool:
        """Keep a target's latest publish request.

        Returns whether it may bring news: it is the target's first, or has other secrets.
        """
        with self._guard:
            others = dict(self.requests)
            before = others.pop(path, None)
            self.requests = others | {path: request}
        return before is None or before.secrets != request.secrets

    def stop_awaiting_keys_of(self, leaving: Collection[str]) -> None:
        """Stop waiting for the pods with these UIDs to bring a Secret's new keys."""
        with self._credentials_lock:
            for path, target in self.record.targets.items() if leaving else ():
                if target.pod_uid in leaving and self.credentials.authentication == "secret":
                    self.credentials.drop(_credentials_id(path))

    def awaits_keys(self) -> bool:
        with self._credentials_lock:
            return self.credentials.is_changing

    def refresh_driver(self, identities: Identities) -> None:
        with self._credentials_lock:
            if self.state not in (State.STARTING, State.STOPPING):
                self.credentials.refresh_driver(identities)

    def redact(self, text: str) -> str:
        with self._credentials_lock:
            return self.credentials.redact(text)

    # Questions.

    def is_wanted(self) -> bool:
        """Whether it has a target, or files to upload."""
        return bool(self.record.targets) or self.mode.has_pending_files()

    def runs(self) -> list[Run]:
        return [run for run in (self.run, *self.earlier) if run]

    def live_run(self) -> Run | None:
        run = self.run
        return run if run and not run.process.wait(0) else None

    def dead_sources(self) -> dict[int, int]:
        """The devices, by generation, of the earlier sources that pods may still have mounted.

        While a source is mounted, its device's number cannot be reused.
        """
        done = {run.source for run in self.runs() if run is self.run or run.swapped_out}
        sources = {n: self.folder.source(n) for n in self.folder.generations()}
        devices = {n: mounted_device(path) for n, path in sources.items() if path not in done}
        return {n: device for n, device in devices.items() if device is not None}

    def has_device(self, device: int) -> bool:
        ours = any(run.device == device for run in self.runs())
        return ours or device in self.dead_sources().values()

    def answers_on(self, device: int | None) -> bool:
        """Whether a live process of this daemon serves that file system."""
        return any(run.device == device and not run.process.wait(0) for run in self.runs())

    def next_generation(self) -> int:
        return max([self.record.generation, *self.folder.generations()]) + 1

    def covered(self) -> list[str]:
        """The volume's paths that have another mount on them in one of its pods."""
        return sorted({path for paths in self.record.covered.values() for path in paths})

    def pod_uids(self) -> set[str]:
        return {target.pod_uid for target in self.record.targets.values()}

    def pods(self) -> list[PodRef | None]:
        """Where Events about it go. None, the Node, stands for pods that kubelet did not name."""
        return list(dict.fromkeys(target.pod for target in self.record.targets.values()))


def _stored(run: Run, role: Role) -> Earlier:
    return Earlier(role.value, run.generation, run.device, run.process.id, run.unit, run.recipe)


def _all_stored(runs: tuple[Run, ...]) -> list[Earlier]:
    """A waiting run is left out, since the descriptor that holds it goes with this agent."""
    return [_stored(run, run.role) for run in runs if run.role is not Role.WAITING]


def _credentials_id(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]

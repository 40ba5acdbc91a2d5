"""The daemons on this node, by sharing key and by target."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from agent.base.logs import Log
from agent.linux.cgroups import Cgroups
from agent.linux.mountinfo import read_mountinfo
from agent.linux.mounts import mounted_device
from agent.report.findings import Findings
from agent.s3.capacity.budget import NodeBudget
from agent.s3.capacity.slots import SlotUser, refusal, slot_user_of
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import State, Step, Urgency
from agent.s3.daemons.removal import await_uploads, destroy
from agent.s3.daemons.run import Role
from agent.s3.daemons.users import is_used, sources_under
from agent.s3.daemons.work import WorkQueue
from agent.s3.layout import Layout
from agent.s3.staged.folder import StagingFolder
from agent.s3.stored import Record

log = Log(__name__)

# Far above the groups of people, and of pods with user namespaces.
_FIRST_GID = 1_900_000_000
_GIDS = 100_000_000
_WAIT_FOR_FIRST_TARGET = 5.0
_FINDING_TOPICS = ("daemon", "pods", "probe", "replace")


class PoolFull(Exception):
    def __init__(self, reason: str, in_the_way: Sequence[Daemon]) -> None:
        super().__init__(reason)
        self.in_the_way = in_the_way
        """The lingering daemons, if there would be room without them."""


class Pool:
    def __init__(
        self,
        layout: Layout,
        cgroups: Cgroups,
        findings: Findings,
        budget: NodeBudget,
        *,
        linger: float,
        changed: Callable[[], None],
        tend: Callable[[Daemon], None],
        is_outdated: Callable[[Daemon], bool],
        on_output: Callable[[Daemon, str], None],
    ) -> None:
        """`changed` wakes the supervisor, and `tend` is as for the `WorkQueue`.

        A daemon that `is_outdated` keeps its pods, and takes no new one. `on_output` gets each line
        of every daemon, from the moment that it is added.
        """
        self._layout = layout
        self.cgroups = cgroups
        self._findings = findings
        self._budget = budget
        self.linger = linger
        self._lock = threading.Lock()
        self._daemons: dict[str, Daemon] = {}
        self.strays: dict[str, str] = {}
        """Daemons that are in use but whose record cannot be read: the reason, by ID."""
        self.changed = changed
        self._is_outdated = is_outdated
        self._on_output = on_output
        self.work = WorkQueue(self.all, changed, tend)

    def all(self) -> list[Daemon]:
        return list(self._daemons.values())

    def owner_of(self, target: str) -> Daemon | None:
        return next((daemon for daemon in self.all() if target in daemon.record.targets), None)

    def is_inherited(self, target: str) -> bool:
        """Whether the target shows one of the previous driver's sources."""
        sources = sources_under(str(self._layout.inherited), read_mountinfo())
        return mounted_device(target) in {source.device for source in sources}

    def find(self, key: str, staged_in: str) -> Daemon | None:
        """The daemon that a new pod with this key joins.

        Pods that stage must share their files and locks, so they join even an outdated one.
        """
        if staged_in:
            return next((d for d in self.active() if d.record.recipe.staged_in == staged_in), None)
        same = (daemon for daemon in self.active() if daemon.record.key == key)
        return next((daemon for daemon in same if not self._is_outdated(daemon)), None)

    def active(self) -> list[Daemon]:
        return [daemon for daemon in self.all() if daemon.state is not State.STOPPING]

    def add(self, daemon: Daemon) -> None:
        daemon.output.listeners.append(lambda line: self._on_output(daemon, line))
        self._daemons[daemon.id] = daemon

    def find_or_add(
        self, key: str, describe: Callable[[int], Record], staged_in: str
    ) -> tuple[Daemon, bool]:
        """The daemon for `key`, and whether it is new, in which case the caller must start it.

        `describe` takes the gid for a new one.
        """
        with self._lock:
            if daemon := self.find(key, staged_in):
                return daemon, False
            taken = {daemon.record.recipe.gid for daemon in self.all()}
            while (gid := _FIRST_GID + secrets.randbelow(_GIDS)) in taken:
                pass
            record = describe(gid)
            if reason := self._refusal(record, self.active()):
                lingering = self.lingering()
                in_use = [daemon for daemon in self.active() if daemon not in lingering]
                raise PoolFull(reason, () if self._refusal(record, in_use) else lingering)
            daemon = Daemon(self._layout.new_daemon(), record)
            self.add(daemon)
            return daemon, True

    def _refusal(self, record: Record, beside: list[Daemon]) -> str | None:
        users = [slot_user_of(daemon.record) for daemon in beside]
        users += (SlotUser(stray, None) for stray in self.strays)
        return refusal(slot_user_of(record), users, self._budget.current)

    def lingering(self) -> list[Daemon]:
        """The daemons that linger with no target, the longest idle first."""
        idle = (daemon for daemon in self.all() if self.lingers_until(daemon))
        return sorted(idle, key=lambda daemon: daemon.idle_since)

    def lingers_until(self, daemon: Daemon) -> float | None:
        """When a working daemon with no target is removed. None for any other daemon."""
        linger = max(self.linger, _WAIT_FOR_FIRST_TARGET if daemon.expects_target else 0)
        idle = linger and not daemon.is_wanted() and daemon.state is State.RUNNING
        if not idle or not daemon.live_run() or self._is_outdated(daemon):
            return None
        return daemon.idle_since + linger

    def retire_if_unused(self, daemon: Daemon, *, at_once: bool = False) -> bool:
        """Like `ask_to_retire`, but it waits for the removal. Returns whether there was one."""
        if removal := self.ask_to_retire(daemon, at_once=at_once):
            removal.result()
        return removal is not None

    def ask_to_retire(self, daemon: Daemon, *, at_once: bool = False) -> Future[None] | None:
        """Have a daemon removed if no pod has it mounted. `at_once` does not let it linger."""
        if not at_once and (self.lingers_until(daemon) or 0) > time.monotonic():
            self.changed()
            return None
        if not daemon.stop_if_unused(lambda: is_used(daemon.id, read_mountinfo())):
            return None
        return self._ask_for_removal(daemon)

    def retry_removal(self, daemon: Daemon) -> None:
        """Ask again for a stopping daemon's removal, unless that is under way."""
        if not self.work.has_work(daemon):
            self._ask_for_removal(daemon)

    def _ask_for_removal(self, daemon: Daemon) -> Future[None]:
        retire = partial(self.retire, daemon)
        return self.work.ask(daemon, Step.RETIRE, retire, lambda: Urgency.AWAITED)

    def retire(self, daemon: Daemon, failure: str = "") -> None:
        """Stop and remove a daemon whose turn the caller has. The collector retries a failure.

        While an upload goes on the daemon stays, stopping, so that its pod hears of a failure.
        """
        if daemon.id not in self._daemons:
            return
        daemon.stop(failure)
        try:
            self._remove(daemon)
        except Exception:  # Often nobody waits for the result.
            log.exception("a daemon's removal failed, and will be tried again", daemon=daemon.id)

    def _remove(self, daemon: Daemon) -> None:
        read_log = partial(daemon.output.forward, to_the_end=True)
        writable = [] if daemon.record.recipe.read_only else _live_sources(daemon)
        awaited = False
        with suppress(OSError):  # After an error, `destroy` looks for uploads itself.
            if not (awaited := await_uploads(daemon.folder, self.cgroups, writable)):
                log.info("a daemon with no pod is still uploading", daemon=daemon.id)
                daemon.output.forward()
                self._ask_for_removal(daemon)
                return
        process = daemon.run.process if daemon.run else None
        earlier = [run.process for run in daemon.earlier]
        daemon.forget_runs()
        try:
            read_log()
            destroy(daemon.folder, self.cgroups, process, read_log, awaited=awaited)
            for each in earlier:
                each.wait(1)  # Reap the process, or it would stay as a zombie.
        except OSError as error:
            log.warning("could not remove all of a daemon yet", daemon=daemon.id, error=error)
        finally:
            del self._daemons[daemon.id]
            daemon.output.close()
            for topic in _FINDING_TOPICS:
                self._findings.set(f"s3/{topic}/{daemon.id}", ())
        log.info("daemon removed", volume=daemon.record.volume, daemon=daemon.id)
        if not self._daemons:
            self.end_helpers()

    def remove_if_unused(self, folder: StagingFolder) -> None:
        """Remove a staging folder that has neither a daemon nor a pending file."""
        with self._lock:
            if all(daemon.mode.folder != folder for daemon in self.all()):
                folder.remove_if_empty()

    def helper_cgroups(self) -> list[str]:
        """Where probes and heals run. They still work in the agent's own cgroup."""
        with suppress(OSError):
            return self.cgroups.create(self._layout.helper_cgroup)
        return []

    def end_helpers(self) -> None:
        # A helper that is stuck in FUSE has been killed, and will never act.
        with suppress(OSError):
            self.cgroups.remove(self._layout.helper_cgroup, patience=0.2)


def _live_sources(daemon: Daemon) -> list[str]:
    runs = (run for run in daemon.runs() if run.role is not Role.RELAY)
    return [run.source for run in runs if not run.process.wait(0)]

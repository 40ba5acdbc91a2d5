"""The daemons on this node, by sharing key and by target."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress

from agent.base.logs import Log
from agent.host.cgroups import Cgroups
from agent.report.findings import Findings
from agent.s3.daemons.daemon import Daemon, State
from agent.s3.daemons.record import Record
from agent.s3.daemons.removal import destroy
from agent.s3.layout import Layout

log = Log(__name__)

# Far above the groups of people, and of pods with user namespaces.
_FIRST_GID = 1_900_000_000
_GIDS = 100_000_000


class PoolFull(Exception):
    pass


class Pool:
    def __init__(self, layout: Layout, cgroups: Cgroups, findings: Findings, limit: int) -> None:
        self._layout = layout
        self._cgroups = cgroups
        self._findings = findings
        self._limit = limit
        self._lock = threading.Lock()
        self._daemons: dict[str, Daemon] = {}
        self.strays: dict[str, str] = {}
        """Daemons that are in use but whose record cannot be read: the reason, by ID."""
        self.changed: Callable[[], None] = lambda: None
        """Wakes the supervisor."""

    def all(self) -> list[Daemon]:
        return list(self._daemons.values())

    def owner_of(self, target: str) -> Daemon | None:
        return next((daemon for daemon in self.all() if target in daemon.record.targets), None)

    def find(self, key: str) -> Daemon | None:
        return next((daemon for daemon in self._active() if daemon.record.key == key), None)

    def _active(self) -> list[Daemon]:
        return [daemon for daemon in self.all() if daemon.state is not State.STOPPING]

    def add(self, daemon: Daemon) -> None:
        self._daemons[daemon.id] = daemon

    def reserve(self, key: str, describe: Callable[[int], Record]) -> tuple[Daemon, bool]:
        """The daemon for `key`, and whether it is new. A new one comes locked and not started.

        `describe` takes the gid for a new one.
        """
        with self._lock:
            if daemon := self.find(key):
                return daemon, False
            if (used := len(self._active()) + len(self.strays)) >= self._limit:
                raise PoolFull(
                    f"this node runs {used} S3 daemons and is allowed {self._limit}. Raise "
                    "--max-daemons or --mount-budget, or move the pod to another node."
                )
            taken = {daemon.record.recipe.gid for daemon in self.all()}
            while (gid := _FIRST_GID + secrets.randbelow(_GIDS)) in taken:
                pass
            daemon = Daemon(self._layout.new_daemon(), describe(gid))
            daemon.lock.acquire()
            self.add(daemon)
            return daemon, True

    def retire(self, daemon: Daemon, failure: str = "") -> None:
        """Stop and remove a daemon whose lock the caller holds. The collector retries a failure."""
        daemon.set_state(State.STOPPING, failure)
        try:
            daemon.output.forward(to_the_end=True)
            destroy(daemon.folder, self._cgroups, daemon.run.process if daemon.run else None)
        except OSError as error:
            log.warning("could not remove all of a daemon yet", daemon=daemon.id, error=error)
        finally:
            del self._daemons[daemon.id]
            daemon.run = None  # Closes its pidfd now, not at the next garbage collection.
            for topic in ("daemon", "pods"):
                self._findings.set(f"s3/{topic}/{daemon.id}", ())
        log.info("daemon removed", volume=daemon.record.volume, daemon=daemon.id)
        if not self._daemons:
            self.end_helpers()

    def helper_cgroups(self) -> list[str]:
        """Where probes and heals run. They still work in the agent's own cgroup."""
        with suppress(OSError):
            return self._cgroups.create(self._layout.helper_cgroup)
        return []

    def end_helpers(self) -> None:
        with suppress(OSError):  # One that is stuck in FUSE has been killed, and will never act.
            self._cgroups.remove(self._layout.helper_cgroup, patience=0.2)

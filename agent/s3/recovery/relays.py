"""Gives a dead process's connection to a relay, and tells relays of each new mount."""

import os
import re
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from agent.base.logs import Log
from agent.base.sockets import short_address
from agent.base.units import MIB
from agent.helpers.jobs import RelayJob, RelayStart
from agent.helpers.spawn import send, spawn
from agent.linux import mounts
from agent.linux.cgroups import Cgroups, Limits
from agent.linux.processes import Process
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.removal import remove_unit
from agent.s3.daemons.run import MOST_EARLIER, Role, Run
from agent.s3.model import DAEMON_UID
from agent.s3.stored import Recipe, Staging

log = Log(__name__)

RELAY_MEMORY = 128 * MIB
"""One relay's ceiling, which is mostly page cache."""

_ANSWER_SECONDS = 1.0
_DENIES_OWNER = re.compile(r"--file-(mode|perms)=0*[0-5]?[0-7]?[0-7]")


class PreparedRelay:
    """A relay that gets ready while the new daemon starts. End it with `complete` or `cancel`."""

    def __init__(self, daemon: Daemon, dead: Run, cgroups: Cgroups, patience: float) -> None:
        self._daemon = daemon
        self._dead = dead
        self._cgroups = cgroups
        self._unit = f"{daemon.id}.relay-{dead.generation}"
        self._socket = daemon.folder.relay_socket(dead.generation)
        self._is_over = False
        recipe = dead.recipe or daemon.record.recipe
        self._socket.unlink(missing_ok=True)
        with (
            socket.socket(socket.AF_UNIX) as listener,
            short_address(self._socket) as address,
            mounts.closing(daemon.output.open_for_daemon()) as output,
        ):
            listener.bind(address)
            listener.listen()
            self._helper = spawn(
                "relay.main", stdout=output, stderr=output, pass_fds=[listener.fileno()]
            )
            self._process = Process(self._helper.pid, self._helper)
            job: RelayJob = {
                "cgroups": cgroups.create(self._unit, Limits(RELAY_MEMORY)),
                "socket": listener.fileno(),
                "source": dead.source,
                "pods": daemon.pod_uids(),
                "read_only": recipe.read_only,
                "users": (0, DAEMON_UID) if "--allow-root" in recipe.argv else None,
                "owners": _owners(daemon, recipe),
                "may_not_delete": _pods_without(daemon, lambda terms: terms.allow_delete),
                "may_not_overwrite": _pods_without(daemon, lambda terms: terms.allow_overwrite),
                "strict_modes": any(map(_DENIES_OWNER.fullmatch, recipe.argv)),
                "uid": DAEMON_UID,
                "gid": recipe.gid,
                "patience": patience,
            }
        send(self._helper, job, last=False)

    def complete(self, serving: Run) -> None:
        """Give the dead process's connection to the relay.

        Call this only once pods have `serving`'s mount: callers are sent there.
        """
        daemon, dead = self._daemon, self._dead
        if self._is_over or not dead.connection:
            return
        with _connected(daemon, dead.generation, serving) as (relay, mount):
            if not dead.connection.hand_over(relay, mount):
                return
        run = Run(
            self._process,
            dead.source,
            dead.device,
            role=Role.RELAY,
            generation=dead.generation,
            unit=self._unit,
        )
        daemon.relayed(run)
        send(self._helper, RelayStart(covered=daemon.covered()))
        self._is_over = True
        log.info("relay started", volume=daemon.record.volume, pid=self._helper.pid)

    def cancel(self) -> None:
        """Kill the relay and clear it away. It does nothing after `complete`."""
        if not self._is_over:
            self._is_over = True
            self._process.signal(signal.SIGKILL)
            if self._helper.stdin:
                self._helper.stdin.close()
            self._socket.unlink(missing_ok=True)
            with suppress(OSError):  # The collector tries again.
                remove_unit(self._daemon.folder, self._cgroups, self._unit)
            self._process.wait(0)


class Relays:
    def __init__(self, cgroups: Cgroups, patience: float) -> None:
        self._cgroups = cgroups
        self._patience = patience

    @contextmanager
    def preparing(self, daemon: Daemon) -> Iterator[list[PreparedRelay]]:
        """A prepared relay for each run that waits. Those that were not completed are cancelled."""
        prepared = []
        try:
            for run in daemon.earlier:
                if run.role is Role.WAITING and run.is_held():
                    try:
                        if len(daemon.earlier) > MOST_EARLIER:
                            raise OSError(
                                f"the volume already has {MOST_EARLIER} earlier processes"
                            )
                        prepared.append(PreparedRelay(daemon, run, self._cgroups, self._patience))
                    except OSError as error:
                        log.warning("no relay can start", daemon=daemon.id, error=error)
                        run.let_go()
            yield prepared
        finally:
            for waiting_relay in prepared:
                waiting_relay.cancel()

    def point_at(self, daemon: Daemon, serving: Run) -> None:
        """Have every relay serve from `serving`'s mount. Repeating it is harmless."""
        for run in daemon.earlier:
            if run.role is Role.RELAY:
                with suppress(OSError), _connected(daemon, run.generation, serving) as pair:
                    relay, mount = pair
                    socket.send_fds(relay, [b"."], [mount])
                    try:
                        relay.recv(1)
                    except TimeoutError:
                        daemon.still_needs_source(run)


def _pods_without(daemon: Daemon, has_right: Callable[[Staging], bool]) -> set[str]:
    targets = daemon.staged.target_terms() if daemon.staged else []
    allowed = {each.pod_uid for each in targets if has_right(each.staging)}
    return {each.pod_uid for each in targets} - allowed


def _owners(daemon: Daemon, recipe: Recipe) -> list[tuple[int, int, int, int]]:
    """Whom a staged daemon itself, and not the kernel, lets do what. Its relay must too."""
    if not daemon.staged or not recipe.staging:
        return []
    all_terms = [each.staging for each in daemon.staged.target_terms()] or [recipe.staging]
    return list({(t.uid or DAEMON_UID, t.gid, t.folder_mode, t.file_mode) for t in all_terms})


@contextmanager
def _connected(daemon: Daemon, generation: int, run: Run) -> Iterator[tuple[socket.socket, int]]:
    """A relay's socket, and a detached mount of `run`'s source, from which no path leads out."""
    with (
        socket.socket(socket.AF_UNIX) as relay,
        short_address(daemon.folder.relay_socket(generation)) as address,
        mounts.closing(os.open(run.source, os.O_PATH | os.O_NOFOLLOW)) as source,
        mounts.closing(
            mounts.clone(
                source,
                read_only=False,
                propagation=mounts.PRIVATE,
                exactly=True,
                symlinks=not daemon.staged,
            )
        ) as mount,
    ):
        if mounts.device_of(mount) != run.device:
            raise OSError("the new daemon's source is not mounted")
        relay.settimeout(_ANSWER_SECONDS)
        relay.connect(address)
        yield relay, mount

"""Gives a dead process's connection to a relay, and tells relays of each new mount."""

import os
import re
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from agent.base.logs import Log
from agent.base.sockets import short_address
from agent.base.units import MIB
from agent.helpers.jobs import RelayJob, RelayStart
from agent.helpers.spawn import send, spawn
from agent.helpers.stagedfs import BARRIER
from agent.linux import mounts
from agent.linux.cgroups import Cgroups, Limits
from agent.linux.processes import Process
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.removal import remove_unit
from agent.s3.daemons.run import MOST_EARLIER, Role, Run
from agent.s3.model import DAEMON_UID
from agent.s3.stored import Staging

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
        recipe, terms = dead.recipe or daemon.record.recipe, daemon.mode.terms()
        self._socket.unlink(missing_ok=True)
        with (
            socket.socket(socket.AF_UNIX) as listener,
            short_address(self._socket) as address,
            mounts.closing(daemon.output.open_for_daemon()) as output,
            ExitStack() as layers,
        ):
            # A writer needs a relay for each crash since its `open`, and readers need some too.
            has_room = len(daemon.earlier) <= MOST_EARLIER // 2
            unsaved = daemon.mode.unsaved_files(dead.process.id.pid, layers) if has_room else []
            kept = [listener.fileno(), *(fd for each in unsaved if (fd := each["layer"]))]
            listener.bind(address)
            listener.listen()
            self._helper = spawn("relay.main", stdout=output, stderr=output, pass_fds=kept)
            self._process = Process(self._helper.pid, self._helper)
            job: RelayJob = {
                "cgroups": cgroups.create(self._unit, Limits(RELAY_MEMORY)),
                "socket": listener.fileno(),
                "source": dead.source,
                "pods": daemon.pod_uids(),
                "read_only": recipe.read_only,
                "users": (0, DAEMON_UID) if "--allow-root" in recipe.argv else None,
                "owners": list(
                    {(t.uid or DAEMON_UID, t.gid, t.folder_mode, t.file_mode) for _, t in terms}
                ),
                "may_not_delete": _pods_without(terms, lambda each: each.allow_delete),
                "may_not_overwrite": _pods_without(terms, lambda each: each.allow_overwrite),
                "unsaved": unsaved,
                "barrier": BARRIER,
                "strict_modes": any(map(_DENIES_OWNER.fullmatch, recipe.argv)),
                "uid": DAEMON_UID,
                "gid": recipe.gid,
                "patience": patience,
            }
        self._has_unsaved_files = bool(unsaved)
        send(self._helper, job, last=False)

    def bring_back_writers(self, serving: Run) -> None:
        """Have the files that were being written made again, before pods have `serving`'s mount."""
        if not self._has_unsaved_files:
            return
        try:
            with _connected(self._daemon, self._dead.generation, serving) as (relay, mount):
                socket.send_fds(relay, [b"."], [mount])
                send(self._helper, {}, last=False)
                with suppress(TimeoutError):  # A large file takes longer, and only `open` waits.
                    relay.recv(1)
        except OSError as error:
            log.warning("a relay did not start", daemon=self._daemon.id, error=error)
            self.cancel()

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


def _pods_without(terms: list[tuple[str, Staging]], right: Callable[[Staging], bool]) -> set[str]:
    return {uid for uid, each in terms if uid and not each.read_only and not right(each)}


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
                symlinks=not daemon.mode.has_symlinks,
            )
        ) as mount,
    ):
        if mounts.device_of(mount) != run.device:
            raise OSError("the new daemon's source is not mounted")
        relay.settimeout(_ANSWER_SECONDS)
        relay.connect(address)
        yield relay, mount

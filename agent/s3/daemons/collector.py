"""Makes the pool and the node agree: adopts what is in use and removes what is not.

It runs before the driver serves and then every minute, so it also finishes or undoes whatever a
killed agent or a failed removal left.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent.base.logs import Log
from agent.linux import mounts
from agent.linux.cgroups import Cgroups
from agent.linux.files import names_in
from agent.linux.mountinfo import Mount, read_mountinfo
from agent.linux.processes import Process
from agent.linux.writes import allow_writes
from agent.report.findings import Finding, Findings
from agent.s3.daemons import copies
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.lifecycle import State, Step
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.removal import (
    destroy,
    end_unfinished_starts,
    remove_source,
    remove_unit,
    units_of,
)
from agent.s3.daemons.run import Role, Run
from agent.s3.daemons.runner import Runner
from agent.s3.daemons.users import is_used, sources_of, sources_under, unexplained_targets, users_of
from agent.s3.layout import DaemonFolder, Layout, daemon_of_unit
from agent.s3.staged.folder import folders_in
from agent.s3.stored import Earlier, Record, Unreadable, read_record

log = Log(__name__)


def ids_on_node(layout: Layout, cgroups: Cgroups) -> set[str]:
    """Every daemon of which anything is left."""
    in_cgroups = {name for name in cgroups.names() if name.startswith(layout.id_prefix)}
    found = {*names_in(layout.daemons), *layout.cache_units(), *in_cgroups}
    return set(map(daemon_of_unit, found)) - {layout.helper_cgroup, layout.holder_cgroup}


class Collector:
    def __init__(
        self,
        layout: Layout,
        pool: Pool,
        runner: Runner,
        cgroups: Cgroups,
        findings: Findings,
        on_adopted: Callable[[Daemon], None],
    ) -> None:
        self._layout = layout
        self._pool = pool
        self._runner = runner
        self._cgroups = cgroups
        self._findings = findings
        self._on_adopted = on_adopted

    def collect(self, *, remove: bool = True) -> None:
        """Adopt or remove each daemon that is on the node but not in the pool.

        Removing can take long, as for a large cache, so start-up leaves that for later.
        """
        # Read the node before the pool, since a daemon joins the pool before any of it is made.
        found = ids_on_node(self._layout, self._cgroups)
        unknown = found - {daemon.id for daemon in self._pool.all()}
        table = read_mountinfo() if unknown else []
        strays = {}
        for daemon_id in sorted(unknown):
            try:
                if reason := self._settle(self._layout.daemon(daemon_id), table, remove):
                    strays[daemon_id] = reason
            except Exception as error:  # One daemon's record must not stop the whole driver.
                strays[daemon_id] = f"it could not be adopted or removed ({error})"
        self._pool.strays = strays
        self._findings.set("s3/strays", (_stray(*item) for item in strays.items()))
        unreadable = (each for f in folders_in(self._layout.staged) for each in f.unreadable())
        self._findings.set("s3/stored", (_unreadable(*each) for each in unreadable))
        units = {*self._cgroups.names(), *self._layout.cache_units()}
        for daemon in self._pool.all() if remove else ():
            self._tidy(daemon, units)
        if not self._pool.all():
            self._pool.end_helpers()
        self._pool.changed()

    def remove_inherited_sources(self) -> None:
        """The driver that had our name left these. Each one's daemon runs until it is unmounted."""
        table = read_mountinfo() if mounts.exists(str(self._layout.inherited)) else []
        for source in sources_under(str(self._layout.inherited), table):
            if not users_of([source], table):
                # The last unmount can wait for its daemon, which is not ours to kill.
                threading.Thread(target=_remove_inherited, args=(source.path,), daemon=True).start()

    def remove_old_copies(self, current: str) -> None:
        if not self._pool.strays:  # A stray may run from any of them.
            daemons = self._pool.all()
            in_use = {daemon.record.recipe.copy for daemon in daemons}
            in_use |= {run.recipe.copy for d in daemons for run in d.runs() if run.recipe}
            copies.remove_unused(self._layout, in_use | {current})

    def _settle(self, folder: DaemonFolder, table: list[Mount], remove: bool) -> str | None:
        """Adopt it or remove it, or say why it must be left as it is."""
        runs = any(map(self._cgroups.pids, units_of(folder, self._cgroups)))
        if runs and not sources_of(folder.id, table) and unexplained_targets(table):
            return "it runs with no source mount that this agent can see, and may serve a pod"
        in_use = is_used(folder.id, table)
        try:
            record = read_record(folder.record)
        except (FileNotFoundError, Unreadable) as error:
            reason = str(error) if isinstance(error, Unreadable) else "it is missing"
            if in_use:
                return f"its record cannot be read ({reason})"
            if remove and isinstance(error, Unreadable):
                log.warning(
                    "an unused daemon's record cannot be read", daemon=folder.id, why=reason
                )
        else:
            lingers = self._pool.linger and runs and record.process and not record.targets
            uploads = record.process and not record.targets and Daemon(folder, record).is_wanted()
            if in_use or lingers or uploads or any(map(mounts.exists, record.targets)):
                self._adopt(folder, record)
                return None
        end_unfinished_starts(folder, self._cgroups)
        if remove:
            destroy(folder, self._cgroups)
            log.info("removed what was left of a daemon", daemon=folder.id)
        return None

    def _adopt(self, folder: DaemonFolder, record: Record) -> None:
        daemon = Daemon(folder, record)
        device = mounts.mounted_device(folder.source(record.generation))
        run = None
        if record.process and device is not None:
            unit = record.unit or folder.id
            serving = Earlier(
                Role.SERVING, record.generation, device, record.process, unit, record.recipe
            )
            run = self._adopt_run(folder, serving)
        earlier = [found for entry in record.earlier if (found := self._adopt_run(folder, entry))]
        for path in map(folder.source, folder.generations()):
            if mounts.mounted_device(path) is None:
                remove_source(path)
        self._runner.refresh_etc(daemon)
        daemon.adopt(run, earlier)
        _secure_sources(daemon)
        for unit in self._unknown_units(daemon):  # A start that was cut short.
            self._cgroups.kill(unit)
        self._on_adopted(daemon)
        self._pool.add(daemon)
        pid = run.process.id.pid if run else "none"
        log.info("daemon adopted", volume=record.volume, daemon=daemon.id, pid=pid)

    def _adopt_run(self, folder: DaemonFolder, entry: Earlier) -> Run | None:
        process = Process.adopt(entry.process)
        if not process or entry.role not in list(Role):
            return None
        return Run(
            process,
            folder.source(entry.generation),
            entry.device,
            role=Role(entry.role),
            generation=entry.generation,
            unit=entry.unit,
            recipe=entry.recipe,
            connection=None if entry.role == Role.RELAY else self._runner.hold(process),
        )

    def _unknown_units(self, daemon: Daemon) -> set[str]:
        known = {daemon.record.unit or daemon.id, *(run.unit for run in daemon.runs())}
        return units_of(daemon.folder, self._cgroups) - known

    def _tidy(self, daemon: Daemon, units: set[str]) -> None:
        if daemon.state is State.STOPPING:
            self._pool.retry_removal(daemon)
            return
        if daemon.state is State.STARTING or self._pool.ask_to_retire(daemon):
            return
        if any(unit != daemon.id and daemon_of_unit(unit) == daemon.id for unit in units):
            self._pool.work.ask(daemon, Step.TIDY, partial(self._remove_unknown_units, daemon))

    def _remove_unknown_units(self, daemon: Daemon) -> None:
        with suppress(OSError):  # The next pass tries again.
            for unit in self._unknown_units(daemon):
                remove_unit(daemon.folder, self._cgroups, unit)


def _secure_sources(daemon: Daemon) -> None:
    """Leave an adopted daemon's file systems writable, and its sources read-only."""
    sources = sources_of(daemon.id, read_mountinfo(1))
    ours = {run.device: run.source for run in daemon.runs()}
    try:
        for source in () if daemon.record.recipe.read_only else sources:
            if "ro" in source.super_options.split(",") and source.device in ours:
                allow_writes(ours[source.device])
        if exposed := [source.path for source in sources if not source.read_only]:
            mounts.protect_on_host(exposed)
    except OSError as error:
        log.warning("could not secure a daemon's source mount", daemon=daemon.id, error=error)


def _remove_inherited(source: str) -> None:
    try:
        remove_source(source)
    except OSError as error:
        log.warning("could not remove a mount of the previous driver", path=source, error=error)
    else:
        log.info("removed a mount of the previous driver", path=source)


def _stray(daemon_id: str, reason: str) -> Finding:
    return Finding(
        "MountUnmanaged",
        daemon_id,
        f"S3 daemon {daemon_id} is left as it is, because {reason}.",
        "Its mounts keep working, but its credentials are not refreshed. Run the release that "
        "started it, or restart its pods.",
    )


def _unreadable(path: Path, reason: str) -> Finding:
    return Finding(
        "StoredFileUnreadable",
        str(path),
        f"The agent cannot read {path}: {reason}.",
        "The staged files beside it are kept. Start a pod with their volume on this node, so that "
        "they are uploaded, and check the node's disk.",
    )

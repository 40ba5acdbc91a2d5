"""From a publish request to the daemon that would serve it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from agent import __version__
from agent.linux.cgroups import Limits
from agent.s3.backends import BACKENDS
from agent.s3.capacity.budget import fit
from agent.s3.capacity.buffers import BudgetState, memory_cache
from agent.s3.capacity.disk import room_for_cache
from agent.s3.credentials import Credentials, Identities, Identity, SecretReferences
from agent.s3.credentials.types import identity_changed
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.safeguards import safeguarded
from agent.s3.model import Command, Policy, VolumeError, VolumeRequest
from agent.s3.staged.places import folder_for
from agent.s3.stored import Buffers, Recipe, Record
from agent.s3.volume import Authentication, Volume, parse_volume
from agent.s3.volume.parse import KUBELET_PREFIX, is_inline
from agent.s3.volume.stores import check_appends


@dataclass(frozen=True)
class Plan:
    request: VolumeRequest
    volume: Volume
    identity: Identity
    buffers: Buffers | None = None
    """Known once the plan is fitted to the node."""

    @property
    def key(self) -> str:
        return f"{self.volume.key}:{self.identity.key}"


@dataclass(frozen=True)
class Planner:
    policy: Policy
    identities: Identities
    default_memory: int
    budget: int
    disk: Path
    """A folder on kubelet's disk, which holds the caches unless there is a `cache_dir`."""
    references: SecretReferences
    cache_dir: Path | None
    neighbours: Callable[[], list[Daemon]]
    """The daemons that have a claim on the node's memory and disk."""
    staged: Path
    """Where the folders of staged volumes are."""

    def admit(self, request: VolumeRequest) -> Plan:
        """The plan for a new target. Unlike `plan`, it may ask the API server about the volume."""
        check_appends(self._checked(request), self.policy)
        return self.plan(request)

    def _checked(self, request: VolumeRequest) -> Volume:
        volume = parse_volume(request, self.policy)
        self.references.check(request, volume)
        return volume

    def plan(self, request: VolumeRequest) -> Plan:
        volume = parse_volume(request, self.policy)
        return Plan(request, volume, self.identities.resolve(request, volume))

    def renew(self, request: VolumeRequest, mounted_as: Authentication | None) -> Credentials:
        """The credentials that a republish brings.

        With `mounted_as` it asks no server, and outlasts an edit of the PV.
        """
        authentication = mounted_as or self._checked(request).authentication
        return self.identities.renew(request, authentication)

    def check_again(self, request: VolumeRequest, mounted_as: Authentication | None) -> None:
        """Raises VolumeError if a new pod would be refused, or get another identity."""
        asked = parse_volume(request, self.policy).authentication
        if mounted_as and mounted_as != asked:
            raise VolumeError(identity_changed(mounted_as, asked))

    def fitted(self, plan: Plan, copy: Copy, replacing: Daemon | None = None) -> Plan:
        """The plan for a new process of `copy`, cut to what the node can give now.

        One that is `replacing` another gets no less than that had, since the other is about to go.
        """
        others = [daemon for daemon in self.neighbours() if daemon is not replacing]
        before = replacing.record.recipe if replacing else None
        room = self._disk_room(plan, others)
        if before and before.cache == "disk":
            room = max(room, before.cache_bytes or 0)
        volume = fit(
            plan.volume, default_memory=self.default_memory, budget=self.budget, disk_room=room
        )
        promised = sum(_promised(daemon.record.recipe, self.budget) for daemon in others)
        inherited = before.buffers.share if before and before.buffers else 0
        budget_state = BudgetState(self.budget, promised, len(others), inherited)
        backend = BACKENDS[copy.backend]
        buffers = backend.buffers(plan.volume, volume.resources, budget_state, copy.help_text)
        return replace(plan, volume=volume, buffers=buffers)

    def _disk_room(self, plan: Plan, others: list[Daemon]) -> int:
        asked = plan.volume.resources
        if asked.cache != "disk":
            return 0
        caches = {path: size for daemon in others for path, size in _disk_caches(daemon)}
        # One volume's pods can call for many daemons, and must not take the disk from others.
        parts = 2 if any(d.record.volume_id == plan.request.volume_id for d in others) else 1
        wanted = parts * (asked.cache_bytes or 0)
        return room_for_cache(wanted, self.cache_dir or self.disk, self.disk, caches) // parts

    def staged_in(self, plan: Plan) -> str:
        """The folder for the plan's pending files, or nothing if its writes are direct."""
        if not plan.volume.staging_bytes:
            return ""
        return str(folder_for(self.staged, plan.request, plan.volume, plan.identity).path)

    def command(self, plan: Plan, copy: Copy) -> Command:
        backend = BACKENDS[copy.backend]
        command = backend.command(
            plan.volume,
            identity_environment=plan.identity.environment,
            memory_limit=plan.volume.memory_limit(self.default_memory),
            help_text=copy.help_text,
        )
        return backend.sized(command, plan.buffers) if plan.buffers else command

    def record(self, plan: Plan, copy: Copy, command: Command, gid: int) -> Record:
        resources = plan.volume.resources
        recipe = Recipe(
            backend=copy.backend,
            version=copy.version,
            copy=copy.digest,
            argv=[copy.program, *command.arguments],
            environment=dict(command.environment),
            gid=gid,
            read_only=plan.volume.read_only and not command.staging,  # A writer may join it.
            limits=Limits(
                plan.volume.memory_limit(self.default_memory),
                resources.memory_request,
                resources.cpu_limit_millis,
                resources.cpu_request_millis,
            ),
            cache=resources.cache,
            cache_bytes=resources.cache_bytes,
            buffers=plan.buffers,
            staging=command.staging,
            staged_in=self.staged_in(plan),
            store_supports=plan.volume.store_supports,
        )
        recipe = safeguarded(recipe, self.policy, copy)
        request = plan.request
        record = Record(plan.key, request.name, request.volume_id, plan.volume.bucket, recipe, {})
        namespace = request.context.get(f"{KUBELET_PREFIX}pod.namespace", "")
        return structs.replace(record, inline=is_inline(request), namespace=namespace)


def _promised(recipe: Recipe, budget: int) -> int:
    """How much of the budget a daemon was promised.

    A daemon with no recorded share counts as the largest that is given unasked.
    """
    if not recipe.buffers:
        return min(recipe.limits.memory, budget // 4)
    return recipe.buffers.share + memory_cache(recipe.cache, recipe.cache_bytes)


def _disk_caches(daemon: Daemon) -> Iterator[tuple[Path, int]]:
    record = daemon.record
    recipes = {run.unit: run.recipe for run in record.earlier}
    for unit, recipe in (recipes | {record.unit or daemon.id: record.recipe}).items():
        if recipe and recipe.cache == "disk":
            yield daemon.folder.cache_of(unit), recipe.cache_bytes or 0


def stamped(record: Record, command: Command) -> Record:
    """A newly planned record, with what a later replacement needs to know of it."""
    preflight = list(command.preflight.arguments) if command.preflight else []
    return structs.replace(record, release=__version__, preflight=preflight)


def preflight_of(record: Record) -> Command | None:
    """The run that must pass before the process of this record is trusted, if it has one."""
    return Command(tuple(record.preflight), record.recipe.environment) if record.preflight else None

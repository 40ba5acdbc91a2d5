"""From a publish request to the daemon that would serve it."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from agent.host.cgroups import Limits
from agent.s3.backends import BACKENDS
from agent.s3.budget import disk_cache_room, fit
from agent.s3.credentials import Credentials, Identities, Identity, SecretReferences
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.record import Recipe, Record
from agent.s3.model import Command, Policy, VolumeError, VolumeRequest
from agent.s3.volume import Authentication, Volume, parse_volume


@dataclass(frozen=True)
class Plan:
    request: VolumeRequest
    volume: Volume
    identity: Identity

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
    """A folder on the disk that holds the caches."""
    references: SecretReferences | None = None

    def admit(self, request: VolumeRequest) -> Plan:
        """The plan for a new target. Unlike `plan`, it may ask the API server about the volume."""
        self._checked(request)
        return self.plan(request)

    def _checked(self, request: VolumeRequest) -> Volume:
        volume = parse_volume(request, self.policy)
        if self.references:
            self.references.check(request, volume)
        return volume

    def plan(self, request: VolumeRequest) -> Plan:
        volume = parse_volume(request, self.policy)
        return Plan(request, volume, self.identities.resolve(request, volume))

    def renew(self, request: VolumeRequest, mounted_as: Authentication | None) -> Credentials:
        """For a republish. With `mounted_as` it asks no server, and outlasts an edit of the PV."""
        authentication = mounted_as or self._checked(request).authentication
        return self.identities.renew(request, authentication)

    def check_again(self, request: VolumeRequest, mounted_as: Authentication | None) -> None:
        """Raises VolumeError if a new pod would be refused, or get another identity."""
        asked = parse_volume(request, self.policy).authentication
        if mounted_as not in (None, asked):
            raise VolumeError(
                f"it was mounted with the identity '{mounted_as}' and now asks for '{asked}'; "
                "restart the pod to change it"
            )

    def fitted(self, plan: Plan) -> Plan:
        """For a new daemon: with no more than the node can give now."""
        disk = shutil.disk_usage(self.disk)
        room = disk_cache_room(disk.total, disk.free)
        volume = fit(
            plan.volume, default_memory=self.default_memory, budget=self.budget, disk_room=room
        )
        return replace(plan, volume=volume)

    def command(self, plan: Plan, copy: Copy) -> Command:
        return BACKENDS[copy.backend].command(
            plan.volume,
            identity_environment=plan.identity.environment,
            memory_limit=plan.volume.memory_limit(self.default_memory),
            help_text=copy.help_text,
        )

    def record(self, plan: Plan, copy: Copy, command: Command, gid: int) -> Record:
        resources = plan.volume.resources
        recipe = Recipe(
            backend=copy.backend,
            version=copy.version,
            copy=copy.digest,
            argv=[copy.program, *command.arguments],
            environment=dict(command.environment),
            gid=gid,
            read_only=plan.volume.read_only,
            limits=Limits(
                plan.volume.memory_limit(self.default_memory),
                resources.memory_request,
                resources.cpu_limit_millis,
                resources.cpu_request_millis,
            ),
            cache=resources.cache,
            cache_bytes=resources.cache_bytes,
        )
        request = plan.request
        return Record(plan.key, request.name, request.volume_id, plan.volume.bucket, recipe, {})

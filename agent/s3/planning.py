"""From a publish request to the daemon that would serve it."""

from dataclasses import dataclass

from agent.host.cgroups import Limits
from agent.s3.backends import BACKENDS
from agent.s3.credentials import Credentials, Identities, Identity
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.record import Recipe, Record
from agent.s3.model import Command, Policy, VolumeRequest
from agent.s3.volume import Volume, parse_volume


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

    def plan(self, request: VolumeRequest) -> Plan:
        volume = parse_volume(request, self.policy)
        return Plan(request, volume, self.identities.resolve(request, volume))

    def renew(self, request: VolumeRequest) -> Credentials:
        """For a republish. Unlike `plan`, it never asks the API server."""
        return self.identities.renew(request, parse_volume(request, self.policy))

    def command(self, plan: Plan, copy: Copy) -> Command:
        return BACKENDS[copy.backend].command(
            plan.volume,
            identity_environment=plan.identity.environment,
            memory_limit=self._memory(plan),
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
                self._memory(plan),
                resources.memory_request,
                resources.cpu_limit_millis,
                resources.cpu_request_millis,
            ),
            cache=resources.cache,
            cache_bytes=resources.cache_bytes,
        )
        request = plan.request
        return Record(plan.key, request.name, request.volume_id, plan.volume.bucket, recipe, {})

    def _memory(self, plan: Plan) -> int:
        """mount-s3 sizes its buffers by the limit that it sees, and it cannot see the budget."""
        return min(plan.volume.memory_limit(self.default_memory), self.budget)

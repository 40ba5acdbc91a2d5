"""A volume that passed every check that needs no backend."""

import math
from dataclasses import dataclass
from enum import StrEnum

from agent.base.units import MIB
from agent.s3.model import Resources

TARGET_SHARE = 0.9
"""mount-s3's memory target as a share of its limit. The target is soft and the limit is not."""

Option = tuple[str, str | None]
"""A mount-s3 long option without its dashes, and its value unless it is a switch."""


class Authentication(StrEnum):
    DRIVER = "driver"
    POD = "pod"
    SECRET = "secret"
    ANONYMOUS = "anonymous"


@dataclass(frozen=True)
class Volume:
    key: str
    """Equal for publishes that may share a daemon, if their identities are equal too."""
    bucket: str
    read_only: bool
    options: tuple[Option, ...]
    """Sorted, with ownership filled in, and without those that the agent itself acts on."""
    environment: tuple[tuple[str, str], ...]
    resources: Resources
    authentication: Authentication
    sts_region: str
    warnings: tuple[str, ...]
    refusal: str
    """Why no new pod may have it, or nothing. Its running mounts and pending uploads go on."""
    role_arn: str
    """A role to assume from the identity that `authentication` names."""
    external_id: str
    from_defaults: tuple[str, ...]
    """The options and variables that it has from the cluster's defaults."""
    from_secret: tuple[str, ...]
    store_supports: str
    """Its attribute storeSupports, checked. Empty leaves that to the cluster."""
    staging_bytes: int
    """The most that it keeps on the node's disk. Zero unless its writes are staged."""

    def has(self, name: str) -> bool:
        return any(option == name for option, _ in self.options)

    def value(self, name: str) -> str:
        """An option's value, or empty if the option is absent."""
        return next((value or "" for option, value in self.options if option == name), "")

    def memory_limit(self, default: int) -> int:
        """Its own limit, or else the node's default, raised to fit what the volume asks for."""
        resources = self.resources
        if resources.memory_limit:
            return resources.memory_limit
        target = math.ceil(int(self.value("memory-target") or 0) / TARGET_SHARE) * MIB
        cache = resources.cache_bytes if resources.cache == "memory" else None
        return max(max(default, target) + (cache or 0), resources.memory_request or 0)

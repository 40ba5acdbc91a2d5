"""A volume that passed every check that needs no backend."""

from dataclasses import dataclass
from enum import StrEnum

from agent.s3.model import Resources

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

    def has(self, name: str) -> bool:
        return any(option == name for option, _ in self.options)

    def value(self, name: str) -> str:
        """Empty if the option is absent."""
        return next((value or "" for option, value in self.options if option == name), "")

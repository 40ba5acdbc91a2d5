"""On what terms a pod has the volume. Pods with different terms can share one daemon."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from agent.helpers.fuse.access import Owner


class Terms(NamedTuple):
    """What one target's PV and pod ask for."""

    pod: str
    uid: int | None
    """None shows each caller as the owner of what has none."""
    gid: int
    folder_mode: int
    file_mode: int
    read_only: bool
    allow_delete: bool
    allow_overwrite: bool
    size: int
    """Its stagingSize. The daemon goes by the largest."""
    ttl: int
    """For how many seconds it trusts a name. The daemon goes by the shortest."""

    @property
    def owner(self) -> Owner:
        return Owner(self.uid, self.gid, self.folder_mode, self.file_mode)

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Terms":
        """A later agent may send more fields."""
        return cls(*(fields[name] for name in cls._fields))

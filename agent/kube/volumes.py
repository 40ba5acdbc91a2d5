"""A persistent volume, as kubelet and the scheduler know it."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple


class VolumeId(NamedTuple):
    """What kubelet and the scheduler mean by one volume, however many PVs name it."""

    driver: str
    handle: str

    def attachment_name(self, node: str) -> str:
        text = self.handle + self.driver + node
        return "csi-" + hashlib.sha256(text.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class PersistentVolume:
    """One persistent volume of a pod."""

    id: VolumeId | None
    """None when no CSI driver serves it, or its PV does not exist."""
    pv: str | None = None
    claim: str | None = None
    """As namespace/name. None when the volume was read from kubelet's files."""
    provisioner: str | None = None
    """Without a PV: the driver that the scheduler expects to serve the claim."""
    settled: bool = True
    """False while the claim or its PV is missing, so the answer may change."""
    multi_node: bool = False

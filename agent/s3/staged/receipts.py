"""The node's own record of the Leases that it holds. It outlasts a reboot, and is a stored format.

<kubelet>/csi-node-agent-staged/<driver>.leases/<the Lease's name>
"""

from dataclasses import dataclass
from pathlib import Path

from agent.base.logs import Log
from agent.kube.leases import Lease, parse_lease
from agent.linux.files import names_in
from agent.s3 import stored

log = Log(__name__)


@dataclass(frozen=True)
class Receipt:
    lease: Lease
    folders: frozenset[str]
    """The names of the staging folders that were written under the Lease."""


class Receipts:
    """The receipts, by PV."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: dict[str, Receipt] = {}
        for file in (folder / name for name in names_in(folder) if not name.startswith(".")):
            try:
                kept = stored.read(file, stored.LeaseReceipt)
                lease = parse_lease(kept.lease)
                self._kept[lease.claim.volume] = Receipt(lease, frozenset(kept.folders))
            except (stored.Unreadable, ValueError) as error:
                log.error("cannot read a Lease's receipt", file=file, error=error)

    def all(self) -> list[Receipt]:
        return list(self._kept.values())

    def get(self, volume: str) -> Receipt | None:
        return self._kept.get(volume)

    def put(self, receipt: Receipt) -> None:
        lease = receipt.lease
        if receipt != self.get(lease.claim.volume):
            for folder in (self._folder.parent, self._folder):
                folder.mkdir(mode=0o700, exist_ok=True)
            kept = stored.LeaseReceipt(lease.as_json(), sorted(receipt.folders))
            stored.write(self._folder / lease.name, kept, durable=True)
            self._kept[lease.claim.volume] = receipt

    def remove(self, lease: Lease) -> None:
        (self._folder / lease.name).unlink(missing_ok=True)
        del self._kept[lease.claim.volume]

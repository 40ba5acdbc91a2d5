"""What the driver does to the node before it serves, and then about once a minute."""

from collections.abc import Callable
from dataclasses import dataclass

from agent.host.cgroups import Cgroups
from agent.s3.credentials import Identities
from agent.s3.daemons.collector import Collector
from agent.s3.daemons.pool import Pool
from agent.s3.publishing import Publisher
from agent.s3.readiness import Readiness
from agent.s3.sharing import refresh_driver_credentials


@dataclass(frozen=True)
class Upkeep:
    pool: Pool
    cgroups: Cgroups
    collector: Collector
    publisher: Publisher
    identities: Identities
    readiness: Readiness
    on_refreshed: Callable[[], None]
    """Called when daemons may have got new keys."""

    def recover(self) -> None:
        """Adopt what the last agent left."""
        self.pool.end_helpers()  # Its healer must not act beside ours.
        self.cgroups.apply_budget()
        self.collector.collect(remove=False)
        self._refresh_credentials()

    def tidy(self) -> None:
        self._refresh_credentials()
        self.cgroups.apply_budget()
        self.publisher.forget_vanished()
        self.collector.collect()
        if not self.readiness.problem():  # Or the driver that made them may be back.
            self.collector.remove_inherited_sources()
        if self.readiness.copy:
            self.collector.remove_old_copies(self.readiness.copy.digest)

    def _refresh_credentials(self) -> None:
        refresh_driver_credentials(self.pool, self.identities)
        self.on_refreshed()

"""The claims whose staged files are late on a node, or went with it. Leases outlast the node."""

from collections.abc import Iterable, Mapping

from agent.cli.remote.attention import Row
from agent.kube.leases import Lease
from agent.report.metrics import INLINE


def with_late_files(rows: list[Row], leases: Iterable[Lease], uids: Mapping[str, str]) -> list[Row]:
    """`rows`, with what the Leases add to them. `uids` has each Node's UID, by its name."""
    rows = rows.copy()
    pending = {row.node: row for row in rows if row.reason == "UploadsPending"}
    late: dict[str, set[str]] = {}
    for lease in leases:
        claim, since = lease.claim, lease.since.partition(".")[0]
        if uids.get(lease.node) != lease.node_uid:
            message = (
                f"The node has gone. It had files that were late since {since}Z, and did not "
                "report them as uploaded. Check the bucket, and then run `kubectl delete lease "
                f"-n {claim.namespace} {lease.name}`."
            )
            rows.append(Row(lease.node, "UploadsLost", message, [claim.volume]))
            continue
        late.setdefault(lease.node, set()).add(claim.volume)
    for node, volumes in late.items():
        if not (row := pending.get(node)):
            rows.append(row := Row(node, "UploadsPending", "Staged files are late."))
        # The metrics also name volumes whose files are on time. An inline volume has no Lease.
        row.volumes = sorted(volumes | ({INLINE} & {*row.volumes}))
    return rows

"""The Leases in which a node says something lasting about a claim. They are a stored format.

A Lease is in its claim's namespace, so all releases that serve one driver agree on where it is. Its
PV owns it, so it goes when the PV does. Nobody renews or edits one: it is created and deleted, and
its UID tells it from an earlier one of the same name.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from agent.kube.claims import BoundClaim
from agent.kube.client import Api, ApiError, Json, segment

_GROUP = "/apis/coordination.k8s.io/v1"
_PURPOSE, _NODE = "csi-node-agent/lease", "csi-node-agent/node"
_NODE_UID = "csi-node-agent/node-uid"
_FROM_CACHE = {"resourceVersion": "0", "limit": "0"}  # Paging would bypass the cache.
_CLAIM, _CLAIM_UID = "csi-node-agent/claim", "csi-node-agent/claim-uid"


class Purpose(StrEnum):
    """Each value is also part of a Lease's name, which the admission policy checks."""

    EXCLUSIVE = "exclusive"
    """Only this node may use the claim. A claim has at most one."""
    LATE_FILES = "late-files"
    """This node has files of the claim that the bucket lacks. Each node can have one."""


@dataclass(frozen=True)
class Lease:
    purpose: Purpose
    claim: BoundClaim
    node: str
    node_uid: str
    """A Node that is made again has the same name, and none of the earlier one's files."""
    since: str = ""
    uid: str = ""

    @property
    def name(self) -> str:
        name = f"csi-node-agent.{self.purpose}.{_digest(self.claim.volume)}"
        is_per_node = self.purpose is Purpose.LATE_FILES
        return f"{name}.{_digest(self.node_uid)}" if is_per_node else name

    @property
    def path(self) -> str:
        return f"{_GROUP}/namespaces/{segment(self.claim.namespace)}/leases/{self.name}"

    def as_json(self) -> Json:
        claim = self.claim
        owner = {"apiVersion": "v1", "kind": "PersistentVolume"}
        return {
            "metadata": {
                "namespace": claim.namespace,
                "name": self.name,
                "uid": self.uid,
                "labels": {_PURPOSE: self.purpose, _NODE: _digest(self.node)},
                "annotations": {
                    _CLAIM: claim.name,
                    _CLAIM_UID: claim.uid,
                    _NODE_UID: self.node_uid,
                },
                "ownerReferences": [owner | {"name": claim.volume, "uid": claim.volume_uid}],
            },
            "spec": {
                "holderIdentity": self.node,
                "acquireTime": self.since or f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            },
        }


def parse_lease(item: Json) -> Lease:
    """Raises ValueError for a Lease that no agent wrote. A claim's owner can edit one."""
    try:
        about, spec = item["metadata"], item["spec"]
        notes, [pv] = about["annotations"], about["ownerReferences"]
        lease = Lease(
            Purpose(about["labels"][_PURPOSE]),
            BoundClaim(about["namespace"], notes[_CLAIM], notes[_CLAIM_UID], pv["name"], pv["uid"]),
            spec["holderIdentity"],
            notes[_NODE_UID],
            spec["acquireTime"],
            about["uid"],
        )
    except (LookupError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from error
    if lease.name != about.get("name") or not lease.node:
        raise ValueError("its name or its holder is wrong")
    return lease


class Leases:
    """Every method raises ApiError."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def find(self, like: Lease) -> Lease | None:
        """The Lease that now has the name of `like`."""
        try:
            return parse_lease(item) if (item := self._api.find(like.path)) else None
        except ValueError as error:
            name = f"{like.claim.namespace}/{like.name}"
            raise ApiError(0, f"Lease {name} was edited ({error}); delete it") from error

    def create(self, lease: Lease) -> Lease | None:
        """Returns None if the name is taken."""
        try:
            return parse_lease(self._api.create(lease.path.rpartition("/")[0], lease.as_json()))
        except ApiError as error:
            if error.status == 409:
                return None
            raise

    def delete(self, lease: Lease) -> None:
        """Delete this very Lease, and never a later one, however late the request arrives."""
        try:
            self._api.delete(lease.path, {"preconditions": {"uid": lease.uid}})
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    def all(self, purpose: Purpose, node: str = "") -> Iterator[Lease]:
        """Those of one node, or of every node. The API server's cache answers, and spares etcd."""
        selector = f"{_PURPOSE}={purpose}" + (f",{_NODE}={_digest(node)}" if node else "")
        for item in self._api.items(f"{_GROUP}/leases", labelSelector=selector, **_FROM_CACHE):
            try:
                lease = parse_lease(item)
            except ValueError:
                continue
            if node in ("", lease.node):
                yield lease


def _digest(text: str) -> str:
    """Names of nodes and PVs can be too long for a label, or for a part of a name."""
    return hashlib.sha256(text.encode()).hexdigest()[:24]

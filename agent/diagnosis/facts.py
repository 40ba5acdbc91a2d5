"""All that one diagnosis rests on, and the phrases that findings share."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from agent.diagnosis.attachments import Attachment
from agent.diagnosis.inspector import Inspection
from agent.diagnosis.inventory.model import Snapshot
from agent.diagnosis.suspects import Suspect, volumes_wanted
from agent.kube.volumes import VolumeId
from agent.linux.holders import VolumeUser
from agent.report.findings import Finding

# An Event holds 1024 bytes, and the next step comes last.
_QUOTE_LIMIT = 300
_PATH_LIMIT = 140
_PHRASES = {
    "open": "{who} has {path} open",
    "cwd": "{who} has its working directory at {path}",
    "root": "{who} has its root at {path}",
    "mapped": "{who} has {path} mapped",
    "host mount": "the host has it mounted at {path}",
    "private mount": "the mount namespace of {who} keeps a private mount at {path}",
    "propagated mount": "the mount namespace of {who} has it mounted at {path}",
}


@dataclass(frozen=True)
class Facts:
    snapshot: Snapshot
    now: float
    patience: float
    """Seconds before a passing state counts as stuck."""
    drained_by: str | None = None
    stuck: Mapping[Suspect, float] = field(default_factory=dict)
    """With the seconds that the agent has seen each last."""
    attachments: Mapping[str, Attachment | None] = field(default_factory=dict)
    """This node's, by name. None is known not to exist; a missing name could not be read."""
    strays: tuple[Attachment, ...] = ()
    elsewhere: Mapping[VolumeId, list[Attachment]] = field(default_factory=dict)
    inspections: Mapping[str, Inspection] = field(default_factory=dict)
    """By attachment name, which every volume has whether or not it is ever attached."""
    dead_drivers: Mapping[str, str] = field(default_factory=dict)
    api_error: str | None = None
    repair: str = "off"
    held: tuple[Finding, ...] = ()
    """The S3 driver's findings about the pods and volumes that it keeps for their files."""

    def attachment_name(self, volume: VolumeId) -> str:
        return volume.attachment_name(self.snapshot.node.name)

    def label(self, volume: VolumeId) -> str:
        """The PV's name where the node still knows it, else the handle."""
        found = self.attachments.get(self.attachment_name(volume))
        return self._pv_names.get(volume) or (found and found.pv) or volume.handle or "(unknown)"

    def held_for_files(self, volume: VolumeId) -> Finding | None:
        return next((each for each in self.held if each.subject == self.label(volume)), None)

    def inspection(self, attachment_name: str) -> Inspection:
        return self.inspections.get(attachment_name) or Inspection(gaps=("not inspected yet",))

    def holders(self, inspection: Inspection, skip: Collection[VolumeUser] = ()) -> list[str]:
        return describe_holders(self.snapshot, inspection, skip)

    @cached_property
    def wanted(self) -> set[VolumeId]:
        return volumes_wanted(self.snapshot)

    @cached_property
    def pods_with_mounts(self) -> set[str | None]:
        return {volume.pod_uid for volume in self.snapshot.local if volume.mounted}

    @cached_property
    def _pv_names(self) -> dict[VolumeId, str]:
        names = {volume.id: volume.name for volume in self.snapshot.local if volume.name}
        pods = self.snapshot.pods
        return names | {v.id: v.pv for pod in pods for v in pod.volumes if v.id and v.pv}


def describe_holders(
    snapshot: Snapshot, inspection: Inspection, skip: Collection[VolumeUser] = ()
) -> list[str]:
    """A phrase for each holder of a volume. Processes come first, since a person can stop them."""
    pods = {pod.ref.uid: str(pod.ref) for pod in snapshot.pods}
    order = list(_PHRASES)
    phrases: dict[object, str] = {}
    for holder in sorted(inspection.holders, key=lambda h: (order.index(h.how), h.pid, h.path)):
        if holder in skip:
            continue
        who = f"process {holder.pid} ({holder.command})"
        if holder.pod_uid:
            who += f" of pod {pods.get(holder.pod_uid, holder.pod_uid)}"
        phrase = _PHRASES[holder.how].format(who=who, path=shorten(holder.path, _PATH_LIMIT))
        phrases.setdefault(holder.path if holder.how == "host mount" else holder.pid, phrase)
    return [*phrases.values(), *inspection.claims]


def some(items: Iterable[str], limit: int = 3, separator: str = ", ") -> str:
    listed = list(items)
    more = f"{separator}and {len(listed) - limit} more" if len(listed) > limit else ""
    return separator.join(listed[:limit]) + more


def shorten(text: str, limit: int = _QUOTE_LIMIT) -> str:
    """Text with its middle cut out: a path ends in the file's name, an error in its cause."""
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"

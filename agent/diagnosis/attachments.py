"""VolumeAttachments, read by computed name. They cannot be selected by node, so a list is the
whole cluster's and is kept for when nothing else will do.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from agent.diagnosis.inventory.model import timestamp
from agent.diagnosis.inventory.pacing import Backoff
from agent.diagnosis.notes import Notes
from agent.kube.claims import VolumeLookup, volume_id_of
from agent.kube.client import Api, ApiError, Json, segment
from agent.kube.volumes import VolumeId

PATH = "/apis/storage.k8s.io/v1/volumeattachments"
_SLOWEST_REREAD = 300


@dataclass(frozen=True)
class Attachment:
    name: str
    node: str
    driver: str
    pv: str | None
    uid: str = ""
    version: str = ""
    created: float = 0
    deleted: float | None = None
    attached: bool = True
    attach_error: str | None = None
    detach_error: str | None = None
    device_path: str | None = None
    id: VolumeId | None = None
    """From its PV, where that was read."""
    pv_missing: bool = False
    takes_slot: bool = False
    """The scheduler counts an attachment only if it names an existing CSI PV."""
    csidriver_missing: bool = False
    """Looked up only while the attachment is unanswered."""

    @classmethod
    def parse(cls, item: Json) -> Self:
        metadata, spec, status = item["metadata"], item["spec"], item.get("status") or {}
        inline = spec["source"].get("inlineVolumeSpec")
        return cls(
            name=metadata["name"],
            node=spec["nodeName"],
            driver=spec["attacher"],
            pv=spec["source"].get("persistentVolumeName"),
            uid=metadata["uid"],
            version=metadata["resourceVersion"],
            created=timestamp(metadata["creationTimestamp"]) or 0,
            deleted=timestamp(metadata.get("deletionTimestamp")),
            attached=bool(status.get("attached")),
            attach_error=(status.get("attachError") or {}).get("message"),
            detach_error=(status.get("detachError") or {}).get("message"),
            device_path=(status.get("attachmentMetadata") or {}).get("devicePath"),
            id=volume_id_of({"spec": inline, "metadata": {}}) if inline else None,
        )

    @property
    def at_rest(self) -> bool:
        """Whether it is attached, with nothing under way or failing."""
        return self.attached and not (self.deleted or self.attach_error or self.detach_error)

    @property
    def is_unanswered(self) -> bool:
        """Whether no attacher has said anything about it."""
        return not (self.attached or self.deleted or self.attach_error)

    @property
    def pv_marked_for_deletion(self) -> bool:
        return "marked for deletion" in (self.attach_error or "")

    def is_for(self, volume: VolumeId) -> bool:
        return self.id == volume or self.name == volume.attachment_name(self.node)


def read_attachment(api: Api, lookup: VolumeLookup, name: str) -> Attachment | None:
    item = api.find(f"{PATH}/{segment(name)}")
    if item is None:
        return None
    found = _with_pv(Attachment.parse(item), lookup)
    if found.is_unanswered:
        with suppress(ApiError):  # The attachment is worth reporting without its likely cause.
            return replace(found, csidriver_missing=lookup.csidriver(found.driver) is None)
    return found


def _with_pv(attachment: Attachment, lookup: VolumeLookup) -> Attachment:
    if attachment.pv is None:
        return attachment
    pv = lookup.pv(attachment.pv)
    if pv is None:
        return replace(attachment, pv_missing=True)
    return replace(attachment, id=volume_id_of(pv), takes_slot="csi" in pv["spec"])


class Attachments:
    """What has been read of the attachments that are in question. Methods raise ApiError."""

    def __init__(self, api: Api, node: str, notes: Notes, first_reread: float) -> None:
        self._api = api
        self._node = node
        self._notes = notes
        self._inherited = notes.read()
        self._first_reread = first_reread
        self._rereads: dict[str, Backoff] = {}
        self.here: dict[str, Attachment | None] = {}
        """By name. None is known not to exist; a name that is missing has not been read."""
        self.elsewhere: dict[VolumeId, list[Attachment]] = {}
        """Other nodes' attachments of the volumes that were last searched for."""

    def known(self) -> set[str]:
        """The names of the attachments that exist.

        Those of the last agent count until they are read.
        """
        self._inherited -= self.here.keys()
        return self._inherited | {name for name, found in self.here.items() if found}

    def note(self, strays: Iterable[Attachment]) -> None:
        """Leave word for the next agent of what it could not find without a list."""
        self._notes.write({stray.name for stray in strays} | (self._inherited - self.here.keys()))

    def follow(self, names: Collection[str], *, now: bool = False) -> None:
        """Keep just these, and read each again when its turn comes."""
        self.here = {name: found for name, found in self.here.items() if name in names}
        self._inherited &= set(names)
        self._rereads = {
            name: self._rereads.get(name) or Backoff(self._first_reread, _SLOWEST_REREAD)
            for name in names
        }
        lookup = VolumeLookup(self._api)
        for name, backoff in self._rereads.items():
            if backoff.take_turn() or now:
                found = read_attachment(self._api, lookup, name)
                self.here[name] = found if found and found.node == self._node else None

    def hurry(self, name: str) -> None:
        """Read it again in the next pass, because it is about to change."""
        self._rereads.pop(name, None)

    def survey(self, wanted: Iterable[VolumeId], accounted_for: Collection[str]) -> None:
        """List the cluster's attachments a page at a time, and keep the few that matter here."""
        elsewhere: dict[VolumeId, list[Attachment]] = {volume: [] for volume in wanted}
        strays = []
        for page in self._api.pages(PATH, limit=500):
            for attachment in map(Attachment.parse, page["items"] or ()):
                if attachment.node != self._node:
                    for volume, found in elsewhere.items():
                        if attachment.is_for(volume):
                            found.append(attachment)
                elif attachment.name not in accounted_for:
                    strays.append(attachment)
        lookup = VolumeLookup(self._api)
        self.here |= {attachment.name: _with_pv(attachment, lookup) for attachment in strays}
        self.elsewhere = elsewhere

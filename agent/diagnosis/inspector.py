"""What on the host holds a volume. Every answer keeps "nothing" apart from "could not check"."""

import errno
import re
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.diagnosis.attachments import Attachment
from agent.kube.volumes import VolumeId
from agent.linux.access import host_access_problem
from agent.linux.cgroups import TOP
from agent.linux.disks import BlockDevice, Disks
from agent.linux.holders import Subtree, VolumeUser, find_holders

_DEADLINE = 45.0
_SHORTEST_NAME = 8
_VIRTIO_SERIAL_LENGTH = 20


@dataclass(frozen=True)
class Subject:
    id: VolumeId | None
    attachment: Attachment | None = None
    mounted: frozenset[Subtree] = frozenset()


@dataclass(frozen=True)
class Inspection:
    holders: tuple[VolumeUser, ...] = ()
    claims: tuple[str, ...] = ()
    """What the kernel holds on its own account, as phrases."""
    gaps: tuple[str, ...] = ()
    disks: tuple[BlockDevice, ...] = ()
    needs_access: bool = False
    """The gap is that the agent may not look at the host."""

    @property
    def proven_free(self) -> bool:
        return bool(self.disks) and not (self.holders or self.claims or self.gaps)


def is_named_after(disk: BlockDevice, handle: str) -> bool:
    """Whether the disk's serial number or ID names the volume.

    Clouds put the volume's name at the end of the serial number, some without its dashes.
    """
    name = handle.rsplit("/", 1)[-1].lower()
    if len(name.replace("-", "")) < _SHORTEST_NAME:
        return False
    ending = re.compile("(^|[^a-z0-9])" + "-?".join(map(re.escape, name.split("-"))) + r"\Z")
    return any(
        ending.search(identity) or identity == name[:_VIRTIO_SERIAL_LENGTH]
        for identity in map(str.lower, disk.identities)
    )


def _is_named(subject: Subject, disk: BlockDevice) -> bool:
    if subject.id:
        return is_named_after(disk, subject.id.handle)
    # The PV is gone, but the attachment's name is a hash of the handle that it had.
    handles = {h for i in disk.identities for h in (i, re.sub("^vol", "vol-", i))}
    stray = subject.attachment
    return stray is not None and any(stray.is_for(VolumeId(stray.driver, h)) for h in handles)


def disks_of(
    subject: Subject, disks: list[BlockDevice], hinted: int | None
) -> tuple[BlockDevice, ...]:
    """Every disk that may be the volume. `hinted` is the device that its attachment names.

    That name is what the controller asked for, not what the kernel gave. Alone, it is searched
    only if no serial number contradicts it, and proves nothing.
    """
    named = [disk for disk in disks if _is_named(subject, disk)]
    at_hint = [disk for disk in disks if any(number == hinted for _, number in disk.parts)]
    return (*named, *(d for d in at_hint if d not in named and (named or not d.has_serial)))


def _serves(holder: VolumeUser, driver: str) -> bool:
    """Whether it is one of the built-in driver's source mounts, or a relay or other helper."""
    if f"/plugins/{driver}/" in holder.path and holder.how.endswith("mount"):
        return True
    with suppress(OSError):
        return f"/{TOP}/" in Path(f"/proc/{holder.pid}/cgroup").read_text(errors="replace")
    return False


class Inspector:
    """Finds what holds volumes on the host.

    One walk serves all subjects, and at most one is under way. `own_driver` is the built-in one.
    """

    def __init__(self, disks: Disks, *, enabled: bool, own_driver: str | None = None) -> None:
        self._own_driver = own_driver
        self._disks = disks
        self._enabled = enabled
        self._walk: Future[dict[str, Inspection]] | None = None

    def problem(self) -> str | None:
        return host_access_problem() if self._enabled else "--no-host-access is set"

    def inspect(self, subjects: Mapping[str, Subject]) -> dict[str, Inspection]:
        try:
            if problem := self.problem():
                return dict.fromkeys(subjects, Inspection(gaps=(problem,), needs_access=True))
            return self._start(subjects).result(_DEADLINE)
        except TimeoutError:
            problem = "the search of the host's processes has not finished; one may be stuck"
        except OSError as error:
            problem = f"the host could not be read: {error}"
        return dict.fromkeys(subjects, Inspection(gaps=(problem,)))

    def _start(self, subjects: Mapping[str, Subject]) -> Future[dict[str, Inspection]]:
        if self._walk and not self._walk.done():
            raise TimeoutError
        walk = self._walk = Future()

        def run() -> None:
            try:
                walk.set_result(self._inspect(subjects))
            except Exception as error:
                walk.set_exception(error)

        threading.Thread(target=run, name="inspect", daemon=True).start()
        return walk

    def _inspect(self, subjects: Mapping[str, Subject]) -> dict[str, Inspection]:
        present = self._disks.all()
        disks, subtrees = {}, {}
        for key, subject in subjects.items():
            hint = subject.attachment and subject.attachment.device_path
            disks[key] = disks_of(subject, present, self._disks.number_at(hint or ""))
            subtrees[key] = subject.mounted.union(*map(self._disks.subtrees, disks[key]))
        wanted = frozenset().union(*subtrees.values())
        scan = find_holders(wanted) if wanted else None

        inspections = {}
        for key, subject in subjects.items():
            if scan is None or not subtrees[key]:
                inspections[key] = Inspection(
                    gaps=("no block device here can be told to be the volume",)
                )
                continue
            holders = {holder for s in subtrees[key] for holder in scan.holders.get(s, ())}
            if subject.id and subject.id.driver == self._own_driver:
                holders = {holder for holder in holders if not _serves(holder, subject.id.driver)}
            claims, gaps = [], scan.gaps[:3]
            if not subject.mounted and not any(_is_named(subject, disk) for disk in disks[key]):
                name = disks[key][0].name
                gaps.append(f"only the attachment's devicePath says that it is /dev/{name}")
            for disk in disks[key]:
                try:
                    claims += self._claims(disk, probe=not holders and not subject.mounted)
                except OSError as error:
                    gaps.append(f"/dev/{disk.name}: {error.strerror or error}")
            inspections[key] = Inspection(
                tuple(sorted(holders, key=str)), (*claims,), (*gaps,), disks[key]
            )
        return inspections

    def _claims(self, disk: BlockDevice, *, probe: bool) -> list[str]:
        claims = [
            f"/dev/{user} is built on /dev/{disk.name}" for user in self._disks.built_on(disk)
        ]
        if claims or not probe:
            return claims
        try:
            with self._disks.claim(disk):
                return []
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        return [
            f"the kernel says that /dev/{disk.name} is busy, as it is with a lazily unmounted "
            "file system or a mount namespace that has no process"
        ]

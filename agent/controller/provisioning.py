"""Makes and deletes claims' volumes. The only state that counts is in the bucket and the PVs."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain

from agent.base.logs import Log
from agent.controller.folder import ClaimStoreError, Folder
from agent.controller.handle import VolumeHandle, settings_for_deletion
from agent.controller.neighbours import judge, overlap
from agent.controller.volumes import Neighbour, NewVolume, Promises, VolumeLister
from agent.csi.plugin import Code, CsiError
from agent.kube.client import ApiError, Json
from agent.s3.model import Policy, VolumeError, VolumeRequest
from agent.s3.volume import Volume, parse_volume
from agent.s3.volume.options import parse_options, switched_off
from agent.s3.volume.parse import CA_KEY
from agent.s3.volume.storageclass import NAMESPACE, Claim, parse_class
from agent.s3.volume.stores import check_appends

log = Log(__name__)

FolderOpener = Callable[[Volume, Mapping[str, str]], AbstractContextManager[Folder]]
Volumes = Callable[[], Iterable[Json]]

_JUDGE_EVERY = 3.0
_SOURCE = "authenticationSource"
_SECRET_PARAMETER = "csi.storage.k8s.io/provisioner-secret-name"


class _Unlisted(Exception):
    """The cluster has no PV that asks for this deletion."""


class Provisioner:
    """Makes and deletes claims' folders.

    Its methods raise CsiError, or VolumeError for a class or Secret that cannot work.
    """

    def __init__(self, policy: Policy, open_folder: FolderOpener, volumes: Volumes | None) -> None:
        """`volumes` lists the cluster's PVs. It is None where there is no cluster to ask."""
        self._policy = policy
        self._open_folder = open_folder
        self._volumes = VolumeLister(volumes) if volumes else None
        self._promises = Promises()

    def plan(
        self,
        claim: Claim,
        parameters: Mapping[str, str],
        mount_flags: Sequence[str],
        secret: Mapping[str, str],
    ) -> NewVolume:
        """The volume that the claim would get. Asks no server."""
        storage_class = parse_class(parameters)
        request = storage_class.request(claim, mount_flags, {})
        # The nodes' Secret is not shown to the controller, so it is taken to hold keys.
        keys = {"key_id": "", "access_key": ""} if _source(request) == "secret" else {}
        check_appends(parse_volume(replace(request, secrets=keys), self._policy), self._policy)
        if not storage_class.deletes:
            return NewVolume(claim, storage_class, VolumeHandle(claim.volume), request)

        options, _ = parse_options(mount_flags, self._policy, inline=False)
        options += [(name, "false") for name in switched_off(mount_flags)]  # Whatever the default.
        attributes = {name: value for name, value in request.context.items() if name != _SOURCE}
        if _has_keys(secret):
            attributes[_SOURCE] = "secret"
        settings = settings_for_deletion([*options, *attributes.items()])
        handle = VolumeHandle(
            claim.volume, storage_class.bucket, storage_class.prefix(claim), settings
        )
        return NewVolume(claim, storage_class, handle, request)

    def create(self, new: NewVolume, secret: Mapping[str, str]) -> None:
        """Check the folder and, if it is to be deleted later, mark it."""
        with self._promises.making(new) as promised:
            self._refuse_overlap(new, promised)
            self._prepare(new.handle, new.request, secret)

    def _prepare(
        self, handle: VolumeHandle, request: VolumeRequest, secret: Mapping[str, str]
    ) -> None:
        address = request.context["bucketName"]
        if not handle.prefix and _source(request) in ("pod", "secret") and not _has_keys(secret):
            return  # The controller needs no access to a store in which it deletes nothing.
        try:
            with self._open(request, secret) as folder:
                _take(folder, handle, address)
        except ClaimStoreError as error:
            if error.no_bucket:
                raise VolumeError(
                    f"parameter bucketName: the bucket of {address} does not exist; create it or, "
                    f"if a Secret names its store, put that Secret in {_SECRET_PARAMETER}"
                ) from None
            if handle.prefix:
                raise _failure(f"cannot mark {address} for onDelete: delete", error) from None
            log.warning("could not check a claim's folder", folder=address, reason=error)

    def exists(self, handle: VolumeHandle, secret: Mapping[str, str]) -> bool:
        """Whether the volume is there. One whose data is kept leaves no trace to tell by."""
        if not handle.prefix:
            return True
        try:
            with self._open(handle.request({}), secret) as folder:
                return not folder.is_empty() and folder.mark() == handle.mark
        except ClaimStoreError as error:
            if error.no_bucket:
                return False
            raise _failure("cannot look at the volume", error) from None

    def delete(self, handle: VolumeHandle, secret: Mapping[str, str]) -> None:
        """Delete the folder, if the handle asks for that and is the one that it was marked for."""
        self._promises.forget(handle.name)
        if not handle.prefix:
            return
        address = f"s3://{handle.bucket}/{handle.prefix}"
        try:
            listed = self._judge(handle, address)
            volume = self._volume(handle.request({}), secret)
            with self._open_folder(volume, secret) as folder:
                if folder.is_empty():
                    return
                if folder.mark() == handle.mark:
                    self._remove(folder, handle, address, listed=listed)
                    return
        except _Unlisted:
            log.warning("a folder whose PV is not in the cluster is kept", folder=address)
            return
        except ApiError as error:
            message = f"{address} is not deleted until the PVs can be listed: {error}"
            raise CsiError(Code.UNAVAILABLE, message) from None
        except ClaimStoreError as error:
            if not error.no_bucket:
                raise _failure(address, error) from None
            store = volume.value("endpoint-url") or "AWS"
            if listed and "endpoint-url" not in dict(handle.settings):
                raise CsiError(
                    Code.FAILED_PRECONDITION,
                    f"{address} is not deleted: {store} has no such bucket, and the data may be in "
                    "an earlier default store. If it is gone, or is to stay there, set the PV's "
                    "reclaim policy to Retain and delete the PV",
                ) from None
            log.warning("the store has no such bucket any more", folder=address, endpoint=store)
            return
        if listed:  # Its owner expects the data to go, and must hear that it stays.
            raise CsiError(
                Code.FAILED_PRECONDITION,
                f"{address} is not deleted: it does not have this volume's mark. Empty it "
                "yourself, or keep the data by setting the PV's reclaim policy to Retain",
            )
        log.warning("a folder without the volume's mark is kept", folder=address)

    def _refuse_overlap(self, new: NewVolume, promised: list[Neighbour]) -> None:
        """Raises if another volume is in the way.

        It goes by the PVs, since the controller may be unable to see a mark in the store.
        """
        address = new.address
        try:
            listed = self._promises.kept_by(self._volumes() if self._volumes else ())
            where = overlap(new, chain(listed, promised))
        except ApiError as error:
            message = f"{address} is not given out until the PVs can be listed: {error}"
            raise CsiError(Code.UNAVAILABLE, message) from None
        if where:
            raise VolumeError(
                f"parameter prefixPattern puts {address} {where}; give each class a folder of "
                f"its own, and each namespace one with {NAMESPACE}"
            )

    def _judge(self, handle: VolumeHandle, address: str) -> bool:
        """Raises if a PV objects. Returns whether the volume's own PV is listed."""
        clearance = judge(handle, self._volumes() if self._volumes else ())
        if clearance.objection:
            message = f"{address} is not deleted: {clearance.objection}"
            raise CsiError(Code.FAILED_PRECONDITION, message)
        return clearance.listed

    def _remove(self, folder: Folder, handle: VolumeHandle, address: str, *, listed: bool) -> None:
        """Empty the folder. The PVs are asked again meanwhile, as a reclaim policy can change."""
        if self._volumes and not listed:
            if folder.has_contents():
                raise _Unlisted
            folder.remove_mark()  # csi-provisioner takes back a volume that it made no PV for.
            return
        due = time.monotonic() + _JUDGE_EVERY

        def judge_again() -> None:
            nonlocal due
            if self._volumes and time.monotonic() >= due:
                if not self._judge(handle, address):
                    raise _Unlisted
                due = time.monotonic() + _JUDGE_EVERY

        log.info("deleting a folder", volume=handle.name, folder=address)
        log.info("deleted a folder", folder=address, objects=folder.remove(judge_again))

    def _open(
        self, request: VolumeRequest, secret: Mapping[str, str]
    ) -> AbstractContextManager[Folder]:
        return self._open_folder(self._volume(request, secret), secret)

    def _volume(self, request: VolumeRequest, secret: Mapping[str, str]) -> Volume:
        """The volume with the provisioner's Secret, or else with the controller's identity.

        A volume that asks for a Secret never gets the controller's identity in its place.
        """
        if _source(request) == "secret" and not _has_keys(secret):
            raise VolumeError(
                f"onDelete: delete needs the keys of the Secret in parameter {_SECRET_PARAMETER}, "
                "and got none; name one in the class, and keep it until its PVs have gone"
            )
        context = {**request.context, _SOURCE: "secret" if _has_keys(secret) else "driver"}
        return parse_volume(replace(request, context=context, secrets=secret), self._policy)


def _take(folder: Folder, handle: VolumeHandle, address: str) -> None:
    empty = folder.is_empty()
    mark = "" if empty else folder.mark()
    if mark == handle.mark:
        return
    if mark:
        message = f"{address} belongs to a volume with other parameters, and is deleted with it"
        raise CsiError(Code.ALREADY_EXISTS, message)
    if parent := folder.marked_parent():
        raise VolumeError(
            f"parameter prefixPattern puts {address} inside {parent}, which is deleted with "
            "another volume; give each class a folder of its own"
        )
    if handle.prefix and not empty:
        message = f"{address} holds objects already, which onDelete: delete would remove"
        raise CsiError(Code.ALREADY_EXISTS, message)
    if handle.prefix:
        folder.put_mark(handle.mark)


def _source(request: VolumeRequest) -> str:
    return request.context.get(_SOURCE, "").lower()


def _has_keys(secret: Mapping[str, str]) -> bool:
    return bool(secret.keys() - {CA_KEY})


def _failure(what: str, error: ClaimStoreError) -> CsiError:
    code = Code.PERMISSION_DENIED if error.denied else Code.UNAVAILABLE
    return CsiError(code, f"{what}: {error}")

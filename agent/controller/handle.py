"""The handle of a provisioned volume. PVs store it, so every later release must read it.

    v1#NAME                                   its data is kept
    v1#NAME#BUCKET#PREFIX[#LETTER[=VALUE]]... its data is deleted with it

DeleteVolume is given only the handle, so the second form says how to reach the store. It is
terse because CSI asks for at most 128 bytes: a `*` in PREFIX stands for NAME, and each setting
has a letter. A handle is public and proves nothing; the mark in the bucket does.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from agent.s3.model import AccessMode, VolumeError, VolumeRequest
from agent.s3.volume import values
from agent.s3.volume.storageclass import NAME, folder_path
from agent.s3.volume.types import Option

_VERSION = "v1"
_OPTIONS = {
    "endpoint-url": "e",
    "region": "r",
    "force-path-style": "p",
    "dual-stack": "d",
    "requester-pays": "q",
    "expected-bucket-owner": "o",
    "no-sign-request": "n",
}
_ATTRIBUTES = {
    "authenticationSource": "A",
    "roleArn": "R",
    "externalId": "X",
    "stsRegion": "T",
    "mountpointEnv.HTTPS_PROXY": "P",
    "mountpointEnv.NO_PROXY": "N",
}
_LETTERS = _OPTIONS | _ATTRIBUTES
_NAMES = {letter: name for name, letter in _LETTERS.items()}
_LONGEST = 32768


@dataclass(frozen=True)
class VolumeHandle:
    name: str
    """The PV's."""
    bucket: str = ""
    prefix: str = ""
    """Empty, like the bucket, if the data is kept."""
    settings: tuple[Option, ...] = ()
    """The class's own options and attributes that say where the store is and who asks."""

    def __str__(self) -> str:
        if not self.prefix:
            return f"{_VERSION}#{self.name}"
        prefix = "*".join(map(_quoted, self.prefix.split(self.name)))
        settings = (
            _LETTERS[name] + ("" if value is None else f"={_quoted(value)}")
            for name, value in self.settings
        )
        return "#".join((_VERSION, self.name, self.bucket, prefix, *settings))

    @property
    def mark(self) -> str:
        """What the folder is marked with. A handle that differs in any way has another."""
        return hashlib.sha256(str(self).encode()).hexdigest()

    def request(self, secrets: Mapping[str, str]) -> VolumeRequest:
        """The volume as a node would be asked for it, so that both apply the same defaults."""
        attributes = {name: value or "" for name, value in self.settings if name in _ATTRIBUTES}
        return VolumeRequest(
            volume_id=str(self),
            name=self.name,
            context=attributes | {"bucketName": f"s3://{self.bucket}/{self.prefix}"},
            secrets=secrets,
            mount_flags=tuple(
                name if value is None else f"{name}={value}"
                for name, value in self.settings
                if name in _OPTIONS
            ),
            access_mode=AccessMode.MULTI_NODE_MULTI_WRITER,
            read_only=False,
            fs_group="",
        )


def settings_for_deletion(given: Iterable[Option]) -> tuple[Option, ...]:
    """Those of a volume's options and attributes that its handle must carry."""
    found = dict(given)
    if "@" in (found.get("mountpointEnv.HTTPS_PROXY") or ""):
        raise VolumeError(
            "parameter mountpointEnv.HTTPS_PROXY holds a password, which onDelete: delete would "
            "put in the volume's handle and so in logs; make it the cluster's default proxy"
        )
    return tuple((name, found[name]) for name in _LETTERS if name in found)


def parse_handle(text: str) -> VolumeHandle | None:
    """The handle, or None for text that this driver would not have written.

    Raises VolumeError for a later release's handle, whose data may have to be deleted.
    """
    version, *fields = text[:_LONGEST].split("#")
    if fields and version != _VERSION and re.fullmatch(r"v[0-9]+", version):
        raise VolumeError("a later release made this volume; upgrade the controller")
    try:
        handle = _from_fields(*fields) if fields else None
    except (ValueError, KeyError):
        return None
    return handle if handle and str(handle) == text else None


def _from_fields(name: str, bucket: str = "", prefix: str = "", *rest: str) -> VolumeHandle | None:
    if not NAME.fullmatch(name):
        return None
    if not bucket:
        return VolumeHandle(name)
    if "*" not in prefix:
        return None
    pairs = (field.partition("=") for field in rest)
    return VolumeHandle(
        name,
        values.bucket(bucket),
        folder_path(name.join(map(unquote, prefix.split("*")))),
        tuple((_NAMES[letter], unquote(value) if has else None) for letter, has, value in pairs),
    )


def _quoted(text: str) -> str:
    return quote(text, safe="/:,")

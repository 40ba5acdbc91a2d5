"""How a file's mode, owner and time are kept in its object's headers. It is a stored format.

The keys are those of s3fs, which rclone reads too.
"""

import mimetypes
import os
import re
import stat
from typing import NamedTuple

from agent.helpers.stagedfs.store.bucket import Headers, Stored

TAGS, TAG_COUNT = "x-amz-tagging", "x-amz-tagging-count"

_META = "x-amz-meta-"
_CHANGES = f"{_META}staged-changes"
"""The tokens of the last changes that made the object, newest first.

By them a daemon whose request got no answer learns whether it was carried out.
"""
_CHANGES_KEPT = 16
_KEPT = ("cache-control", "content-disposition", "content-language", "content-type", "expires")
_KEPT_PREFIXES = (_META, "x-amz-server-side-encryption", "x-amz-website-redirect-location")
_OF_THE_BYTES = ("content-encoding", "x-amz-storage-class")
"""An edit keeps these, but a whole new file does not."""
_DIGESTS = (f"{_META}md5chksum", f"{_META}s3cmd-attrs", f"{_META}sha256")
_NO_TYPE = ("application/octet-stream", "binary/octet-stream")
_SECONDS = re.compile(r"(-?)([0-9]{1,11})(?:\.([0-9]{1,9})[0-9]*)?")
_NUMBER = re.compile(r"[0-9]{1,10}")


class Metadata(NamedTuple):
    """None stands for whatever the object has, or else the volume's default."""

    mode: int | None = None
    """With the kind of file."""
    uid: int | None = None
    gid: int | None = None
    mtime_ns: int | None = None

    def over(self, other: "Metadata") -> "Metadata":
        pairs = zip(self, other, strict=True)
        return Metadata(*(theirs if ours is None else ours for ours, theirs in pairs))


def metadata_of(version: Stored) -> Metadata:
    """What the headers say. Anybody may have written them, so nonsense counts as nothing."""
    headers = version.headers or {}
    mtime_ns = version.modified_ns or None
    if match := _SECONDS.fullmatch(headers.get(f"{_META}mtime", "")):
        mtime_ns = int(f"{match[1]}{match[2]}{match[3] or '':0<9}")
    uid, gid = (_id(headers.get(f"{_META}{name}", "")) for name in ("uid", "gid"))
    return Metadata(_mode(headers.get(f"{_META}mode", "")), uid, gid, mtime_ns)


def _id(text: str) -> int | None:
    return int(text) if _NUMBER.fullmatch(text) and int(text) < 2**32 - 1 else None


def _mode(text: str) -> int | None:
    """s3fs writes a mode in decimal, and rclone in octal. Only one reading names a kind of file."""
    for base in (8, 10) if _NUMBER.fullmatch(text) else ():
        if base == 10 or not set(text) & set("89"):
            mode = int(text, base)
            if mode >> 12 in (stat.S_IFREG >> 12, stat.S_IFDIR >> 12):
                return mode
    return None


def changes_in(version: Stored) -> list[str]:
    return (version.headers or {}).get(_CHANGES, "").split()


def headers_for(
    key: str, metadata: Metadata, token: str, source: Stored | None, *, edited: bool, anew: bool
) -> dict[str, str]:
    """The headers of a new version, which derives from `source` if there is one.

    `edited` says that its bytes differ from the source's, and `anew` that none of those is left.
    """
    headers = {
        name: value
        for name, value in ((source and source.headers) or {}).items()
        if (name in _KEPT or name.startswith(_KEPT_PREFIXES) or name in _OF_THE_BYTES)
        and not (edited and name in _DIGESTS)
        and not (anew and name in _OF_THE_BYTES)
    }
    # A type that only followed from the old name follows the new one, whenever the rename came.
    if not source or headers.get("content-type") in (None, _type_of(source.key), *_NO_TYPE):
        headers["content-type"] = _type_of(key)
    mode, uid, gid, mtime_ns = metadata.over(metadata_of(source)) if source else metadata
    for name, number in (("mode", mode), ("uid", uid), ("gid", gid)):
        if number is not None:
            headers[_META + name] = str(number)
    if mtime_ns is not None:
        seconds, part = divmod(abs(mtime_ns), 10**9)
        headers[f"{_META}mtime"] = f"{'-' * (mtime_ns < 0)}{seconds}.{part:09}"
    earlier = changes_in(source) if source else []
    headers[_CHANGES] = " ".join([token, *earlier][:_CHANGES_KEPT])
    return headers


def has_tags(headers: Headers | None) -> bool:
    return (headers or {}).get(TAG_COUNT, "0") != "0"


def _type_of(key: str) -> str:
    if key.endswith("/"):
        return "application/x-directory"
    return mimetypes.types_map.get(os.path.splitext(key)[1].lower(), _NO_TYPE[0])

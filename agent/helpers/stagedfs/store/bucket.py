"""All that the daemon asks of a bucket. Keys are relative to the volume's prefix."""

import errno
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

Headers = Mapping[str, str]
"""An object's headers, by their names in lower case."""

ABSENT = ""
"""In place of an ETag: there is no object."""
SILENT_AFTER = 8.0
"""A store that has been quiet for this many seconds counts as out of reach."""


class Stored(NamedTuple):
    """One version of an object."""

    key: str
    size: int
    etag: str
    modified_ns: int = 0
    """When the store took it. Zero for our own upload, until a listing has shown it."""
    headers: Headers | None = None
    """None until they have been fetched, since listings lack them."""

    def is_same(self, other: "Stored") -> bool:
        """A change of headers alone can keep the ETag, so the time counts too."""
        ours, theirs = self.modified_ns, other.modified_ns
        if not ours % 10**9 or not theirs % 10**9:  # Some answers have only whole seconds.
            ours, theirs = ours // 10**9, theirs // 10**9
        return self.etag == other.etag and (ours == theirs or not ours or not theirs)


class Page(NamedTuple):
    objects: list[Stored]
    folders: list[str]
    """Each ends in a slash."""
    rest: str
    """The token of the next page, or empty after the last."""


class Condition(NamedTuple):
    """What a write expects under its key."""

    etag: str
    vital: bool
    """Another writer's work depends on it, and nobody has just looked.

    Otherwise it only keeps a request that arrives late from undoing a later one.
    """


class Upload(NamedTuple):
    """A multipart upload that has begun."""

    key: str
    id: str


class Part(NamedTuple):
    etag: str
    checksum: str = ""


class Trouble(Enum):
    CHANGED = auto()
    """The object is not the version that the request named, or is not there."""
    REFUSED = auto()
    """The store will not do this for this key, however often it is asked."""
    UNSUPPORTED = auto()
    """The store does not have this kind of request."""
    PASSING = auto()
    """It was not carried out, and may work later."""
    UNKNOWN = auto()
    """No answer came. It may have been carried out, or may still be."""


_ERRNO = {Trouble.CHANGED: errno.ESTALE, Trouble.REFUSED: errno.EACCES}


class StoreError(OSError):
    def __init__(self, trouble: Trouble, reason: str) -> None:
        super().__init__(_ERRNO.get(trouble, errno.EIO), reason)
        self.trouble, self.reason = trouble, reason


class Bucket(Protocol):
    """Each request raises StoreError. Those that only read have been tried several times."""

    lists_any_prefix: bool
    """False if a listing's prefix must end in a slash."""

    obeys_conditions: bool | None
    """None until the store has shown whether it does."""

    def quiet_seconds(self) -> float:
        """For how long requests have been under way with no answer to any."""

    async def list(
        self, prefix: str, *, recursive: bool = False, token: str = "", most: int = 1000
    ) -> Page: ...

    async def head(self, key: str) -> Stored | None: ...

    async def get(self, version: Stored, start: int, end: int) -> tuple[bytes, Headers]:
        """Exactly these bytes, of exactly this version."""

    async def tags(self, key: str) -> str:
        """The object's tags, as the header `x-amz-tagging` has them."""

    async def put(
        self, key: str, data: bytes, headers: Headers, condition: Condition | None
    ) -> str:
        """Returns the new ETag, as `copy` and `complete` do."""

    async def copy(
        self, source: Stored, key: str, headers: Headers, condition: Condition | None
    ) -> str:
        """The copy keeps the source's tags, and has only these headers."""

    async def begin(self, key: str, headers: Headers) -> Upload: ...

    async def put_part(self, upload: Upload, number: int, data: bytes) -> Part: ...

    async def copy_part(
        self, upload: Upload, number: int, source: Stored, start: int, end: int
    ) -> Part: ...

    async def complete(
        self, upload: Upload, parts: Sequence[Part], condition: Condition | None
    ) -> str: ...

    async def abort(self, upload: Upload) -> None: ...

    async def delete(self, keys: Sequence[str]) -> Mapping[str, StoreError]:
        """Delete up to 1,000 objects. Returns why some of them were not."""

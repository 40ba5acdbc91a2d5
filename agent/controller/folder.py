"""A claim's folder in a bucket: marking it as this driver's, and emptying it.

The mark is metadata on the empty object that has the folder's own name. No mount shows that
object, so a pod starts with an empty volume and can neither remove the mark nor forge one.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Protocol

from agent.s3.volume.values import shown

MARK = "csi-node-agent-volume"

_PAGE = 1000
_PASSES = 3
_MOST_FAILURES = 1000
_FAILURES_SHOWN = 5


class ClaimStoreError(Exception):
    """The store could not be asked, or refused. The message holds no secret."""

    def __init__(self, message: str, *, denied: bool = False, no_bucket: bool = False) -> None:
        super().__init__(message)
        self.denied = denied
        self.no_bucket = no_bucket


class ClaimBucket(Protocol):
    def pages(self, prefix: str, size: int) -> Iterator[list[str]]:
        """The keys that start with the prefix, fetched a page at a time."""

    def metadata(self, key: str, *, if_allowed: bool = False) -> Mapping[str, str]:
        """An object's metadata. Empty if it is absent or, with `if_allowed`, may not be read."""

    def put_empty(self, key: str, metadata: Mapping[str, str]) -> None:
        """Write an object with no content."""

    def delete(self, keys: list[str]) -> dict[str, str]:
        """Delete objects, and return the reason for each that stays."""


class Folder:
    def __init__(self, bucket: ClaimBucket, prefix: str) -> None:
        if not prefix.strip("/") or not prefix.endswith("/"):
            raise ValueError("a folder is below the bucket's root, and ends in a slash")
        self._bucket = bucket
        self._prefix = prefix

    def is_empty(self) -> bool:
        """Whether it has no object, not even a mark."""
        return not any(self._bucket.pages(self._prefix, 1))

    def has_contents(self) -> bool:
        """Whether it has any object but its mark."""
        pages = self._bucket.pages(self._prefix, 2)
        return any(key != self._prefix for page in pages for key in page)

    def mark(self) -> str:
        """Its mark, or nothing."""
        return self._bucket.metadata(self._prefix).get(MARK, "")

    def put_mark(self, mark: str) -> None:
        self._bucket.put_empty(self._prefix, {MARK: mark})

    def marked_parent(self) -> str:
        """A folder above this one that has a mark, as far as this identity may look."""
        for parent in accumulate(f"{name}/" for name in self._prefix.split("/")[:-2]):
            if MARK in self._bucket.metadata(parent, if_allowed=True):
                return parent
        return ""

    def remove(self, check: Callable[[], None]) -> int:
        """Delete every object in it, and return how many. Raises ClaimStoreError if any stays.

        The mark goes last, so that a run which is cut short leaves the next one its proof.
        `check` is called before each page is deleted, and stops the run by raising.
        """
        total = 0
        for _ in range(_PASSES):
            if not (count := self._delete_contents(check)):
                self.remove_mark()
                return total
            total += count
        raise ClaimStoreError("objects keep appearing in the folder; stop whatever writes to it")

    def remove_mark(self) -> None:
        _report(self._bucket.delete([self._prefix]))

    def _delete_contents(self, check: Callable[[], None]) -> int:
        count, failures = 0, dict[str, str]()
        for page in self._bucket.pages(self._prefix, _PAGE):
            if not all(key.startswith(self._prefix) for key in page):
                raise ClaimStoreError("the store lists objects from outside the folder")
            keys = [key for key in page if key != self._prefix]
            check()
            failures |= self._bucket.delete(keys)
            count += len(keys)
            if len(failures) >= _MOST_FAILURES:  # Soon enough for the caller to hear of it.
                break
        _report(failures)
        return count


def _report(failures: Mapping[str, str]) -> None:
    if failures:
        count = f"{len(failures)}{' or more' if len(failures) >= _MOST_FAILURES else ''}"
        first = list(failures.items())[:_FAILURES_SHOWN]
        named = ", ".join(f"{shown(key[-80:])} ({reason})" for key, reason in first)
        raise ClaimStoreError(f"could not delete {count} of its objects: {named}")

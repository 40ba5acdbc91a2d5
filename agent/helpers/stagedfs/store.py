"""The bucket, through the control socket of an `rclone rcd`. Each call waits for the store."""

import errno
import json
import os
import re
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, NamedTuple
from urllib.parse import quote

_MOVES_AT_ONCE = 8
_STAND_INS = re.compile("[\u201b\uff0f\u2400-\u241f\u2421]")
"""What rclone writes inside for a quote, a slash and the control characters."""


class StoreError(OSError):
    def __init__(self, reason: str, *, absent: bool = False) -> None:
        super().__init__(errno.EIO, reason)
        self.absent = absent


class Listed(NamedTuple):
    key: str
    is_folder: bool
    size: int
    mtime_ns: int


class Stream:
    """One version of an object, from `offset` to its end."""

    def __init__(self, response: HTTPResponse, offset: int) -> None:
        self._response = response
        self.offset = offset
        self.size = offset + (response.length or 0)
        self.version = response.headers["Last-Modified"]

    def read(self, size: int) -> bytes:
        """Exactly `size` bytes. The kernel would take fewer for the file's end."""
        try:
            data = self._response.read(size)
        except (OSError, HTTPException) as error:
            raise StoreError(f"a download broke off: {error}") from error
        if len(data) < size:
            raise StoreError("a download broke off")
        self.offset += size
        return data


class Store:
    """`keys_file` has the keys. rclone reads it only when it makes its client."""

    def __init__(self, address: str, remote: str, uploads: str, keys_file: str) -> None:
        self._address = address
        self._remote = remote
        self._with_markers = remote.replace(":s3:", ":s3,directory_markers:", 1)
        self._uploads = uploads
        self._keys_file = keys_file
        self._keys = self._keys_now()

    def is_up(self) -> bool:
        with suppress(StoreError):
            self._call("rc/noop")
            return True
        return False

    def list(self, key: str, patience: float | None, *, recurse: bool = False) -> list[Listed]:
        asked = {"fs": self._remote, "remote": key, "opt": {"noMimeType": True, "recurse": recurse}}
        found = self._call("operations/list", patience, **asked)["list"]
        return [
            Listed(each["Path"], each["IsDir"], max(0, each["Size"]), _nanoseconds(each["ModTime"]))
            for each in found
        ]

    def open(self, key: str, offset: int) -> Stream:
        """In rclone's address, the part in brackets can hold no bracket, and none a newline."""
        remote = self._remote.partition("]")[0].rpartition("/")[0] + "/"
        path = self._remote.removeprefix(remote) + key
        if "\n" in path:
            remote = remote.replace(":s3:", ":s3,encoding=Raw:", 1)
            path = _STAND_INS.sub("\u201b\\g<0>", path).replace("\n", "\u240a")
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        return Stream(self._request("GET", f"[{remote}]/{path}", None, headers), offset)

    def version(self, key: str) -> str:
        """As a download would give it. If the object has gone, one that no object has."""
        try:
            return self.open(key, 0).version
        except StoreError as error:
            if not error.absent:
                raise
        return "unknown"

    def upload(self, key: str) -> None:
        self._copy(self._uploads, key, key)

    def copy(self, old: str, new: str) -> None:
        self._copy(self._remote, old, new)

    def remove(self, key: str) -> None:
        try:
            self._call("operations/deletefile", fs=self._remote, remote=key)
        except StoreError as error:
            if not error.absent:
                raise

    def make_folder(self, key: str) -> None:
        """Store the empty object `key/`, which keeps a folder that has no files."""
        self._call("operations/mkdir", fs=self._with_markers, remote=key)

    def remove_folder(self, key: str) -> None:
        self._call("operations/rmdir", fs=self._with_markers, remote=key)

    def copy_folder(self, old: str, new: str) -> Callable[[], None]:
        """Copy every object. Returns the call that deletes the originals."""
        found = self.list(old, None, recurse=True)
        files = [each.key for each in found if not each.is_folder]
        folders = {old, *(each.key for each in found if each.is_folder)}
        empty = folders - {os.path.dirname(each.key) for each in found}
        _for_each(files, lambda key: self.copy(key, new + key.removeprefix(old)))
        _for_each(empty, lambda key: self.make_folder(new + key.removeprefix(old)))

        def remove_originals() -> None:
            _for_each(files, self.remove)
            for key in sorted(folders, reverse=True):
                self.remove_folder(key)

        return remove_originals

    def _copy(self, source: str, old: str, new: str) -> None:
        names = {"srcFs": source, "srcRemote": old, "dstFs": self._remote, "dstRemote": new}
        self._call("operations/copyfile", None, **names)

    def _keys_now(self) -> bytes:
        with suppress(FileNotFoundError), open(self._keys_file, "rb") as file:
            return file.read()
        return b""

    def _call(self, method: str, patience: float | None = None, **arguments: object) -> Any:
        """A call that changes the bucket takes no `patience`: its end must be known."""
        body, headers = json.dumps(arguments).encode(), {"Content-Type": "application/json"}
        with closing(self._request("POST", method, body, headers, patience)) as response:
            try:
                return json.load(response)
            except (OSError, HTTPException, ValueError) as error:
                raise StoreError(f"rclone's answer broke off: {error}") from error

    def _request(
        self,
        verb: str,
        path: str,
        body: bytes | None,
        headers: dict[str, str],
        patience: float | None = None,
    ) -> HTTPResponse:
        if (keys := self._keys_now()) != self._keys:
            self._keys = keys
            self._call("fscache/clear")  # What is under way goes on with the old keys.
        connection = HTTPConnection("localhost")
        try:
            with socket.socket(socket.AF_UNIX) as connection.sock:  # The response keeps it open.
                connection.sock.settimeout(patience)
                connection.sock.connect(self._address)
                connection.request(verb, f"/{quote(path)}", body, headers)
                response = connection.getresponse()
            if response.status in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
                return response
            reason = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise StoreError(f"rclone does not answer: {error}") from error
        with suppress(ValueError, KeyError):
            reason = json.loads(reason)["error"]
        raise StoreError(reason, absent=reason.endswith("object not found"))


def _nanoseconds(time: str) -> int:
    return round(datetime.fromisoformat(time).timestamp() * 1000) * 10**6


def _for_each(keys: Iterable[str], action: Callable[[str], None]) -> None:
    """Stops at the first failure, once the calls that are under way have ended."""
    with ThreadPoolExecutor(_MOVES_AT_ONCE) as threads:
        list(threads.map(action, keys))

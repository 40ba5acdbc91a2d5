"""The bucket interface on S3's API, with what differs from store to store."""

import asyncio
import base64
import calendar
import hashlib
import itertools
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from html import escape
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from awscrt.checksums import crc32, crc32c

from agent.helpers.stagedfs.store.bucket import (
    ABSENT,
    Condition,
    Headers,
    Page,
    Part,
    Stored,
    StoreError,
    Trouble,
    Upload,
)
from agent.helpers.stagedfs.store.transport import NOTHING, Answer, Transport, trouble_of
from agent.helpers.stagedfs.waiting import in_a_thread, now, start

ABSENT_FOLDER = ".csi-node-agent-preflight/"
"""Listing it proves the keys and the bucket in one small request."""

_PATIENCE = 20.0
_COPY_PATIENCE = 900.0
_SLOWEST = 10_000
"""In bytes a second. The runtime itself ends a connection on which nothing moves."""
_READ_TRIES, _READ_SECONDS = 5, 30.0
_ASK_AFTER = 2.0
_HASHED_IN_PLACE = 256 << 10
_SSE = "x-amz-server-side-encryption"
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ufffe\uffff]|^\s|\s$")
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_HTTP_TIME = re.compile(r"\w+, (\d+) (\w{3}) (\d{4}) (\d+):(\d+):(\d+)")


class S3Bucket:
    def __init__(self, bucket: str, options: Mapping[str, str]) -> None:
        self._name, self._options, self._prefix = bucket, options, options.get("prefix", "")
        self._transport = Transport(bucket, options)
        self._tries = int(os.environ.get("AWS_MAX_ATTEMPTS") or _READ_TRIES)
        self.lists_any_prefix = not self._transport.is_directory_bucket
        usual = "crc32c" if self._transport.is_directory_bucket else "md5"
        self._checksum = options.get("upload-checksums", usual)
        self.obeys_conditions = None if "endpoint-url" in options else True
        self._unsupported: set[str] = set()
        self._is_asking = False

    def quiet_seconds(self) -> float:
        """A slow line is quiet too while it carries large parts, so a small request then asks."""
        if (seconds := self._transport.quiet_seconds()) > _ASK_AFTER and not self._is_asking:
            self._is_asking = True
            asking = start(self.list(ABSENT_FOLDER, most=1))
            asking.add_done_callback(lambda _: setattr(self, "_is_asking", False))
        return seconds

    async def list(
        self, prefix: str, *, recursive: bool = False, token: str = "", most: int = 1000
    ) -> Page:
        query = {"list-type": "2", "encoding-type": "url", "max-keys": str(most)}
        query |= {"prefix": self._prefix + prefix} | ({} if recursive else {"delimiter": "/"})
        query |= {"continuation-token": token} if token else {}
        found = _xml(await self._read("ListObjectsV2", "GET", "", query), "ListBucketResult")
        decode = unquote_plus if found.findtext("EncodingType") == "url" else str

        def key_of(element: ElementTree.Element, name: str) -> str:
            return decode(element.findtext(name, "")).removeprefix(self._prefix)

        try:
            objects = [
                Stored(
                    key_of(each, "Key"),
                    int(each.findtext("Size", "")),
                    each.findtext("ETag", "").strip('"'),
                    _listed_time(each.findtext("LastModified", "")),
                )
                for each in found.iterfind("Contents")
            ]
        except ValueError as error:
            raise StoreError(Trouble.PASSING, f"the store's listing is damaged: {error}") from None
        folders = [key_of(each, "Prefix") for each in found.iterfind("CommonPrefixes")]
        rest = found.findtext("NextContinuationToken", "")
        if found.findtext("IsTruncated") != "true":
            rest = ""
        elif rest in ("", token):
            raise StoreError(Trouble.PASSING, "the store cuts a listing short, with no way on")
        return Page(objects, folders, rest)

    async def head(self, key: str) -> Stored | None:
        try:
            headers = await self._headers_of(self._prefix + key)
        except StoreError as error:
            if error.trouble is Trouble.CHANGED:
                return None
            raise
        size, modified = int(headers.get("content-length", 0)), _http_time(headers)
        return Stored(key, size, _etag(headers), modified, headers)

    async def _headers_of(self, path: str) -> Headers:
        """A refusal of HEAD has no body, so a GET tells a lack of rights from outdated keys."""
        try:
            return (await self._read("HeadObject", "HEAD", path)).headers
        except StoreError as error:
            if error.trouble is not Trouble.REFUSED:
                raise
        try:
            await self._read("GetObject", "GET", path, {}, {"range": "bytes=0-0"})
        except StoreError as reason:
            if reason.trouble is not Trouble.CHANGED:  # An empty object has no such byte.
                raise
        return (await self._read("HeadObject", "HEAD", path)).headers

    async def get(self, version: Stored, start: int, end: int) -> tuple[bytes, Headers]:
        asked = {"range": f"bytes={start}-{end - 1}", "if-match": f'"{version.etag}"'}
        answer = await self._read(
            "GetObject", "GET", self._prefix + version.key, {}, asked, end - start
        )
        if _etag(answer.headers) != version.etag:  # The store has ignored the condition.
            raise StoreError(Trouble.CHANGED, "the object has been replaced")
        if len(answer.body) != end - start:
            raise StoreError(Trouble.PASSING, "the store gave other bytes than were asked for")
        return answer.body, answer.headers

    async def tags(self, key: str) -> str:
        answer = await self._read("GetObjectTagging", "GET", self._prefix + key, {"tagging": ""})
        tags = _xml(answer, "Tagging").iter("Tag")
        pairs = [(tag.findtext("Key", ""), tag.findtext("Value", "")) for tag in tags]
        return urlencode(pairs, quote_via=quote)

    async def _read(
        self,
        operation: str,
        method: str,
        key: str,
        query: Mapping[str, str] = NOTHING,
        headers: Headers = NOTHING,
        size: int = 0,
    ) -> Answer:
        began, patience = now(), _PATIENCE + size / _SLOWEST
        for tries in itertools.count(1):
            try:
                return await self._transport.request(
                    operation, method, key, query, headers, patience=patience
                )
            except StoreError as error:
                may_pass = error.trouble in (Trouble.PASSING, Trouble.UNKNOWN)
                if not may_pass or tries >= self._tries or now() - began > _READ_SECONDS:
                    raise
            await asyncio.sleep(min(0.05 * 3 ** (tries - 1), 5))
        raise AssertionError

    async def _write(
        self,
        operation: str,
        method: str,
        key: str,
        query: Mapping[str, str] = NOTHING,
        headers: Headers = NOTHING,
        body: bytes = b"",
    ) -> Answer:
        is_slow = "Copy" in operation or operation in ("CompleteMultipartUpload", "DeleteObjects")
        patience = _COPY_PATIENCE if is_slow else _PATIENCE + len(body) / _SLOWEST
        return await self._transport.request(
            operation, method, key, query, headers, body, patience=patience
        )

    async def put(
        self, key: str, data: bytes, headers: Headers, condition: Condition | None
    ) -> str:
        headers = self._with_options(headers) | await self._digest(data, self._checksum)

        async def send(more: Headers) -> str:
            path, all_headers = self._prefix + key, {**headers, **more}
            return _etag(
                (await self._write("PutObject", "PUT", path, {}, all_headers, data)).headers
            )

        etag = await self._on_condition("put", key, condition, send)
        if self.obeys_conditions is None and len(data) < _HASHED_IN_PLACE:
            etag = await self._try_conditions(send) or etag
        return etag

    async def _try_conditions(self, send: Callable[[Headers], Awaitable[str]]) -> str:
        """Repeat an upload on a condition that is false. Returns an ETag if the store took it."""
        self.obeys_conditions = False
        try:
            return await send({"if-none-match": "*"})
        except StoreError as error:
            self.obeys_conditions = error.trouble is Trouble.CHANGED
            if error.trouble is Trouble.UNKNOWN:
                self.obeys_conditions = None
                raise
        return ""

    async def _on_condition(
        self,
        kind: str,
        key: str,
        condition: Condition | None,
        send: Callable[[Headers], Awaitable[str]],
    ) -> str:
        """Send a write. Where the store may ignore a vital condition, look first."""
        if not condition:
            return await send({})
        is_obeyed = self.obeys_conditions and kind == "put"
        if condition.vital and not is_obeyed:
            with suppress(_Forbidden):
                found = await self._head_if_allowed(key)
                if (found.etag if found else ABSENT) != condition.etag:
                    raise StoreError(Trouble.CHANGED, "another writer has changed the object")
        if kind in self._unsupported:
            return await send({})
        etag = condition.etag
        try:
            return await send({"if-match": f'"{etag}"'} if etag else {"if-none-match": "*"})
        except StoreError as error:
            if error.trouble is not Trouble.UNSUPPORTED:
                raise
        self._unsupported.add(kind)
        return await send({})

    async def _head_if_allowed(self, key: str) -> Stored | None:
        try:
            return await self.head(key)
        except StoreError as error:
            if error.trouble is Trouble.REFUSED:
                raise _Forbidden from error
            raise StoreError(Trouble.PASSING, error.reason) from error

    async def copy(
        self, source: Stored, key: str, headers: Headers, condition: Condition | None
    ) -> str:
        headers = self._with_options(headers) | self._copying(source)
        headers["x-amz-metadata-directive"] = "REPLACE"

        async def send(more: Headers) -> str:
            answer = await self._write(
                "CopyObject", "PUT", self._prefix + key, {}, {**headers, **more}
            )
            return _part(_xml(answer, "CopyObjectResult")).etag

        return await self._on_condition("copy", key, condition, send)

    async def begin(self, key: str, headers: Headers) -> Upload:
        headers = self._with_options(headers)
        if self._checksum == "crc32c":
            headers["x-amz-checksum-algorithm"] = "CRC32C"
        path = self._prefix + key
        answer = await self._write("CreateMultipartUpload", "POST", path, {"uploads": ""}, headers)
        return Upload(key, _xml(answer, "InitiateMultipartUploadResult").findtext("UploadId", ""))

    async def put_part(self, upload: Upload, number: int, data: bytes) -> Part:
        path, query = self._prefix + upload.key, {"partNumber": str(number), "uploadId": upload.id}
        if self._checksum == "md5" and "crc32" not in self._unsupported:
            # MD5 would be most of a large upload's CPU time. A store that checks a CRC repeats it.
            digest = await self._digest(data, "crc32")
            try:
                answer = await self._write("UploadPart", "PUT", path, query, digest, data)
                if digest.items() <= answer.headers.items():
                    return Part(_etag(answer.headers), "")
            except StoreError as error:
                if error.trouble not in (Trouble.REFUSED, Trouble.UNSUPPORTED):
                    raise
            self._unsupported.add("crc32")
        digest = await self._digest(data, self._checksum)
        answer = await self._write("UploadPart", "PUT", path, query, digest, data)
        return Part(_etag(answer.headers), digest.get("x-amz-checksum-crc32c", ""))

    async def copy_part(
        self, upload: Upload, number: int, source: Stored, start: int, end: int
    ) -> Part:
        headers = self._copying(source) | {"x-amz-copy-source-range": f"bytes={start}-{end - 1}"}
        query = {"partNumber": str(number), "uploadId": upload.id}
        answer = await self._write(
            "UploadPartCopy", "PUT", self._prefix + upload.key, query, headers
        )
        part = _part(_xml(answer, "CopyPartResult"))
        if self._checksum == "crc32c" and not part.checksum:
            raise StoreError(Trouble.UNSUPPORTED, "the store gives a copied part no checksum")
        return part

    async def complete(
        self, upload: Upload, parts: Sequence[Part], condition: Condition | None
    ) -> str:
        listed = "".join(
            f'<Part><PartNumber>{number}</PartNumber><ETag>"{escape(part.etag)}"</ETag>'
            + (f"<ChecksumCRC32C>{part.checksum}</ChecksumCRC32C>" if part.checksum else "")
            + "</Part>"
            for number, part in enumerate(parts, 1)
        )
        body = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()
        path, query = self._prefix + upload.key, {"uploadId": upload.id}

        async def send(more: Headers) -> str:
            answer = await self._write("CompleteMultipartUpload", "POST", path, query, more, body)
            return _part(_xml(answer, "CompleteMultipartUploadResult")).etag

        return await self._on_condition("complete", upload.key, condition, send)

    async def abort(self, upload: Upload) -> None:
        path = self._prefix + upload.key
        await self._write("AbortMultipartUpload", "DELETE", path, {"uploadId": upload.id})

    async def delete(self, keys: Sequence[str]) -> Mapping[str, StoreError]:
        failed: dict[str, StoreError] = {}
        together = [key for key in keys if not _NOT_IN_XML.search(self._prefix + key)]
        if len(together) > 1 and "delete" not in self._unsupported:
            try:
                failed = await self._delete_together(together)
                keys = [key for key in keys if _NOT_IN_XML.search(self._prefix + key)]
            except StoreError as error:
                if error.trouble is Trouble.UNSUPPORTED:
                    self._unsupported.add("delete")
                elif error.trouble is not Trouble.REFUSED:  # Each key gets its own answer below.
                    raise

        async def delete_one(key: str) -> None:
            try:
                await self._write("DeleteObject", "DELETE", self._prefix + key)
            except StoreError as error:
                failed[key] = error

        for first in range(0, len(keys), 50):
            await asyncio.gather(*map(delete_one, keys[first : first + 50]))
        return {key: error for key, error in failed.items() if error.trouble is not Trouble.CHANGED}

    async def _delete_together(self, keys: Sequence[str]) -> dict[str, StoreError]:
        listed = "".join(
            f"<Object><Key>{escape(self._prefix + key)}</Key></Object>" for key in keys
        )
        body = f"<Delete><Quiet>true</Quiet>{listed}</Delete>".encode()
        digest = _digest("md5" if self.lists_any_prefix else "crc32c", body)
        answer = await self._write("DeleteObjects", "POST", "", {"delete": ""}, digest, body)
        failed = {}
        for each in _xml(answer, "DeleteResult").iterfind("Error"):
            code, key = each.findtext("Code", ""), each.findtext("Key", "")
            trouble = trouble_of(503 if code in ("InternalError", "SlowDown") else 403, code)
            reason = f"{code}: {each.findtext('Message', '')}"
            failed[key.removeprefix(self._prefix)] = StoreError(trouble, reason)
        if not failed.keys() <= set(keys):  # It is not known which of ours the store means.
            raise StoreError(Trouble.REFUSED, reason)
        return failed

    def _with_options(self, headers: Headers) -> dict[str, str]:
        """The volume's encryption replaces the object's. Its storage class is for new objects."""
        headers, options = dict(headers), self._options
        if "sse" in options:
            headers = {name: value for name, value in headers.items() if not name.startswith(_SSE)}
            headers[_SSE] = options["sse"]
        if "sse-kms-key-id" in options:
            headers[f"{_SSE}-aws-kms-key-id"] = options["sse-kms-key-id"]
        if "storage-class" in options:
            headers.setdefault("x-amz-storage-class", options["storage-class"])
        return headers

    def _copying(self, source: Stored) -> dict[str, str]:
        holder = f"{self._name}/object" if self._name.startswith("arn:") else self._name
        return {
            "x-amz-copy-source": quote(f"{holder}/{self._prefix}{source.key}"),
            "x-amz-copy-source-if-match": f'"{source.etag}"',
        }

    async def _digest(self, data: bytes, kind: str) -> dict[str, str]:
        if len(data) < _HASHED_IN_PLACE:
            return _digest(kind, data)
        return await in_a_thread(_digest, kind, data)


class _Forbidden(Exception):
    """The identity may write an object, but not read it."""


def _digest(kind: str, data: bytes) -> dict[str, str]:
    """The header by which the store checks a body. Every store knows MD5, but directory buckets."""
    if kind == "off":
        return {}
    if crc := {"crc32": crc32, "crc32c": crc32c}.get(kind):
        return {f"x-amz-checksum-{kind}": base64.b64encode(crc(data).to_bytes(4)).decode()}
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"content-md5": base64.b64encode(digest).decode()}


def _xml(answer: Answer, root: str) -> ElementTree.Element:
    """The answer's document, with no namespace. A slow request can fail after its status 200."""
    try:
        found = ElementTree.fromstring(
            re.sub(rb' xmlns="[^"]*"', b"", answer.body.strip(), count=1)
        )
    except ElementTree.ParseError as error:
        raise StoreError(Trouble.UNKNOWN, f"the store's answer is not XML: {error}") from None
    if found.tag == "Error":
        code = found.findtext("Code", "")
        raise StoreError(trouble_of(500, code), f"{code}: {found.findtext('Message', '')}")
    if (
        found.tag.removesuffix("Result") not in root
        and root.removesuffix("Result") not in found.tag
    ):
        raise StoreError(Trouble.UNKNOWN, f"the store's answer is no {root}")
    return found


def _part(result: ElementTree.Element) -> Part:
    return Part(result.findtext("ETag", "").strip('"'), result.findtext("ChecksumCRC32C", ""))


def _etag(headers: Headers) -> str:
    return headers.get("etag", "").removeprefix("W/").strip('"')


def _listed_time(text: str) -> int:
    return round(datetime.fromisoformat(text).timestamp() * 1000) * 10**6


def _http_time(headers: Headers) -> int:
    if not (match := _HTTP_TIME.match(headers.get("last-modified", ""))):
        return 0
    day, month, year, *clock = match.groups()
    date = int(year), max(0, _MONTHS.find(month)) // 3 + 1, int(day)
    return calendar.timegm((*date, *map(int, clock))) * 10**9

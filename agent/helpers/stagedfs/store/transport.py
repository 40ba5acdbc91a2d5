"""One signed request to the store, through the runtime that mount-s3 uses, and what failed."""

import asyncio
import io
import os
import re
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple
from urllib.parse import quote

from awscrt.auth import AwsCredentialsProvider, AwsSigningAlgorithm
from awscrt.http import HttpHeaders, HttpRequest
from awscrt.io import (
    ClientBootstrap,
    ClientTlsContext,
    DefaultHostResolver,
    EventLoopGroup,
    TlsContextOptions,
)
from awscrt.s3 import (
    S3Client,
    S3RequestTlsMode,
    S3RequestType,
    S3RetryConfig,
    S3RetryMode,
    create_default_s3_signing_config,
)

from agent import __version__
from agent.base import buckets
from agent.helpers.stagedfs.store.bucket import Headers, StoreError, Trouble
from agent.helpers.stagedfs.store.credentials import SigningKeys
from agent.helpers.stagedfs.waiting import now

NOTHING: Mapping[str, str] = MappingProxyType({})

_THREADS = 2
_GBPS = 100  # It only sets how many connections there may be: 250.
_BETWEEN_TRIES = 6.0
_DEFAULT_REGION = "us-east-1"
_NEVER_SENT = re.compile(r"DNS|CONNECTION_REFUSED|NO_ROUTE|TLS_ERROR_NEGOTIATION|PROXY|SIGNING")
_NO_SUCH_HOST = re.compile(r"DNS_INVALID_NAME|DNS_QUERY_FAILED|TLS_ERROR_NEGOTIATION")
_OF_THE_KEYS = re.compile(r"AccessKey|Signature|Token|AuthorizationHeader|AccountProblem")
_PASSING = re.compile(r"NoSuchBucket|NoSuchUpload|InvalidPart$|Digest|Timeout|Skewed|Incomplete")
_NOT_CARRIED_OUT = (408, 409, 429, 503, 507)


class Answer(NamedTuple):
    headers: dict[str, str]
    body: bytes


class Transport:
    """`options` are the volume's mount options, which mean what they mean to mount-s3."""

    def __init__(self, bucket: str, options: Mapping[str, str]) -> None:
        self._bucket, self._options = bucket, options
        self.is_directory_bucket = bool(buckets.directory_zone(bucket))
        threads = EventLoopGroup(_THREADS)
        self._bootstrap = ClientBootstrap(threads, DefaultHostResolver(threads))
        self._keys = None if "no-sign-request" in options else SigningKeys(self._bootstrap)
        self._signing: tuple[object, Any, Any] = (None, None, None)
        """The keys, how most requests are signed with them, and how a copy is."""
        self._common = [("user-agent", f"csi-node-agent/{__version__} staged")]
        if "requester-pays" in options:
            self._common.append(("x-amz-request-payer", "requester"))
        if owner := options.get("expected-bucket-owner"):
            self._common.append(("x-amz-expected-bucket-owner", owner))
        self._has_been_answered = False
        self._under_way = 0
        self._quiet_since = 0.0
        self._unanswered_at = float("-inf")
        """When a request last ended with no answer, unless another has been answered since."""
        self._aim_at(options.get("region") or os.environ.get("AWS_REGION") or _DEFAULT_REGION)

    def _aim_at(self, region: str) -> None:
        options, name = self._options, self._bucket
        self._region, name = buckets.access_point(name) or (region, name)
        endpoint = options.get("endpoint-url") or buckets.aws_endpoint(
            self._region,
            self._bucket,
            dual_stack="dual-stack" in options,
            accelerated="transfer-acceleration" in options,
        )
        in_host = "force-path-style" not in options and buckets.goes_in_host(name, endpoint)
        self._url = buckets.bucket_url(endpoint, name, in_host)
        self._signing = (None, None, None)
        self._client: Any = None

    def quiet_seconds(self) -> float:
        return now() - self._quiet_since if self._is_trying() else 0

    def _is_trying(self) -> bool:
        return bool(self._under_way) or now() - self._unanswered_at < _BETWEEN_TRIES

    async def request(
        self,
        operation: str,
        method: str,
        key: str,
        query: Mapping[str, str] = NOTHING,
        headers: Headers = NOTHING,
        body: bytes | None = None,
        *,
        patience: float,
    ) -> Answer:
        """Make one try, apart from following the bucket to its region. Raises StoreError."""
        if not self._is_trying():
            self._quiet_since = now()
        self._under_way += 1
        try:
            while True:
                region, url = self._region, self._url
                await self._sign_with_current_keys()
                request = self._http_request(method, key, query, headers, body)
                answer, outcome = await self._send(operation, request, patience)
                if "debug" in self._options:
                    print(operation, ascii(key), outcome["status_code"], file=sys.stderr)
                if not outcome["error"]:
                    return answer
                self._find_the_bucket(outcome, region)
                if (self._region, self._url) == (region, url):
                    raise self._explained(outcome)
        finally:
            self._under_way -= 1

    async def _sign_with_current_keys(self) -> None:
        if self._keys and (keys := await self._keys.current()) is not self._signing[0]:
            provider = AwsCredentialsProvider.new_static(
                keys.access_key_id, keys.secret_access_key, keys.session_token
            )
            usual = for_copies = create_default_s3_signing_config(
                region=self._region, credential_provider=provider
            )
            if self.is_directory_bucket:  # Its sessions do not cover copies.
                for_copies = usual.replace(service="s3express")
                usual = for_copies.replace(algorithm=AwsSigningAlgorithm.V4_S3EXPRESS)
            self._signing = keys, usual, for_copies
        self._client = self._client or self._new_client()

    def _new_client(self) -> S3Client:
        tls = None
        if self._url.scheme == "https":
            trust = TlsContextOptions()
            trust.override_default_trust_store_from_path(None, os.environ["AWS_CA_BUNDLE"])
            tls = ClientTlsContext(trust).new_connection_options()
        return S3Client(
            bootstrap=self._bootstrap,
            region=self._region,
            signing_config=self._signing[1],
            tls_mode=S3RequestTlsMode.ENABLED if tls else S3RequestTlsMode.DISABLED,
            tls_connection_options=tls,
            throughput_target_gbps=_GBPS,
            enable_s3express=self.is_directory_bucket and bool(self._keys),
            # A hidden second try would hide that the first may still be carried out.
            retry_config=S3RetryConfig(retry_mode=S3RetryMode.NONE),
        )

    def _http_request(
        self, method: str, key: str, query: Mapping[str, str], headers: Headers, body: bytes | None
    ) -> HttpRequest:
        path = self._url.path + quote(key)
        if query:
            path += "?" + "&".join(f"{k}={quote(v, safe='')}" for k, v in query.items())
        lines = [("host", self._url.netloc), *self._common, *headers.items()]
        if method in ("PUT", "POST"):
            lines.append(("content-length", str(len(body or b""))))
        return HttpRequest(method, path, HttpHeaders(lines), io.BytesIO(body) if body else None)

    async def _send(
        self, operation: str, request: HttpRequest, patience: float
    ) -> tuple[Answer, dict[str, Any]]:
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[dict[str, Any]] = loop.create_future()
        headers: list[tuple[str, str]] = []
        chunks: list[bytes] = []
        sent = self._client.make_request(
            type=S3RequestType.DEFAULT,
            operation_name=operation,
            request=request,
            signing_config=self._signing[2 if "Copy" in operation else 1],
            # These three run in the runtime's threads.
            on_headers=lambda **given: headers.extend(given["headers"]),
            on_body=lambda **given: chunks.append(given["chunk"]),
            on_done=lambda **outcome: loop.call_soon_threadsafe(ended.set_result, outcome),
        )
        timer = loop.call_later(patience, sent.cancel)
        outcome = await ended
        timer.cancel()
        if outcome["status_code"]:
            self._quiet_since, self._unanswered_at = now(), float("-inf")
            self._has_been_answered = True
        else:
            self._unanswered_at = now()
        answer = Answer({name.lower(): value for name, value in headers}, b"".join(chunks))
        headers.clear()  # The runtime keeps the callbacks for a while.
        chunks.clear()
        return answer, outcome

    def _find_the_bucket(self, outcome: dict[str, Any], tried: str) -> None:
        """Go to the region that the store names, unless the volume has named one itself.

        If a store has never answered under the name BUCKET.HOST, put the bucket in the path.
        """
        options, status = self._options, outcome["status_code"]
        headers = {name.lower(): value for name, value in outcome["error_headers"] or ()}
        named = headers.get("x-amz-bucket-region") or _field(outcome, "Region")
        if status in (301, 307, 400) and re.fullmatch(r"[a-z0-9-]{1,40}", named):
            if "region" not in options and named != tried:
                self._options = {**options, "region": named}
                self._aim_at(named)
        elif "endpoint-url" in options and "force-path-style" not in options:
            is_unknown = _NO_SUCH_HOST.search(getattr(outcome["error"], "name", ""))
            if is_unknown and not self._has_been_answered:
                self._options = {**options, "force-path-style": ""}
                self._aim_at(self._region)

    def _explained(self, outcome: dict[str, Any]) -> StoreError:
        status, code = outcome["status_code"], _field(outcome, "Code")
        if not status or (status < 300 and not code):
            name = getattr(outcome["error"], "name", repr(outcome["error"]))
            trouble = Trouble.PASSING if _NEVER_SENT.search(name) else Trouble.UNKNOWN
            what = "no answer in time" if name.endswith("CANCELED") else name
            return StoreError(trouble, f"the store cannot be reached: {what}")
        if self._keys and _OF_THE_KEYS.search(code):
            self._keys.doubt()
        reason = f"{code or 'HTTP'} ({status}): {_field(outcome, 'Message')}".rstrip(": ")
        return StoreError(trouble_of(status, code), reason)


def trouble_of(status: int, code: str) -> Trouble:
    if _OF_THE_KEYS.search(code) or _PASSING.search(code) or status in _NOT_CARRIED_OUT:
        return Trouble.PASSING
    if status in (404, 412, 416) or code in ("PreconditionFailed", "NoSuchKey"):
        return Trouble.CHANGED
    if status == 501 or code == "NotImplemented":
        return Trouble.UNSUPPORTED
    if 400 <= status < 500:
        return Trouble.REFUSED
    return Trouble.PASSING if 300 <= status < 400 else Trouble.UNKNOWN


def _field(outcome: dict[str, Any], name: str) -> str:
    """A field of an error's body, which need not be well-formed."""
    body = (outcome["error_body"] or b"")[:4096].decode(errors="replace")
    return match[1] if (match := re.search(f"<{name}>([^<]{{1,300}})", body)) else ""
